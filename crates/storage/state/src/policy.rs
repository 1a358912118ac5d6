//! Chooses the next compaction task. It is a pure function of what meta knows.
//!
//! A *layer* is the neighbouring runs that one epoch or one merge wrote. A lookup probes each layer
//! once. A tree is merged whole when too much of it may be garbage, and its newest layers are
//! merged when there are too many. A tree that is *at rest*, with no large write of late, is also
//! merged whole when many of its relations' rows cannot yet be read by column. Among the trees that
//! are due, the one whose reads cost most goes first.

use std::collections::{BTreeMap, HashSet};

use noetl_core::{KB, MB, RELATION_LOG_SLOT, table_id, table_node};
use noetl_pb::{
    CompactPool, CompactionTask, HeartbeatRequest, Layout, Merge, Pipeline, PoolStats, Progress,
    Run, RunTable, Tree, WorkerInfo, compaction_task::Work, node::Op,
};

const LAST_LEVEL: u32 = 6;
/// Less garbage than this is not worth a task.
const MIN_GARBAGE_BYTES: u64 = 16 * KB;
/// Layers of at most this size count as equal in size, since their cost is in requests and not
/// bytes.
const TINY_LAYER_BYTES: u64 = 64 * KB;
/// This many layers of similar size are merged; half as many if lookups are slow.
const FAN_IN: usize = 8;
/// With this many layers, the newest are merged whatever their sizes.
const MAX_LAYERS: usize = 24;
/// While sources are read or views filled, this many new layers may build up before any of them is merged.
const LOADING_LAYERS: usize = 16;
/// With this many layers, writes wait for the compactor.
const STALL_LAYERS: usize = 128;
const SLOW_PROBES_PER_LOOKUP: f64 = 4.0;
/// A request to the object store costs about as much as this many probes.
const PROBES_PER_MISS: f64 = 100.0;
/// Fewer bytes of rows than this are scanned quickly enough as they are.
const MIN_UNCOPIED_BYTES: u64 = 2 * MB;
/// A merge to copy rows by column rewrites at most this many times their size.
const MAX_REWRITE_PER_UNCOPIED: u64 = 16;
const POOL_LEVEL_0_FILES: u64 = 8;
const POOL_MIN_WASTE_BYTES: u64 = 32 * MB;

/// What meta knows of the cluster when it chooses a compaction task.
#[derive(Default)]
pub struct Situation<'a> {
    pub pipelines: Vec<(&'a Pipeline, &'a Progress)>,
    /// The tasks that are running, and pool compactions that ended too recently to show in
    /// heartbeats.
    pub leased: Vec<&'a CompactionTask>,
    pub workers: Vec<(&'a WorkerInfo, &'a HeartbeatRequest)>,
    /// The pipelines whose [`last_large_write`] has stayed the same for a while.
    pub at_rest: HashSet<u64>,
}

/// The epoch of the newest large run that is not merged yet.
pub fn last_large_write(tree: &Tree) -> Option<u64> {
    let is_large = |run: &&Run| run.level == 0 && run.bytes > TINY_LAYER_BYTES;
    tree.runs.iter().find(is_large).map(|run| run.max_epoch)
}

/// The most pressing task, with no lease yet.
pub fn choose(situation: &Situation<'_>) -> Option<CompactionTask> {
    let merges =
        situation.pipelines.iter().filter_map(|(p, progress)| merge(situation, p, progress));
    let pools = situation.workers.iter().flat_map(|(worker, heartbeat)| {
        heartbeat.pools.iter().filter_map(|pool| compact_pool(situation, worker, pool))
    });
    merges.chain(pools).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, task)| task)
}

/// Why a pipeline's writes should wait, if they should.
pub fn stall(tree: &Tree) -> Option<String> {
    let layers = tree.runs.chunk_by(same_layer).count();
    (layers >= STALL_LAYERS).then(|| {
        format!("{layers} layers of state are waiting to be merged: is a compactor running?")
    })
}

/// Whether a merge has been put off for so long that it should be finished before stopping.
pub fn is_overdue(merge: &Merge) -> bool {
    merge.inputs.chunk_by(same_layer).count() >= MAX_LAYERS
}

fn same_layer(a: &Run, b: &Run) -> bool {
    (a.max_epoch, a.level) == (b.max_epoch, b.level)
}

