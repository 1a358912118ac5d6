//! `noetl-worker`.

use clap::Parser;
use noetl_core::{Result, Settings};
use noetl_net::Security;
use noetl_worker::{Worker, WorkerOptions};

#[global_allocator]
static ALLOCATOR: noetl_worker::Allocator = noetl_worker::Allocator;

/// Runs pipelines, and serves SQL and results
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Meta's gRPC addresses
    #[arg(long, env = "NOETL_META", value_delimiter = ',', default_value = "127.0.0.1:5690")]
    meta: Vec<String>,
    /// The gRPC address
    #[arg(long, env = "NOETL_LISTEN", default_value = "127.0.0.1:5688")]
    listen: String,
    /// Where other processes reach this one [default: the gRPC address]
    #[arg(long, env = "NOETL_ADVERTISE")]
    advertise: Option<String>,
    /// The HTTP address
    #[arg(long, env = "NOETL_HTTP_LISTEN", default_value = "127.0.0.1:8082")]
    http_listen: String,
    /// The Postgres protocol's address
    #[arg(long, env = "NOETL_PG_LISTEN", default_value = "127.0.0.1:4566")]
    pg_listen: String,
    /// A name that stays the same over restarts [default: the advertised address]
    #[arg(long, env = "NOETL_WORKER_NAME")]
    name: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

#[tokio::main]
async fn main() {
    let arguments = Arguments::parse();
    let telemetry = noetl_net::init_telemetry(&arguments.settings, "worker", "info");
    let outcome = run(arguments).await.inspect_err(|error| eprintln!("error: {error}"));
    drop(telemetry);
    noetl_worker::exit(outcome.is_err().into())
}

async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { meta, listen, advertise, http_listen, pg_listen, name, settings } = arguments;
    let mut stop = std::pin::pin!(noetl_net::shutdown_signal());
    let options = WorkerOptions {
        security: Security::from_settings(&settings)?,
        settings,
        meta,
        name: name.unwrap_or_default(),
        listen,
        advertise,
        http_listen: Some(http_listen),
        pg_listen: Some(pg_listen),
        any_file: false,
        waits_for_store: true,
        connectors: noetl_connectors::builtin().into(),
    };
    let worker = tokio::select! {
        started = Worker::start(options) => started?,
        () = &mut stop => return Ok(()),
    };
    tracing::info!(address = worker.address(), "the worker is ready");
    let outcome = tokio::select! {
        () = stop => Ok(()),
        error = worker.failed() => Err(error),
    };
    let stopped = worker.shutdown(outcome.is_ok()).await;
    outcome.and(stopped)
}
