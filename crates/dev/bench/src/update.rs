//! What a one-row update costs an operator, on a small relation and on a large one.
//!
//! A time is that of the change and the barrier after it, with no upload. It is taken with the
//! operator's state in memory, and again on a new operator that must read what it needs from runs.

use std::{collections::HashSet, sync::Arc, time::Instant};

use anyhow::{Context, Result, ensure};
use arrow::array::{ArrayRef, Int64Array};
use clap::Args;
use noetl_core::MB;
use noetl_pb::{
    Aggregate, AggregateCall, Barrier, Column, Join, Node, SortKey, TopN, Tree, node::Op,
};
use noetl_state::{PipelineState, StateStore};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Signals};
use object_store::memory::InMemory;
use rand::{Rng, SeedableRng, rngs::StdRng};

/// The columns of a row, whose value starts as its id.
const ID: u32 = 0;
const KEY: u32 = 1;
const VALUE: u32 = 2;
const ROWS_PER_KEY: i64 = 10;
/// Both sizes are loaded in this many epochs, so that they have the same number of layers of runs.
const LOAD_EPOCHS: i64 = 4;
const VNODES: u16 = 256;

/// A one-row update to an aggregate, a min, a join and a top-N, at two sizes
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(i64).range(10_000..))]
    small: i64,
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(i64).range(10_000..))]
    large: i64,
    /// How many updates to take the median of
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(i64).range(1..=5000))]
    updates: i64,
}

struct Case {
    name: &'static str,
    op: Op,
    /// The update moves the least value to the top. Otherwise it changes a random row's.
    moves_least: bool,
}

fn cases() -> [Case; 4] {
    let call = |function: &str, result: &str| AggregateCall {
        function: function.into(),
        arguments: vec![VALUE],
        argument_types: vec!["bigint".into()],
        result_type: result.into(),
        ..AggregateCall::default()
    };
    let calls = vec![call("count", "bigint"), call("sum", "numeric")];
    let sums = Aggregate { group: vec![KEY], distribution: vec![0], calls, ..Aggregate::default() };
    let least = Aggregate { calls: vec![call("min", "bigint")], ..Aggregate::default() };
    let output = vec![ID, VALUE, 3 + VALUE];
    let join = Join { left_keys: vec![KEY], right_keys: vec![ID], output, ..Join::default() };
    let order = vec![SortKey { column: VALUE, ..SortKey::default() }];
    let top = TopN { order, limit: Some(10), ..TopN::default() };
    [
        Case {
            name: "count and sum, 10 rows a group",
            op: Op::Aggregate(sums),
            moves_least: false,
        },
        Case { name: "min of one group, least row", op: Op::Aggregate(least), moves_least: true },
        Case { name: "join, 10 rows a key", op: Op::Join(join), moves_least: false },
        Case { name: "top 10, first row", op: Op::TopN(top), moves_least: true },
    ]
}

/// The median time of an update, and its mean number of state reads.
#[derive(Clone, Copy)]
struct Cost {
    micros: f64,
    reads: f64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Options { small, large, updates } = *options;
    println!(
        "| update | state | µs at {small} | µs at {large} | ratio | reads at {small} | reads at {large} |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for case in cases() {
        let costs = runtime.block_on(costs(&case, [small, large], updates))?;
        for (state, [small, large]) in ["in memory", "in runs"].iter().zip(costs) {
            let ratio = large.micros / small.micros;
            print!(
                "| {} | {state} | {:.1} | {:.1} | {ratio:.2} ",
                case.name, small.micros, large.micros
            );
            println!("| {:.1} | {:.1} |", small.reads, large.reads);
        }
    }
    Ok(())
}

struct RunningOperator {
    operator: Box<dyn Operator>,
    state: PipelineState,
    epoch: u64,
}

impl RunningOperator {
    fn new(case: &Case, store: &StateStore, tree: &Tree, epoch: u64) -> Result<Self> {
        let state =
            PipelineState::new(store.snapshot(0, tree.clone(), Arc::new(())), 1, HashSet::new());
        let context = OperatorContext {
            memory: noetl_stream::MemoryBudget::default(),
            node: Arc::new(Node { op: Some(case.op.clone()), ..Node::default() }),
            inputs: vec![vec![Column::new("", "bigint"); 3]; 2],
            vnodes: (0..VNODES).collect(),
            vnode_count: VNODES,
            state: state.clone(),
            signals: Signals::default(),
        };
        let operator = noetl_operators::build(&context)?.context("not a relational node")?;
        Ok(Self { operator, state, epoch })
    }

    async fn barrier(&mut self, out: &mut Vec<Change>) -> Result<()> {
        self.epoch += 1;
        let (barrier, mut frontier) =
            (Barrier { epoch: self.epoch, ..Barrier::default() }, Frontier::COMPLETE);
        Ok(self.operator.barrier(&barrier, &mut frontier, out).await?)
    }

