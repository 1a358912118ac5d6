//! What one statement sees: a catalog, a version of the rows, and the writes that are laid over it.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use noetl_catalog::{PUBLIC, by_id, describe};
use noetl_core::{Error, Result, table_id};
use noetl_pb::{Binding, CatalogObject, Expr, ObjectKind, ObjectState, Step, expr, node::Op};
use noetl_plan::{Names, Query, Use};
use noetl_tables::RelationReader;
use noetl_types::{Locale, Type};

use super::{Limit, StoredTable};
use crate::{
    Committed,
    catalog::{Relations, Stored},
    server::ServerState,
    session::Transaction,
    sql::{Name, unsupported},
    variables::Variables,
    write::Uncommitted,
};

/// `snapshot_too_old`: a relation cannot be read yet, but soon.
pub(crate) const CATCHING_UP: &str = "72000";

pub(crate) struct Scope<'a> {
    pub server: &'a Arc<ServerState>,
    pub variables: &'a Variables,
    pub transaction: Option<&'a Transaction>,
    /// The latest version. A transaction reads its own.
    pub committed: Arc<Committed>,
    pub catalog: Arc<Relations>,
    pub limit: Limit,
    /// What `now()` gives, in each of the statement's queries.
    pub(super) began_micros: i64,
    /// A table that the statement writes, by node, with the writes that it must see.
    pub uncommitted: Option<(u64, Arc<Uncommitted>)>,
    /// Tables that exist only for this statement, by bare name.
    pub own_tables: Vec<(&'static str, Arc<dyn TableProvider>)>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(
        server: &'a Arc<ServerState>,
        variables: &'a Variables,
        transaction: Option<&'a Transaction>,
        limit: Limit,
    ) -> Result<Self> {
        let committed = server.engine.committed();
        let catalog = transaction
            .map_or_else(|| server.catalog(&committed), |own| own.catalog(server, &committed))?;
        let began_micros = transaction.map_or_else(noetl_core::now_micros, |own| own.began_micros);
        Ok(Self {
            server,
            variables,
            transaction,
            committed,
            catalog,
            limit,
            began_micros,
            uncommitted: None,
            own_tables: vec![],
        })
    }

    /// A table or a stored view, whatever the session may do with it.
    pub(crate) fn relation(&self, name: &Name) -> Result<Arc<Stored>> {
        self.catalog.get(name, &self.variables.search_path).cloned()
    }

    /// Any relation that the session may read.
    pub(crate) fn readable(&self, name: &Name) -> Result<&CatalogObject> {
        let object = self.catalog.objects.relation(name.into(), &self.variables.search_path)?;
        self.check_privilege(object.id, "SELECT").map(|()| object)
    }

    pub(crate) fn check_privilege(&self, id: u64, privilege: &str) -> Result<()> {
        let objects = &self.catalog.objects;
        let object = objects.get(id).ok_or_else(|| Error::internal(format!("no object {id}")))?;
        objects.check_privilege(&self.variables.role, object, privilege)
    }

    /// Puts views and functions in place of their names. It returns what the query's own names mean.
    pub(crate) fn expand(&self, query: &mut Query) -> Result<Vec<Binding>> {
        let (objects, mut bindings) = (&self.catalog.objects, Vec::new());
        let mut visit = |Use { reader, name, object }: Use<'_>| {
            // A view reads with its owner's privileges, and a function with its caller's.
            let view = reader.filter(|reader| reader.function.is_none());
            if name.schema != Some(&by_id(object.id)) {
                objects.check_privilege(
                    view.map_or(&self.variables.role, |view| objects.owner(view)),
                    object,
                    "SELECT",
                )?;
            }
            let binding = Binding {
                schema: name.schema.unwrap_or_default().into(),
                name: name.relation.into(),
                object: object.id,
            };
            if reader.is_none() && !bindings.contains(&binding) {
                bindings.push(binding);
            }
            self.is_outdated(object)
        };
        noetl_plan::expand(
            query,
            objects,
            Names::SearchPath(&self.variables.search_path),
            &mut visit,
        )?;
        Ok(bindings)
    }

    /// Whether the transaction's own writes would change a materialized view, which it then computes.
    fn is_outdated(&self, view: &CatalogObject) -> Result<bool> {
        let is_sql_view = view.kind() == ObjectKind::MaterializedView && view.schema == PUBLIC;
        let Some(writes) = self
            .transaction
            .map(|own| &own.writes)
            .filter(|writes| is_sql_view && !writes.is_empty())
        else {
            return Ok(false);
        };
        if !self.catalog.objects.with_dependents(writes.tables()).contains(&view.id) {
            return Ok(false);
        }
        let steps = self
            .committed
            .pipelines
            .iter()
            .filter(|pipeline| pipeline.id == view.pipeline)
            .flat_map(|own| &own.steps);
        let step = { steps }
            .find(|step| step.relation.as_ref().is_some_and(|rows| rows.node == view.node));
        if step.is_some_and(|step| !can_compute(step, self.variables.locale)) {
            let view = describe(view);
            return Err(unsupported(format!(
                "reading the {view}, which rests on event time or on another time zone, after an uncommitted write to its input"
            )));
        }
        Ok(true)
    }

    /// The version to read a relation from. A transaction's lacks what was made or replaced since.
    pub(crate) fn version_of(&self, stored: &Stored) -> &Arc<Committed> {
        let has_it = |version: &&Arc<Committed>| {
            version.catalog.get(stored.id).is_some_and(|then| {
                (then.node, then.state()) == (stored.relation.node, ObjectState::Live)
            })
        };
        let snapshot = self
            .transaction
            .filter(|own| !own.has_created(stored.id))
            .and_then(|own| own.snapshot.as_ref());
        snapshot.filter(has_it).unwrap_or(&self.committed)
    }

    /// A relation with these of its columns, without any uncommitted write.
    pub(crate) fn committed_table(
        &self,
        stored: &Arc<Stored>,
        shown: Vec<usize>,
    ) -> Result<StoredTable> {
        StoredTable::new(stored.clone(), self.reader(stored)?, shown)
    }

    /// The same, as the statement sees it.
    pub(crate) fn table(&self, stored: &Arc<Stored>, shown: Vec<usize>) -> Result<StoredTable> {
        let uncommitted = match (&self.uncommitted, self.transaction) {
            (Some((node, writes)), _) if *node == stored.relation.node => Some(writes.clone()),
            (_, Some(transaction)) => transaction.writes.of(self.server, stored)?,
            _ => None,
        };
        Ok(self.committed_table(stored, shown)?.under(uncommitted))
    }

    /// The same, for a planned statement, which may read it through its indexes.
    pub(crate) fn indexed_table(
        &self,
        stored: &Arc<Stored>,
        shown: Vec<usize>,
    ) -> Result<StoredTable> {
        let mut table = self.table(stored, shown)?;
        let is_in_step =
            |index: &&Arc<Stored>| Arc::ptr_eq(self.version_of(index), self.version_of(stored));
        for index in self.catalog.indexes_of(stored).filter(is_in_step) {
            table.indexes.extend(self.reader(index)?.map(|reader| (index.clone(), reader)));
        }
        Ok(table)
    }

    fn reader(&self, stored: &Stored) -> Result<Option<RelationReader>> {
        let version = self.version_of(stored);
        if version.is_catching_up(stored.pipeline) {
            let message = format!(
                "the tables that \"{}\" captures are catching up with one that was copied again, which goes on while its playbook runs",
                stored.schema
            );
            return Err(Error::failed(message).with_sqlstate(CATCHING_UP));
        }
        let snapshot =
            self.server.reads.pin(version, stored.pipeline, table_id(stored.relation.node, 0));
        snapshot
            .map(|kept| RelationReader::new(kept, &stored.relation, version.vnode_count))
            .transpose()
    }
}

