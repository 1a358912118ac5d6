//! `noetl run`: submits a playbook and follows its execution to the end.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use clap::Args;
use futures::StreamExt;
use noetl_core::{Context, Error, ErrorKind, Result, Settings};
use noetl_net::shutdown_signal;
use noetl_playbook::{MAX_PLAYBOOK_BYTES, Playbook};
use noetl_proto::{Execution, ExecutionRequest, ExecutionStatus, SubmitRequest};
use serde_json::json;

use crate::{
    Ending,
    engine::{Engine, Needs, Target},
    output::{data, say},
    print,
    progress::Progress,
    rows::Format,
};

#[derive(Args)]
pub(crate) struct PlaybookFile {
    /// The playbook's YAML file
    pub playbook: PathBuf,
    /// Override a workload value
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,
}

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
    /// Drop the playbook's tables and views first
    #[arg(long)]
    fresh: bool,
    /// Compute the views again from the last execution's recorded reads, beside the live ones
    #[arg(long, conflicts_with = "follow")]
    replay: bool,
    /// Keep CDC and polled sources going
    #[arg(long)]
    follow: bool,
    /// Print the execution's id, and leave it running on the server
    #[arg(long, conflicts_with_all = ["print", "summary"])]
    detach: bool,
    /// Cancel an unfinished execution of another text or workload, instead of finishing it first
    #[arg(long)]
    replace: bool,
    /// Where relative paths start on the workers; '' is NOETL_FILE_ROOT [default: the playbook's folder]
    #[arg(long, value_name = "DIR")]
    base_dir: Option<String>,
    /// Show no progress and no first rows
    #[arg(long, short)]
    quiet: bool,
}

fn parse_assignment(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl PlaybookFile {
    pub(crate) fn read(&self) -> Result<SubmitRequest> {
        let file_name = self.playbook.display().to_string();
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot read {file_name}: {cause}"))
        };
        let mut bytes = Vec::new();
        let limit = MAX_PLAYBOOK_BYTES as u64;
        fs::File::open(&self.playbook)
            .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(&error))?;
        if bytes.len() as u64 > limit {
            return Err(unreadable(&format!("a playbook may have at most {limit} bytes")));
        }
        let playbook = String::from_utf8(bytes).map_err(|_| unreadable(&"it is not UTF-8 text"))?;
        let folder = self.playbook.parent().filter(|folder| *folder != Path::new(""));
        let base_dir = folder.unwrap_or(Path::new(".")).canonicalize()?.display().to_string();
        let set: BTreeMap<_, _> = self.set.iter().cloned().collect();
        Ok(SubmitRequest { playbook, file_name, base_dir, set, ..SubmitRequest::default() })
    }

    /// Validates it, and returns its plan as text.
    pub(crate) async fn check(&self, settings: &Settings) -> Result<String> {
        check(&self.read()?, settings).await
    }
}

async fn check(request: &SubmitRequest, settings: &Settings) -> Result<String> {
    let SubmitRequest { playbook, file_name, base_dir, set, .. } = request;
    noetl_worker::check(settings, playbook, file_name, Path::new(base_dir), set).await
}

