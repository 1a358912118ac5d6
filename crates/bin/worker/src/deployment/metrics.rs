//! What a deployment's barrier reports add to `/metrics`.

use std::{
    collections::HashMap,
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use noetl_cache::DiskCache;
use noetl_core::metrics::{Counter, Family, Histogram, Labels, exponential_buckets, register};
use noetl_pb::{BarrierReport, Pipeline};
use parking_lot::Mutex;

static ROWS: LazyLock<Family<Labels, Counter>> = LazyLock::new(|| {
    register("step_rows", "Rows that a step has emitted on this worker", Family::default())
});
static BLOCKED: LazyLock<Family<Labels, Counter<f64, AtomicU64>>> = LazyLock::new(|| {
    register(
        "step_blocked_seconds",
        "Time that a step's output has waited for room",
        Family::default(),
    )
});
static CHECKPOINT: LazyLock<Histogram> = LazyLock::new(|| {
    let histogram = Histogram::new(exponential_buckets(0.001, 2.0, 16));
    register("checkpoint_seconds", "From a barrier's arrival to the end of its upload", histogram)
});

pub(super) struct Metrics {
    /// By node.
    rows: HashMap<u64, Counter>,
    blocked: HashMap<u64, Counter<f64, AtomicU64>>,
    cache_reads: Mutex<(u64, u64)>,
}

impl Metrics {
    pub(super) fn new(pipeline: &Pipeline, cache: &DiskCache) -> Self {
        let (mut rows, mut blocked) = (HashMap::new(), HashMap::new());
        for step in &pipeline.steps {
            let labels = vec![("pipeline", pipeline.name.clone()), ("step", step.name.clone())];
            for node in &step.rows_out_nodes {
                rows.entry(*node).or_insert_with(|| ROWS.get_or_create(&labels).clone());
            }
            if step.relation.is_some() || step.stream.is_some() {
                let counter = BLOCKED.get_or_create(&labels).clone();
                blocked.extend(step.nodes.iter().map(|node| (node.id, counter.clone())));
            }
        }
        Self { rows, blocked, cache_reads: Mutex::new(cache_reads(cache)) }
    }

    /// Also adds the cache's reads since the last report to this one.
    pub(super) fn observe(&self, report: &mut BarrierReport, took: Duration, cache: &DiskCache) {
        CHECKPOINT.observe(took.as_secs_f64());
        for (node, rows) in &report.rows {
            self.rows.get(node).map(|counter| counter.inc_by(*rows));
        }
        for (node, micros) in &report.blocked_micros {
            self.blocked.get(node).map(|counter| counter.inc_by(*micros as f64 / 1e6));
        }
        let now = cache_reads(cache);
        let before = std::mem::replace(&mut *self.cache_reads.lock(), now);
        (report.cache_hits, report.cache_misses) = (now.0 - before.0, now.1 - before.1);
    }
}

fn cache_reads(cache: &DiskCache) -> (u64, u64) {
    cache
        .stats()
        .iter()
        .fold((0, 0), |(hits, misses), pool| (hits + pool.hits, misses + pool.misses))
}