struct Layer<'a> {
    runs: &'a [Run],
    live_bytes: u64,
    /// The bytes of dropped tables, and of change logs that have been consumed.
    dead_bytes: u64,
}

/// The merge that is due for one pipeline, if any, with its urgency.
fn merge(
    situation: &Situation<'_>,
    pipeline: &Pipeline,
    progress: &Progress,
) -> Option<(f64, CompactionTask)> {
    let runs = &progress.tree.as_ref()?.runs;
    // As their state tables name them, which differs for an id that is too large; see `table_id`.
    let live_nodes = pipeline.nodes().map(|node| node.id).chain(unread_rows(pipeline, progress));
    let live_nodes: HashSet<u64> = live_nodes.map(|node| table_node(table_id(node, 0))).collect();
    let read = read_relation_logs(pipeline, progress);
    let layers: Vec<_> =
        runs.chunk_by(same_layer).map(|l| layer(l, &live_nodes, &read, progress)).collect();
    let is_filling = is_loading(progress) || is_backfilling(pipeline, progress);
    let start = if is_filling { loading_layers(&layers, progress) } else { 0 };
    let end = layers.iter().position(|layer| is_leased(situation, layer)).unwrap_or(layers.len());
    let free = layers.get(start..end).filter(|free| !free.is_empty())?;
    let reads = ReadCost::of(situation, pipeline.id);

    let mut layouts = if is_loading(progress) { BTreeMap::new() } else { layouts(pipeline) };
    let may_copy = free.len() == layers.len() && situation.at_rest.contains(&pipeline.id);

    let (count, reason) = garbage(free, end == layers.len())
        .or_else(|| uncopied(free, &layouts).filter(|_| may_copy))
        .map(|reason| (free.len(), reason))
        .or_else(|| too_many_layers(free, &reads))?;
    let chosen = &free[..count];
    let bottom = start + count == layers.len();
    let mut live_nodes: Vec<_> = live_nodes.into_iter().collect();
    live_nodes.sort_unstable();
    layouts.retain(|_, _| bottom);
    let merge = Merge {
        pipeline: pipeline.id,
        inputs: chosen.iter().flat_map(|layer| layer.runs).cloned().collect(),
        target_level: if bottom { LAST_LEVEL } else { level_for(live_bytes(chosen)) },
        bottom,
        live_nodes,
        trimmed_logs: progress.logs.iter().map(|(node, log)| (*node, log.read_epoch)).collect(),
        trimmed_relation_logs: read,
        layouts: layouts.into_iter().map(|(table, layout)| (table, layout.clone())).collect(),
    };
    let reason = format!("{}: {reason}", pipeline.name);
    let urgency = layers.len() as f64 * (1.0 + reads.probes + PROBES_PER_MISS * reads.misses);
    Some((urgency, CompactionTask { lease: 0, reason, work: Some(Work::Merge(merge)) }))
}

/// The layouts of the relations that queries can read, by state table.
fn layouts(pipeline: &Pipeline) -> BTreeMap<u64, &Layout> {
    let relations = pipeline.steps.iter().filter_map(|step| step.relation.as_ref());
    relations.filter_map(|r| Some((table_id(r.node, 0), r.layout.as_ref()?))).collect()
}

