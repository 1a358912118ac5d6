//! NoETL's gRPC messages and services, for users' programs. `proto/` describes each.
//!
//! A new field, enum value or RPC would stop a Rust program compiling, if it builds the message,
//! matches on the enum or implements the service. So this crate has only the part of `proto/` that
//! `api.txt` lists. NoETL itself uses `noetl-pb`, which has all of it.

#[allow(clippy::large_enum_variant, clippy::doc_lazy_continuation)]
mod generated {
    tonic::include_proto!("noetl.v1");
}

pub use generated::*;

/// The descriptors that gRPC reflection serves.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The version of the plan format that these types can express.
pub const PLAN_FORMAT_VERSION: u32 = 1;

impl Pipeline {
    /// Every node, each after its inputs.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.steps.iter().flat_map(|step| &step.nodes)
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name)
    }
}

impl Column {
    pub fn new(name: impl Into<String>, type_name: impl ToString) -> Self {
        Self { name: name.into(), r#type: type_name.to_string(), hidden: false }
    }

    pub fn hidden(name: impl Into<String>, type_name: impl ToString) -> Self {
        Self { hidden: true, ..Self::new(name, type_name) }
    }
}

impl Input {
    pub fn new(node: u64, route: Route) -> Self {
        Self { node, route: route.into(), hash_columns: Vec::new() }
    }

    pub fn local(node: u64) -> Self {
        Self::new(node, Route::Local)
    }

    pub fn hashed(node: u64, hash_columns: Vec<u32>) -> Self {
        Self { node, route: Route::Hash.into(), hash_columns }
    }
}

impl ExecutionStatus {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Running | Self::Paused)
    }

    /// The word that users see.
    pub fn word(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}
