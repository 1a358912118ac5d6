//! Brings a new reader up to date with a stored relation, while that goes on changing.
//!
//! At a barrier the relation has stored every change that it emitted. So a change to a key that the
//! scan has not reached can be dropped: the scan will read the changed row.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use noetl_codec::Rows;
use noetl_core::{Result, table_id};
use noetl_proto::{Barrier, Node};
use noetl_state::StateTable;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output, Signals};

use crate::{
    layout::RelationCodec,
    scan::{ResumableScan, SliceBudget},
};

const SLICE_TIME: Duration = Duration::from_millis(250);

pub(crate) struct Backfill {
    node: Arc<Node>,
    signals: Signals,
    codec: RelationCodec,
    relation: StateTable,
    scan: ResumableScan,
}

impl Backfill {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_proto::Backfill) -> Result<Self> {
        let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
        Ok(Self {
            node: context.node.clone(),
            signals: context.signals.clone(),
            relation: context.state.table(table_id(plan.relation_node, 0)),
            scan: ResumableScan::new(context.table(0), codec.vnodes_of(context)),
            codec,
        })
    }

    async fn emit_slice(&mut self, rows: usize, out: &mut dyn Output) -> Result<()> {
        let mut budget = SliceBudget::new(SLICE_TIME, rows);
        // Every column is read, so that a row which fails in a view can be set aside whole.
        let projection: Vec<_> = (0..self.codec.columns.len()).collect();
        let (copied, most_rows) = (self.codec.copied_columns(&projection)?, rows.min(BATCH_ROWS));
        // Kept while rows come from it, since it reads ahead.
        let mut cursor = None;
        while let Some(vnode) = self.scan.next_vnode() {
            let rest = self.scan.rest(vnode);
            let by_column =
                self.relation.first_columns(&rest.start[..]..&rest.end[..], &copied, most_rows);
            let (change, last_key) = if let Some(slice) = by_column.await? {
                cursor = None;
                (self.codec.change_of(slice.columns, slice.rows), slice.last_key)
            } else {
                let open = cursor.get_or_insert_with(|| self.scan.cursor(vnode, &self.relation));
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
        match barrier.backfill_rows.get(&self.node.id).map_or(BATCH_ROWS, |rows| *rows as usize) {
            0 => {}
            rows => self.emit_slice(rows, out).await?,
        }
        self.scan.save(barrier.epoch);
        if !self.scan.is_done() {
            (frontier.complete, frontier.backfilling) = (false, true);
            self.signals.busy(&self.node);
        }
        Ok(())
    }
}
