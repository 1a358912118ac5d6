//! What the suites share: actors on real state, with a stand-in for meta's barriers and commits.

mod relations;
mod table;
mod watermarks;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use arrow::array::ArrayRef;
use futures::TryStreamExt;
use noetl_core::{MB, Result};
use noetl_pb::{Barrier, Column, Layout, Node, Relation, Run, Tree, node::Op};
use noetl_state::{PipelineState, Snapshot, StateStore};
use noetl_stream::{Change, Frontier, MemoryBudget, Operator, OperatorContext, Signals};
use noetl_types::{ColumnBuilder, row_text};
use object_store::memory::InMemory;

use crate::{RelationReader, Watermarks};

const VNODES: u16 = 8;
const SOURCE: u64 = 9;
const READING: Frontier = Frontier { complete: false, any_rows: true, ..Frontier::COMPLETE };
const READ: Frontier = Frontier { complete: true, ..READING };

/// Rows as `(1, a)`, with their net weights.
type Bag = BTreeMap<String, i64>;

fn bag<T: ToString>(rows: impl IntoIterator<Item = (T, i64)>) -> Bag {
    let mut bag = Bag::new();
    rows.into_iter().for_each(|(row, weight)| *bag.entry(row.to_string()).or_default() += weight);
    bag.retain(|_, weight| *weight != 0);
    bag
}

fn listed(changes: &[Change]) -> Vec<(String, i64)> {
    let rows = |c: &Change| {
        (0..c.rows).map(|r| (row_text(&c.columns, r), c.weight(r))).collect::<Vec<_>>()
    };
    changes.iter().flat_map(rows).collect()
}

/// Columns from rows of space-separated values, where `-` is NULL.
fn columns(types: &[&str], rows: &[impl AsRef<str>]) -> Vec<ArrayRef> {
    let column = |(index, of): (usize, &&str)| {
        let mut builder = ColumnBuilder::new(&of.parse().unwrap(), rows.len());
        for row in rows {
            match row.as_ref().split(' ').nth(index).unwrap() {
                "-" => builder.push_null(),
                text => builder.push_text(text).unwrap(),
            }
        }
        builder.finish()
    };
    types.iter().enumerate().map(column).collect()
}

/// Keyed by `k`, or a multiset.
fn layout(types: &[&str], multiset: bool) -> Layout {
    Layout {
        columns: ["k", "v", "w"]
            .iter()
            .zip(types)
            .map(|(name, of)| Column::new(*name, of))
            .collect(),
        key: if multiset { (0..types.len() as u32).collect() } else { vec![0] },
        multiset,
        distribution: vec![0],
    }
}

fn node(id: u64, op: Op) -> Node {
    Node { id, op: Some(op), ..Node::default() }
}

/// A chain of nodes, run by one or more actors.
struct Harness {
    nodes: Vec<Node>,
    store: StateStore,
    runs: Vec<Run>,
    state: PipelineState,
    actors: Vec<Vec<Box<dyn Operator>>>,
    signals: Signals,
    barrier: Barrier,
    /// Whether every operator spills after each change that is sent.
    spills: bool,
    /// What the last node has emitted since this was last taken.
    emitted: Vec<Change>,
}

impl Harness {
    async fn new(nodes: Vec<Node>) -> Self {
        let mut harness = Self {
            nodes,
            store: StateStore::new(Arc::new(InMemory::new()), None, 16 * MB),
            runs: Vec::new(),
            state: PipelineState::in_memory(),
            actors: Vec::new(),
            signals: Signals::default(),
            barrier: Barrier { reads: [(SOURCE, 1)].into(), ..Barrier::default() },
            spills: false,
            emitted: Vec::new(),
        };
        harness.deploy(1).await;
        harness
    }

    fn snapshot(&self) -> Snapshot {
        self.store.snapshot(1, Tree { runs: self.runs.clone() }, Arc::new(()))
    }

    /// Starts again from the last commit.
    async fn deploy(&mut self, actors: u16) {
        self.build_actors(actors);
        self.barrier(READING).await.unwrap();
    }

