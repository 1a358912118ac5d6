//! The relational operators. Each turns changes to its inputs into the change to its result.
//!
//! What an operator holds in memory is a cache of its state tables, filled on demand. An operator
//! that started on empty tables and has evicted nothing has all of its state in memory, and looks
//! nothing up. The layouts of the tables are part of the plan format, and go by its version.

mod accumulator;
mod aggregate;
mod batching;
mod deferred;
mod dynamic_filter;
mod event_time;
mod expand;
mod expression;
mod generate;
mod join;
mod ordinal;
mod state;
mod stateless;
#[cfg(test)]
mod tests;
mod top_n;
mod window;

use noetl_core::Result;
use noetl_pb::{aggregate::Phase, node::Op};
use noetl_stream::{Operator, OperatorContext};
use noetl_types::Type;

use crate::deferred::Spilling;

/// The operator for a relational node, or `None` for any other node.
pub fn build(context: &OperatorContext) -> Result<Option<Box<dyn Operator>>> {
    let Some(op) = &context.node.op else { return Ok(None) };
    Ok(Some(match op {
        Op::Project(plan) => Box::new(stateless::Project::new(context, plan)?),
        Op::Filter(plan) => Box::new(stateless::Filter::new(context, plan)?),
        Op::Union(_) => Box::new(stateless::Union),
        Op::Repeat(_) => Box::new(stateless::Repeat),
        Op::Values(plan) => Box::new(generate::Values::new(context, plan)?),
        Op::Now(_) => Box::new(generate::Now::new(context)),
        Op::Hop(plan) => Box::new(expand::Hop::new(context, plan)?),
        Op::Unnest(plan) => Box::new(expand::Unnest::new(plan)),
        Op::DynamicFilter(plan) => Box::new(dynamic_filter::DynamicFilter::new(context, plan)?),
        Op::Aggregate(plan) if plan.phase() == Phase::Partial => {
            Box::new(aggregate::Partial::new(context, plan)?)
        }
        Op::Aggregate(plan) => Spilling::boxed(context, aggregate::Aggregate::new(context, plan)?),
        Op::Join(plan) => Box::new(join::Join::new(context, plan)?),
        Op::TopN(plan) => top_n::build(context, plan)?,
        Op::Window(plan) => Spilling::boxed(context, window::Window::new(context, plan)?),
        Op::HoldBack(plan) => Box::new(event_time::HoldBack::new(context, plan)?),
        Op::Session(plan) => Box::new(event_time::Session::new(context, plan)?),
        Op::TemporalJoin(plan) => match &plan.as_of {
            Some(as_of) => Box::new(event_time::AsOfJoin::new(context, plan, as_of)?),
            None => Box::new(event_time::LookupJoin::new(context, plan)?),
        },
        _ => return Ok(None),
    }))
}

fn input_types(context: &OperatorContext, input: usize) -> Result<Vec<Type>> {
    noetl_types::types(&context.inputs[input])
}

fn pick<T: Clone>(items: &[T], indices: &[u32]) -> Vec<T> {
    indices.iter().map(|index| items[*index as usize].clone()).collect()
}

fn take_all(
    columns: &[arrow::array::ArrayRef],
    rows: &arrow::array::UInt32Array,
) -> Result<Vec<arrow::array::ArrayRef>> {
    columns.iter().map(|column| Ok(arrow::compute::take(column, rows, None)?)).collect()
}
