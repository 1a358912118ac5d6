//! The options of a `postgres` tool, and what it can do with them.

use std::sync::Arc;

use noetl_connect::{
    DecodeOptions, Decoder, DefaultMode, Discovery, Envelope, Environment, Mode, Replay, Sink,
    SinkCapabilities, SinkConnector, SinkSetup, Source, SourceCapabilities, SourceConnector,
};
use noetl_core::{Error, Result};
use noetl_options::{Options, Report};
use noetl_proto::Column;
use serde::{Deserialize, Serialize};

use crate::{
    capture::Capture, names::TableName, query::QuerySource, rows::RowDecoder, sink::TableSink,
    wire::Target,
};

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct Server {
    /// The name of a credential; else `postgres`.
    #[option(shape = Template, retune)]
    #[serde(default = "default_auth")]
    pub auth: String,
}

fn default_auth() -> String {
    "postgres".to_owned()
}

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct PostgresSource {
    #[serde(flatten)]
    server: Server,
    /// A SELECT, run read-only.
    #[option(shape = Template)]
    query: Option<String>,
    /// The table to capture.
    #[option(shape = Template)]
    table: Option<String>,
    /// Follows the table by logical replication.
    #[serde(default)]
    cdc: bool,
}

const QUERY_OR_TABLE: &str = "a postgres source has either `query`, or `table` with `cdc: true`";

impl SourceConnector for PostgresSource {
    fn capabilities(&self) -> SourceCapabilities {
        let common = SourceCapabilities { discovery: Discovery::Exact, ..Default::default() };
        match self.cdc {
            true => SourceCapabilities {
                endless: true,
                resumable: true,
                envelope: Envelope::Changes,
                replay: Replay::Unsupported,
                ..common
            },
            false => SourceCapabilities { replay: Replay::Recorded, ..common },
        }
    }

    fn check(&self, report: &mut Report<'_>) {
        if report.has("query") == self.cdc || report.has("table") != self.cdc {
            let hint = "to read a table once, write `query: SELECT * FROM …`";
            report.error("tool", QUERY_OR_TABLE, hint);
        }
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        Target::of(&self.server.auth, environment).map(|target| Some(target.database()))
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let auth = &self.server.auth;
        match (self.cdc, &self.table, &self.query) {
            (true, Some(table), _) => Ok(Arc::new(Capture::new(auth, table, environment))),
            (false, _, Some(query)) => Ok(Arc::new(QuerySource::new(auth, query, environment))),
            _ => Err(Error::invalid(QUERY_OR_TABLE)),
        }
    }

    fn decoder(&self, columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(RowDecoder::new(columns, options, self.cdc)?))
    }
}

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct PostgresSink {
    #[serde(flatten)]
    server: Server,
    /// The target, which is created if it is missing.
    #[option(shape = Template)]
    table: String,
    /// SQL to run for each row of the draining source, with :column bound.
    #[option(shape = Template)]
    pop: Option<String>,
}

impl SinkConnector for PostgresSink {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            exactly_once: Mode::ALL,
            default_mode: DefaultMode::UpsertByKey,
            empty_key: true,
            pops: self.pop.is_some(),
            ..Default::default()
        }
    }

    fn target_template(&self) -> Option<&str> {
        Some(&self.table)
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["auth", "table"]
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        Target::of(&self.server.auth, environment).map(|target| Some(target.database()))
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        let scope = environment.workload_scope();
        let table = TableName::parse(&scope.text(&self.table)?)?;
        let pop = self.pop.as_ref().map(|pop| scope.sql(pop)).transpose()?;
        let (auth, environment) = (self.server.auth.clone(), environment.clone());
        let target = Box::new(move || Target::of(&auth, &environment));
        Ok(Box::new(TableSink::new(target, table, setup, pop, false)))
    }
}

#[derive(Options, Serialize, Deserialize)]
pub(crate) struct PostgresCommand {
    #[serde(flatten)]
    pub server: Server,
    /// The SQL to run.
    #[option(shape = Template)]
    pub command: String,
}
