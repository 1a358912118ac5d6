//! The rows of each partition within a range of ranks. It emits their net change at the barrier.

mod append_only;
mod general;
mod ranks;

use noetl_core::Result;
use noetl_stream::{Operator, OperatorContext};

use self::{append_only::AppendOnlyTopN, general::GeneralTopN, ranks::RankRange};

pub(crate) fn build(
    context: &OperatorContext,
    plan: &noetl_proto::TopN,
) -> Result<Box<dyn Operator>> {
    let ranks = RankRange::new(plan);
    if plan.append_only && !plan.with_ties && (1..=append_only::MAX_ROWS).contains(&ranks.end) {
        return Ok(Box::new(AppendOnlyTopN::new(context, plan, ranks)?));
    }
    Ok(Box::new(GeneralTopN::new(context, plan, ranks)?))
}
