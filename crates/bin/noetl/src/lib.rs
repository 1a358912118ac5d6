//! The command line. It works on a data directory, with the three roles in this process, or on a
//! cluster with `--server`. Both go through the same gRPC services.
//!
//! Data goes to stdout, and everything else to stderr.

mod arguments;
mod control;
mod diff;
mod doctor;
mod drop;
mod engine;
mod errors;
mod execution;
mod init;
mod mirror;
mod output;
mod playbook;
mod print;
mod progress;
mod refresh;
mod rows;
mod run;
mod schedule;
mod serve;
mod sql;
mod status;
mod store;
mod test;
mod watch;

use noetl_core::{Error, ErrorKind, Result};
use noetl_net::init_telemetry;

use crate::{
    arguments::{Arguments, Command},
    engine::{Needs, Target},
    output::{data, say},
};

/// Planning deeply nested SQL takes more than a thread's usual stack.
const STACK_BYTES: usize = 8 << 20;

/// How a command that met no error ended.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Done,
    Interrupted,
}

/// Runs the command, and returns the exit code.
pub fn main() -> u8 {
    let arguments = Arguments::read();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build();
    let outcome = runtime.map_err(Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(arguments));
        // A blocked read of a source must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(Ending::Done) => 0,
        Ok(Ending::Interrupted) => 130,
        Err(error) => {
            say(format_args!("error: {error}"));
            if error.kind() == ErrorKind::Invalid { 2 } else { 1 }
        }
    }
}

async fn dispatch(arguments: Arguments) -> Result<Ending> {
    let Arguments { command, server, settings } = arguments;
    let level = if matches!(command, Command::Serve(_)) { "info" } else { "warn" };
    let _telemetry = init_telemetry(&settings, "noetl", level);
    let target = Target { settings, server };
    match command {
        Command::Run(command) => return run::run(command, &target).await,
        Command::Resume { id } => return control::resume(id, &target).await,
        Command::Refresh { table } => return refresh::run(&table, &target).await,
        Command::Diff(command) => diff::run(command, &target).await?,
        Command::Validate(playbook) => playbook.validate(&target.settings).await?,
        Command::Explain(playbook) => playbook.explain(&target.settings).await?,
        Command::Test(command) => test::run(command, &target.settings).await?,
        Command::Sql(command) => sql::run(command, &target).await?,
        Command::Watch(command) => watch::run(command, &target).await?,
        Command::Status(command) => status::run(command, &target).await?,
        Command::Errors(command) => return errors::run(command, &target).await,
        Command::Pause { id } => control::pause(id, &target).await?,
        Command::Cancel { id } => control::cancel(id, &target).await?,
        Command::Drop(command) => drop::run(command, &target).await?,
        Command::Serve(command) => serve::run(command, target.settings).await?,
        Command::Store(command) => {
            target
                .with(Needs::Worker, async |e| store::run(command, e.worker().await?).await)
                .await?;
        }
        Command::Init { folder, mirror } => init::run(&folder, &mirror, &target.settings).await?,
        Command::Schema => {
            data(format_args!("{:#}", noetl_playbook::json_schema(&noetl_connectors::builtin())))?
        }
        Command::Completions { shell } => data(Arguments::completions(shell).trim_end())?,
        Command::Doctor { playbook: None, .. } => doctor::run(&target).await?,
        Command::Doctor { playbook: Some(playbook), set } => {
            doctor::check_playbook(&playbook::PlaybookFile { playbook, set }, &target.settings)
                .await?;
        }
    }
    Ok(Ending::Done)
}