/// Whether a view's query gives its rows when a session with this locale runs it.
fn can_compute(view: &Step, session: Locale) -> bool {
    let own = view.locale().parse().unwrap_or(session);
    let types: &[Type] = match () {
        () if own.date_order != session.date_order => {
            &[Type::TimestampTz, Type::Timestamp, Type::Date]
        }
        () if own.zone != session.zone => &[Type::TimestampTz],
        () => &[],
    };
    view.nodes.iter().all(|node| match &node.op {
        Some(Op::HoldBack(_) | Op::TemporalJoin(_)) => false,
        Some(Op::Project(project)) => !project.exprs.iter().any(|expr| computes_with(expr, types)),
        Some(Op::Filter(filter)) => !filter.predicate.iter().any(|expr| computes_with(expr, types)),
        Some(Op::Join(join)) => !join.condition.iter().any(|expr| computes_with(expr, types)),
        _ => true,
    })
}

/// Whether it does more than pass on a value, or an array, of one of these types.
fn computes_with(expr: &Expr, types: &[Type]) -> bool {
    let has_type = |expr: &Expr| {
        expr.r#type.parse::<Type>().is_ok_and(|own| types.contains(own.element().unwrap_or(&own)))
    };
    match &expr.kind {
        Some(expr::Kind::Call(call)) => {
            has_type(expr)
                || call
                    .arguments
                    .iter()
                    .any(|argument| has_type(argument) || computes_with(argument, types))
        }
        Some(expr::Kind::Literal(_)) => has_type(expr),
        _ => false,
    }
}
