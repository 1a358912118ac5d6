//! A source as plans store it, and the connector that it stands for.

use std::{path::PathBuf, sync::Arc};

use noetl_connect::{DecodeOptions, Decoder, Environment, Source, Variables};
use noetl_core::{Error, Result};
use noetl_playbook::{ColumnSpec, Row, SourceStep, SourceTool};
use noetl_proto::{Column, Node, Step, node::Op};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Host, cursor::first_cursor};

/// The `source_json` of a Read or ForEach. Each execution writes it afresh.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceConfig {
    pub name: String,
    pub step: SourceStep,
    pub base_dir: PathBuf,
    pub workload: Value,
    pub execution: u64,
    pub follow: bool,
    /// The type of the `incremental` column.
    pub cursor_type: Option<String>,
    /// Absent if the playbook declares all that is needed.
    pub discovered: Option<Discovered>,
}

/// What a source says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Discovered {
    pub columns: Vec<ColumnSpec>,
    /// The primary key of a captured table.
    pub key: Vec<String>,
    /// Its deletes carry every column, and not only that key.
    pub whole_rows: bool,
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
        step.nodes.iter().find_map(|node| Self::of(node).transpose()).transpose()
    }

    pub(crate) fn parse(json: &str) -> Result<Self> {
        from_plan(json)
    }

    fn environment(&self, host: &Host, node: u64) -> Environment {
        Environment {
            settings: host.settings.clone(),
            base_dir: self.base_dir.clone(),
            any_file: host.any_file,
            workload: self.workload.clone(),
            step: self.name.clone(),
            identity: format!("{}-{node}", host.cluster_id),
        }
    }

    pub fn source(&self, host: &Host, node: u64) -> Result<Arc<dyn Source>> {
        let environment = self.environment(host, node);
        match &self.step.tool {
            SourceTool::Postgres(tool) => noetl_postgres::source(tool, &environment),
            tool => noetl_connect::source(tool, &environment),
        }
    }

    /// Asks the source about itself. `row` is a sample parent, for a source under `for_each`.
    pub async fn discover(&self, host: &Host, row: Option<Row>) -> Result<Discovered> {
        let (columns, key, whole_rows) = match &self.step.tool {
            SourceTool::Postgres(tool) if tool.cdc => {
                let table =
                    noetl_postgres::describe_capture(tool, &self.environment(host, 0)).await?;
                (table.columns, table.key, table.whole_rows)
            }
            _ => {
                let variables = Variables { row, cursor: first_cursor(self)? };
                (self.source(host, 0)?.discover(&variables).await?, Vec::new(), false)
            }
        };
        let spec = |column: Column| ColumnSpec { name: column.name, r#type: column.r#type };
        Ok(Discovered { columns: columns.into_iter().map(spec).collect(), key, whole_rows })
    }
}

pub(crate) fn from_plan<T: for<'a> Deserialize<'a>>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::corrupt(error).context("a stored source"))
}

pub(crate) fn decoder(
    tool: &SourceTool,
    columns: &[Column],
    options: DecodeOptions,
) -> Result<Box<dyn Decoder>> {
    match tool {
        SourceTool::Postgres(tool) => noetl_postgres::decoder(tool, columns, options),
        tool => noetl_connect::decoder(tool, columns, options),
    }
}
