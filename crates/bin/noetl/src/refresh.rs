//! `noetl refresh`: reads one table again.

use noetl_core::{Error, Result};
use noetl_pb::{ExecutionRequest, RefreshRequest};

use crate::{
    Ending,
    engine::{Needs, Target},
    execution::{Watcher, conclude, until_live},
    output::say,
};

pub(crate) async fn run(table: &str, target: &Target) -> Result<Ending> {
    let names =
        table.split_once('.').map(|(playbook, step)| (playbook.to_owned(), step.to_owned()));
    let (playbook, step) =
        names.ok_or_else(|| Error::invalid("write the table as PLAYBOOK.STEP"))?;
    let mut watcher = Watcher::new(false);
    let engine = target.open(Needs::Worker).await?;
    let outcome = engine.supervise(async {
        let execution = engine.client.refresh(RefreshRequest { playbook, step }).await?;
        let id = execution.id;
        let request = engine.client.get(ExecutionRequest { id }).await?.request;
        if !request.is_some_and(|request| request.follow) {
            return conclude(&watcher.follow(&engine, execution).await?);
        }
        until_live(&engine, id).await?;
        say(format_args!("{table} was read again, and execution {id} goes on following"));
        Ok(Ending::Done)
    });
    let outcome = outcome.await;
    let closed = watcher.close(engine, "`noetl run`").await;
    outcome.and_then(|ending| closed.map(|()| ending))
}
