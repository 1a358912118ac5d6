//! Brings a new reader up to date with a stored relation, while that goes on changing.
//!
//! At a barrier the relation has stored every change that it emitted. So a change to a key that the
//! walk has not reached can be dropped: the walk will find its outcome.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use noetl_codec::Rows;
use noetl_core::{Result, table_id};
use noetl_proto::{Barrier, Node};
use noetl_state::StateTable;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output, Signals};

use crate::{
    layout::{RelationCodec, StoredRows},
    walk::{Allowance, Walk},
};

const SLICE_TIME: Duration = Duration::from_millis(250);
/// Bounds what the operators downstream hold for one epoch.
const SLICE_ROWS: usize = 32 * BATCH_ROWS;

pub(crate) struct Backfill {
    node: Arc<Node>,
    signals: Signals,
    codec: RelationCodec,
    relation: StateTable,
    walk: Walk,
}

impl Backfill {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_proto::Backfill) -> Result<Self> {
        let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
        Ok(Self {
            node: context.node.clone(),
            signals: context.signals.clone(),
            relation: context.state.table(table_id(plan.relation_node, 0)),
            walk: Walk::new(context.table(0), codec.vnodes_of(context)),
            codec,
        })
    }

    async fn emit_slice(&mut self, out: &mut dyn Output) -> Result<()> {
        let mut allowance = Allowance::new(SLICE_TIME, SLICE_ROWS);
        while let Some(vnode) = self.walk.vnode() {
            let mut cursor = self.walk.scan(vnode, &self.relation);
            while let Some(entries) = cursor.next(BATCH_ROWS).await? {
                let rows =
                    StoredRows::of(&self.codec, entries.keys.iter().zip(entries.values.iter()))?;
                out.emit(self.codec.decode(rows)?).await?;
                if !allowance.spend(entries.keys.len()) {
                    self.walk.pass_key(entries.keys.get(entries.keys.len() - 1));
                    return Ok(());
                }
            }
            self.walk.finish_vnode(vnode);
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for Backfill {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        self.walk.load(0).await?;
        if self.walk.is_done() {
            return out.emit(change).await;
        }
        let mut keys = Rows::default();
        self.codec.keys(&change.columns, change.rows, &mut keys)?;
        out.emit(change.filter(&self.walk.reached(&keys))?).await
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.walk.load(0).await?;
        self.emit_slice(out).await?;
        self.walk.save(barrier.epoch);
        if !self.walk.is_done() {
            frontier.complete = false;
            self.signals.busy(&self.node);
        }
        Ok(())
    }
}
