//! `noetl serve`: the three roles in one process, on the usual ports.

use clap::Args;
use noetl_core::{Result, Settings};
use noetl_meta::MetaOptions;
use noetl_net::{Security, shutdown_signal};
use noetl_worker::WorkerOptions;

use crate::{
    engine::{Roles, local_worker, reachable},
    output::say,
};

#[derive(Args)]
pub(crate) struct ServeCommand {
    /// Meta's gRPC address, which `--server` takes
    #[arg(long, env = "NOETL_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:5690")]
    listen: String,
    /// The HTTP API, the console, health checks and metrics
    #[arg(long, env = "NOETL_HTTP_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:8082")]
    http_listen: String,
    /// The Postgres protocol
    #[arg(long, env = "NOETL_PG_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:4566")]
    pg_listen: String,
    /// The worker's gRPC address [default: port 5688 with --advertise, else a free loopback port]
    #[arg(long, env = "NOETL_WORKER_LISTEN", value_name = "ADDR")]
    worker_listen: Option<String>,
    /// Where `noetl --server` on other machines reaches the worker, as HOST:5688
    #[arg(long, env = "NOETL_ADVERTISE", value_name = "ADDR")]
    advertise: Option<String>,
}

pub(crate) async fn run(command: ServeCommand, settings: Settings) -> Result<()> {
    let ServeCommand { listen, http_listen, pg_listen, worker_listen, advertise } = command;
    let security = Security::from_settings(&settings)?;
    let scheme = if security.server_tls().is_some() { "https" } else { "http" };
    let host = listen.rsplit_once(':').map_or(listen.as_str(), |(host, _)| host);
    let worker = WorkerOptions {
        listen: worker_listen.unwrap_or(match advertise {
            Some(_) => format!("{host}:5688"),
            None => "127.0.0.1:0".to_owned(),
        }),
        advertise,
        http_listen: Some(http_listen),
        pg_listen: Some(pg_listen),
        any_file: false,
        ..local_worker(&settings, &security)
    };
    let stop = shutdown_signal();
    let meta = MetaOptions { listen, ..MetaOptions::local(settings, security) };
    let roles = Roles::start(meta, Some(worker)).await?;

    say(format_args!(
        "NoETL is serving\n  playbooks  --server {}",
        reachable(roles.meta.address())
    ));
    if let Some(address) = roles.worker.as_ref().and_then(|worker| worker.pg_address()) {
        say(format_args!("  SQL        psql postgresql://{}", reachable(address)));
    }
    if let Some(address) = roles.worker.as_ref().and_then(|worker| worker.http_address()) {
        say(format_args!("  console    {scheme}://{}", reachable(address)));
    }
    let outcome = tokio::select! {
        () = stop => Ok(()),
        error = roles.failed() => Err(error),
    };
    tokio::select! {
        stopped = roles.stop(outcome.is_ok()) => outcome.and(stopped),
        () = shutdown_signal() => outcome,
    }
}
