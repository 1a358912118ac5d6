//! Ad-hoc queries, run by DataFusion over one committed version.
//!
//! Only queries reach DataFusion, and it is given only the tables that they name. It has no file
//! format or table factory, so SQL can reach no file.

mod access;
mod buffer;
mod by_key;
mod distinct;
mod estimates;
mod execution;
mod lookup;
mod memory;
mod origin;
mod parameters;
mod provider;
mod rows;
mod scope;
mod spilling;

use std::sync::Arc;

pub(crate) use self::buffer::{COLUMN_BYTES, RowBuffer};
pub(crate) use access::is_searchable;
pub(crate) use by_key::{ByKey, RowScope};
use datafusion::{
    catalog::{
        CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
        MemorySchemaProvider, TableProvider,
    },
    common::{DataFusionError, TableReference},
    execution::{FunctionRegistry, SessionState},
    logical_expr::LogicalPlan,
    physical_plan::{ExecutionPlan, display::DisplayableExecutionPlan},
    sql::{
        parser::Statement as PlannerStatement,
        resolve::resolve_table_references,
        sqlparser::ast::{self, Expr, Query, SelectItem, SelectItemQualifiedWildcardKind, SetExpr},
    },
};
use execution::{Execution, offload};
use futures::TryStreamExt;
pub(crate) use lookup::{lookup, outputs};
pub(crate) use memory::{capacity, runtime_env};
use noetl_core::{Error, ErrorKind, Result};
use noetl_types::{ColumnWriter, Type};
pub(crate) use origin::Origin;
pub(crate) use parameters::{Evident, suggest};
pub(crate) use provider::{Part, StoredTable};
pub(crate) use rows::{Batch, Limit, Output, Rows};
pub(crate) use scope::{CATCHING_UP, Scope};

use crate::{
    sql::{self, Name, Parameter, unsupported},
    system,
};

/// Where DataFusion looks for bare names. No pipeline can be called this.
const BARE_NAMES: &str = "(search path)";

const OUT_OF_MEMORY: &str = "53200";

/// Tells a listed column from its twin in `*`. No SQL text can hold it.
const REPEAT_MARK: char = '\0';

pub(crate) fn configure(state: &mut SessionState, parallelism: usize) {
    let options = state.config_mut().options_mut();
    options.catalog.default_schema = BARE_NAMES.into();
    options.catalog.information_schema = false;
    options.sql_parser.enable_subquery_sort_elimination = false;
    options.execution.target_partitions = parallelism;
    // The pool keeps room for merging, so that each small sort need not.
    options.execution.sort_spill_reservation_bytes = 0;
}

/// A query with its parameters and tables. Planning it can take long, so that is offloaded.
struct Resolved {
    state: SessionState,
    statement: PlannerStatement,
}

impl Resolved {
    async fn plan(self) -> Result<Planned> {
        let Self { state, statement } = self;
        let plan = state.statement_to_plan(statement).await.map_err(error)?;
        let only_queries = datafusion::prelude::SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        only_queries.verify_plan(&plan).map_err(|_| unsupported("a write inside a query"))?;
        Ok(Planned { state, plan })
    }
}

struct Planned {
    state: SessionState,
    plan: LogicalPlan,
}

impl Planned {
    /// The plan with PostgreSQL's meaning, where DataFusion's differs.
    fn corrected(&self) -> Result<LogicalPlan> {
        noetl_plan::correct_plan(self.plan.clone(), &self.state)
    }

    async fn physical(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let mut logical = self.state.optimize(&self.corrected()?).map_err(error)?;
        if spilling::spills(self.state.config_options()) {
            logical = distinct::without_sets(logical).map_err(error)?;
        }
        self.state.query_planner().create_physical_plan(&logical, &self.state).await.map_err(error)
    }

    async fn execution(&mut self) -> Result<Execution> {
        let mut physical = self.physical().await?;
        if self.needs_merge_joins(&physical) {
            drop(physical);
            self.use_spilling_plan();
            physical = self.physical().await?;
        }
        Execution::new(physical, self.state.task_ctx())
    }

