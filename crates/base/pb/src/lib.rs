//! Code generated from `proto/`, where each message and call is described.

#[allow(clippy::large_enum_variant, clippy::doc_lazy_continuation)]
mod generated {
    tonic::include_proto!("noetl.v1");
}

pub use generated::*;

/// The descriptors that gRPC reflection serves.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The version in which plans are stored. Each only adds to the last, so older ones run as they are.
pub const PLAN_FORMAT_VERSION: u32 = 2;

/// Ends a candidate's name, and the labels of its nodes.
pub const CANDIDATE_SUFFIX: &str = " (new)";

impl Pipeline {
    /// Every node that runs, each after its inputs.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.steps.iter().chain(self.candidates()).flat_map(|step| &step.nodes)
    }

    /// A live step, or a candidate.
    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().chain(self.candidates()).find(|step| step.name == name)
    }

    /// The schema that its objects are in.
    pub fn schema(&self) -> &str {
        if self.connector.is_some() { "public" } else { &self.name }
    }

    /// The steps that are being filled beside the live ones.
    pub fn candidates(&self) -> &[Step] {
        self.preparation.as_ref().map_or(&[], |preparation| &preparation.candidates)
    }

    pub fn candidate_nodes(&self) -> impl Iterator<Item = &Node> {
        self.candidates().iter().flat_map(|step| &step.nodes)
    }

    /// Every switch of every log, with the Log node.
    pub fn switches(&self) -> impl Iterator<Item = (u64, &Switch)> {
        let feeds = self.steps.iter().filter_map(|step| step.sink.as_ref());
        feeds.flat_map(|feed| feed.switches.iter().map(|switch| (feed.node, switch)))
    }
}

impl Switch {
    /// The node that stored its `difference`.
    pub fn id(&self) -> u64 {
        self.difference.as_ref().map_or(0, |relation| relation.node)
    }
}

impl SinkFeed {
    pub fn shape(&self) -> Shape {
        Shape { columns: self.columns.clone(), key: self.key.clone(), upserts: self.upserts }
    }
}

impl Progress {
    /// The epoch of a switch, once that is committed.
    pub fn epoch_of(&self, switch: &Switch) -> Option<u64> {
        self.switch_epochs.get(&switch.id()).copied().filter(|epoch| *epoch != 0)
    }

    /// Whether the reader of this Log node has finished with a switch.
    pub fn has_read(&self, log: u64, switch: &Switch) -> bool {
        let log = self.logs.get(&log);
        self.epoch_of(switch).zip(log).is_some_and(|(epoch, log)| epoch <= log.read_epoch)
    }
}

/// Far above any execution's id, and any pipeline's.
const CONNECTOR_DRIVERS: u64 = 1 << 62;

impl Execution {
    /// The id under which meta leases the pipeline of a [`ConnectorObject`] to a worker.
    pub fn id_for_connector(pipeline: u64) -> u64 {
        CONNECTOR_DRIVERS | pipeline
    }

    /// Whether an id is such a one, and so of no execution that a user started or can see.
    pub fn is_for_connector(id: u64) -> bool {
        id & CONNECTOR_DRIVERS != 0
    }
}

impl Node {
    /// Whether it is a table with no key, to which each read adds all its rows.
    pub fn keeps_every_read(&self) -> bool {
        matches!(self.op, Some(node::Op::Table(_)))
            && self.columns.iter().any(|column| column.hidden && column.name == "_read")
    }

    pub fn stores_relation(&self) -> bool {
        matches!(self.op, Some(node::Op::Table(_) | node::Op::Materialize(_)))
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

impl StepKind {
    /// The word that users see.
    pub fn word(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Table => "table",
            Self::View => "view",
            Self::Sink | Self::Tap => "sink",
        }
    }
}

impl StepState {
    pub const ALL: [Self; 5] =
        [Self::Running, Self::Idle, Self::Paused, Self::Retrying, Self::Failed];

    /// Whether the step's last attempt failed.
    pub fn is_failing(self) -> bool {
        matches!(self, Self::Retrying | Self::Failed)
    }

    /// The word that users see.
    pub fn word(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Idle => "idle",
            Self::Paused => "paused",
            Self::Retrying => "retrying",
            Self::Failed => "failed",
        }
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

impl Node {
    /// Its plan, if it parses captured changes for a table.
    pub fn as_captured(&self) -> Option<&Decode> {
        match &self.op {
            Some(node::Op::Decode(decode)) if decode.control() == decode::Control::Cdc => {
                Some(decode)
            }
            _ => None,
        }
    }
}

impl Step {
    /// If it is a table that shows nothing until a capture has copied it: the node that says so.
    pub fn copy_node(&self) -> Option<u64> {
        let has_copy = |node: &&Node| node.as_captured().is_some_and(|decode| decode.has_own_copy);
        self.nodes.iter().find(has_copy).map(|node| node.id)
    }
}

impl Step {
    /// The time zone and the date order that its expressions use, as its nodes have them.
    pub fn locale(&self) -> &str {
        self.nodes.last().map_or("", |node| &node.locale)
    }
}
