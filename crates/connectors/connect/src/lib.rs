//! The contract between the engine and its connectors, and the file, bucket and HTTP connectors.
//! The `postgres` and `duckdb` tools are in crates of their own.

mod bucket;
mod changes;
mod contract;
mod environment;
mod file;
pub mod guard;
mod http;
mod inputs;
mod resume;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use noetl_core::{CloudTier, Error, Result};
use noetl_playbook::{BucketSource, PlainTool, SinkTool, SourceTool};
use noetl_proto::Column;

pub use contract::*;
pub use environment::{Environment, Variables, row_to_json};
pub use noetl_format::{Chunk, DecodeOptions, Decoded, Decoder};
pub use noetl_playbook::{Delivery, Mode};

use inputs::InputSource;

fn elsewhere() -> Error {
    Error::internal("this tool is not a file, bucket or HTTP tool")
}

/// It does no I/O. Its reads share its connections and its `rate`.
pub fn source(tool: &SourceTool, environment: &Environment) -> Result<Arc<dyn Source>> {
    Ok(match tool {
        SourceTool::File(tool) => Arc::new(InputSource {
            listing: file::Files {
                path: tool.path.clone(),
                environment: environment.clone().into(),
            },
            reading: tool.reading.clone(),
        }),
        SourceTool::S3(tool) => bucket_source(CloudTier::S3, tool, environment),
        SourceTool::Gcs(tool) => bucket_source(CloudTier::Gcs, tool, environment),
        SourceTool::Http(tool) => Arc::new(http::Api::new(tool, environment)),
        SourceTool::Postgres(_) => return Err(elsewhere()),
    })
}

fn bucket_source(
    cloud: CloudTier,
    tool: &BucketSource,
    environment: &Environment,
) -> Arc<dyn Source> {
    let objects = bucket::Objects::new(cloud, tool, environment);
    if tool.reading.format.is_none() {
        return Arc::new(bucket::Names(objects));
    }
    Arc::new(InputSource { listing: bucket::Contents(objects), reading: tool.reading.clone() })
}

/// A decoder of the tool's chunks, which parses only these columns.
pub fn decoder(
    tool: &SourceTool,
    columns: &[Column],
    options: DecodeOptions,
) -> Result<Box<dyn Decoder>> {
    match tool {
        SourceTool::Postgres(_) => Err(elsewhere()),
        _ => noetl_format::decoder(columns, options),
    }
}

pub fn sink(tool: &SinkTool, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
    let bucket = |cloud, tool| bucket::BucketTarget::new(cloud, tool, &setup, environment);
    Ok(match tool {
        SinkTool::S3(tool) => Box::new(bucket(CloudTier::S3, tool)?),
        SinkTool::Gcs(tool) => Box::new(bucket(CloudTier::Gcs, tool)?),
        SinkTool::File(tool) => Box::new(file::FileTarget::new(tool, setup, environment)?),
        SinkTool::Http(tool) => Box::new(http::HttpTarget::new(tool, setup.mode, environment)),
        SinkTool::Postgres(_) | SinkTool::Blackhole => return Err(elsewhere()),
    })
}

pub async fn run_plain(tool: &PlainTool, environment: &Environment) -> Result<serde_json::Value> {
    match tool {
        PlainTool::Http(request) => http::call(request, environment).await,
        PlainTool::Postgres(_) | PlainTool::Duckdb(_) => Err(elsewhere()),
    }
}
