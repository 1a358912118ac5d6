//! `noetl-meta`: one member of meta, and its backups.

use std::{collections::BTreeMap, process::ExitCode};

use clap::{Parser, Subcommand};
use noetl_core::{ErrorKind, Result, Settings};
use noetl_meta::{Meta, MetaOptions, backup};
use noetl_meta_client::Client;
use noetl_net::{Security, init_telemetry, shutdown_signal};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// NoETL's catalog and barrier coordinator. Run one, or three that name each other
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  noetl-meta --data-dir /var/lib/noetl
  noetl-meta --id 2 --listen 0.0.0.0:5690 --peers 1=a:5690,2=b:5690,3=c:5690
  noetl-meta backup --server a:5690 --name nightly"
)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// This member's number, or a name that ends in `-NUMBER`, as a StatefulSet's pods do
    #[arg(long, env = "NOETL_META_ID", default_value = "1", value_parser = parse_id, global = true)]
    id: u16,
    /// The gRPC address
    #[arg(long, env = "NOETL_LISTEN", default_value = "127.0.0.1:5690")]
    listen: String,
    /// Every member, with this one: `1=ADDR,2=ADDR,3=ADDR`
    #[arg(long, env = "NOETL_PEERS", value_parser = parse_peers)]
    peers: Option<BTreeMap<u16, String>>,
    /// The address for health checks and metrics
    #[arg(long, env = "NOETL_HTTP_LISTEN", default_value = "127.0.0.1:5691")]
    http_listen: String,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Command {
    /// Copy a running cluster's catalog and state to `backups/NAME` in its object store
    Backup {
        /// Meta's gRPC addresses
        #[arg(long, env = "NOETL_SERVER", value_delimiter = ',', default_value = "127.0.0.1:5690")]
        server: Vec<String>,
        /// The backup's name [default: the time]
        #[arg(long)]
        name: Option<String>,
    },
    /// Fill an empty data directory from a backup, while the whole cluster is stopped
    Restore {
        /// The backup's name [default: the newest]
        #[arg(long)]
        name: Option<String>,
    },
}

fn parse_id(text: &str) -> Result<u16, String> {
    let number = text.rsplit('-').next().unwrap_or(text);
    number.trim().parse().map_err(|_| format!("`{text}` does not end in a number below 65,536"))
}

fn parse_peers(text: &str) -> Result<BTreeMap<u16, String>, String> {
    let mut peers = BTreeMap::new();
    for peer in text.split(',').filter(|peer| !peer.trim().is_empty()) {
        let (id, address) = peer.split_once('=').ok_or(format!("`{peer}` is not ID=HOST:PORT"))?;
        let address = address.trim().to_owned();
        if peers.values().any(|known| *known == address)
            || peers.insert(parse_id(id)?, address).is_some()
        {
            return Err(format!("`{peer}` repeats an id or an address"));
        }
    }
    Ok(peers)
}

async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { command, id, listen, peers, http_listen, settings } = arguments;
    let security = Security::from_settings(&settings)?;
    let summary = match command {
        Some(Command::Backup { server, name }) => {
            backup::create(&settings, &Client::new(&server, security), name.as_deref()).await?
        }
        Some(Command::Restore { name }) => backup::restore(&settings, id, name.as_deref()).await?,
        None => {
            let (peers, http_listen) = (peers.unwrap_or_default(), Some(http_listen));
            let standby = false;
            return serve(MetaOptions {
                settings,
                security,
                id,
                listen,
                peers,
                http_listen,
                standby,
            })
            .await;
        }
    };
    let backup::Summary { name, pipelines, objects, bytes } = summary;
    println!("{name}: {pipelines} pipelines, {objects} objects, {bytes} bytes");
    Ok(())
}

async fn serve(options: MetaOptions) -> Result<()> {
    let stop = shutdown_signal();
    let meta = Meta::start(options).await?;
    tracing::info!(address = %meta.address(), "meta is listening");
    let outcome = tokio::select! {
        () = stop => Ok(()),
        error = meta.failed() => Err(error),
    };
    meta.shutdown().await;
    outcome
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let _telemetry = init_telemetry(&arguments.settings, "meta", "info");
    let Err(error) = run(arguments).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::from(if error.kind() == ErrorKind::Invalid { 2 } else { 1 })
}
