//! A source as plans store it. The planner writes this, and the engine reads it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use noetl_core::{Error, Result, Settings};
use noetl_options::template::Scope;
use noetl_pb::{Column, Node, Step, node::Op};
use noetl_types::Type;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Discovered, Environment, Records, Registry, Source, SourceConnector, SourceStep, Tool,
    ToolSpec, Watermark,
};

/// What a worker gives to all its connectors.
#[derive(Clone)]
pub struct Host {
    pub settings: Arc<Settings>,
    /// Whether files may be outside `NOETL_FILE_ROOT`.
    pub any_file: bool,
    pub cluster_id: String,
    pub connectors: Arc<Registry>,
    pub records: Arc<dyn Records>,
}

/// The `source_json` of a Read or ForEach. Each execution writes it afresh.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceConfig {
    pub name: String,
    pub step: SourceStep<ToolSpec>,
    pub base_dir: PathBuf,
    pub workload: Value,
    pub execution: u64,
    pub follow: bool,
    /// The type of the `incremental` column.
    pub cursor_type: Option<String>,
    /// Absent if the playbook declares all that is needed.
    pub discovered: Option<Discovered>,
    /// The playbook's `freshness`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub freshness: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<StreamConfig>,
    /// The Read only lists the source's inputs, and a FetchInputs reads them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_inputs: bool,
    /// As [`Environment::columns`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spooling: Option<Spooling>,
}

/// An `incremental` read is stored whole before any row of it is used, if a reader has no key by
/// which to know the rows of a failed read when they come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spooling {
    /// Should a later step fail, the next read replaces the rows by their positions.
    Whole,
    /// The reader cannot replace a row, so it gets them all between two checkpoints.
    InOneEpoch,
}

/// What the reader of an endless source of messages needs from the steps around it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamConfig {
    pub columns: Vec<crate::ColumnSpec>,
    /// The source's own, or that of its tables.
    pub watermark: Option<Watermark>,
    /// Each of its readers sets bad messages aside.
    pub is_lenient: bool,
}

impl SourceConfig {
    /// That of a Read or ForEach; `None` for any other node.
    pub fn of(node: &Node) -> Result<Option<Self>> {
        match &node.op {
            Some(Op::Read(read)) => Self::parse(&read.source_json).map(Some),
            Some(Op::ForEach(for_each)) => Self::parse(&for_each.source_json).map(Some),
            _ => Ok(None),
        }
    }

    /// That of a planned source step; `None` for any other step.
    pub fn of_step(step: &Step) -> Result<Option<Self>> {
        if !step.capture_json.is_empty() {
            return Self::parse(&step.capture_json).map(Some);
        }
        step.nodes.iter().find_map(|node| Self::of(node).transpose()).transpose()
    }

    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(unreadable)
    }

    pub fn is_same_but_for_execution(&self, other: &Self) -> bool {
        let own = Self { execution: other.execution, ..self.clone() };
        serde_json::to_value(own).is_ok_and(|own| serde_json::to_value(other).ok() == Some(own))
    }

    pub fn tool(&self, host: &Host) -> Result<Tool<dyn SourceConnector>> {
        host.connectors.sources.tool(&self.step.tool)
    }

    /// The source that this node of the plan reads.
    pub fn source(&self, host: &Host, node: u64) -> Result<Arc<dyn Source>> {
        self.tool(host)?.source(&self.environment(host, node))
    }

    pub fn environment(&self, host: &Host, node: u64) -> Environment {
        Environment {
            settings: host.settings.clone(),
            base_dir: self.base_dir.clone(),
            any_file: host.any_file,
            workload: self.workload.clone(),
            step: self.name.clone(),
            shared: Default::default(),
            records: host.records.clone(),
            columns: self.columns.clone(),
            identity: format!("{}-{node}", host.cluster_id),
        }
    }

    /// `{{ cursor }}` before anything has been read; `None` if the source is not incremental.
    pub fn first_cursor(&self) -> Result<Option<Value>> {
        let incremental = self.step.incremental.as_ref();
        incremental.map(|spec| Scope::new(&self.workload).value(&spec.initial)).transpose()
    }
}

impl SourceStep {
    pub fn stored(&self) -> SourceStep<ToolSpec> {
        SourceStep { tool: self.tool.spec().clone(), options: self.options.clone() }
    }
}

impl ToolSpec {
    /// Such as `file out.csv`. Of a URL it gives only the server, since the rest may be a secret.
    pub fn place(&self, workload: &Value) -> String {
        let text = |key: &str| {
            let written = self.options.get(key)?;
            let value = Scope::new(workload).value(written).unwrap_or_else(|_| written.clone());
            value.as_str().map(str::to_owned)
        };
        let server = text("url").and_then(|url| {
            let url = url::Url::parse(&url).ok()?;
            Some(url[url::Position::BeforeHost..url::Position::AfterPort].to_owned())
        });
        let names = ["bucket", "prefix", "path", "table", "stream", "topic", "subject"].map(text);
        let words = [Some(self.kind.clone()), server].into_iter().chain(names).flatten();
        words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    /// Reads the `source_json` of a Decode.
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(unreadable)
    }
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::corrupt(error).context("a stored source")
}

/// What a Read emits or, given its parent's columns, a ForEach.
pub fn chunk_columns(parent: Option<&[Column]>) -> Vec<Column> {
    let mut columns = vec![
        Column::hidden("_data", Type::Bytea),
        Column::hidden("_context", Type::Bytea),
        Column::hidden("_pos", Type::Int8),
    ];
    match parent {
        Some(parent) => {
            columns.push(Column::hidden("_parent", Type::Bytea));
            columns.extend_from_slice(parent);
        }
        None => columns.push(Column::hidden("_read", Type::Int8)),
    }
    columns
}
