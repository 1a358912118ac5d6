//! Runs a chain of operators as one actor would, and adds up what comes out.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, AsArray},
    datatypes::DataType,
};
use noetl_core::{MB, MemoryLimit, Result, table_id};
use noetl_pb::{Barrier, Column, Node, TimeBound, Tree, node::Op};
use noetl_state::{PipelineState, StateStore};
use noetl_stream::{
    BATCH_ROWS, Change, Frontier, MemoryBudget, Operator, OperatorContext, Signals,
};
use noetl_types::{ColumnBuilder, ColumnWriter, Type};
use object_store::memory::InMemory;

use super::{Row, TextRow};
use crate::ordinal::{from_ordinals, is_timestamp, ordinals};

const WATERMARK_NODE: u64 = 99;

pub(super) fn bound(column: u32) -> Option<TimeBound> {
    Some(TimeBound { column, watermark_nodes: vec![WATERMARK_NODE], lag_micros: 0 })
}

pub(super) struct Harness {
    contexts: Vec<OperatorContext>,
    operators: Vec<Box<dyn Operator>>,
    store: StateStore,
    state: PipelineState,
    tree: Tree,
    pub(super) signals: Signals,
    pub(super) barrier: Barrier,
    frontier: Frontier,
    result: BTreeMap<TextRow, i64>,
    /// The rows that have come out, whatever their weights.
    pub(super) emitted: usize,
}

impl Harness {
    pub(super) async fn new(op: Op, inputs: &[&[&str]]) -> Self {
        Self::chain(vec![(Node { op: Some(op), ..Node::default() }, inputs)]).await
    }

    /// Each node with the types of its inputs. Each feeds the next.
    pub(super) async fn chain(nodes: Vec<(Node, &[&[&str]])>) -> Self {
        let store = StateStore::new(Arc::new(InMemory::new()), None, 16 * MB);
        let state =
            PipelineState::new(store.snapshot(0, Tree::default(), Arc::new(())), 1, HashSet::new());
        let signals = Signals::default();
        let columns = |types: &&[&str]| types.iter().map(|of| Column::new("", of)).collect();
        let contexts = nodes.into_iter().zip(1..).map(|((node, inputs), id)| OperatorContext {
            node: Arc::new(Node { id, step: "view".into(), ..node }),
            inputs: inputs.iter().map(columns).collect(),
            vnodes: (0..4).collect(),
            vnode_count: 4,
            state: state.clone(),
            signals: signals.clone(),
            memory: MemoryBudget::default(),
        });
        let mut harness = Self {
            contexts: contexts.collect(),
            operators: Vec::new(),
            store,
            state,
            tree: Tree::default(),
            signals,
            barrier: Barrier::default(),
            frontier: Frontier::COMPLETE,
            result: BTreeMap::new(),
            emitted: 0,
        };
        harness.restart();
        harness.barrier().await;
        harness
    }

    /// Rebuilds the operators, as after a crash. Call it only straight after a barrier.
    pub(super) fn restart(&mut self) {
        self.operators = self.contexts.iter().map(|c| crate::build(c).unwrap().unwrap()).collect();
    }

    /// Rebuilds the operators under a memory limit.
    pub(super) fn limit_memory(&mut self, bytes: u64) {
        let memory = MemoryBudget::within(MemoryLimit::new(bytes), &std::env::temp_dir());
        self.contexts.iter_mut().for_each(|context| context.memory = memory.clone());
        self.restart();
    }

    pub(super) async fn spill(&mut self) {
        for index in 0..self.operators.len() {
            let mut changes = Vec::new();
            self.operators[index].spill(&mut changes).await.unwrap();
            self.feed(index + 1, 0, changes).await.unwrap();
        }
    }

    pub(super) fn evict(&mut self) {
        self.operators.iter_mut().for_each(|operator| operator.evict());
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.operators.iter().map(|operator| operator.memory_bytes()).sum()
    }

    pub(super) fn lookups(&self) -> u64 {
        self.store.read_stats().iter().map(|stats| stats.lookups).sum()
    }

    pub(super) fn set_watermark(&mut self, micros: i64) {
        // Alternate between the two ways in which a watermark reaches operators.
        if micros % 2 == 0 {
            self.barrier.watermarks.insert(WATERMARK_NODE, micros);
        } else {
            self.frontier.watermark = micros;
        }
    }

    pub(super) async fn push(&mut self, input: usize, rows: &[(Row, i64)]) {
        let types = crate::input_types(&self.contexts[0], input).unwrap();
        let column = |(index, of): (usize, &Type)| {
            let values = rows.iter().map(|(row, _)| row[index]);
            if is_timestamp(of) {
                return from_ordinals(values.collect(), of).unwrap();
            }
            parse(of, values.map(|value| value.map(|value| value.to_string())))
        };
        let columns = types.iter().enumerate().map(column).collect();
        let change = Change::weighted(columns, rows.iter().map(|row| row.1).collect());
        self.feed(0, input, vec![change]).await.unwrap();
    }

