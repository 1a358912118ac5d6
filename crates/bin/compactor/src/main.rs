//! The `noetl-compactor` process.

use std::process::ExitCode;

use clap::Parser;
use noetl_compactor::{Compactor, CompactorOptions};
use noetl_core::{ErrorKind, Result, Settings};
use noetl_net::{Security, init_telemetry, shutdown_signal};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Merges a NoETL cluster's state, and deletes what is no longer needed
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Meta's gRPC addresses
    #[arg(long, env = "NOETL_META", value_delimiter = ',', default_value = "127.0.0.1:5690")]
    meta: Vec<String>,
    /// Where to answer /healthz, /readyz and /metrics
    #[arg(long, env = "NOETL_HTTP_LISTEN", default_value = "127.0.0.1:8082")]
    http_listen: String,
    #[command(flatten)]
    settings: Settings,
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let _telemetry = init_telemetry(&arguments.settings, "compactor", "info");
    match serve(arguments).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(if error.kind() == ErrorKind::Invalid { 2 } else { 1 })
        }
    }
}

async fn serve(Arguments { meta, http_listen, settings }: Arguments) -> Result<()> {
    let stop = shutdown_signal();
    let security = Security::from_settings(&settings)?;
    let options = CompactorOptions { settings, security, meta, http_listen: Some(http_listen) };
    let compactor = Compactor::start(options).await?;
    let outcome = tokio::select! {
        () = stop => Ok(()),
        error = compactor.failed() => Err(error),
    };
    compactor.shutdown().await;
    outcome
}
