//! One call of a system function, and what its arguments name.

use noetl_core::{Error, Result};
use noetl_expr::quote_identifier;
use noetl_pb::CatalogObject;

use super::{
    classes::{ADMINISTRATOR_OID, System, oid_of},
    functions::some,
    pg_catalog::descriptions,
    pg_types,
    tables::{self, TABLES},
};
use crate::{
    advisory, sequences, server,
    sql::{self, Name},
};

/// One row's arguments, of which the first is not NULL. Any other that is NULL or missing is empty.
pub(super) struct Call<'a> {
    pub system: &'a System,
    pub values: Vec<String>,
}

/// A query's thread may block, and the work runs on another.
pub(super) fn wait<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::task::block_in_place(|| {
        futures::executor::block_on(tokio::task::unconstrained(server::spawn(work)))
    })?
}

impl Call<'_> {
    pub(super) fn text(&self, at: usize) -> &str {
        self.values.get(at).map_or("", String::as_str)
    }

    pub(super) fn number(&self, at: usize) -> i64 {
        self.text(at).parse().unwrap_or_default()
    }

    pub(super) fn object(&self) -> Option<&CatalogObject> {
        self.system.object(self.number(0))
    }

    pub(super) fn oid_or(
        &self,
        find: impl Fn(&str) -> Option<i64>,
        kind: &str,
        sqlstate: &str,
    ) -> Result<Option<String>> {
        let found = self
            .text(0)
            .parse()
            .ok()
            .or_else(|| find(self.text(0)))
            .or((self.text(0) == "-").then_some(0));
        found.map_or_else(
            || {
                Err(Error::invalid(format!("{kind} \"{}\" does not exist", self.text(0)))
                    .with_sqlstate(sqlstate))
            },
            some,
        )
    }

    /// The oid of a relation that is given by its oid or its name.
    pub(super) fn class(&self, at: usize) -> Result<i64> {
        if let Ok(oid) = self.text(at).parse() {
            return Ok(oid);
        }
        let (name, catalog, path) = (
            Name::of(&sql::parse_name(self.text(at))?)?,
            self.system.catalog(),
            &self.system.variables.search_path,
        );
        let object = catalog
            .resolve((&name).into(), path)?
            .or_else(|| catalog.find((&name).into(), path, |_| true));
        let is_it = |class: &&super::classes::Class| {
            class.name == name.relation
                && name.schema.as_ref().map_or(class.id != 0, |schema| *schema == class.schema)
        };
        let found =
            tables::find(&name).map(|table| table.oid).or(object.map(|object| oid_of(object.id)));
        let found = found.or_else(|| self.system.classes.iter().find(is_it).map(|class| class.oid));
        found.ok_or_else(|| {
            Error::invalid(format!("relation \"{name}\" does not exist")).with_sqlstate("42P01")
        })
    }

    pub(super) fn class_name(&self) -> Option<String> {
        let built_in = || {
            TABLES
                .iter()
                .find(|table| table.oid == self.number(0))
                .map(|table| table.name.to_owned())
        };
        let other =
            || self.system.class(self.number(0)).map(|class| quote_identifier(&class.name).into());
        self.object().map(|object| self.system.shown_name(object)).or_else(built_in).or_else(other)
    }

    pub(super) fn functions(&self) -> impl Iterator<Item = (i64, String)> {
        pg_types::functions().chain(
            super::pg_catalog::functions(self.system)
                .map(|own| (oid_of(own.0.id), own.2.1.to_owned())),
        )
    }

    pub(super) fn description(&self, column: i64) -> Option<String> {
        descriptions(self.system)
            .find(|own| (own.1, own.2 as i64) == (self.number(0), column))
            .map(|own| own.3.to_owned())
    }

    pub(super) fn size(&self, with_own: bool, with_indexes: bool) -> Result<Option<String>> {
        let oid = self.class(0)?;
        // A primary key is how its table is stored, and takes nothing more.
        let Some(object) = self.system.object(oid) else {
            return Ok(self.system.class(oid).map(|_| "0".into()));
        };
        let indexes = self.system.catalog().indexes_of(object.id).filter(|_| with_indexes);
        some(
            indexes
                .chain(with_own.then_some(object))
                .map(|own| self.system.size(own.id).0)
                .sum::<u64>(),
        )
    }

    /// The role that a question is about, and the place of the argument after it.
    pub(super) fn asked_role(&self) -> (&str, usize) {
        let named = self.object().map_or(self.text(0), |role| &role.name);
        match self.values.len() {
            ..3 => (&self.system.variables.role, 0),
            _ if named == self.system.administrator() || self.number(0) == ADMINISTRATOR_OID => {
                (noetl_catalog::ADMINISTRATOR, 1)
            }
            _ => (named, 1),
        }
    }

    /// Whether the role has any of the listed privileges. All may read the system's own.
    pub(super) fn has_privilege<'a>(
        &self,
        find: impl Fn(usize) -> Result<Option<&'a CatalogObject>>,
    ) -> Result<Option<String>> {
        let (role, at) = self.asked_role();
        let (object, catalog) = (find(at)?, self.system.catalog());
        let has = |what: String| match object {
            Some(object) => catalog.has_privilege(role, object, &what),
            None => catalog.is_superuser(role) || what == "SELECT" || what == "USAGE",
        };
        some(self.text(at + 1).split(',').map(|what| what.trim().to_uppercase()).any(has))
    }

    /// Whoever may add a row to a table may take its number.
    pub(super) fn sequence(&self, privilege: &str) -> Result<CatalogObject> {
        let (catalog, role) = (self.system.catalog(), &self.system.variables.role);
        let sequence =
            self.system.object(self.class(0)?).filter(|object| object.sequence.is_some());
        let sequence = sequence.ok_or_else(|| {
            Error::invalid(format!("\"{}\" is not a sequence", self.text(0))).with_sqlstate("42809")
        })?;
        let table = sequence.depends_on.first().and_then(|table| catalog.get(*table));
        if privilege != "USAGE"
            || table.is_none_or(|table| !catalog.has_privilege(role, table, "INSERT"))
        {
            catalog.check_privilege(role, sequence, privilege)?;
        }
        if self.system.variables.is_read_only() {
            return Err(Error::invalid("cannot use a sequence in a read-only transaction")
                .with_sqlstate("25006"));
        }
        Ok(sequence.clone())
    }

    pub(super) fn lock(&self, waits: bool, until_commit: bool) -> Result<bool> {
        let (server, limit) = (self.system.server.clone(), self.system.limit.clone());
        let (session, key) =
            (self.system.variables.temporary_schema.clone(), self.values.join(","));
        wait(async move {
            match waits {
                true => limit
                    .run(advisory::lock(&server, &session, &key, until_commit))
                    .await
                    .map(|()| true),
                false => advisory::try_lock(&server, &session, &key, until_commit).await,
            }
        })
    }

    /// With no key it gives up all of the session's locks.
    pub(super) fn unlock(&self) -> Result<bool> {
        let (server, key, mut was_held) =
            (self.system.server.clone(), self.values.join(","), false);
        server.advisory_locks.change(&self.system.variables.temporary_schema, |own, hold| {
            if hold.count > 0 && (key.is_empty() || own == key) {
                (hold.count, was_held) = (if key.is_empty() { 0 } else { hold.count - 1 }, true);
            }
        });
        if was_held {
            wait(async move { advisory::release_unheld(&server).await })?;
        }
        Ok(was_held)
    }

    pub(super) fn next_values(&self, count: usize) -> Result<Vec<i64>> {
        let (server, sequence) = (self.system.server.clone(), self.sequence("USAGE")?);
        let id = sequence.id;
        let values = wait(async move { sequences::next(&server, &sequence, count).await })?;
        self.system
            .variables
            .effects
            .lock()
            .last_values
            .extend(values.last().into_iter().flat_map(|last| [(id, *last), (0, *last)]));
        Ok(values)
    }
}
