//! The operators that store relations or enforce watermarks, and the reader that queries use.

mod backfill;
mod difference;
mod key_range;
mod layout;
mod materialize;
mod number_copies;
mod reader;
mod refusal;
mod scan;
mod stage;
mod table;
#[cfg(test)]
mod tests;
mod watermark;
mod watermarked;

use noetl_core::Result;
use noetl_pb::node::Op;
use noetl_stream::{Operator, OperatorContext};

pub use key_range::{KeyRanges, RangeUse};
pub use reader::{RelationReader, row_decoder};
pub use watermark::Watermarks;

use crate::{
    layout::RelationCodec,
    materialize::{Materialize, RowWriter},
    watermarked::WatermarkedMaterialize,
};

/// Builds a Table, Materialize, Stage, Backfill, Difference, NumberCopies or Watermark node.
/// `None` for any other.
pub fn build(
    context: &OperatorContext,
    watermarks: &Watermarks,
) -> Result<Option<Box<dyn Operator>>> {
    let watermark = watermarks.enforced_by(context);
    Ok(Some(match &context.node.op {
        Some(Op::Table(plan)) => Box::new(table::Table::new(context, plan, watermark)?),
        Some(Op::Materialize(plan)) => {
            let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
            let writer = RowWriter::new(codec, context);
            match watermark {
                Some(watermark) => Box::new(WatermarkedMaterialize::new(writer, watermark)),
                None => Box::new(Materialize(writer)),
            }
        }
        Some(Op::Stage(plan)) => Box::new(stage::Stage::new(context, plan)?),
        Some(Op::Backfill(plan)) => Box::new(backfill::Backfill::new(context, plan)?),
        Some(Op::Difference(plan)) => Box::new(difference::Difference::new(context, plan)?),
        Some(Op::NumberCopies(_)) => Box::new(number_copies::NumberCopies::new(context)?),
        Some(Op::Watermark(_)) => Box::new(watermark::WatermarkFilter(watermark)),
        _ => return Ok(None),
    }))
}
