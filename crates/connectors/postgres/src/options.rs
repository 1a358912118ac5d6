//! The options of a `postgres` tool, and what it can do with them.

use std::sync::Arc;

use noetl_connect::{
    DecodeOptions, Decoder, DefaultMode, Environment, Mode, Sink, SinkCapabilities, SinkConnector,
    SinkSetup, Source, SourceCapabilities, SourceConnector,
};
use noetl_core::{Error, Result};
use noetl_database::rows::RowDecoder;
use noetl_options::{Options, Report};
use noetl_pb::Column;
use serde::{Deserialize, Serialize};

use crate::{
    capture::Capture, names::TableName, query::QuerySource, sink::TableSink, wire::Target,
};

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct Server {
    /// The name of a credential; else `postgres`.
    #[option(shape = Template, retune)]
    #[serde(default = "default_auth")]
    pub auth: String,
}

fn default_auth() -> String {
    "postgres".to_owned()
}

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct PostgresSource {
    #[serde(flatten)]
    pub server: Server,
    /// A SELECT, run read-only.
    #[option(shape = Template)]
    query: Option<String>,
    /// The table to capture.
    #[option(shape = Template)]
    pub table: Option<String>,
    /// Follows the table by logical replication.
    #[serde(default)]
    cdc: bool,
    /// A publication that a DBA has made; else NoETL makes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publication: Option<String>,
    /// A replication slot that a DBA has made; else NoETL makes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<String>,
}

impl SourceConnector for PostgresSource {
    fn capabilities(&self) -> SourceCapabilities {
        noetl_database::capabilities(self.cdc)
    }

    fn check(&self, report: &mut Report<'_>) {
        noetl_database::check_query_or_table("postgres", self.cdc, report);
        for key in ["publication", "slot"] {
            if report.has(key) && !self.cdc {
                report.error(key, format!("`{key}` applies only with `cdc: true`"), "remove it");
            }
        }
    }

    fn reader_keys(&self) -> &'static [&'static str] {
        &["slot"]
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        Target::of(&self.server.auth, environment).map(|target| Some(target.database()))
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        let auth = &self.server.auth;
        match (self.cdc, &self.table, &self.query) {
            (true, Some(_), _) => Ok(Arc::new(Capture::new(self, environment))),
            (false, _, Some(query)) => Ok(Arc::new(QuerySource::new(auth, query, environment))),
            _ => Err(Error::invalid(noetl_database::query_or_table("postgres"))),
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
            no_key: true,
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

    fn transaction(&self, environment: &Environment) -> Result<Option<String>> {
        let target = Target::of(&self.server.auth, environment)?;
        Ok(Some(format!("{} as {}", target.database(), target.session())))
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        let scope = environment.workload_scope();
        let table = TableName::parse(&scope.text(&self.table)?)?;
        let pop = self.pop.as_ref().map(|pop| scope.sql(pop)).transpose()?;
        let session = environment.shared.get();
        let (auth, environment) = (self.server.auth.clone(), environment.clone());
        let target = Box::new(move || Target::of(&auth, &environment));
        Ok(Box::new(TableSink::new(target, table, setup, pop, false).sharing(session)))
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
