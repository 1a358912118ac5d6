//! Meta's Prometheus metrics. Those about the cluster come from the leader alone.

pub(crate) mod steps;

use std::sync::LazyLock;

use noetl_core::metrics::{
    Counter, Family, Gauge, Histogram, Labels, exponential_buckets, register,
};
use openraft::{BasicNode, RaftMetrics};
use tokio::sync::watch;

use crate::leader::Leader;

type ByLabels<M> = LazyLock<Family<Labels, M>>;

pub(crate) static LEADER: LazyLock<Gauge> =
    LazyLock::new(|| register("meta_leader", "1 while this member leads", Gauge::default()));

static LOG_ENTRIES: LazyLock<Gauge> =
    LazyLock::new(|| register("meta_log_entries", "Entries in the Raft log", Gauge::default()));

static WORKERS: LazyLock<Gauge> =
    LazyLock::new(|| register("workers", "Workers in the cluster", Gauge::default()));

pub(crate) static BARRIER_SECONDS: ByLabels<Histogram> = LazyLock::new(|| {
    let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 16));
    let help = "From a barrier's injection to its commit";
    register("barrier_seconds", help, Family::new_with_constructor(buckets))
});

pub(crate) static FAILURES: ByLabels<Counter> = LazyLock::new(|| {
    register("pipeline_failures", "Deployments that ended in a failure", Family::default())
});

static DEPLOYED: ByLabels<Gauge> = LazyLock::new(|| gauges("pipeline_deployed", "1 while it runs"));

static THROTTLED: ByLabels<Gauge> =
    LazyLock::new(|| gauges("pipeline_throttled", "1 while its sources are held back"));

static STATE_BYTES: ByLabels<Gauge> =
    LazyLock::new(|| gauges("state_bytes", "Committed state in the object store"));

static STATE_RUNS: ByLabels<Gauge> =
    LazyLock::new(|| gauges("state_runs", "Objects of committed state"));

static SINK_LAG: ByLabels<Gauge> =
    LazyLock::new(|| gauges("sink_lag_bytes", "Committed changes that a sink has yet to deliver"));

fn gauges(name: &str, help: &str) -> Family<Labels, Gauge> {
    register(name, help, Family::default())
}

pub(crate) fn of_pipeline(name: &str) -> Labels {
    vec![("pipeline", name.to_owned())]
}

/// Removes a dropped pipeline's series that `clear_cluster` leaves, since they count up.
pub(crate) fn forget_pipeline(name: &str) {
    BARRIER_SECONDS.remove(&of_pipeline(name));
    FAILURES.remove(&of_pipeline(name));
}

pub(crate) async fn follow_raft(mut metrics: watch::Receiver<RaftMetrics<u64, BasicNode>>) {
    LazyLock::force(&LEADER);
    LazyLock::force(&BARRIER_SECONDS);
    LazyLock::force(&FAILURES);
    clear_cluster();
    while metrics.changed().await.is_ok() {
        let now = metrics.borrow();
        let purged = now.purged.map_or(0, |purged| purged.index);
        LOG_ENTRIES.set(now.last_log_index.unwrap_or(0).saturating_sub(purged) as i64);
    }
}

pub(crate) fn clear_cluster() {
    WORKERS.set(0);
    for family in [&DEPLOYED, &THROTTLED, &STATE_BYTES, &STATE_RUNS, &SINK_LAG] {
        family.clear();
    }
}

/// Sets the gauges. `shown` is the catalog revision that their labels come from.
pub(crate) fn show_cluster(leader: &Leader, shown: &mut u64) {
    let state = leader.state();
    if std::mem::replace(shown, state.catalog_revision) != state.catalog_revision {
        clear_cluster();
    }
    WORKERS.set(state.workers.len() as i64);
    for record in state.pipelines.values() {
        let labels = of_pipeline(&record.definition.name);
        let runs = record.progress.tree.iter().flat_map(|tree| &tree.runs);
        DEPLOYED.get_or_create(&labels).set(record.generation().is_some().into());
        THROTTLED.get_or_create(&labels).set(leader.hold_reason(&state, record).is_some().into());
        STATE_RUNS.get_or_create(&labels).set(runs.clone().count() as i64);
        STATE_BYTES.get_or_create(&labels).set(runs.map(|run| run.bytes as i64).sum());
        FAILURES.get_or_create(&labels).inc_by(0);
        for step in &record.definition.steps {
            if let Some(log) = step.sink.as_ref().and_then(|f| record.progress.logs.get(&f.node)) {
                let labels = [labels.clone(), vec![("step", step.name.clone())]].concat();
                SINK_LAG.get_or_create(&labels).set(log.backlog_bytes as i64);
            }
        }
    }
}
