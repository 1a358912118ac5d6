//! Keeps a filter where it is in two cases in which DataFusion would push it down.
//!
//! - Above an aggregate that has a row even for no input. DataFusion pushes a term that names no
//!   column, such as a NULL, below it. The row that the term should have removed then stays.
//! - Above a projection whose expressions would make it much larger. Through a chain of those it
//!   would grow exponentially.

use datafusion::{
    common::{
        Result,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    logical_expr::{Expr, LogicalPlan},
    optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule, push_down_filter::PushDownFilter},
};

/// The most terms that a predicate gains by passing one projection.
const MAX_GROWTH: usize = 200;

/// DataFusion's rule, under the same name.
#[derive(Debug, Default)]
pub(super) struct SoundPushDown(PushDownFilter);

impl OptimizerRule for SoundPushDown {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if is_filtered_total(&plan) || growth(&plan) > MAX_GROWTH {
            Ok(Transformed::no(plan))
        } else {
            self.0.rewrite(plan, config)
        }
    }
}

fn is_filtered_total(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Filter(filter) = plan else { return false };
    match filter.input.as_ref() {
        LogicalPlan::Aggregate(aggregate) => {
            matches!(aggregate.group_expr[..], [] | [Expr::GroupingSet(_)])
        }
        input => is_filtered_total(input),
    }
}

/// The terms that a filter would gain below the projection that it reads.
fn growth(plan: &LogicalPlan) -> usize {
    let LogicalPlan::Filter(filter) = plan else { return 0 };
    let (mut uses, mut input) = (filter.predicate.column_refs_counts(), filter.input.as_ref());
    // The rule joins neighbouring filters before it moves them.
    while let LogicalPlan::Filter(below) = input {
        below.predicate.add_column_ref_counts(&mut uses);
        input = &below.input;
    }
    let LogicalPlan::Projection(projection) = input else { return 0 };
    let gained = uses.into_iter().filter_map(|(column, count)| {
        let (mut terms, position) = (0, projection.schema.maybe_index_of_column(column)?);
        _ = projection.expr[position].apply(|term| {
            terms += usize::from(!matches!(term, Expr::Alias(_)));
            Ok(TreeNodeRecursion::Continue)
        });
        Some(count * (terms - 1))
    });
    gained.sum()
}
