//! Leases one task at a time, keeps the lease alive, and reports the outcome.
//!
//! A merge's output counts only once meta has had workers load it, and swapped it in.
//! Whatever is uploaded and never swapped in is left to garbage collection, since a call that
//! failed may yet have succeeded.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use noetl_core::{Error, MB, Result};
use noetl_pb::{
    CompactCacheRequest, CompactionTask, FinishTaskRequest, LeaseTaskRequest, RenewTaskRequest,
    Run, compaction_task::Work, worker_client::WorkerClient,
};
use noetl_state::policy;
use noetl_tables::row_decoder;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::{CompactorState, metrics::METRICS};

const RENEW_INTERVAL: Duration = Duration::from_secs(3);
/// Tasks start no closer together than this, so that tiny runs gather into fewer merges.
const MIN_TASK_INTERVAL: Duration = Duration::from_millis(200);
/// Inline runs come hundreds a second, and every lookup and commit pays for each until it is merged.
const INLINE_TASK_INTERVAL: Duration = Duration::from_millis(80);
/// A large merge of new runs waits this long, since a `noetl run` that is about to exit would
/// abandon it.
const FIRST_MERGE_DELAY: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
const POOL_COMPACTION_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a merge may delay a shutdown. Without these, a series of short-lived processes would
/// each begin the same merge, and none would end it.
const SMALL_MERGE_GRACE: Duration = Duration::from_millis(250);
const OVERDUE_MERGE_GRACE: Duration = Duration::from_secs(20);
const SMALL_MERGE_BYTES: u64 = 8 * MB;
const REPORT_GRACE: Duration = Duration::from_millis(500);

pub(crate) async fn work(role: Arc<CompactorState>) {
    let mut backoff = MIN_TASK_INTERVAL;
    while let Some(leased) = role.stop.run_until_cancelled(lease(&role)).await {
        let started = Instant::now();
        let outcome = match leased {
            Ok(None) => continue,
            Ok(Some(task)) => run(&role, &task).await.map(|()| interval_after(&task)),
            Err(error) => {
                role.ready.store(false, Relaxed);
                Err(error.context("cannot lease a task"))
            }
        };
        let pause = match outcome {
            Ok(interval) => {
                backoff = MIN_TASK_INTERVAL;
                interval.saturating_sub(started.elapsed())
            }
            Err(_) if role.stop.is_cancelled() => return,
            Err(error) => {
                warn!(%error, "compaction failed");
                METRICS.failures.inc();
                backoff = MAX_BACKOFF.min(backoff * 2);
                backoff
            }
        };
        role.stop.run_until_cancelled(sleep(pause)).await;
    }
}

fn interval_after(task: &CompactionTask) -> Duration {
    match &task.work {
        Some(Work::Merge(merge)) if merge.inputs.iter().any(|run| !run.inline.is_empty()) => {
            INLINE_TASK_INTERVAL
        }
        _ => MIN_TASK_INTERVAL,
    }
}

async fn lease(role: &CompactorState) -> Result<Option<CompactionTask>> {
    let answer = role.client.lease_task(LeaseTaskRequest { compactor: role.name.clone() }).await?;
    role.check_store(&answer.cluster_id).await?;
    Ok(answer.task)
}

async fn run(role: &CompactorState, task: &CompactionTask) -> Result<()> {
    let (lease, reason, started) = (task.lease, &task.reason, Instant::now());
    let grace = match &task.work {
        Some(Work::Merge(merge)) if policy::is_overdue(merge) => OVERDUE_MERGE_GRACE,
        Some(Work::Merge(merge)) if bytes(&merge.inputs) <= SMALL_MERGE_BYTES => SMALL_MERGE_GRACE,
        _ => Duration::ZERO,
    };
    let outcome = tokio::select! {
        outputs = perform(role, task) => outputs,
        lapsed = keep_lease(role, lease) => return Err(lapsed.context(reason)),
        () = role.stopped_for(grace) => Err(Error::cancelled("the compactor is stopping")),
    };
    let request = FinishTaskRequest {
        lease,
        outputs: outcome.clone().unwrap_or_default(),
        failure: outcome.as_ref().err().map(Error::to_string),
    };
    let reported = tokio::select! {
        reported = role.client.finish_task(request) => reported,
        () = role.stopped_for(REPORT_GRACE) => Err(Error::cancelled("the compactor is stopping")),
    };
    let outputs =
        outcome.and_then(|outputs| reported.map(|_| outputs)).map_err(|e| e.context(reason))?;

    let seconds = started.elapsed().as_secs_f64();
    METRICS.task_seconds.observe(seconds);
    if let Some(Work::Merge(merge)) = &task.work {
        let (input_bytes, output_bytes) = (bytes(&merge.inputs), bytes(&outputs));
        let (runs, level) = (merge.inputs.len(), merge.target_level);
        info!(reason, lease, runs, level, input_bytes, output_bytes, seconds, "merged");
        METRICS.merges.inc();
        METRICS.read_bytes.inc_by(input_bytes);
        METRICS.written_bytes.inc_by(output_bytes);
        role.merged.notify_one();
    } else {
        info!(reason, lease, seconds, "compacted a cache pool");
        METRICS.pool_compactions.inc();
    }
    Ok(())
}

async fn perform(role: &CompactorState, task: &CompactionTask) -> Result<Vec<Run>> {
    match &task.work {
        Some(Work::Merge(merge)) => {
            let first_load = merge.inputs.iter().all(|run| run.level == 0);
            if first_load && bytes(&merge.inputs) > SMALL_MERGE_BYTES && !policy::is_overdue(merge)
            {
                sleep(FIRST_MERGE_DELAY).await;
            }
            let layouts = merge.layouts.iter();
            let decoders = layouts.map(|(table, layout)| Ok((*table, row_decoder(layout)?)));
            role.state.merge(task.lease, merge, &decoders.collect::<Result<_>>()?, role.cores).await
        }
        Some(Work::CompactPool(pool)) => {
            let mut worker =
                WorkerClient::new(role.client.security().channel(&pool.worker_address)?);
            let compacted = worker.compact_cache(CompactCacheRequest { pool: pool.pool.clone() });
            let late = |_| Error::unavailable("the worker did not answer");
            timeout(POOL_COMPACTION_TIMEOUT, compacted).await.map_err(late)??;
            Ok(Vec::new())
        }
        None => Err(Error::failed("this compactor is too old for the task")),
    }
}

/// Resolves only when the lease is lost.
async fn keep_lease(role: &CompactorState, lease: u64) -> Error {
    loop {
        sleep(RENEW_INTERVAL).await;
        if let Err(error) = role.client.renew_task(RenewTaskRequest { lease }).await {
            return error.context("the lease was lost");
        }
    }
}

fn bytes(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.bytes).sum()
}
