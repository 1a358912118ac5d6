//! Brings a new reader up to date with a stored relation, while that goes on changing.
//!
//! At a barrier the relation has stored every change that it emitted. So a change to a key that the
//! scan has not reached can be dropped: the scan will read the changed row.
//!
//! Until the next change comes, the relation stays as it was at that barrier. So the scan *runs
//! ahead* meanwhile, and the next slice is under way while the last is uploaded and committed.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use async_trait::async_trait;
use noetl_codec::Rows;
use noetl_core::{Result, table_id};
use noetl_pb::{Barrier, Node};
use noetl_state::StateTable;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output, Signals};

use crate::{
    layout::RelationCodec,
    scan::{ResumableScan, SliceBudget},
};

const SLICE_TIME: Duration = Duration::from_millis(250);
/// The scan runs ahead in steps of this many rows, and only once meta grants slices this large,
/// which shows that the rows are cheap.
const STEP_ROWS: usize = 1 << 14;

pub(crate) struct Backfill {
    node: Arc<Node>,
    signals: Signals,
    codec: RelationCodec,
    relation: StateTable,
    scan: ResumableScan,
    /// While it may run ahead: the relation at the last barrier, and the rows of the last slice.
    ahead: Option<(StateTable, usize)>,
    /// The rows of the next slice that it has run ahead by.
    early_rows: usize,
}

impl Backfill {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Backfill) -> Result<Self> {
        let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
        Ok(Self {
            node: context.node.clone(),
            signals: context.signals.clone(),
            relation: context.state.table(table_id(plan.relation_node, 0)),
            scan: ResumableScan::new(context.table(0), codec.vnodes_of(context)),
            codec,
            ahead: None,
            early_rows: 0,
        })
    }

    async fn emit_slice(
        &mut self,
        relation: &StateTable,
        rows: usize,
        out: &mut dyn Output,
    ) -> Result<()> {
        let mut budget = SliceBudget::new(SLICE_TIME, rows);
        // Every column is read, so that a row which fails in a view can be set aside whole.
        let projection: Vec<_> = (0..self.codec.columns.len()).collect();
        let (copied, most_rows) = (self.codec.copied_columns(&projection)?, rows.min(BATCH_ROWS));
        // Kept while rows come from it, since it reads ahead.
        let mut cursor = None;
        while let Some(vnode) = self.scan.next_vnode() {
            let rest = self.scan.rest(vnode);
            let by_column =
                relation.first_columns(&rest.start[..]..&rest.end[..], &copied, most_rows);
            let (change, last_key) = if let Some(slice) = by_column.await? {
                cursor = None;
                (self.codec.change_of(slice.columns, slice.rows), slice.last_key)
            } else {
                let open = cursor.get_or_insert_with(|| self.scan.cursor(vnode, relation));
                let Some(entries) = open.next(most_rows).await? else {
                    cursor = None;
                    self.scan.finish_vnode(vnode);
                    continue;
                };
                let last_key = entries.keys.get(entries.keys.len() - 1).to_vec();
                (self.codec.project_entries(&entries, &projection)?, last_key)
            };
            let rows = change.rows;
            out.emit(change).await?;
            self.scan.advance_past(&last_key);
            if !budget.spend(rows) {
                break;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for Backfill {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        self.ahead = None;
        self.scan.load(0).await?;
        if self.scan.is_done() {
            return out.emit(change).await;
        }
        let mut keys = Rows::default();
        self.codec.keys(&change.columns, change.rows, &mut keys)?;
        out.emit(change.filter(&self.scan.reached(&keys))?).await
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.scan.load(0).await?;
        // Meta sizes the slice by what the last one cost downstream.
        let granted = barrier.backfill_rows.get(&self.node.id).map_or(BATCH_ROWS, |n| *n as usize);
        self.ahead = None;
        if let rows @ 1.. = granted.saturating_sub(std::mem::take(&mut self.early_rows)) {
            self.emit_slice(&self.relation.clone(), rows, out).await?;
        }
        self.scan.save(barrier.epoch);
        if !self.scan.is_done() {
            (frontier.complete, frontier.backfilling) = (false, true);
            self.signals.busy(&self.node);
            self.ahead = (granted >= STEP_ROWS).then(|| (self.relation.frozen(), granted));
        }
        Ok(())
    }

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<()> {
        if self.ahead.is_some() { Poll::Ready(()) } else { Poll::Pending }
    }

    async fn produce(&mut self, out: &mut dyn Output) -> Result<()> {
        let Some((relation, most_rows)) = self.ahead.take() else { return Ok(()) };
        self.emit_slice(&relation, STEP_ROWS, out).await?;
        self.early_rows += STEP_ROWS;
        let goes_on = self.early_rows + STEP_ROWS <= most_rows && !self.scan.is_done();
        self.ahead = goes_on.then_some((relation, most_rows));
        Ok(())
    }
}
