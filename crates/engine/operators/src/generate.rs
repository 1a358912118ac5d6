//! Operators with no input.

use std::sync::Arc;

use arrow::array::TimestampMicrosecondArray;
use async_trait::async_trait;
use noetl_core::Result;
use noetl_pb::{Barrier, Node};
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use crate::stateless::Project;

const KEY: [u8; 2] = [0, 0];
/// The clock may go back by less when meta changes its leader, which is not worth a warning.
const NOTABLE_STEP_MICROS: i64 = 5_000_000;

/// Stores that it has emitted its rows, so that recovery does not repeat them.
pub(crate) struct Values {
    rows: Vec<Project>,
    table: StateTable,
}

impl Values {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Values) -> Result<Self> {
        let rows = plan.rows.iter().map(|row| Project::new(context, row));
        Ok(Self { rows: rows.collect::<Result<_>>()?, table: context.table(0) })
    }
}

#[async_trait]
impl Operator for Values {
    async fn barrier(
        &mut self,
        at: &Barrier,
        _: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        if rows.is_empty() || self.table.get(&KEY).await?.is_some() {
            return Ok(());
        }
        let nothing = Change::inserts(Vec::new(), 1);
        for rows in rows.chunks(BATCH_ROWS) {
            let rows =
                rows.iter().map(|row| row.apply(&nothing, None)).collect::<Result<Vec<_>>>()?;
            let column = |index: usize| {
                let values: Vec<_> = rows.iter().map(|row| row.columns[index].as_ref()).collect();
                Ok(arrow::compute::concat(&values)?)
            };
            let columns = (0..rows[0].columns.len()).map(column).collect::<Result<_>>()?;
            out.emit(Change::inserts(columns, rows.len())).await?;
        }
        let mut writes = WriteBatch::default();
        writes.put(&KEY, &[1]);
        self.table.write(at.epoch, writes);
        Ok(())
    }
}

/// Follows meta's clock in both directions, so that a view recovers once a wrong clock is corrected.
///
/// It stores nothing, and starts each generation with an insert. Only dynamic filters read it, and
/// to them a new value replaces the last.
pub(crate) struct Now {
    step: String,
    emitted: Option<i64>,
}

impl Now {
    pub(crate) fn new(context: &OperatorContext) -> Self {
        Self { step: context.node.step.clone(), emitted: None }
    }
}

#[async_trait]
impl Operator for Now {
    async fn barrier(
        &mut self,
        at: &Barrier,
        _: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let now = at.time_micros;
        if let Some(before) = self.emitted.filter(|before| before - now > NOTABLE_STEP_MICROS) {
            let (step, seconds) = (&self.step, (before - now) / 1_000_000);
            tracing::warn!(step, seconds, "meta's clock has gone back, and now() goes with it");
        }
        let (times, weights) = match self.emitted {
            Some(before) if before == now => return Ok(()),
            Some(before) => (vec![before, now], vec![-1, 1]),
            None => (vec![now], vec![1]),
        };
        self.emitted = Some(now);
        let times = TimestampMicrosecondArray::from(times).with_timezone("UTC");
        out.emit(Change::weighted(vec![Arc::new(times)], weights)).await
    }

    /// A filter that is built anew must be given the value.
    fn takes_over(&mut self, _: &Node, _: &Node) -> bool {
        false
    }
}
