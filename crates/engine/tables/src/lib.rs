//! The operators that store relations, and the reader that queries use.

mod backfill;
mod layout;
mod materialize;
mod reader;
mod stage;
mod table;
#[cfg(test)]
mod tests;
mod walk;

use noetl_core::Result;
use noetl_proto::node::Op;
use noetl_stream::{Operator, OperatorContext};

pub use reader::RelationReader;

/// Builds a Table, Materialize, Stage or Backfill node. `None` for any other.
pub fn build(context: &OperatorContext) -> Result<Option<Box<dyn Operator>>> {
    Ok(Some(match &context.node.op {
        Some(Op::Table(plan)) => Box::new(table::Table::new(context, plan)?),
        Some(Op::Materialize(plan)) => Box::new(materialize::Materialize::new(context, plan)?),
        Some(Op::Stage(plan)) => Box::new(stage::Stage::new(context, plan)?),
        Some(Op::Backfill(plan)) => Box::new(backfill::Backfill::new(context, plan)?),
        _ => return Ok(None),
    }))
}
