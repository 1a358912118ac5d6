//! The last rewrites of an ad-hoc query. They come after the optimiser, which they would hinder.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::{
    catalog::Session,
    common::Result,
    execution::context::QueryPlanner,
    logical_expr::LogicalPlan,
    physical_plan::ExecutionPlan,
    physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner},
};

use super::{guard::with_guards, keys::with_comparable_keys};

#[derive(Debug)]
pub(super) struct PostgresPlanner;

#[async_trait]
impl QueryPlanner for PostgresPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let rewrite = |node| with_guards(node)?.transform_data(with_comparable_keys);
        let plan = plan.clone().transform_up_with_subqueries(rewrite)?.data;
        DefaultPhysicalPlanner::default().create_physical_plan(&plan, session).await
    }
}
