//! The table that a statement writes, and the queries through which it works its rows out.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch},
    datatypes::SchemaRef,
};
use datafusion::{
    catalog::TableProvider,
    datasource::MemTable,
    execution::memory_pool::MemoryReservation,
    sql::sqlparser::ast::{Expr, Query, Value},
};
use futures::{FutureExt, TryStreamExt};
use noetl_core::{Context, Error, Result};

use super::Write;
use crate::{
    catalog::Stored,
    query::{self, Batch, Output, Part, RowScope, Scope},
    sql::{self, Parameter},
};

/// Names for the tables that only a statement's own queries see.
pub(super) const TARGET: &str = "(target)";
pub(super) const GIVEN: &str = "(given)";

pub(super) struct Target<'a> {
    pub scope: Scope<'a>,
    pub stored: Arc<Stored>,
    /// What the statement calls the table.
    pub alias: String,
    pub parameters: &'a [Parameter],
    memory: MemoryReservation,
}

impl<'a> Target<'a> {
    pub(super) fn new(scope: Scope<'a>, write: Write, parameters: &'a [Parameter]) -> Result<Self> {
        let (name, alias) = write.table()?;
        let (stored, memory) = (scope.relation(&name)?, scope.server.reservation("write"));
        super::writes_node(&stored)?;
        write.privileges().try_for_each(|privilege| scope.check_privilege(stored.id, privilege))?;
        Ok(Self { scope, stored, alias, parameters, memory })
    }

    /// What its rows take up, to be held until they are committed.
    pub(super) fn into_memory(self) -> MemoryReservation {
        self.memory
    }

    /// Lets other work run during a long loop, and ends that if the statement's time is up.
    pub(super) async fn yield_now(&self) -> Result<()> {
        self.scope.limit.run(tokio::task::consume_budget().map(Ok)).await
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.memory.size()
    }

    /// Stops counting what was held since `held_bytes` gave this.
    pub(super) fn release_to(&self, bytes: usize) {
        self.memory.resize(bytes);
    }

    pub(super) fn row_scope(&self) -> RowScope<'_> {
        RowScope::new(&self.scope, &self.stored, &self.alias, self.parameters)
    }

    pub(super) fn provide(&mut self, name: &'static str, table: Arc<dyn TableProvider>) {
        self.scope.own_tables.retain(|own| own.0 != name);
        self.scope.own_tables.push((name, table));
    }

    /// Provides the table itself, hidden columns too.
    pub(super) fn provide_stored(&mut self) -> Result<()> {
        let table = self.scope.indexed_table(&self.stored, self.all_columns())?;
        self.provide(TARGET, Arc::new(table));
        Ok(())
    }

    pub(super) fn provide_rows(
        &mut self,
        name: &'static str,
        schema: SchemaRef,
        batches: impl IntoIterator<Item = Batch>,
    ) -> Result<()> {
        let batches = batches.into_iter().map(|b| RecordBatch::try_new(schema.clone(), b.columns));
        let batches = batches.collect::<Result<_, _>>()?;
        self.provide(
            name,
            Arc::new(MemTable::try_new(schema, vec![batches]).map_err(query::error)?),
        );
        Ok(())
    }

    fn all_columns(&self) -> Vec<usize> {
        (0..self.stored.columns.len()).collect()
    }

    pub(super) async fn collect(&self, query: Box<Query>) -> Result<(Vec<Output>, Vec<Batch>)> {
        let mut rows = self.scope.query(query, self.parameters).await?;
        let mut batches = Vec::new();
        while let Some(batch) = rows.next(usize::MAX).await? {
            self.memory.try_grow(batch.bytes()).map_err(query::error)?;
            batches.push(batch);
        }
        Ok((rows.columns, batches))
    }

    /// The table's rows that have the keys of these, and perhaps others.
    pub(super) async fn existing(&self, rows: &Batch) -> Result<Vec<Batch>> {
        self.with_keys(rows.pick(&self.stored.key).columns).await
    }

    /// The table's rows that have these keys, and perhaps others.
    pub(super) async fn with_keys(&self, keys: Vec<ArrayRef>) -> Result<Vec<Batch>> {
        let columns = self.all_columns();
        let read =
            self.scope.table(&self.stored, columns.clone())?.read(&columns, Part::Keys(keys));
        self.scope.limit.run(read.try_collect()).await
    }

    /// Whether a row with a key that exists is an error. A role that may not update may not replace.
    pub(super) fn refuses_duplicates(&self) -> bool {
        let Stored { id, append_only, rules, .. } = &*self.stored;
        self.stored.primary_key().is_some()
            && (*append_only
                || rules.refuses_duplicates
                || self.scope.check_privilege(*id, "UPDATE").is_err())
    }

    pub(super) fn check_changeable(&self) -> Result<()> {
        if self.stored.append_only {
            let message = format!("table \"{}\" is append-only", self.stored.name);
            return Err(Error::invalid(message).with_sqlstate("42809"));
        }
        Ok(())
    }

    pub(super) fn default_expr(&self, column: usize) -> Result<Expr> {
        self.stored
            .default_of(column)
            .map_or(Ok(Expr::value(Value::Null)), |text| sql::parse_expression(&text))
    }

    /// Casts values to a column's type.
    pub(super) fn assign(&self, values: &ArrayRef, column: usize) -> Result<ArrayRef> {
        let fit = |values| match self.stored.rules.declared_types.get(&(column as u32)) {
            Some(declared) => super::rules::fitted(values, declared),
            None => Ok(values),
        };
        noetl_types::cast(values, &self.stored.types[column])
            .and_then(fit)
            .with_context(|| self.place(column))
    }

    pub(super) fn place(&self, column: usize) -> String {
        format!("column \"{}\"", self.stored.columns[column].name)
    }
}
