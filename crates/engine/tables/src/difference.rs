//! Keeps how one stream's rows differ from another's, while both go on changing.

use async_trait::async_trait;
use noetl_core::Result;
use noetl_pb::Barrier;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};

use crate::{layout::RelationCodec, materialize::RowWriter};

pub(crate) struct Difference {
    rows: RowWriter,
    subtracts_first: bool,
}

impl Difference {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Difference) -> Result<Self> {
        let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
        let mut rows = RowWriter::new(codec, context);
        rows.signed = true;
        Ok(Self { rows, subtracts_first: plan.subtracts_first })
    }
}

#[async_trait]
impl Operator for Difference {
    async fn change(&mut self, input: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        self.rows.add(&if input == 0 && self.subtracts_first { change.negated() } else { change })
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        _: &mut Frontier,
        _: &mut dyn Output,
    ) -> Result<()> {
        self.rows.write(barrier.epoch).await
    }

    fn memory_bytes(&self) -> usize {
        self.rows.net.memory_bytes()
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        self.rows.net.spill()
    }
}