    fn build_actors(&mut self, actors: u16) {
        let watermarks = Watermarks::new(self.nodes.iter(), &self.barrier.watermarks);
        self.state = PipelineState::new(self.snapshot(), 1, HashSet::new());
        let build = |actor: u16, node: &Node| {
            let context = OperatorContext {
                node: Arc::new(node.clone()),
                inputs: Vec::new(),
                vnodes: (0..VNODES).filter(|vnode| vnode % actors == actor).collect(),
                vnode_count: VNODES,
                state: self.state.clone(),
                signals: self.signals.clone(),
                memory: MemoryBudget::default(),
            };
            crate::build(&context, &watermarks).unwrap().unwrap()
        };
        let chain = |actor| self.nodes.iter().map(|node| build(actor, node)).collect();
        self.actors = (0..actors).map(chain).collect();
    }

    async fn send(&mut self, change: Change) -> Result<()> {
        let (mut vnodes, count) = (Vec::new(), self.actors.len());
        noetl_codec::vnodes(&change.columns[..1], change.rows, VNODES, &mut vnodes)?;
        for (actor, chain) in self.actors.iter_mut().enumerate() {
            let own = vnodes.iter().map(|vnode| Some(usize::from(*vnode) % count == actor));
            let mut changes = vec![change.filter(&own.collect())?];
            for operator in chain {
                changes = feed(operator, changes).await?;
                if self.spills {
                    operator.spill(&mut changes).await?;
                }
            }
            self.emitted.extend(changes);
        }
        Ok(())
    }

    /// Commits an epoch, and says whether every actor was complete.
    async fn barrier(&mut self, input: Frontier) -> Result<bool> {
        self.barrier.epoch += 1;
        let (mut complete, mut watermarks) = (true, self.barrier.watermarks.clone());
        for chain in &mut self.actors {
            let (mut changes, mut frontier) = (Vec::new(), input);
            for operator in chain {
                changes = feed(operator, changes).await?;
                operator.barrier(&self.barrier, &mut frontier, &mut changes).await?;
            }
            self.emitted.extend(changes);
            complete &= frontier.complete;
            self.signals.report(|report| {
                for (node, reached) in std::mem::take(&mut report.watermarks) {
                    let agreed = watermarks.entry(node).or_insert(reached);
                    *agreed = reached.max(*agreed);
                }
            });
        }
        self.barrier.watermarks = watermarks;
        self.runs.splice(..0, self.state.upload(self.barrier.epoch).await?);
        self.state.advance(self.snapshot(), self.barrier.epoch);
        Ok(complete)
    }

    /// Lets each actor's last operator produce, if it is ready to. Returns the rows that it emitted.
    async fn produce(&mut self) -> usize {
        let mut changes = Vec::new();
        for operator in self.actors.iter_mut().filter_map(|chain| chain.last_mut()) {
            let mut context = std::task::Context::from_waker(std::task::Waker::noop());
            if operator.poll_ready(&mut context).is_ready() {
                operator.produce(&mut changes).await.unwrap();
            }
        }
        let rows = changes.iter().map(|change| change.rows).sum();
        self.emitted.extend(changes);
        rows
    }

    async fn settle(&mut self) {
        while !self.barrier(READ).await.unwrap() {
            assert!(!self.signals.take_report().busy_nodes.is_empty());
        }
    }

    fn take(&mut self) -> Vec<(String, i64)> {
        listed(&std::mem::take(&mut self.emitted))
    }

    fn reader(&self, node: u64, layout: &Layout) -> RelationReader {
        let relation = Relation { node, layout: Some(layout.clone()), ..Relation::default() };
        RelationReader::new(self.snapshot(), &relation, VNODES).unwrap()
    }

    async fn stored(&self, node: u64, layout: &Layout) -> Bag {
        let (reader, mut changes) = (self.reader(node, layout), Vec::new());
        let all: Vec<_> = (0..layout.columns.len()).collect();
        for part in 0..3 {
            let batches: Vec<_> =
                reader.share(&all, vec![], (part, 3)).try_collect().await.unwrap();
            changes.extend(batches.into_iter().map(Change::from_batch));
        }
        bag(listed(&changes))
    }
}

async fn feed(operator: &mut Box<dyn Operator>, changes: Vec<Change>) -> Result<Vec<Change>> {
    let mut out = Vec::new();
    for change in changes.into_iter().filter(|change| change.rows > 0) {
        operator.change(0, change, &mut out).await?;
    }
    Ok(out)
}
