//! Has DataFusion resolve the names and types of a view's query.

use std::{
    borrow::Cow,
    cell::Cell,
    sync::{Arc, LazyLock},
};

use datafusion::{
    arrow::datatypes::{DataType, SchemaRef},
    common::{
        Constraint, Constraints, DataFusionError, Result as DataFusionResult, TableReference,
        config::ConfigOptions,
    },
    execution::{SessionState, runtime_env::RuntimeEnv},
    logical_expr::{
        AggregateUDF, HigherOrderUDF, LogicalPlan, RecursiveQuery, ScalarUDF, TableScan,
        TableSource, WindowUDF,
        planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner},
    },
    optimizer::{AnalyzerRule, analyzer::function_rewrite::ApplyFunctionRewrites},
    sql::{planner::SqlToRel, sqlparser::ast::Statement},
};
use noetl_core::{Error, ErrorKind, Result};

use crate::{Upstream, Upstreams, syntax, too_complex, with_functions};

/// Views that are planned inline may name each other, and each use is planned anew.
const MAX_INLINED_VIEWS: usize = 200;

struct Session {
    state: SessionState,
    types: Option<Arc<dyn TypePlanner>>,
}

static SESSION: LazyLock<Session> = LazyLock::new(|| {
    let mut builder = with_functions(noetl_expr::session_state(Arc::new(RuntimeEnv::default())));
    Session { types: builder.type_planner().clone(), state: builder.build() }
});

pub(crate) fn view(query: Statement, upstreams: &dyn Upstreams) -> Result<LogicalPlan> {
    let plan =
        |with_keys| Catalog { upstreams, with_keys, inlined: Cell::new(0) }.plan(query.clone());
    // Given a key, DataFusion adds all of its table's columns to a GROUP BY on it. So it learns of
    // keys only if the query makes no sense without them.
    let plan = plan(false).or_else(|error| plan(true).map_err(|_| error));
    plan.and_then(|plan| coerce(plan, &SESSION.state)).map_err(|error| match error.kind() {
        ErrorKind::Unavailable => error,
        _ => error.with_kind(ErrorKind::Invalid),
    })
}

/// Runs the session's analyzer, without its checks for what DataFusion can execute, and leaving
/// `GROUPING()` to the importer.
pub(crate) fn coerce(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let (analyzer, options) = (state.analyzer(), state.config_options());
    let rewrites = ApplyFunctionRewrites::new(analyzer.function_rewrites().to_vec());
    let rewritten = rewrites.analyze(plan, options).map_err(noetl_expr::error)?;
    let mut rules = analyzer.rules.iter().filter(|rule| rule.name() != "resolve_grouping_function");
    rules.try_fold(rewritten, |plan, rule| rule.analyze(plan, options)).map_err(noetl_expr::error)
}

/// Carries one of our errors through DataFusion.
pub(crate) fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// A relation that a view reads.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) schema: Option<String>,
    pub(crate) name: String,
    /// The position in the relation of each column that SQL sees.
    pub(crate) visible: Vec<u32>,
    pub(crate) key: Option<Vec<u32>>,
    /// If the rows are those of a `WITH RECURSIVE`.
    pub(crate) recursion: Option<RecursiveQuery>,
    fields: SchemaRef,
    constraints: Option<Constraints>,
}

impl Source {
    pub(crate) fn of(scan: &TableScan) -> Result<Self> {
        let source = scan.source.downcast_ref::<Self>().cloned();
        source.ok_or_else(|| Error::internal(format!("`{}` is not an upstream", scan.table_name)))
    }

    /// The rows of a recursion, or with none those of its last step.
    pub(crate) fn of_recursion(
        name: &str,
        fields: SchemaRef,
        recursion: Option<RecursiveQuery>,
    ) -> Self {
        let (schema, visible) =
            (Some(crate::recursion::STEPS.to_owned()), (0..fields.fields().len() as u32).collect());
        Self {
            schema,
            name: name.to_owned(),
            visible,
            key: None,
            recursion,
            fields,
            constraints: None,
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.schema == other.schema && self.name == other.name && self.recursion == other.recursion
    }
}

impl TableSource for Source {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.fields)
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.constraints.as_ref()
    }
}

struct Inline(LogicalPlan);

impl TableSource for Inline {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.0.schema().inner())
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        Some(Cow::Borrowed(&self.0))
    }
}

struct Catalog<'a> {
    upstreams: &'a dyn Upstreams,
    with_keys: bool,
    inlined: Cell<usize>,
}

impl Catalog<'_> {
    fn plan(&self, query: Statement) -> Result<LogicalPlan> {
        SqlToRel::new(self).sql_statement_to_plan(query).map_err(noetl_expr::error)
    }

    fn source(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableSource>> {
        let columns = match self.upstreams.resolve(schema, name)? {
            Upstream::Rows(columns) => columns,
            Upstream::Query(_)
                if self.inlined.replace(self.inlined.get() + 1) >= MAX_INLINED_VIEWS =>
            {
                return Err(too_complex(format!("it inlines more than {MAX_INLINED_VIEWS} views")));
            }
            Upstream::Query(sql) => match syntax::view_query(&sql, &|_| Ok(()))? {
                (query, false) => return Ok(Arc::new(Inline(self.plan(query)?))),
                (_, true) => {
                    return Err(Error::invalid(format!(
                        "`{name}` emits only final rows, so it must be materialized"
                    )));
                }
            },
        };
        let (visible, shown): (Vec<u32>, Vec<_>) =
            (0..).zip(columns).filter(|(_, column)| !column.hidden).unzip();
        let key = self.upstreams.primary_key(schema, name).filter(|key| !key.is_empty());
        let constraint = key.as_ref().filter(|_| self.with_keys).and_then(|key| {
            let fields = key.iter().map(|column| visible.binary_search(column).ok());
            Some(Constraint::PrimaryKey(fields.collect::<Option<_>>()?))
        });
        Ok(Arc::new(Source {
            schema: schema.map(str::to_owned),
            name: name.to_owned(),
            visible,
            key,
            recursion: None,
            fields: noetl_types::schema(&shown)?,
            constraints: constraint.map(|key| Constraints::new_unverified(vec![key])),
        }))
    }
}

impl ContextProvider for Catalog<'_> {
    fn get_table_source(&self, name: TableReference) -> DataFusionResult<Arc<dyn TableSource>> {
        self.source(name.schema(), name.table()).map_err(external)
    }

    fn create_cte_work_table(
        &self,
        name: &str,
        schema: SchemaRef,
    ) -> DataFusionResult<Arc<dyn TableSource>> {
        Ok(Arc::new(Source::of_recursion(name, schema, None)))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        SESSION.state.expr_planners()
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        SESSION.state.relation_planners()
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        SESSION.types.clone()
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        SESSION.state.scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, _name: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        SESSION.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        SESSION.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _names: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        SESSION.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        SESSION.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        SESSION.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        SESSION.state.window_functions().keys().cloned().collect()
    }
}
