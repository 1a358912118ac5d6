//! The policy on single trees, and over simulated workloads.

use noetl_core::{KB, MB};
use noetl_pb::{
    Backfill, CompactionTask, HeartbeatRequest, Layout, LogProgress, LogReference, Merge, Node,
    Pipeline, Placement, PoolStats, Progress, ReadStats, Relation, Run, RunTable, Step, Tree,
    WorkerInfo, compaction_task::Work, node::Op,
};

use crate::policy::{Situation, choose, stall};

const GENERATION: u64 = 1;
const TABLE: u64 = 4;
const RELATION_LOG: u64 = 6;
const LOG: u64 = 8;
const DROPPED: u64 = 12;

/// A pipeline whose merges yield the sum of their inputs, up to `live_bytes`.
struct Simulation {
    pipeline: Pipeline,
    progress: Progress,
    live_bytes: u64,
    merged_bytes: u64,
}

impl Simulation {
    fn new(live_bytes: u64) -> Self {
        let nodes = [1, 2].map(|id| Node { id, ..Node::default() }).to_vec();
        let steps = vec![Step { nodes, ..Step::default() }];
        let placement = Some(Placement { generation: GENERATION, ..Placement::default() });
        let pipeline = Pipeline { id: 7, name: "p".into(), steps, ..Pipeline::default() };
        let progress = Progress { placement, ..Progress::default() };
        Self { pipeline, progress, live_bytes, merged_bytes: 0 }
    }

    fn runs(&mut self) -> &mut Vec<Run> {
        &mut self.progress.tree.get_or_insert_default().runs
    }

    fn commit(&mut self, table: u64, bytes: u64) {
        self.progress.epoch += 1;
        let run = run(self.progress.epoch, table, bytes);
        self.runs().insert(0, run);
    }

    fn situation(&self) -> Situation<'_> {
        Situation { pipelines: vec![(&self.pipeline, &self.progress)], ..Situation::default() }
    }

    fn reason(&self) -> Option<String> {
        choose(&self.situation()).map(|task| task.reason)
    }

    fn compact(&mut self) {
        while let Some(merge) = choose(&self.situation()).map(merge_of) {
            let bytes = merge.inputs.iter().map(|run| run.bytes).sum::<u64>().min(self.live_bytes);
            self.merged_bytes += bytes;
            let newest = &merge.inputs[0];
            let output =
                Run { lease: 2, level: merge.target_level, ..run(newest.max_epoch, TABLE, bytes) };
            let start = self.runs().iter().position(|run| run == newest).unwrap();
            self.runs().splice(start..start + merge.inputs.len(), [output]);
        }
    }
}

fn run(epoch: u64, table: u64, bytes: u64) -> Run {
    let tables = vec![RunTable { table, bytes, entries: bytes / 100, ..RunTable::default() }];
    Run { lease: GENERATION, sequence: epoch, max_epoch: epoch, bytes, tables, ..Run::default() }
}

fn merge_of(task: CompactionTask) -> Merge {
    let Some(Work::Merge(merge)) = task.work else { panic!("not a merge: {task:?}") };
    merge
}

#[test]
fn layers_space_and_rewriting_stay_bounded() {
    let growing = u64::MAX;
    for (live_bytes, epoch_bytes) in
        [(growing, 300), (growing, 100 * MB), (MB, 300), (500 * MB, 5 * MB)]
    {
        let mut simulation = Simulation::new(live_bytes);
        for _ in 0..10_000 {
            simulation.commit(TABLE, epoch_bytes);
            simulation.compact();
            assert!(simulation.runs().len() <= 24);
            assert!(simulation.runs().iter().map(|run| run.bytes).sum::<u64>() / 2 <= live_bytes);
        }
        let rewritten = simulation.merged_bytes / (10_000 * epoch_bytes);
        // Tiny layers are merged for their number, whatever their bytes.
        let most = if epoch_bytes < KB { 30 } else { 12 };
        assert!(
            rewritten <= most,
            "epochs of {epoch_bytes} bytes were rewritten {rewritten} times"
        );
    }
}

#[test]
fn a_short_load_is_left_alone_until_it_ends_or_its_process_does() {
    let mut simulation = Simulation::new(u64::MAX);
    simulation.progress.reads.insert(1, 1);
    for _ in 0..15 {
        simulation.commit(TABLE, 100 * MB);
        assert_eq!(simulation.reason(), None);
    }
    let loading = simulation.progress.clone();
    simulation.progress.settled_epoch = 15;
    assert!(simulation.reason().unwrap().starts_with("p: space_amplification"));
    simulation.progress = Progress { placement: Some(Placement::default()), ..loading.clone() };
    assert!(simulation.reason().is_some());
    simulation.progress = loading;
    simulation.commit(TABLE, 100 * MB);
    assert!(simulation.reason().is_some());
}

#[test]
fn dropped_tables_read_logs_and_deleted_rows_are_garbage() {
    let mut dropped = Simulation::new(u64::MAX);
    dropped.commit(DROPPED, MB);
    assert!(dropped.reason().unwrap().starts_with("p: dead_bytes 1048576"));

    let mut log = Simulation::new(u64::MAX);
    log.commit(LOG, MB);
    log.progress.logs.insert(2, LogProgress { written_epoch: 1, ..LogProgress::default() });
    assert_eq!(log.reason(), None);
    log.progress.logs.get_mut(&2).unwrap().read_epoch = 1;
    assert_eq!(merge_of(choose(&log.situation()).unwrap()).trimmed_logs[&2], 1);

    let mut deleted = Simulation::new(u64::MAX);
    deleted.commit(TABLE, 100 * MB);
    deleted.commit(TABLE, 5 * MB);
    assert_eq!(deleted.reason(), None);
    deleted.runs()[0].tables[0].tombstones = 600_000;
    assert!(merge_of(choose(&deleted.situation()).unwrap()).bottom);
}

