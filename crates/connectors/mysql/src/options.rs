//! The options of a `mysql` tool, and what it can do with them.

use std::sync::Arc;

use noetl_connect::{
    DecodeOptions, Decoder, Environment, Source, SourceCapabilities, SourceConnector,
};
use noetl_core::{Error, Result};
use noetl_database::rows::RowDecoder;
use noetl_options::{Options, Report};
use noetl_pb::Column;
use serde::{Deserialize, Serialize};

use crate::{capture::Capture, query::QuerySource, server::Server};

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct MysqlSource {
    /// The name of a credential; else `mysql`.
    #[option(shape = Template, retune)]
    #[serde(default = "default_auth")]
    pub auth: String,
    /// A SELECT, run read-only.
    #[option(shape = Template)]
    query: Option<String>,
    /// The table to capture.
    #[option(shape = Template)]
    pub table: Option<String>,
    /// Follows the table in the binary log.
    #[serde(default)]
    cdc: bool,
}

fn default_auth() -> String {
    "mysql".to_owned()
}

impl SourceConnector for MysqlSource {
    fn capabilities(&self) -> SourceCapabilities {
        noetl_database::capabilities(self.cdc)
    }

    fn check(&self, report: &mut Report<'_>) {
        noetl_database::check_query_or_table("mysql", self.cdc, report);
    }

    fn server(&self, environment: &Environment) -> Result<Option<String>> {
        Server::of(&self.auth, environment).map(|server| Some(server.to_string()))
    }

    fn source(&self, environment: &Environment) -> Result<Arc<dyn Source>> {
        match (self.cdc, &self.table, &self.query) {
            (true, Some(_), _) => Ok(Arc::new(Capture::new(self, environment))),
            (false, _, Some(query)) => {
                Ok(Arc::new(QuerySource::new(&self.auth, query, environment)))
            }
            _ => Err(Error::invalid(noetl_database::query_or_table("mysql"))),
        }
    }

    fn decoder(&self, columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(RowDecoder::new(columns, options, self.cdc)?))
    }
}