    /// Pushes one row, given in PostgreSQL's text form, and then a barrier.
    pub(super) async fn step(&mut self, values: &[&str], weight: i64) -> Result<()> {
        let types = crate::input_types(&self.contexts[0], 0)?;
        let value = |text: &str| (text != "NULL").then(|| text.to_owned());
        let columns =
            types.iter().zip(values).map(|(of, text)| parse(of, [value(text)].into_iter()));
        self.feed(0, 0, vec![Change::weighted(columns.collect(), vec![weight])]).await?;
        self.try_barrier().await
    }

    async fn feed(&mut self, first: usize, input: usize, mut changes: Vec<Change>) -> Result<()> {
        for operator in &mut self.operators[first..] {
            for change in std::mem::take(&mut changes) {
                operator.change(input, change, &mut changes).await?;
            }
        }
        for change in changes {
            assert!(change.rows <= BATCH_ROWS);
            let columns: Vec<_> = change.columns.iter().map(texts).collect();
            for row in 0..change.rows {
                let values: TextRow = columns.iter().map(|column| column[row].clone()).collect();
                let count = self.result.entry(values.clone()).or_default();
                *count += change.weight(row);
                assert!(*count >= 0 && change.weight(row) != 0, "{values:?} was never emitted");
            }
            self.emitted += change.rows;
        }
        Ok(())
    }

    pub(super) async fn barrier(&mut self) {
        self.try_barrier().await.unwrap();
    }

    async fn try_barrier(&mut self) -> Result<()> {
        self.barrier.epoch += 1;
        self.state.close(self.barrier.epoch);
        for index in 0..self.operators.len() {
            let (mut changes, mut frontier) = (Vec::new(), self.frontier);
            self.operators[index].barrier(&self.barrier, &mut frontier, &mut changes).await?;
            self.feed(index + 1, 0, changes).await?;
        }
        self.signals.set_aside.save(&self.barrier).await
    }

    /// Moves what is buffered to the object store, and returns whether there was anything.
    pub(super) async fn commit(&mut self) -> bool {
        let before = self.tree.runs.len();
        for epoch in 0..=self.barrier.epoch {
            self.tree.runs.splice(0..0, self.state.upload(epoch).await.unwrap());
        }
        self.state
            .advance(self.store.snapshot(0, self.tree.clone(), Arc::new(())), self.barrier.epoch);
        self.tree.runs.len() > before
    }

    pub(super) async fn stored_entries(&self) -> usize {
        let mut count = 0;
        for (context, slot) in self.contexts.iter().flat_map(|c| (0..4).map(move |slot| (c, slot)))
        {
            let mut cursor = self.state.table(table_id(context.node.id, slot)).scan(&[], None);
            while let Some(entries) = cursor.next(1000).await.unwrap() {
                count += entries.keys.len();
            }
        }
        count
    }

    /// The current result, sorted, with a row repeated for each of its copies.
    pub(super) fn result(&self) -> Vec<TextRow> {
        let copies = self.result.iter().map(|(row, n)| std::iter::repeat_n(row, *n as usize));
        copies.flatten().cloned().collect()
    }

    /// The result as `a,b;c,d`.
    pub(super) fn shown(&self) -> String {
        let row = |row: TextRow| {
            row.into_iter().map(|v| v.unwrap_or("NULL".into())).collect::<Vec<_>>().join(",")
        };
        self.result().into_iter().map(row).collect::<Vec<_>>().join(";")
    }
}

fn parse(of: &Type, values: impl Iterator<Item = Option<String>>) -> ArrayRef {
    let mut builder = ColumnBuilder::new(of, 0);
    for value in values {
        match value {
            Some(text) => builder.push_text(&text).unwrap(),
            None => builder.push_null(),
        }
    }
    builder.finish()
}

fn texts(column: &ArrayRef) -> Vec<Option<String>> {
    if matches!(column.data_type(), DataType::Timestamp(..)) {
        let times = ordinals(column);
        return (0..column.len())
            .map(|row| column.is_valid(row).then(|| times[row].to_string()))
            .collect();
    }
    if let Some(truths) = column.as_boolean_opt() {
        return truths.iter().map(|truth| Some(u8::from(truth?).to_string())).collect();
    }
    let writer = ColumnWriter::new(column).unwrap();
    (0..column.len()).map(|row| writer.string(row)).collect()
}