    async fn insert(&mut self, input: usize, ids: std::ops::Range<i64>) -> Result<()> {
        for first in ids.clone().step_by(BATCH_ROWS) {
            let ids: Vec<i64> = (first..ids.end.min(first + BATCH_ROWS as i64)).collect();
            let rows = Change::inserts(columns(&ids, &ids), ids.len());
            self.operator.change(input, rows, &mut Vec::new()).await?;
        }
        Ok(())
    }

    /// Changes one row's value, and returns the microseconds that this and the next barrier took.
    async fn update(&mut self, id: i64, new_value: i64) -> Result<f64> {
        let change = Change::weighted(columns(&[id, id], &[id, new_value]), vec![-1, 1]);
        let (mut out, started) = (Vec::new(), Instant::now());
        self.operator.change(0, change, &mut out).await?;
        self.barrier(&mut out).await?;
        let micros = started.elapsed().as_secs_f64() * 1e6;
        ensure!(
            out.iter().map(|change| change.rows).sum::<usize>() == 2,
            "one result row should change"
        );
        Ok(micros)
    }
}

fn columns(ids: &[i64], values: &[i64]) -> Vec<ArrayRef> {
    let keys = ids.iter().map(|id| id / ROWS_PER_KEY).collect();
    [ids.to_vec(), keys, values.to_vec()]
        .map(|column| Arc::new(Int64Array::from(column)) as _)
        .into()
}

/// An operator with its rows loaded, and the rows to update.
struct LoadedOperator {
    store: StateStore,
    tree: Tree,
    running: RunningOperator,
    rows: i64,
    ids: Vec<i64>,
}

impl LoadedOperator {
    async fn new(case: &Case, rows: i64, updates: i64) -> Result<Self> {
        let store = StateStore::new(Arc::new(InMemory::new()), None, 512 * MB);
        let mut tree = Tree::default();
        let mut running = RunningOperator::new(case, &store, &tree, 0)?;
        if matches!(case.op, Op::Join(_)) {
            running.insert(1, 0..rows / ROWS_PER_KEY + 1).await?;
        }
        for part in 0..LOAD_EPOCHS {
            running.insert(0, rows * part / LOAD_EPOCHS..rows * (part + 1) / LOAD_EPOCHS).await?;
            running.barrier(&mut Vec::new()).await?;
            tree.runs.splice(0..0, running.state.upload(running.epoch).await?);
            running.state.advance(store.snapshot(0, tree.clone(), Arc::new(())), running.epoch);
        }
        let (mut random, stride) = (StdRng::seed_from_u64(1), rows / updates);
        let mut ids: Vec<i64> =
            (0..updates).map(|update| update * stride + random.random_range(0..stride)).collect();
        rand::seq::SliceRandom::shuffle(&mut ids[..], &mut random);
        Ok(Self { store, tree, running, rows, ids })
    }

    fn reads(&self) -> u64 {
        self.store.read_stats().iter().map(|stats| stats.lookups).sum()
    }

    /// Times one update. With `recovered`, it goes to a new operator that has only the stored runs.
    async fn update(&mut self, case: &Case, number: i64, recovered: bool) -> Result<f64> {
        let random = self.ids[number as usize];
        if recovered {
            let mut fresh =
                RunningOperator::new(case, &self.store, &self.tree, self.running.epoch)?;
            return fresh.update(if case.moves_least { 0 } else { random }, self.rows).await;
        }
        self.running
            .update(if case.moves_least { number } else { random }, self.rows + number)
            .await
    }
}

/// Both sizes' costs with the state in memory, and with it in runs.
async fn costs(case: &Case, sizes: [i64; 2], updates: i64) -> Result<[[Cost; 2]; 2]> {
    let small = LoadedOperator::new(case, sizes[0], updates).await?;
    let mut both = [small, LoadedOperator::new(case, sizes[1], updates).await?];
    let in_memory = measure_updates(case, &mut both, updates, false).await?;
    // The first pass over the runs brings their blocks into the cache.
    measure_updates(case, &mut both, updates, true).await?;
    Ok([in_memory, measure_updates(case, &mut both, updates, true).await?])
}

/// The sizes take turns, so that a noisy moment does not fall on one of them alone.
async fn measure_updates(
    case: &Case,
    both: &mut [LoadedOperator; 2],
    updates: i64,
    recovered: bool,
) -> Result<[Cost; 2]> {
    let before = both.each_ref().map(LoadedOperator::reads);
    let mut times = [Vec::new(), Vec::new()];
    for number in 0..updates {
        for (loaded, times) in both.iter_mut().zip(&mut times) {
            times.push(loaded.update(case, number, recovered).await?);
        }
    }
    Ok([0, 1].map(|size| {
        times[size].sort_by(f64::total_cmp);
        let reads = (both[size].reads() - before[size]) as f64 / updates as f64;
        Cost { micros: times[size][times[size].len() / 2], reads }
    }))
}