/// The reason to merge all these layers, if many rows of these tables have no copy by column.
fn uncopied(layers: &[Layer<'_>], tables: &BTreeMap<u64, &Layout>) -> Option<String> {
    let stored = layers.iter().flat_map(|layer| layer.runs).flat_map(|run| &run.tables);
    let by_row = stored.filter(|stored| !stored.by_column && tables.contains_key(&stored.table));
    let (bytes, live) = (by_row.map(|stored| stored.bytes).sum::<u64>(), live_bytes(layers));
    (bytes >= MIN_UNCOPIED_BYTES.max(live / MAX_REWRITE_PER_UNCOPIED))
        .then(|| format!("bytes_without_columns {bytes} beside live_bytes {live}"))
}

fn is_loading(progress: &Progress) -> bool {
    !progress.reads.is_empty() && progress.settled_epoch == 0
}

fn is_backfilling(pipeline: &Pipeline, progress: &Progress) -> bool {
    let mut busy = pipeline.nodes().filter(|node| progress.busy_nodes.contains(&node.id));
    busy.any(|node| matches!(node.op, Some(Op::Backfill(_))))
}

/// The nodes that have left the plan, but whose rows a log's reader has yet to take.
fn unread_rows(pipeline: &Pipeline, progress: &Progress) -> impl Iterator<Item = u64> {
    let unread = pipeline.switches().filter(|(log, switch)| !progress.has_read(*log, switch));
    let relations = unread.flat_map(|(_, switch)| switch.difference.iter().chain(&switch.removed));
    let referred = progress.log_references.iter().map(|reference| reference.relation);
    relations.map(|relation| relation.node).chain(referred)
}

/// By relation: the epoch through which no reader needs its log any longer.
fn read_relation_logs(pipeline: &Pipeline, progress: &Progress) -> BTreeMap<u64, u64> {
    let as_stored = |node| table_node(table_id(node, 0));
    let relations = pipeline.nodes().filter(|node| node.stores_relation());
    let mut read: BTreeMap<_, _> =
        relations.map(|node| (as_stored(node.id), progress.epoch)).collect();
    for reference in &progress.log_references {
        let cursor = progress.logs.get(&reference.log).map_or(0, |log| log.read_epoch);
        let slowest = read.entry(as_stored(reference.relation)).or_insert(cursor);
        *slowest = cursor.min(*slowest);
    }
    read
}

fn layer<'a>(
    runs: &'a [Run],
    live_nodes: &HashSet<u64>,
    read_relation_logs: &BTreeMap<u64, u64>,
    progress: &Progress,
) -> Layer<'a> {
    let dead = |stored: &&RunTable| {
        let node = table_node(stored.table);
        let log = progress.logs.get(&node).filter(|_| stored.table == table_id(node, 0));
        let is_relation_log = stored.table == table_id(node, RELATION_LOG_SLOT);
        !live_nodes.contains(&node)
            || is_relation_log && read_relation_logs.get(&node) >= Some(&runs[0].max_epoch)
            || log.is_some_and(|log| log.read_epoch >= runs[0].max_epoch.min(log.written_epoch))
    };
    let tables = runs.iter().flat_map(|run| &run.tables);
    let all_bytes: u64 = tables.clone().map(|stored| stored.bytes).sum();
    let dead_bytes = tables.filter(dead).map(|stored| stored.bytes).sum();
    Layer { runs, live_bytes: all_bytes - dead_bytes, dead_bytes }
}

