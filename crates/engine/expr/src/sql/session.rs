//! The DataFusion session that views and ad-hoc queries are planned in.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef};
use datafusion::{
    common::config::Dialect,
    execution::{SessionStateBuilder, SessionStateDefaults, runtime_env::RuntimeEnv},
    logical_expr::planner::TypePlanner,
    optimizer::{
        Optimizer, OptimizerRule,
        analyzer::{
            resolve_grouping_function::ResolveGroupingFunction, type_coercion::TypeCoercion,
        },
    },
    physical_optimizer::optimizer::PhysicalOptimizer,
    prelude::SessionConfig,
    sql::sqlparser::ast::DataType,
};
use noetl_types::Type;

use super::{
    aggregate, analyzer::PostgresTypes, error, nondeterministic, offset::NullOffsets,
    planner::PostgresPlanner, pushdown::SoundPushDown, udf, whole_row::WholeRows,
};
use crate::foreign;

/// This rule takes any aggregate named `sum` for its own, and sums its sums as the same type.
const UNSOUND_RULE: &str = "single_distinct_aggregation_to_group_by";

/// It knows no file format and no table factory, so SQL cannot reach a file.
pub fn session_state(runtime: Arc<RuntimeEnv>) -> SessionStateBuilder {
    let mut config = SessionConfig::new();
    let options = config.options_mut();
    options.sql_parser.dialect = Dialect::PostgreSQL;
    options.sql_parser.parse_float_as_decimal = true;
    options.sql_parser.map_string_types_to_utf8view = false;
    options.sql_parser.enable_subquery_sort_elimination = false;
    options.execution.time_zone = Some("UTC".to_owned());

    let mut optimizer = Optimizer::new().rules;
    optimizer.retain(|rule| rule.name() != UNSOUND_RULE);
    let push_down = Arc::new(SoundPushDown::default());
    for rule in optimizer.iter_mut().filter(|rule| rule.name() == push_down.name()) {
        *rule = push_down.clone();
    }
    optimizer.push(Arc::new(NullOffsets));
    // No scan of ours takes a physical filter, and on its way there one can grow exponentially.
    let mut physical = PhysicalOptimizer::new().rules;
    physical.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    // Of two functions with one name, the later is kept.
    let scalars =
        [&foreign::FUNCTIONS[..], &udf::FUNCTIONS, &nondeterministic::functions()].concat();
    let aggregates = [SessionStateDefaults::default_aggregate_functions(), aggregate::functions()];
    SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime)
        .with_type_planner(Arc::new(TypeNames))
        .with_expr_planners(
            [vec![Arc::new(WholeRows) as _], SessionStateDefaults::default_expr_planners()]
                .concat(),
        )
        .with_scalar_functions(scalars)
        .with_aggregate_functions(aggregates.concat())
        .with_window_functions(SessionStateDefaults::default_window_functions())
        .with_table_function_list(SessionStateDefaults::default_table_functions())
        .with_analyzer_rules(vec![
            Arc::new(ResolveGroupingFunction::new()),
            Arc::new(PostgresTypes),
            Arc::new(TypeCoercion::new()),
        ])
        .with_optimizer_rules(optimizer)
        .with_physical_optimizer_rules(physical)
        .with_query_planner(Arc::new(PostgresPlanner))
}

#[derive(Debug)]
struct TypeNames;

impl TypePlanner for TypeNames {
    fn plan_type_field(&self, name: &DataType) -> datafusion::common::Result<Option<FieldRef>> {
        let ty: Type = name.to_string().parse().map_err(error::external)?;
        Ok(Some(Arc::new(Field::new("", ty.arrow(), true))))
    }
}
