//! Following an execution to its end, and saying how it ended.

use futures::StreamExt;
use noetl_core::{Error, ErrorKind, Result};
use noetl_net::shutdown_signal;
use noetl_pb::{Execution, ExecutionRequest, ExecutionStatus, HistoryRequest, StepProgress};
use noetl_playbook::PlainStep;
use serde_json::json;

use crate::{
    Ending,
    engine::Engine,
    errors::{self, Counts},
    output::say,
    progress::{PLAIN_KIND, Progress},
};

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

/// Waits until an execution's plan is the live one. It is an error if the execution ends first.
pub(crate) async fn until_live(engine: &Engine, id: u64) -> Result<()> {
    let mut updates = engine.client.watch(ExecutionRequest { id }).await?;
    while let Some(execution) = updates.next().await.transpose()? {
        if execution.pipeline != 0 || execution.status().is_final() {
            execution.notices.iter().for_each(|notice| say(format_args!("note: {notice}")));
            return conclude(&execution).map(drop);
        }
    }
    Err(Error::unavailable(format!("meta stopped reporting on execution {id}")))
}

/// `live` says whether anything is there to run the execution.
pub(crate) fn status_word(execution: &Execution, live: bool) -> &'static str {
    match execution.status() {
        ExecutionStatus::Running if !live => "interrupted",
        status => status.word(),
    }
}

/// Meta counts only the pipeline's steps, so the plain ones that have run come from its events.
/// They are left out if it does not answer.
pub(crate) async fn with_plain_steps(engine: &Engine, mut execution: Execution) -> Execution {
    let id = execution.id;
    let found = engine.client.get(ExecutionRequest { id }).await;
    let Ok(Execution { request: Some(request), .. }) = found else { return execution };
    let (playbook, _) =
        noetl_playbook::parse(&request.playbook, &request.file_name, &noetl_connectors::builtin());
    if playbook.before.is_empty() && playbook.after.is_empty() {
        return execution;
    }
    let Ok(mut history) = engine.client.history(HistoryRequest {}).await else { return execution };
    history.events.retain(|event| event.execution == id && event.r#type.starts_with("step."));
    let ran = |step: PlainStep| {
        let has_run = history.events.iter().any(|event| event.step == step.name);
        has_run.then(|| StepProgress {
            name: step.name,
            kind: PLAIN_KIND,
            ..StepProgress::default()
        })
    };
    execution.steps.splice(0..0, playbook.before.into_iter().filter_map(ran));
    execution.steps.extend(playbook.after.into_iter().filter_map(ran));
    execution
}

pub(crate) fn summary(
    execution: &Execution,
    status: &str,
    set_aside: &Counts,
) -> serde_json::Value {
    let steps = execution.steps.iter();
    let steps = steps.map(|s| {
        let mut step = json!({"name": s.name, "rows_in": s.rows_in, "rows_out": s.rows_out});
        if let Some(rows) = set_aside.get(&s.name) {
            step["rows_set_aside"] = (*rows).into();
        }
        step
    });
    json!({
        "execution_id": execution.id,
        "status": status,
        "steps": steps.collect::<Vec<_>>(),
        "cache": {"hits": execution.cache_hits, "misses": execution.cache_misses},
    })
}

/// Follows executions on the terminal until they end or the user interrupts.
pub(crate) struct Watcher {
    quiet: bool,
    pub interrupt: futures::future::BoxFuture<'static, ()>,
    interrupted: Option<u64>,
    /// As the last execution that it followed to the end left them.
    pub set_aside: Counts,
}

impl Watcher {
    pub(crate) fn new(quiet: bool) -> Self {
        let interrupt = Box::pin(shutdown_signal());
        Self { quiet, interrupt, interrupted: None, set_aside: Counts::new() }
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
        let latest = with_plain_steps(engine, latest).await;
        self.set_aside = errors::counts_after(engine, &latest).await;
        progress.finish(&latest, &self.set_aside);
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
