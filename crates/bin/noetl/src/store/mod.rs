//! `noetl store …`: the result store, through a worker's `Results` service.

mod migrate;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, Subcommand};
use futures::{StreamExt, stream};
use noetl_core::{Context, Error, MB, Result};
use noetl_net::Channel;
use noetl_pb::{
    CollectResultsRequest, ListResultsRequest, PutManifestRequest, PutResultRequest,
    ResultEnvelope, ResultOptions, ResultRequest, ResultStatsRequest,
    results_client::ResultsClient,
};
use noetl_store::{Envelope, Tier};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::ReaderStream;

use crate::output::{self, data, reader_left};

const MAX_ENVELOPE_BYTES: u64 = 16 * MB;

type Results = ResultsClient<Channel>;

#[derive(Args, Debug)]
pub(crate) struct StoreCommand {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand, Debug)]
enum Action {
    /// Store a file, and print its envelope
    Put {
        /// The file, or `-` for standard input
        file: PathBuf,
        #[command(flatten)]
        placement: Placement,
    },
    /// Print a result's bytes
    Get {
        /// A noetl:// URI, or a file that holds an envelope
        #[arg(value_name = "REF")]
        reference: String,
    },
    /// List results, one envelope a line
    Ls {
        /// Only those of this execution
        #[arg(long, value_name = "ID")]
        execution: Option<String>,
    },
    /// Delete a result
    Rm {
        /// A noetl:// URI, or a file that holds an envelope
        #[arg(value_name = "REF")]
        reference: String,
    },
    /// Store a list of results under one ref, and print its envelope
    Manifest {
        /// The noetl:// URIs of the parts, in order
        #[arg(value_name = "REF")]
        parts: Vec<String>,
        /// How `get` combines the parts
        #[arg(long, default_value = "append")]
        #[arg(value_parser = ["append", "concat", "merge", "replace", "bytes"])]
        strategy: String,
        #[command(flatten)]
        placement: Placement,
    },
    /// Delete expired results, and objects that no result refers to
    Gc,
    /// Print the tiers' usage and the disk cache's figures
    Stats,
    /// Copy nats_object:// artifacts to the cloud tier, and rewrite the references to them
    Migrate {
        /// Say what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Files whose references to rewrite, besides those in the Postgres control tables
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

#[derive(Args, Debug)]
struct Placement {
    /// The execution that it belongs to
    #[arg(long, value_name = "ID", default_value = "0")]
    execution: String,
    /// Its name [default: the file's name]
    #[arg(long)]
    name: Option<String>,
    /// How long it lives: step, execution, workflow or forever
    #[arg(long, default_value = "execution")]
    scope: String,
    /// memory, kv, disk, s3, gcs, db, duckdb or eventlog [default: by size and scope]
    #[arg(long)]
    tier: Option<String>,
    /// `query` puts it in Postgres, where SQL can read it
    #[arg(long, value_parser = ["query"])]
    access_pattern: Option<String>,
    /// Expire it after this long, such as 30s, 1h or 7d
    #[arg(long)]
    ttl: Option<String>,
    /// Its media type [default: application/json if it is JSON]
    #[arg(long)]
    content_type: Option<String>,
    /// Acknowledge it only once it is in the cloud tier
    #[arg(long)]
    durable: bool,
}

impl Placement {
    fn options(self, default_name: &str, bytes: Option<u64>) -> Result<ResultOptions> {
        let name = self.name.unwrap_or_else(|| default_name.to_owned());
        let tier = self.tier.map(|tier| Tier::parse(&tier, &name)).transpose()?;
        let ttl = self.ttl.as_deref().map(noetl_store::parse_ttl).transpose()?.flatten();
        Ok(ResultOptions {
            execution: self.execution,
            name,
            scope: self.scope,
            tier: tier.map_or("", Tier::name).to_owned(),
            access_pattern: self.access_pattern.unwrap_or_default(),
            ttl_millis: ttl.unwrap_or(Duration::ZERO).as_millis().try_into().unwrap_or(u64::MAX),
            durable: self.durable,
            content_type: self.content_type.unwrap_or_default(),
            step: String::new(),
            bytes,
        })
    }
}

pub(crate) async fn run(command: StoreCommand, worker: Channel) -> Result<()> {
    let mut results = ResultsClient::new(worker);
    match command.action {
        Action::Put { file, placement } => {
            let envelope = put(&mut results, &file, placement).await?;
            data(envelope.json)
        }
        Action::Manifest { parts, strategy, placement } => {
            let options = Some(placement.options("manifest", None)?);
            let envelope = results.put_manifest(PutManifestRequest { options, parts, strategy });
            let envelope = envelope.await?.into_inner();
            data(envelope.json)
        }
        Action::Get { reference } => get(&mut results, request(&reference).await?).await,
        Action::Ls { execution } => {
            let request = ListResultsRequest { execution: execution.unwrap_or_default() };
            let mut envelopes = results.list(request).await?.into_inner();
            while !reader_left()
                && let Some(envelope) = envelopes.message().await?
            {
                data(envelope.json)?;
            }
            Ok(())
        }
        Action::Rm { reference } => match results.delete(request(&reference).await?).await? {
            deleted if deleted.get_ref().count > 0 => Ok(()),
            _ => Err(Error::not_found(format!("{reference}: no such result"))),
        },
        Action::Gc => {
            let found = results.collect(CollectResultsRequest {}).await?.into_inner();
            data(json!({
                "expired_results": found.expired_results,
                "orphaned_objects": found.orphaned_objects,
            }))
        }
        Action::Stats => {
            let stats = results.stats(ResultStatsRequest {}).await?.into_inner();
            data(format_args!("{:#}", noetl_store::stats_json(&stats)))
        }
        Action::Migrate { dry_run, files } => migrate::run(&mut results, &files, dry_run).await,
    }
}

async fn put(results: &mut Results, path: &Path, placement: Placement) -> Result<ResultEnvelope> {
    let (input, name, bytes): (Box<dyn AsyncRead + Send + Unpin>, _, _) = if path == Path::new("-")
    {
        (Box::new(tokio::io::stdin()), "stdin".into(), None)
    } else {
        let file = tokio::fs::File::open(path).await.context(path.display())?;
        // A pipe, or a file in /proc, has no size to tell.
        let bytes = Some(file.metadata().await?).filter(|m| m.is_file() && m.len() > 0);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        (Box::new(file), name, bytes.map(|metadata| metadata.len()))
    };
    let first =
        PutResultRequest { options: Some(placement.options(&name, bytes)?), ..Default::default() };
    let (failed, mut failures) = tokio::sync::mpsc::channel(1);
    let rest = ReaderStream::with_capacity(input, MB as usize).then(move |read| {
        let failed = failed.clone();
        async move {
            match read {
                Ok(data) => PutResultRequest { options: None, data },
                // Ending the stream would store what was read so far, so it is left hanging.
                Err(error) => {
                    let _ = failed.send(error).await;
                    std::future::pending().await
                }
            }
        }
    });
    tokio::select! {
        stored = results.put(stream::iter([first]).chain(rest)) => Ok(stored?.into_inner()),
        Some(error) = failures.recv() => Err(error).context(path.display()),
    }
}

async fn get(results: &mut Results, request: ResultRequest) -> Result<()> {
    let mut chunks = results.get(request).await?.into_inner();
    while !reader_left()
        && let Some(chunk) = chunks.message().await?
    {
        output::write(&chunk.data)?;
    }
    Ok(())
}

async fn request(reference: &str) -> Result<ResultRequest> {
    if reference.contains("://") {
        return Ok(ResultRequest { r#ref: reference.to_owned() });
    }
    let mut text = String::new();
    let file = tokio::fs::File::open(reference).await.context(reference)?;
    file.take(MAX_ENVELOPE_BYTES).read_to_string(&mut text).await.context(reference)?;
    // Read here as well as by the worker, so that this user sees any deprecation warning.
    if let Ok(json) = serde_json::from_str(&text) {
        let _ = Envelope::from_json(json);
    }
    Ok(ResultRequest { r#ref: text })
}
