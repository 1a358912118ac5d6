//! When each source is read again under `--follow`. Each keeps its own time, so one that is slow or
//! down holds up no other.

use std::time::Duration;

use noetl_core::{Error, Result};
use noetl_pb::{DriveRequest, Pipeline, Progress, Record, node::Op};
use noetl_playbook::OnError;
use noetl_serve::Committed;
use tokio::time::Instant;

use super::Driver;
use crate::set_aside::{remove_record, retry_request};

/// Whether the committed rows of a node have all that the reads of that epoch bring.
pub(super) fn has_all_rows(view: &Committed, pipeline: u64, node: u64) -> bool {
    let revision = view.pipelines.iter().find(|own| own.id == pipeline).map(|own| own.revision);
    let progress = view.progress.get(&pipeline).filter(|p| Some(p.pipeline_revision) == revision);
    let seen = progress.and_then(|progress| progress.read_progress.as_ref());
    seen.is_some_and(|seen| !seen.unfinished_nodes.contains(&node))
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    UnderWay,
    Finished,
    Abandoned,
}

fn reading(pipeline: &Pipeline, progress: &Progress, step: &str) -> Reading {
    let node = pipeline.step(step).and_then(|step| Some(step.stream.as_ref()?.node));
    let Some((node, seen)) = node.zip(progress.read_progress.as_ref()) else {
        return Reading::UnderWay;
    };
    // A table that mirrors the source deletes what the read did not return only after its end.
    let is_own = |own: &&noetl_pb::Node| {
        own.id == node
            || matches!(&own.op, Some(Op::FetchInputs(fetch)) if fetch.source_node == node)
            || matches!(&own.op, Some(Op::Table(table)) if table.source_node == node)
    };
    let is_busy = |own: &noetl_pb::Node| seen.unfinished_nodes.contains(&own.id);
    match () {
        () if seen.reads.get(&node) != progress.reads.get(&node) => Reading::UnderWay,
        () if seen.abandoned_nodes.contains(&node) => Reading::Abandoned,
        () if pipeline.nodes().filter(is_own).any(is_busy) => Reading::UnderWay,
        () => Reading::Finished,
    }
}

struct Poll {
    step: String,
    /// Absent for a `for_each` that is read again only when that is asked for.
    interval: Option<Duration>,
    /// It may have rows set aside, which another read may mend.
    takes_requests: bool,
    reading: Reading,
    due: Option<Instant>,
    /// What `noetl errors --retry` has asked, and the current or next read answers.
    request: Option<Record>,
}

pub(super) struct Polls(Vec<Poll>);

impl Polls {
    pub(super) fn of(driver: &Driver) -> Self {
        let polls = driver.playbook.steps.iter().filter(|_| driver.run.follow).filter_map(|step| {
            let source = step.source().filter(|s| s.poll.is_some() || s.for_each.is_some())?;
            let lenient = |step: &noetl_playbook::Step| step.on_error == OnError::Continue;
            Some(Poll {
                step: step.name.clone(),
                interval: source.poll,
                takes_requests: lenient(step) || driver.playbook.consumers(&step.name).any(lenient),
                reading: Reading::UnderWay,
                due: None,
                request: None,
            })
        });
        Self(polls.collect())
    }

    /// Sets the time of the next read of each source whose last one has ended.
    pub(super) async fn observe(&mut self, driver: &Driver) -> Result<()> {
        let role = &driver.link.role;
        self.note_readings(driver, &role.committed())?;
        for poll in self.0.iter_mut().filter(|poll| poll.reading != Reading::UnderWay) {
            if poll.due.is_none() {
                poll.due = poll.interval.and_then(|interval| Instant::now().checked_add(interval));
                if let Some(answered) = poll.request.take() {
                    remove_record(role, &answered).await?;
                }
            }
            if poll.takes_requests && poll.request.is_none() {
                poll.request = retry_request(role, &driver.name, &poll.step).await?;
                poll.due = poll.request.as_ref().map(|_| Instant::now()).or(poll.due);
            }
        }
        Ok(())
    }

    fn note_readings(&mut self, driver: &Driver, view: &Committed) -> Result<()> {
        let found = driver.pipeline(view).and_then(|own| Some((own, view.progress.get(&own.id)?)));
        let (pipeline, progress) =
            found.ok_or_else(|| Error::not_found("the pipeline has been dropped"))?;
        self.0.iter_mut().for_each(|poll| poll.reading = reading(pipeline, progress, &poll.step));
        Ok(())
    }

    /// Waits until sources are due, which may be never, and returns the request that starts their
    /// reads. In the middle of a drain's pass, only a read that has been abandoned may start again.
    pub(super) async fn next(
        &mut self,
        driver: &Driver,
        is_mid_pass: bool,
    ) -> Result<DriveRequest> {
        let may_start = |poll: &Poll| !is_mid_pass || poll.reading == Reading::Abandoned;
        match self.0.iter().filter(|poll| may_start(poll)).filter_map(|poll| poll.due).min() {
            Some(first) => tokio::time::sleep_until(first).await,
            None => std::future::pending().await,
        }
        let (now, mut due) = (Instant::now(), Vec::new());
        for poll in self.0.iter_mut().filter(|poll| may_start(poll)) {
            due.extend(poll.due.take_if(|at| *at <= now).map(|_| poll.step.clone()));
        }
        Ok(DriveRequest { start_reads: driver.reads_for(&due)?, ..DriveRequest::default() })
    }
}
