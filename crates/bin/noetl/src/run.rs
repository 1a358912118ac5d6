//! `noetl run`: submits a playbook and follows its execution to the end.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::Args;
use noetl_core::{Context, Error, Result};
use noetl_pb::{
    Execution, ExecutionRequest, ExecutionStatus, ListExecutionsRequest, SubmitRequest,
};

use crate::{
    Ending,
    engine::{Engine, Needs, Target},
    execution::{Watcher, conclude, status_word, summary, until_live},
    output::{data, say},
    playbook::{PlaybookFile, parse},
    print,
    rows::Format,
    schedule,
};

#[derive(Args)]
pub(crate) struct RunCommand {
    #[command(flatten)]
    file: PlaybookFile,
    /// Print a table or view when the run ends [default: the first rows of the last view]
    #[arg(long, value_name = "STEP")]
    print: Vec<String>,
    /// How to print rows
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Write the execution's status and row counts to a JSON file
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Build every table and view again from nothing
    #[arg(long)]
    fresh: bool,
    /// Compute the views again from the last execution's recorded reads, beside the live ones
    #[arg(long, conflicts_with = "follow")]
    replay: bool,
    /// Keep streams, CDC and polled sources going
    #[arg(long)]
    follow: bool,
    /// Print the execution's id, and leave it running on the server; an edit is first made live
    #[arg(long, conflicts_with_all = ["print", "summary"])]
    detach: bool,
    /// Cancel an unfinished execution of another text or workload, instead of finishing it first
    #[arg(long)]
    replace: bool,
    /// Where relative paths start on the workers; '' is NOETL_FILE_ROOT [default: the playbook's folder]
    #[arg(long, value_name = "DIR")]
    base_dir: Option<String>,
    /// Where webhooks are taken under --follow, when there is no server
    #[arg(
        long,
        env = "NOETL_HTTP_LISTEN",
        default_value = "127.0.0.1:8082",
        value_name = "HOST:PORT"
    )]
    http_listen: String,
    /// Show no progress and no first rows
    #[arg(long, short)]
    quiet: bool,
}

pub(crate) async fn run(command: RunCommand, target: &Target) -> Result<Ending> {
    let RunCommand { fresh, replay, follow, .. } = command;
    if command.detach && target.is_embedded() {
        return Err(Error::invalid("--detach needs --server: start one with `noetl serve`"));
    }
    let mut request = SubmitRequest { fresh, replay, follow, ..command.file.read()? };
    let playbook = parse(&request, &target.settings).await?;
    for step in &command.print {
        print::check_printable(&playbook, step)?;
    }
    if let Some(path) = &command.summary {
        check_writable(path).map_err(|error| {
            Error::invalid(format!("--summary cannot write {}: {error}", path.display()))
        })?;
    }
    request.base_dir = command.base_dir.clone().unwrap_or(request.base_dir);

    let mut watcher = Watcher::new(command.quiet);
    let mut sources = playbook.steps.iter().filter_map(|step| step.source());
    let listens = follow && sources.any(|source| source.tool.capabilities().pushed);
    let engine = target
        .open(if listens { Needs::Webhooks(&command.http_listen) } else { Needs::Worker })
        .await?;
    let outcome = engine.supervise(async {
        let Some(execution) =
            submit(&command, request, playbook.schedule.is_some(), &engine, &mut watcher).await?
        else {
            return Ok(Ending::Done);
        };
        if let Some(path) = &command.summary {
            let status = match execution.status() {
                // An interrupt is about to pause it.
                ExecutionStatus::Running if !engine.is_embedded() => ExecutionStatus::Paused.word(),
                _ => status_word(&execution, false),
            };
            fs::write(path, format!("{:#}\n", summary(&execution, status, &watcher.set_aside)))
                .context(path.display())?;
        }
        let ending = conclude(&execution)?;
        if ending == Ending::Interrupted {
            return Ok(ending);
        }
        tokio::select! {
            shown = show(&command, &engine, &execution.playbook) => shown.map(|()| ending),
            () = &mut watcher.interrupt => Ok(Ending::Interrupted),
        }
    });
    let outcome = outcome.await;
    let again = if fresh { "the same command without --fresh" } else { "the same command" };
    let closed = watcher.close(engine, again).await;
    // An interrupt is how a run that follows its sources is meant to end.
    outcome.and_then(|ending| closed.map(|()| if follow { Ending::Done } else { ending }))
}

