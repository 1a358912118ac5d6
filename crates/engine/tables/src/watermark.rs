//! Event time: how far it has got, and which changes are too late.
//!
//! Operators free the state of times behind a watermark, so no insert or retraction of such a row
//! may reach them. Where a Watermark node follows a Table or a Materialize, that node refuses the
//! change before it stores it, so that it agrees with its readers.
//!
//! Each actor reports the watermark that its own rows have reached. Meta sends the highest report
//! round with the next barrier, so that an idle actor keeps up.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use arrow::{
    array::{Array, AsArray, BooleanArray, TimestampMicrosecondArray},
    buffer::BooleanBuffer,
    compute::{max, min},
};
use async_trait::async_trait;
use noetl_core::{Error, Result};
use noetl_pb::{Barrier, Node, node::Op};
use noetl_stream::{
    Change, Frontier, Operator, OperatorContext, Output, Signals, set_aside::SetAside,
};

use crate::refusal::Refused;

/// The watermarks of one pipeline, by the node that enforces each.
#[derive(Default)]
pub struct Watermarks(HashMap<u64, Watermark>);

impl Watermarks {
    /// `committed` is how far each Watermark node had got at the last checkpoint. It must hold from
    /// the start, since rows can be emitted at the first barrier.
    pub fn new<'a>(nodes: impl Iterator<Item = &'a Node>, committed: &BTreeMap<u64, i64>) -> Self {
        let (mut watermarks, mut relations) = (HashMap::new(), HashSet::new());
        for node in nodes {
            match &node.op {
                Some(Op::Table(_) | Op::Materialize(_)) => _ = relations.insert(node.id),
                Some(Op::Watermark(spec)) => {
                    let input = node.inputs.first().map(|input| input.node);
                    let enforcer = input.filter(|id| relations.contains(id)).unwrap_or(node.id);
                    let watermark = Watermark {
                        node: Arc::new(node.clone()),
                        signals: Signals::default(),
                        set_aside: None,
                        column: spec.column as usize,
                        delay_micros: spec.delay_micros,
                        current: committed.get(&node.id).copied().unwrap_or(i64::MIN),
                        latest_time: None,
                    };
                    watermarks.insert(enforcer, watermark);
                }
                _ => {}
            }
        }
        Self(watermarks)
    }

    /// The nodes that enforce another watermark than they did in `before`, or none any longer. A
    /// table's own node does not show that.
    pub fn changed_enforcers<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = u64> {
        let rule = |all: &'a Self, enforcer: &u64| {
            let node = &all.0.get(enforcer)?.node;
            Some((node.id, &node.op, &node.columns, node.continue_on_error))
        };
        let enforcers = self.0.keys().chain(before.0.keys());
        enforcers.filter(move |id| rule(self, id) != rule(before, id)).copied()
    }

    pub(crate) fn enforced_by(&self, context: &OperatorContext) -> Option<Watermark> {
        let watermark = self.0.get(&context.node.id)?.clone();
        let set_aside = Some(SetAside::new(context));
        Some(Watermark { signals: context.signals.clone(), set_aside, ..watermark })
    }
}

/// One actor's copy of a watermark.
#[derive(Clone)]
pub(crate) struct Watermark {
    node: Arc<Node>,
    signals: Signals,
    /// Of the node that enforces it; absent until an actor of that node has taken its copy.
    set_aside: Option<SetAside>,
    column: usize,
    delay_micros: i64,
    /// Rows with an earlier time are late.
    current: i64,
    /// The latest time emitted that the watermark has not followed yet.
    latest_time: Option<i64>,
}