#[test]
fn a_relations_log_is_kept_for_its_slowest_reader_even_if_the_relation_is_gone() {
    for is_in_plan in [true, false] {
        let mut simulation = Simulation::new(u64::MAX);
        let nodes = &mut simulation.pipeline.steps[0].nodes;
        nodes[0].op = Some(Op::Materialize(Default::default()));
        nodes.retain(|node| is_in_plan || node.id != 1);
        (0..2).for_each(|_| simulation.commit(RELATION_LOG, 100 * MB));
        for (log, read_epoch) in [(2, 1), (3, 0)] {
            let progress = &mut simulation.progress;
            progress.logs.insert(log, LogProgress { read_epoch, ..LogProgress::default() });
            progress.log_references.push(LogReference { log, relation: 1, epoch: 2 });
        }
        let merge = |simulation: &Simulation| merge_of(choose(&simulation.situation()).unwrap());
        assert_eq!(merge(&simulation).trimmed_relation_logs[&1], 0);
        simulation.progress.log_references.pop();
        assert_eq!(merge(&simulation).trimmed_relation_logs[&1], 1);
        assert!(merge(&simulation).live_nodes.contains(&1));
        simulation.progress.log_references.pop();
        let last = merge(&simulation);
        assert_eq!(last.trimmed_relation_logs.get(&1), is_in_plan.then_some(&2));
        assert_eq!(last.live_nodes.contains(&1), is_in_plan);
    }
}

#[test]
fn only_layers_newer_than_a_running_merge_are_chosen() {
    let mut simulation = Simulation::new(u64::MAX);
    (0..2).for_each(|_| simulation.commit(TABLE, 100 * MB));
    let running = choose(&simulation.situation()).unwrap();
    (0..8).for_each(|_| simulation.commit(TABLE, KB));
    let next = choose(&Situation { leased: vec![&running], ..simulation.situation() }).unwrap();
    let both = Situation { leased: vec![&running, &next], ..simulation.situation() };
    assert_eq!(choose(&both), None);
    let next = merge_of(next);
    assert_eq!((next.inputs.len(), next.bottom, next.target_level), (8, false, 1));
}

#[test]
fn slow_reads_bring_a_merge_forward() {
    let [mut calm, mut slow] = [(); 2].map(|()| Simulation::new(u64::MAX));
    slow.pipeline.id = 8;
    for (simulation, layers) in [(&mut calm, 9), (&mut slow, 4)] {
        simulation.commit(TABLE, 100 * MB);
        (0..layers).for_each(|_| simulation.commit(TABLE, MB));
    }
    assert_eq!(slow.reason(), None);
    let reads = vec![ReadStats { pipeline: 8, lookups: 100, runs_probed: 500, cache_misses: 20 }];
    let (worker, heartbeat) =
        (WorkerInfo::default(), HeartbeatRequest { reads, ..Default::default() });
    let mut situation = Situation { workers: vec![(&worker, &heartbeat)], ..slow.situation() };
    situation.pipelines.push((&calm.pipeline, &calm.progress));
    let reason = choose(&situation).unwrap().reason;
    assert_eq!(reason, "p: runs_probed 5.0 and cache_misses 0.200 per lookup");
}

#[test]
fn a_wasteful_pool_is_compacted_once() {
    let pool = PoolStats { pool: "data".into(), live_bytes: 100 * MB, ..PoolStats::default() };
    let worker = WorkerInfo { name: "w".into(), ..WorkerInfo::default() };
    let task = |disk_bytes, leased| {
        let pools = vec![PoolStats { disk_bytes, ..pool.clone() }];
        let heartbeat = HeartbeatRequest { pools, ..HeartbeatRequest::default() };
        choose(&Situation { workers: vec![(&worker, &heartbeat)], leased, ..Situation::default() })
    };
    assert_eq!(task(120 * MB, vec![]), None);
    let due = task(200 * MB, vec![]).unwrap();
    assert!(due.reason.starts_with("data pool of w: disk_bytes"));
    assert_eq!(task(200 * MB, vec![&due]), None);
}

#[test]
fn writes_stall_on_layers_and_not_on_the_runs_of_one() {
    let runs =
        |epoch: fn(u64) -> u64| Tree { runs: (0..128).map(|n| run(epoch(n), TABLE, KB)).collect() };
    assert_eq!(stall(&runs(|_| 1)), None);
    assert!(stall(&runs(|n| n)).unwrap().contains("compactor"));
}

#[test]
fn a_backfill_is_left_alone_and_a_table_at_rest_is_copied_by_column() {
    let mut simulation = Simulation::new(u64::MAX);
    let step = &mut simulation.pipeline.steps[0];
    step.relation =
        Some(Relation { node: 1, layout: Some(Layout::default()), ..Relation::default() });
    step.nodes[1].op = Some(Op::Backfill(Backfill::default()));
    simulation.commit(TABLE, 100 * MB);
    assert_eq!(simulation.reason(), None);
    let at_rest = |simulation: &Simulation| {
        choose(&Situation { at_rest: [7].into(), ..simulation.situation() })
    };
    assert!(merge_of(at_rest(&simulation).unwrap()).layouts.contains_key(&TABLE));
    simulation.runs()[0].tables[0].by_column = true;
    assert!(at_rest(&simulation).is_none());

    simulation.progress.busy_nodes.push(2);
    (0..10).for_each(|_| simulation.commit(LOG, 100 * MB));
    assert_eq!(simulation.reason(), None);
    simulation.progress.busy_nodes.clear();
    assert!(simulation.reason().is_some());
}