/// Leaves the path as it was.
fn check_writable(path: &Path) -> std::io::Result<()> {
    match path.metadata() {
        // Opening a named pipe would end its reader's input.
        Ok(found) if !found.is_file() && !found.is_dir() => Ok(()),
        Ok(_) => fs::File::options().append(true).open(path).map(drop),
        Err(_) if path.is_symlink() => Ok(()),
        Err(_) => fs::File::create_new(path).and_then(|_| fs::remove_file(path)),
    }
}

/// The execution as it was last seen, or nothing if it was left to run on its own.
async fn submit(
    command: &RunCommand,
    request: SubmitRequest,
    has_schedule: bool,
    engine: &Engine,
    watcher: &mut Watcher,
) -> Result<Option<Execution>> {
    let mut paused = Vec::new();
    if command.detach && !command.replace {
        paused = engine.client.list(ListExecutionsRequest {}).await?.executions;
        paused.retain(|execution| execution.status() == ExecutionStatus::Paused);
    }
    loop {
        let answer = match has_schedule {
            true => {
                schedule::submit(&engine.client, request.clone(), command.detach, command.quiet)
                    .await?
            }
            false => engine.client.submit(request.clone()).await?,
        };
        let execution = answer.execution.unwrap_or_default();
        let id = execution.id;
        if answer.submit_again && command.replace {
            // It may have ended by itself just now, which does as well.
            let _ = engine.client.cancel(ExecutionRequest { id }).await;
            continue;
        } else if answer.submit_again && command.detach {
            // Submitting has resumed it.
            if paused.iter().any(|execution| execution.id == id) {
                engine.client.pause(ExecutionRequest { id }).await?;
            }
            return Err(Error::failed(format!(
                "execution {id} is unfinished, and has another playbook text or workload: wait \
                 for it to end, or pass --replace to cancel it"
            )));
        } else if answer.submit_again {
            say(format_args!(
                "finishing execution {id} first, with its own playbook and workload \
                 (--replace would cancel it)"
            ));
        } else if command.detach {
            if is_change(engine, &execution.playbook, &request).await? {
                until_live(engine, id).await?;
            }
            return data(id).map(|()| None);
        } else if answer.resumed && !command.quiet {
            say(format_args!("resuming execution {id} from its last checkpoint"));
        }
        let execution = watcher.follow(engine, execution).await?;
        if !answer.submit_again || !execution.status().is_final() {
            return Ok(Some(execution));
        }
        if let Err(error) = conclude(&execution) {
            say(format_args!("execution {id}: {error}"));
        }
    }
}

/// Whether a request is for another version of a playbook than the one whose plan is stored.
async fn is_change(engine: &Engine, playbook: &str, request: &SubmitRequest) -> Result<bool> {
    let executions = engine.client.list(ListExecutionsRequest {}).await?.executions;
    let last = executions.iter().find(|own| own.playbook == playbook && own.pipeline != 0);
    let Some(last) = last else { return Ok(false) };
    let last = engine.client.get(ExecutionRequest { id: last.id }).await?.request;
    let is_same =
        |last: SubmitRequest| (&last.playbook, &last.set) == (&request.playbook, &request.set);
    Ok(request.fresh || !last.is_some_and(is_same))
}

async fn show(command: &RunCommand, engine: &Engine, pipeline: &str) -> Result<()> {
    for step in &command.print {
        print::whole(engine, pipeline, step, command.format).await?;
    }
    if command.print.is_empty() && command.summary.is_none() && !command.quiet {
        print::preview(engine, pipeline, command.format).await?;
    }
    Ok(())
}