    fn outputs(&self) -> Result<Vec<Output>> {
        // Only the analyzer knows the types for sure, but it may rename columns.
        let options = self.state.config_options();
        let analysed =
            self.state.analyzer().execute_and_check(self.corrected()?, options, |_, _| {});
        let analysed = analysed.map_err(error)?;
        self.named(analysed.schema().as_arrow())
    }

    fn named(&self, typed: &arrow::datatypes::Schema) -> Result<Vec<Output>> {
        let fields = self.plan.schema().fields().iter().zip(typed.fields()).enumerate();
        let output = |position, name: &str, data_type| {
            let name = noetl_plan::output_name(name).trim_end_matches(REPEAT_MARK).to_owned();
            let sql_type = Type::from_arrow(data_type)?;
            Ok(Output { name, origin: Origin::of(&self.plan, position, &sql_type), sql_type })
        };
        fields
            .map(|(position, (named, typed))| output(position, named.name(), typed.data_type()))
            .collect()
    }
}

impl Scope<'_> {
    pub(crate) async fn query(&self, query: Box<Query>, parameters: &[Parameter]) -> Result<Rows> {
        let start = async {
            let resolved = self.resolve(query, &|index| Parameter::at(parameters, index)).await?;
            let (columns, batches) = offload(async {
                let mut planned = resolved.plan().await?;
                let execution = planned.execution().await?;
                Ok((planned.named(&execution.plan.schema())?, planned.batches(execution)))
            })
            .await?;
            Ok(Rows::streamed(columns, batches, Some(self.limit.clone())))
        };
        self.limit.run(start).await
    }

    /// The text of some expressions that name no column.
    pub(crate) async fn values(&self, exprs: &[Expr]) -> Result<Vec<Option<String>>> {
        if exprs.is_empty() {
            return Ok(Vec::new());
        }
        let items = exprs
            .iter()
            .enumerate()
            .map(|(position, expr)| sql::select_item(expr.clone(), position));
        let query =
            sql::select_from_template("SELECT 1", |select| select.projection = items.collect())?;
        let row = self
            .query(query, &[])
            .await?
            .next(1)
            .await?
            .ok_or_else(|| unsupported("a set-returning function here"))?;
        row.columns.iter().map(|value| Ok(ColumnWriter::new(value.as_ref())?.string(0))).collect()
    }

    /// Whether a query has any row.
    pub(crate) async fn exists(&self, sql: &str) -> Result<bool> {
        Ok(self.query(sql::parse_query(sql)?, &[]).await?.next(1).await?.is_some())
    }

    /// Whether a query's result columns may differ each time that they are computed.
    pub(crate) async fn is_volatile(&self, query: Box<Query>) -> Result<bool> {
        let planned = self.resolve(query, &|_| Ok(None)).await?.plan().await?;
        Ok(planned.plan.expressions().iter().any(|column| column.is_volatile()))
    }

    pub(crate) async fn explain(
        &self,
        query: Box<Query>,
        parameters: &[Parameter],
        analyze: bool,
    ) -> Result<String> {
        if let Some(lookup) = lookup::Lookup::of(self, &query, parameters) {
            return Ok(format!("Key lookup on {}.{}", lookup.stored.schema, lookup.stored.name));
        }
        let explain = async {
            let resolved = self.resolve(query, &|index| Parameter::at(parameters, index)).await?;
            if !analyze {
                return offload(async {
                    let planned = resolved.plan().await?;
                    let plan = planned.state.optimize(&planned.corrected()?).map_err(error)?;
                    Ok(plan.display_indent().to_string())
                })
                .await;
            }
            let execution = offload(async { resolved.plan().await?.execution().await }).await?;
            let plan = execution.plan.clone();
            execution.batches().try_for_each(|_| async { Ok(()) }).await?;
            Ok(DisplayableExecutionPlan::with_metrics(plan.as_ref()).indent(false).to_string())
        };
        self.limit.run(explain).await
    }

    async fn resolve<'p>(
        &self,
        mut query: Box<Query>,
        parameters: &(dyn Fn(usize) -> Result<Option<&'p Parameter>> + Sync),
    ) -> Result<Resolved> {
        mark_repeats(&mut query);
        self.expand(&mut query)?;
        sql::bind(&mut query, parameters, self.variables)?;
        let (mut system, mut state) =
            (system::Access::new(self, &mut query)?, self.server.planner().clone());
        for function in system.functions()? {
            state.register_udf(function).map_err(error)?;
        }
        let mut statement = ast::Statement::Query(query);
        noetl_plan::rewrite_statement(&mut statement)?;
        let statement = PlannerStatement::Statement(Box::new(statement));
        let tables = MemoryCatalogProviderList::new();
        for reference in resolve_table_references(&statement, true).map_err(error)?.0 {
            if let Some(table) = self.provider(&reference, &state, &mut system).await? {
                register(&tables, reference, &state, table).map_err(error)?;
            }
        }
        state.register_catalog_list(Arc::new(tables));
        state.mark_start_execution();
        state.register_udf(noetl_expr::now_at(self.began_micros)).map_err(error)?;
        Ok(Resolved { state, statement })
    }

    /// `None` for a table function.
    async fn provider(
        &self,
        reference: &TableReference,
        state: &SessionState,
        system: &mut system::Access<'_>,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        let name =
            Name { schema: reference.schema().map(Into::into), relation: reference.table().into() };
        if let Some(own) = self.own_tables.iter().find(|own| own.0 == name.relation) {
            return Ok(Some(own.1.clone()));
        }
        if let Some(table) = system.table(&name).await? {
            return Ok(Some(table));
        }
        match self.relation(&name) {
            Ok(stored) => {
                // A name that a view has bound was checked against that view's owner.
                if name.schema != Some(noetl_catalog::by_id(stored.id)) {
                    self.check_privilege(stored.id, "SELECT")?;
                }
                Ok(Some(Arc::new(self.indexed_table(&stored, stored.visible.clone())?)))
            }
            Err(_) if state.table_functions().contains_key(&name.relation) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn register(
    tables: &MemoryCatalogProviderList,
    reference: TableReference,
    state: &SessionState,
    table: Arc<dyn TableProvider>,
) -> Result<(), DataFusionError> {
    let name = reference.resolve(&state.config_options().catalog.default_catalog, BARE_NAMES);
    let catalog =
        tables.catalog(&name.catalog).unwrap_or_else(|| Arc::new(MemoryCatalogProvider::new()));
    let schema =
        catalog.schema(&name.schema).unwrap_or_else(|| Arc::new(MemorySchemaProvider::new()));
    if !schema.table_exist(&name.table) {
        schema.register_table(name.table.to_string(), table)?;
    }
    catalog.register_schema(&name.schema, schema)?;
    tables.register_catalog(name.catalog.to_string(), catalog);
    Ok(())
}

/// DataFusion refuses `SELECT id, * FROM t`, since it has a name twice.
fn mark_repeats(query: &mut Query) {
    let SetExpr::Select(select) = &mut *query.body else { return };
    let star_of = |item: &SelectItem| match item {
        SelectItem::Wildcard(_) => Some(None),
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(table), _) => {
            Some(Some(sql::last_part(table)))
        }
        _ => None,
    };
    let stars = Vec::from_iter(select.projection.iter().filter_map(star_of));
    let may_repeat = |expr: &Expr| match expr {
        Expr::CompoundIdentifier(path) => {
            stars.contains(&None) || stars.contains(&path.iter().nth_back(1).map(sql::folded))
        }
        _ => stars.contains(&None) && matches!(expr, Expr::Identifier(_)),
    };
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(expr) = item
            && may_repeat(expr)
        {
            let alias =
                sql::quoted_ident(format!("{}{REPEAT_MARK}", noetl_plan::column_name(expr)));
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

pub(crate) fn plan_rows(plan: &str) -> Rows {
    Rows::of_text([("QUERY PLAN", plan.lines().map(Into::into).collect())]).tagged("EXPLAIN")
}

pub(crate) fn error(error: DataFusionError) -> Error {
    if let DataFusionError::ResourcesExhausted(_) = error.find_root() {
        let message = "out of memory: statements together may hold a quarter of \
                       NOETL_MEMORY_LIMIT_MB, and spill ten times that limit to disk; narrow this \
                       one, or make it a materialized view";
        return Error::new(ErrorKind::Exhausted, message).with_sqlstate(OUT_OF_MEMORY);
    }
    noetl_expr::error(error)
}