impl Watermark {
    fn times<'a>(&self, change: &'a Change) -> Result<&'a TimestampMicrosecondArray> {
        let times = change.columns[self.column].as_primitive_opt();
        times.ok_or_else(|| Error::internal("a watermark's column is not a timestamp"))
    }

    /// `None` if no row is late. A NULL time never is.
    pub(crate) fn late_rows(&self, change: &Change) -> Result<Option<BooleanBuffer>> {
        let times = self.times(change)?;
        let is_late = |row| times.is_valid(row) && times.value(row) < self.current;
        let any = min(times).is_some_and(|earliest| earliest < self.current);
        Ok(any.then(|| BooleanBuffer::collect_bool(change.rows, is_late)))
    }

    /// Counts rows that are being emitted towards the next watermark.
    pub(crate) fn observe(&mut self, change: &Change) -> Result<()> {
        self.latest_time = self.latest_time.max(max(self.times(change)?));
        Ok(())
    }

    /// Refuses each key that has a late row, old or new. `key_of` numbers the rows' keys, and a
    /// key's rows are next to each other. Gives the rest of the change, and the refused keys.
    pub(crate) fn admit(
        &mut self,
        mut change: Change,
        key_of: impl Fn(usize) -> usize,
    ) -> Result<(Change, Vec<usize>)> {
        let mut refused = Vec::new();
        if let Some(late) = self.late_rows(&change)? {
            for row in late.set_indices() {
                if refused.last() != Some(&key_of(row)) {
                    refused.push(key_of(row));
                    self.refuse(&change, row)?;
                }
            }
            let is_admitted = |row| refused.binary_search(&key_of(row)).is_err();
            let admitted = BooleanBuffer::collect_bool(change.rows, is_admitted);
            change = change.filter(&BooleanArray::new(admitted, None))?;
        }
        self.observe(&change)?;
        Ok((change, refused))
    }

    /// Fails, or under `on_error: continue` sets the row aside.
    pub(crate) fn refuse(&self, change: &Change, row: usize) -> Result<()> {
        let refused = Refused::row(&self.node.columns, change, row);
        let (name, text) = (&self.node.columns[self.column].name, &refused.text);
        let effect =
            if change.weight(row) < 0 { ", so it cannot be changed or deleted" } else { "" };
        let error = Error::failed(format!(
            "`{name}` is behind the watermark in row {text}{effect}; raise `watermark.delay`, or \
             set late changes aside with `on_error: continue`"
        ));
        match &self.set_aside {
            Some(set_aside) => refused.fail_or_set_aside(&self.node, set_aside, error),
            None => Err(error),
        }
    }

    /// Moves the watermark, once everything of the barrier's epoch has been emitted.
    pub(crate) fn advance(&mut self, barrier: &Barrier, frontier: &mut Frontier) {
        // A backfill brings rows in key order, so its times say nothing about those to come.
        let latest_time = self.latest_time.take_if(|_| !frontier.backfilling);
        let slowest = std::mem::replace(&mut frontier.slowest_time, i64::MAX);
        // A time that is held back counts once the slow partition has caught up, or is idle.
        self.latest_time = self.latest_time.max(latest_time.filter(|time| *time > slowest));
        let reached = (latest_time.filter(|_| slowest > i64::MIN))
            .map(|time| time.min(slowest).saturating_sub(self.delay_micros));
        let agreed = barrier.watermarks.get(&self.node.id).copied();
        self.current = self.current.max(agreed.max(reached).unwrap_or(i64::MIN));
        frontier.watermark = self.current;
        let report = reached.map(|time| (self.node.id, time));
        self.signals.report(|all| all.watermarks.extend(report));
    }
}

/// The Watermark node. It has nothing to do if the node before it enforces the watermark.
pub(crate) struct WatermarkFilter(pub(crate) Option<Watermark>);

#[async_trait]
impl Operator for WatermarkFilter {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        match &mut self.0 {
            Some(watermark) => out.emit(watermark.admit(change, |row| row)?.0).await,
            None => out.emit(change).await,
        }
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _: &mut dyn Output,
    ) -> Result<()> {
        if let Some(watermark) = &mut self.0 {
            watermark.advance(barrier, frontier);
        }
        Ok(())
    }
}
