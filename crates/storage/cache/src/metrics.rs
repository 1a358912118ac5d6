//! A pool's counts, for its own report and for Prometheus.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use noetl_core::metrics::{Counter, Family, Gauge, Labels, register};
use noetl_pb::PoolStats;

use crate::Pool;

type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge>;

struct Families {
    hits: Counters,
    misses: Counters,
    evictions: Counters,
    damage: Counters,
    capacity: Gauges,
    live: Gauges,
    disk: Gauges,
    backlog: Gauges,
    tombstones: Gauges,
    pending_compaction: Gauges,
    level_files: Gauges,
}

static FAMILIES: LazyLock<Families> = LazyLock::new(|| {
    let (counters, gauges) = (Counters::default, Gauges::default);
    Families {
        hits: register("cache_hits", "Reads served from the disk cache", counters()),
        misses: register("cache_misses", "Reads that the disk cache lacked", counters()),
        evictions: register("cache_evictions", "Entries given up for space", counters()),
        damage: register("cache_damage", "Damaged entries and pools dropped", counters()),
        capacity: register("cache_capacity_bytes", "A pool's capacity", gauges()),
        live: register("cache_live_bytes", "The entries in a pool", gauges()),
        disk: register("cache_disk_bytes", "The files of a pool", gauges()),
        backlog: register("cache_spill_backlog_bytes", "Written, not yet uploaded", gauges()),
        tombstones: register("cache_tombstones", "RocksDB's deletion markers", gauges()),
        pending_compaction: register(
            "cache_pending_compaction_bytes",
            "What RocksDB expects to rewrite",
            gauges(),
        ),
        level_files: register("cache_level_files", "RocksDB's files at a level", gauges()),
    }
});

/// Counts twice: for this pool's own report, and in the Prometheus counter that the process shares.
struct PoolCounter(AtomicU64, Counter);

impl PoolCounter {
    fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
        self.1.inc_by(amount);
    }
}

pub(crate) struct PoolMetrics {
    pool: Pool,
    hits: PoolCounter,
    misses: PoolCounter,
    evictions: PoolCounter,
    damage: PoolCounter,
}

impl PoolMetrics {
    pub(crate) fn new(pool: Pool) -> Self {
        let count = |family: &Counters| {
            PoolCounter(AtomicU64::new(0), family.get_or_create(&labels(pool)).clone())
        };
        Self {
            pool,
            hits: count(&FAMILIES.hits),
            misses: count(&FAMILIES.misses),
            evictions: count(&FAMILIES.evictions),
            damage: count(&FAMILIES.damage),
        }
    }

    pub(crate) fn count_read(&self, hit: bool) {
        if hit { &self.hits } else { &self.misses }.add(1);
    }

    pub(crate) fn count_evictions(&self, entries: u64) {
        self.evictions.add(entries);
    }

    pub(crate) fn count_damage(&self) {
        self.damage.add(1);
    }

    /// Sets the Prometheus gauges from `stats`, and returns it with this pool's counters filled in.
    pub(crate) fn report(&self, stats: PoolStats) -> PoolStats {
        for (gauges, value) in [
            (&FAMILIES.capacity, stats.capacity_bytes),
            (&FAMILIES.live, stats.live_bytes),
            (&FAMILIES.disk, stats.disk_bytes),
            (&FAMILIES.backlog, stats.spill_backlog_bytes),
            (&FAMILIES.tombstones, stats.tombstones),
            (&FAMILIES.pending_compaction, stats.pending_compaction_bytes),
        ] {
            gauges.get_or_create(&labels(self.pool)).set(value as i64);
        }
        for (level, files) in stats.files_at_level.iter().enumerate() {
            let labels = [labels(self.pool), vec![("level", level.to_string())]].concat();
            FAMILIES.level_files.get_or_create(&labels).set(*files as i64);
        }
        PoolStats {
            pool: self.pool.name().to_owned(),
            hits: self.hits.0.load(Relaxed),
            misses: self.misses.0.load(Relaxed),
            evictions: self.evictions.0.load(Relaxed),
            ..stats
        }
    }
}

fn labels(pool: Pool) -> Labels {
    vec![("pool", pool.name().to_owned())]
}