/// How many of the newest layers to leave alone, because a short load is still writing them.
fn loading_layers(layers: &[Layer<'_>], progress: &Progress) -> usize {
    let Some(placement) = &progress.placement else { return 0 };
    let fresh = |layer: &&Layer<'_>| layer.runs[0].lease == placement.generation;
    Some(layers.iter().take_while(fresh).count()).filter(|n| *n < LOADING_LAYERS).unwrap_or(0)
}

fn is_leased(situation: &Situation<'_>, layer: &Layer<'_>) -> bool {
    let first = &layer.runs[0];
    situation.leased.iter().any(|task| match &task.work {
        Some(Work::Merge(merge)) => merge
            .inputs
            .iter()
            .any(|run| (run.lease, run.sequence) == (first.lease, first.sequence)),
        _ => false,
    })
}

fn live_bytes(layers: &[Layer<'_>]) -> u64 {
    layers.iter().map(|layer| layer.live_bytes).sum()
}

/// The reason to merge all these layers, if their garbage, known or estimated, is at least half the
/// size of the data that would stay.
fn garbage(layers: &[Layer<'_>], reach_bottom: bool) -> Option<String> {
    let (oldest, newer) = layers.split_last()?;
    let dead: u64 = layers.iter().map(|layer| layer.dead_bytes).sum();
    let live = live_bytes(layers);
    if dead >= MIN_GARBAGE_BYTES && dead >= live / 2 {
        return Some(format!("dead_bytes {dead} beside live_bytes {live}"));
    }
    // At worst, each newer entry replaces an old one of its size, and each tombstone one of average
    // size.
    let replaced = live_bytes(newer) + layers.iter().map(|l| deleted_bytes(l, oldest)).sum::<u64>();
    let due = reach_bottom && dead + replaced >= MIN_GARBAGE_BYTES.max(oldest.live_bytes / 2);
    due.then(|| {
        let ratio = 1.0 + (dead + replaced) as f64 / oldest.live_bytes.max(1) as f64;
        format!("space_amplification up to {ratio:.2}")
    })
}

fn deleted_bytes(layer: &Layer<'_>, oldest: &Layer<'_>) -> u64 {
    let deleted = |newer: &RunTable| {
        let mut older = oldest.runs.iter().flat_map(|run| &run.tables);
        let older = older.find(|older| older.table == newer.table).unwrap_or(newer);
        newer.tombstones * (older.bytes / older.entries.max(1))
    };
    layer.runs.iter().flat_map(|run| &run.tables).filter(|t| t.tombstones > 0).map(deleted).sum()
}

/// How many of the newest layers to merge, and why.
fn too_many_layers(layers: &[Layer<'_>], reads: &ReadCost) -> Option<(usize, String)> {
    // Finds the first `least` or more layers of similar size. Any newer layers are merged with
    // them.
    let through_similar = |least: usize| {
        let similar = (0..layers.len()).map(|start| (start, similar_layers(&layers[start..])));
        similar.filter(|(_, count)| *count >= least).map(|(start, count)| start + count).next()
    };
    let (all, ReadCost { probes, misses }) = (layers.len(), reads);
    if let Some(count) = through_similar(FAN_IN) {
        return Some((count, format!("layers {all}")));
    }
    if let Some(count) = through_similar(FAN_IN / 2).filter(|_| *probes >= SLOW_PROBES_PER_LOOKUP) {
        let reason = format!("runs_probed {probes:.1} and cache_misses {misses:.3} per lookup");
        return Some((count, reason));
    }
    (all >= MAX_LAYERS).then(|| (all - MAX_LAYERS / 2, format!("layers {all}")))
}

/// How many layers, from the first, are each at most three times the largest before them.
fn similar_layers(layers: &[Layer<'_>]) -> usize {
    let mut largest = layers.first().map_or(0, |layer| layer.live_bytes);
    let similar = layers.iter().take_while(|layer| {
        let fits = layer.live_bytes <= TINY_LAYER_BYTES.max(3 * largest);
        largest = largest.max(layer.live_bytes);
        fits
    });
    similar.count()
}

/// Level 1 holds merges under 1 MB, and each further level eight times as much.
fn level_for(bytes: u64) -> u32 {
    (bytes / MB).checked_ilog(8).map_or(1, |steps| 2 + steps).min(LAST_LEVEL - 1)
}

/// Runs probed and cache misses per lookup, for one pipeline over all workers.
struct ReadCost {
    probes: f64,
    misses: f64,
}

impl ReadCost {
    fn of(situation: &Situation<'_>, pipeline: u64) -> Self {
        let all = situation.workers.iter().flat_map(|(_, heartbeat)| &heartbeat.reads);
        let stats = all.filter(|stats| stats.pipeline == pipeline);
        let lookups = stats.clone().map(|stats| stats.lookups).sum::<u64>().max(1) as f64;
        Self {
            probes: stats.clone().map(|stats| stats.runs_probed).sum::<u64>() as f64 / lookups,
            misses: (stats.map(|stats| stats.cache_misses).sum::<u64>() as f64 / lookups).min(1.0),
        }
    }
}

fn compact_pool(
    situation: &Situation<'_>,
    worker: &WorkerInfo,
    pool: &PoolStats,
) -> Option<(f64, CompactionTask)> {
    let work = CompactPool { worker_address: worker.address.clone(), pool: pool.pool.clone() };
    let work = Some(Work::CompactPool(work));
    if situation.leased.iter().any(|task| task.work == work) {
        return None;
    }
    let waste = pool.disk_bytes.saturating_sub(pool.live_bytes);
    let level_0_files = pool.files_at_level.first().copied().unwrap_or(0);
    let metric = if waste >= POOL_MIN_WASTE_BYTES.max(pool.live_bytes / 2) {
        format!("disk_bytes {} beside live_bytes {}", pool.disk_bytes, pool.live_bytes)
    } else if level_0_files >= POOL_LEVEL_0_FILES {
        format!("files_at_level_0 {level_0_files}")
    } else if pool.tombstones > pool.entries.max(10_000) {
        format!("tombstones {} beside entries {}", pool.tombstones, pool.entries)
    } else {
        return None;
    };
    let reason = format!("{} pool of {}: {metric}", pool.pool, worker.name);
    // A pool that has outgrown its share of the disk is as pressing as a tree that is due.
    let urgency = FAN_IN as f64 * pool.disk_bytes as f64 / pool.capacity_bytes.max(1) as f64;
    Some((urgency, CompactionTask { lease: 0, reason, work }))
}
