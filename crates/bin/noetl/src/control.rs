//! `noetl pause`, `resume` and `cancel`.

use noetl_core::Result;
use noetl_pb::ExecutionRequest;

use crate::{
    Ending,
    engine::{Needs, Target},
    execution::{Watcher, conclude},
    output::say,
    progress::headline,
};

pub(crate) async fn pause(id: u64, target: &Target) -> Result<()> {
    let paused =
        target.with(Needs::Catalog, async |e| e.client.pause(ExecutionRequest { id }).await);
    paused.await.map(|execution| say(headline(&execution)))
}

pub(crate) async fn cancel(id: u64, target: &Target) -> Result<()> {
    let ended =
        target.with(Needs::Catalog, async |e| e.client.cancel(ExecutionRequest { id }).await);
    ended.await.map(|execution| say(headline(&execution)))
}

/// With no server to carry on with it, this process runs the execution to its end.
pub(crate) async fn resume(id: u64, target: &Target) -> Result<Ending> {
    let mut watcher = Watcher::new(false);
    let engine = target.open(Needs::Worker).await?;
    let outcome = engine.supervise(async {
        let execution = engine.client.resume(ExecutionRequest { id }).await?;
        if engine.is_embedded() {
            return conclude(&watcher.follow(&engine, execution).await?);
        }
        say(headline(&execution));
        Ok(Ending::Done)
    });
    let outcome = outcome.await;
    let closed = watcher.close(engine, "`noetl run`").await;
    outcome.and_then(|ending| closed.map(|()| ending))
}