/// Refuses a playbook that is plainly wrong before anything is started or stored.
pub(crate) async fn parse(request: &SubmitRequest, settings: &Settings) -> Result<Playbook> {
    let (playbook, mut diagnostics) = noetl_playbook::parse(&request.playbook, &request.file_name);
    let mut workload = playbook.workload.clone();
    noetl_playbook::apply_set(&mut workload, &request.set)?;
    playbook.check_workload(&workload, &mut diagnostics);
    let Err(found) = diagnostics.into_result() else { return Ok(playbook) };
    // The full check adds the errors in its SQL, so that all are reported at once.
    let all = check(request, settings).await.err();
    Err(all.filter(|all| all.kind() == ErrorKind::Invalid).unwrap_or(found))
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
    request.base_dir = command.base_dir.clone().unwrap_or(request.base_dir);

    let mut watcher = Watcher::new(command.quiet);
    let engine = target.open(Needs::Worker).await?;
    let outcome = engine.supervise(async {
        let Some(execution) = submit(&command, request, &engine, &mut watcher).await? else {
            return Ok(Ending::Done);
        };
        if let Some(path) = &command.summary {
            fs::write(path, format!("{:#}\n", summary(&execution))).context(path.display())?;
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

/// The execution as it was last seen, or nothing if it was left to run on its own.
async fn submit(
    command: &RunCommand,
    request: SubmitRequest,
    engine: &Engine,
    watcher: &mut Watcher,
) -> Result<Option<Execution>> {
    loop {
        let answer = engine.client.submit(request.clone()).await?;
        let execution = answer.execution.unwrap_or_default();
        let id = execution.id;
        if answer.submit_again && command.replace {
            // It may have ended by itself just now, which does as well.
            let _ = engine.client.cancel(ExecutionRequest { id }).await;
            continue;
        } else if answer.submit_again {
            say(format_args!(
                "finishing execution {id} first, with its own playbook and workload \
                 (--replace would cancel it)"
            ));
        } else if command.detach {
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

async fn show(command: &RunCommand, engine: &Engine, pipeline: &str) -> Result<()> {
    for step in &command.print {
        print::whole(engine, pipeline, step, command.format).await?;
    }
    if command.print.is_empty() && command.summary.is_none() && !command.quiet {
        print::preview(engine, pipeline, command.format).await?;
    }
    Ok(())
}

/// What the execution's status means for the command.
pub(crate) fn conclude(execution: &Execution) -> Result<Ending> {
    match (execution.status(), &execution.failure) {
        (ExecutionStatus::Completed, _) => Ok(Ending::Done),
        (ExecutionStatus::Running | ExecutionStatus::Paused, _) => Ok(Ending::Interrupted),
        (_, Some(failure)) => {
            let kind = if failure.invalid { ErrorKind::Invalid } else { ErrorKind::Failed };
            let error = Error::new(kind, &failure.message);
            let named = failure.step.is_empty() || failure.message.starts_with("step `");
            Err(if named { error } else { error.in_step(&failure.step) })
        }
        (status, None) => {
            Err(Error::failed(format!("execution {} was {}", execution.id, status.word())))
        }
    }
}

pub(crate) fn summary(execution: &Execution) -> serde_json::Value {
    let steps = execution.steps.iter();
    let steps =
        steps.map(|s| json!({"name": s.name, "rows_in": s.rows_in, "rows_out": s.rows_out}));
    json!({
        "execution_id": execution.id,
        "status": execution.status().word(),
        "steps": steps.collect::<Vec<_>>(),
        "cache": {"hits": execution.cache_hits, "misses": execution.cache_misses},
    })
}

/// Follows executions on the terminal until they end or the user interrupts.
pub(crate) struct Watcher {
    quiet: bool,
    interrupt: futures::future::BoxFuture<'static, ()>,
    interrupted: Option<u64>,
}

impl Watcher {
    pub(crate) fn new(quiet: bool) -> Self {
        Self { quiet, interrupt: Box::pin(shutdown_signal()), interrupted: None }
    }

    /// Returns the execution unfinished if the user interrupted.
    pub(crate) async fn follow(
        &mut self,
        engine: &Engine,
        mut latest: Execution,
    ) -> Result<Execution> {
        let mut progress = Progress::new(self.quiet);
        let mut updates = engine.client.watch(ExecutionRequest { id: latest.id }).await?;
        loop {
            progress.show(&latest);
            tokio::select! {
                update = updates.next() => match update {
                    Some(update) => latest = update?,
                    None => break,
                },
                () = &mut self.interrupt => {
                    self.interrupted = Some(latest.id);
                    return Ok(latest);
                }
            }
        }
        progress.finish(&latest);
        Ok(latest)
    }

    /// After an interrupt, stops at a checkpoint and says how to go on.
    pub(crate) async fn close(self, engine: Engine, again: &str) -> Result<()> {
        let Some(id) = self.interrupted else { return engine.close(false).await };
        let second_interrupt = shutdown_signal();
        say("stopping at a checkpoint (interrupt again to stop at once)");
        let stop = async {
            if !engine.is_embedded() {
                engine.client.pause(ExecutionRequest { id }).await?;
            }
            engine.close(true).await?;
            say(format_args!(
                "execution {id} is saved: resume it with {again}, or `noetl resume {id}`"
            ));
            Ok(())
        };
        tokio::select! {
            stopped = stop => stopped,
            () = second_interrupt => Ok(()),
        }
    }
}
