//! What the compactor shows at `/metrics`.

use std::sync::LazyLock;

use noetl_core::metrics::{self, Counter, Gauge, Histogram, exponential_buckets};

pub(crate) struct Metrics {
    pub(crate) merges: Counter,
    pub(crate) pool_compactions: Counter,
    pub(crate) failures: Counter,
    pub(crate) task_seconds: Histogram,
    pub(crate) read_bytes: Counter,
    pub(crate) written_bytes: Counter,
    pub(crate) deleted_objects: Counter,
    pub(crate) deleted_bytes: Counter,
    pub(crate) stored_objects: Gauge,
    pub(crate) stored_bytes: Gauge,
}

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let counter = |name, help| metrics::register(name, help, Counter::default());
    let gauge = |name, help| metrics::register(name, help, Gauge::default());
    let seconds = Histogram::new(exponential_buckets(0.01, 4.0, 8));
    Metrics {
        merges: counter("compactor_merges", "Merges that were swapped in"),
        pool_compactions: counter("compactor_pool_compactions", "Cache pools compacted"),
        failures: counter("compactor_failures", "Tasks and collections that failed"),
        task_seconds: metrics::register("compactor_task_seconds", "Time taken by a task", seconds),
        read_bytes: counter("compactor_read_bytes", "Bytes of the runs that merges replaced"),
        written_bytes: counter("compactor_written_bytes", "Bytes of the runs that merges wrote"),
        deleted_objects: counter("compactor_deleted_objects", "Runs deleted as garbage"),
        deleted_bytes: counter("compactor_deleted_bytes", "Bytes deleted as garbage"),
        stored_objects: gauge("state_stored_objects", "Runs left by the last collection"),
        stored_bytes: gauge("state_stored_bytes", "Bytes left by the last collection"),
    }
});

/// Shows every metric from the start, at zero.
pub(crate) fn register() {
    LazyLock::force(&METRICS);
}
