//! The rows of each partition within a range of ranks. It emits their net change at the barrier.

mod leaders;
mod ranked;
mod ranks;

use noetl_core::Result;
use noetl_stream::{Operator, OperatorContext};

use self::{leaders::Leaders, ranked::Ranked, ranks::Ranks};

pub(crate) fn build(
    context: &OperatorContext,
    plan: &noetl_proto::TopN,
) -> Result<Box<dyn Operator>> {
    let ranks = Ranks::new(plan);
    if plan.append_only && !plan.with_ties && (1..=leaders::MAX_PLACES).contains(&ranks.end) {
        return Ok(Box::new(Leaders::new(context, plan, ranks)?));
    }
    Ok(Box::new(Ranked::new(context, plan, ranks)?))
}
