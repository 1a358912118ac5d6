//! `emit: final`. A stored key is `vnode | time | row`, and its value is the row's weight.

use std::collections::BTreeMap;

use async_trait::async_trait;
use noetl_codec::RowCodec;
use noetl_core::{Epoch, Error, Result, Vnode};
use noetl_pb::Barrier;
use noetl_state::StateTable;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output, Signals};

use super::timeline::{Grouper, add_weight, add_weights, split_nulls, time_bytes};
use crate::{
    input_types,
    ordinal::ordinals,
    state::{Expiry, OutputBuffer, ValueReader},
};

const VNODE_BYTES: usize = size_of::<Vnode>();
const ENTRY_BYTES: usize = 64;

pub(crate) struct HoldBack {
    table: StateTable,
    signals: Signals,
    grouper: Grouper,
    codec: RowCodec,
    time_column: u32,
    expiry: Expiry,
    pending: BTreeMap<Vec<u8>, i64>,
    pending_bytes: usize,
    open_epoch: Epoch,
    was_complete: bool,
}

impl HoldBack {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::HoldBack) -> Result<Self> {
        let bound = plan
            .closed
            .as_ref()
            .ok_or_else(|| Error::corrupt("a plan holds rows back for ever"))?;
        Ok(Self {
            table: context.table(0),
            signals: context.signals.clone(),
            grouper: Grouper::new(context, 0, &plan.distribution)?,
            codec: RowCodec::new(&input_types(context, 0)?),
            time_column: bound.column,
            expiry: Expiry::new(context, bound),
            pending: BTreeMap::new(),
            pending_bytes: 0,
            open_epoch: context.state.open_epoch(),
            was_complete: false,
        })
    }

    async fn store(&mut self) -> Result<()> {
        let pending = std::mem::take(&mut self.pending);
        self.pending_bytes = 0;
        let weights: Vec<_> = pending.values().copied().collect();
        add_weights(&self.table, self.open_epoch, &pending.keys().collect(), &weights).await
    }
}

#[async_trait]
impl Operator for HoldBack {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        // No watermark ever closes NULL.
        let (change, _) = split_nulls(change, &[self.time_column])?;
        let (times, encoder) = (
            ordinals(&change.columns[self.time_column as usize]),
            self.codec.encoder(&change.columns)?,
        );
        for (row, group) in self.grouper.groups(&change)?.iter().enumerate() {
            let mut key = [&group[..VNODE_BYTES], &time_bytes(times[row])].concat();
            encoder.write(row, &mut key);
            self.pending_bytes += ENTRY_BYTES + key.len();
            add_weight(&mut self.pending, key, change.weight(row));
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.open_epoch = barrier.epoch;
        self.store().await?;
        self.open_epoch += 1;
        self.expiry.advance(barrier, frontier);
        if let Some([from, below]) = self.expiry.closing().map(|times| times.map(time_bytes)) {
            let mut sweep = self.expiry.sweep(&self.table, [&from, &below], barrier.epoch);
            while let Some(closed) = sweep.next().await? {
                let mut rows = OutputBuffer::default();
                for (key, value) in closed.keys.iter().zip(closed.values.iter()) {
                    rows.push(
                        &key[VNODE_BYTES + from.len()..],
                        None,
                        ValueReader::new(value).int()?,
                    );
                }
                rows.flush(&|rows| self.codec.decode(rows), out).await?;
            }
        }
        // The last rows' watermark reaches every actor only with the next barrier.
        if !std::mem::replace(&mut self.was_complete, frontier.complete) && frontier.complete {
            frontier.complete = false;
            self.signals.request_barrier();
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.pending_bytes
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        self.store().await
    }
}
