//! The rows of each partition within a range of ranks. It emits their net change at the barrier.

mod append_only;
mod general;
mod ranks;

use noetl_core::Result;
use noetl_stream::{Operator, OperatorContext};

use self::{append_only::AppendOnlyTopN, general::GeneralTopN, ranks::RankRange};
use crate::deferred::{Deferred, Spilling};

impl Deferred for AppendOnlyTopN {}
impl Deferred for GeneralTopN {}

pub(crate) fn build(context: &OperatorContext, plan: &noetl_pb::TopN) -> Result<Box<dyn Operator>> {
    let ranks = RankRange::new(plan);
    if plan.append_only && !plan.with_ties && (1..=append_only::MAX_ROWS).contains(&ranks.end) {
        return Ok(Spilling::boxed(context, AppendOnlyTopN::new(context, plan, ranks)?));
    }
    Ok(Spilling::boxed(context, GeneralTopN::new(context, plan, ranks)?))
}
