//! The catalog of *objects*: schemas, sources, tables, indexes, views, sinks, sequences, functions and
//! roles. It does no I/O.
//!
//! An object has an id, columns with ids, an owner, the ids of what it reads, and a state. The plan
//! that keeps it current is a step of a pipeline, which is stored beside it.
//!
//! - [`Catalog`] holds the objects, and [`Catalog::resolve`] is the one way from a name to an object.
//! - [`Edit`] changes objects and plans together. Playbooks and DDL both go through it, and meta
//!   stores the result in one log entry.
//! - [`delta`] is the form in which changes travel between the roles.

mod access;
pub mod delta;
mod edit;
mod lower;
mod preparation;
mod resolve;
pub mod tap;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use noetl_core::{Error, Result};
use noetl_pb::{CatalogObject, ObjectKind, ObjectList, ObjectState, Pipeline, Step};

pub use crate::{
    access::{ADMINISTRATOR, EVERYONE, ROLES},
    edit::Edit,
    resolve::{
        Name, TEMPORARY, by_id, function_name, is_hidden, is_plain_view, is_relation, stored_name,
    },
};

/// The schema, and pipeline, of everything that is made over SQL.
pub const PUBLIC: &str = "public";

/// The owner of what is made with no user name: playbooks' steps, and DDL sent over HTTP or gRPC.
pub const DEFAULT_OWNER: &str = "noetl";

/// How many bits of a node's id count within its block. See `ReserveBlock` in `objects.proto`.
pub const BLOCK_BITS: u32 = 16;

/// Every object, at one version.
#[derive(Clone, Default)]
pub struct Catalog {
    objects: BTreeMap<u64, CatalogObject>,
    /// The ids of the objects that have each name, in any schema.
    by_name: BTreeMap<String, BTreeSet<u64>>,
    version: u64,
    last_id: u64,
}

impl From<ObjectList> for Catalog {
    fn from(list: ObjectList) -> Self {
        Self::default().updated(list, &[])
    }
}

impl Catalog {
    /// By id.
    pub fn objects(&self) -> impl Iterator<Item = &CatalogObject> {
        self.objects.values()
    }

    /// The next version, given the objects that are new or changed in it and those that are gone.
    pub fn updated(&self, changed: ObjectList, dropped: &[u64]) -> Self {
        let mut next = Self { version: changed.version, last_id: changed.last_id, ..self.clone() };
        dropped.iter().for_each(|id| next.remove(*id));
        changed.objects.into_iter().for_each(|object| next.insert(object));
        next
    }

    pub fn get(&self, id: u64) -> Option<&CatalogObject> {
        self.objects.get(&id)
    }

    pub fn schema(&self, name: &str) -> Option<&CatalogObject> {
        self.in_schema("", name)
    }

    /// The object of exactly this schema and name, of any kind.
    pub fn in_schema(&self, schema: &str, name: &str) -> Option<&CatalogObject> {
        self.named(name).find(|object| object.schema == schema)
    }

    /// The object that a step keeps current, or helps to.
    pub fn of_step(&self, pipeline: &Pipeline, step: &Step) -> Option<&CatalogObject> {
        let name = pipeline.connector.as_ref().map_or(&step.name, |connector| &connector.name);
        self.in_schema(pipeline.schema(), name)
    }

    /// These objects, and all that read them, directly or through others.
    pub fn with_dependents(&self, ids: impl IntoIterator<Item = u64>) -> BTreeSet<u64> {
        let mut found: BTreeSet<u64> = ids.into_iter().collect();
        loop {
            let before = found.len();
            for object in self.objects() {
                if object.depends_on.iter().any(|input| found.contains(input)) {
                    found.insert(object.id);
                }
            }
            if found.len() == before {
                return found;
            }
        }
    }

    pub fn indexes_of(&self, table: u64) -> impl Iterator<Item = &CatalogObject> {
        self.objects().filter(move |o| o.kind() == ObjectKind::Index && o.depends_on == [table])
    }

    /// A table's indexes, and the sequences of its columns. They are moved and dropped with it.
    pub fn parts_of(&self, table: u64) -> impl Iterator<Item = &CatalogObject> {
        let is_part = |object: &CatalogObject| {
            matches!(object.kind(), ObjectKind::Index | ObjectKind::Sequence)
        };
        self.objects().filter(move |object| is_part(object) && object.depends_on == [table])
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &CatalogObject> {
        self.by_name.get(name).into_iter().flatten().map(|id| &self.objects[id])
    }

    fn insert(&mut self, object: CatalogObject) {
        self.remove(object.id);
        self.by_name.entry(object.name.clone()).or_default().insert(object.id);
        self.objects.insert(object.id, object);
    }

    fn remove(&mut self, id: u64) {
        let Some(object) = self.objects.remove(&id) else { return };
        let ids = self.by_name.entry(object.name.clone()).or_default();
        ids.remove(&id);
        if ids.is_empty() {
            self.by_name.remove(&object.name);
        }
    }
}

/// The name of the pipeline of an object with a connector. No playbook's name has a dot.
pub fn connector_pipeline(object: &str) -> String {
    format!("{PUBLIC}.{object}")
}

/// The word for a kind of object, as users see it.
pub fn kind_word(kind: ObjectKind) -> &'static str {
    match kind {
        ObjectKind::Schema => "schema",
        ObjectKind::Source => "source",
        ObjectKind::Table => "table",
        ObjectKind::View => "view",
        ObjectKind::MaterializedView => "materialized view",
        ObjectKind::Sink => "sink",
        ObjectKind::Index => "index",
        ObjectKind::Sequence => "sequence",
        ObjectKind::Function => "function",
        ObjectKind::Role => "role",
    }
}

/// The word for a state, as users see it.
pub fn state_word(state: ObjectState) -> &'static str {
    match state {
        ObjectState::Live => "live",
        ObjectState::Creating => "creating",
        ObjectState::Failed => "failed",
    }
}

/// Names an object in a message, as in `table "shop.orders"`.
pub fn describe(object: &CatalogObject) -> String {
    let kind = kind_word(object.kind());
    match object.schema.as_str() {
        "" | PUBLIC | ROLES => format!("{kind} \"{}\"", object.name),
        schema => format!("{kind} \"{schema}.{}\"", object.name),
    }
}

/// Refuses a failed object, with the cause of its failure.
pub fn check_not_failed(object: &CatalogObject) -> Result<()> {
    let Some(failure) = &object.failure else { return Ok(()) };
    let remedy = if object.schema == PUBLIC {
        "drop it, and make it again"
    } else {
        "run its playbook again"
    };
    let message = format!("{} has failed: {}; {remedy}", describe(object), failure.message);
    Err(Error::failed(message).with_sqlstate("55000"))
}

/// Whether a capture has yet to finish the first copy of one of a pipeline's tables.
pub fn is_copying<'a>(
    pipeline: &Pipeline,
    objects: impl IntoIterator<Item = &'a CatalogObject>,
) -> bool {
    objects.into_iter().any(|object| {
        (object.pipeline, object.state()) == (pipeline.id, ObjectState::Creating)
            && pipeline.step(&object.name).is_some_and(|step| step.copy_node().is_some())
    })
}

/// Refuses an object whose stored rows are not what its query would return.
pub fn check_readable(object: &CatalogObject) -> Result<()> {
    if is_plain_view(object) {
        let message = format!(
            "the {} stores no rows, and this takes a table or a materialized view",
            describe(object)
        );
        return Err(Error::invalid(message).with_sqlstate("42809"));
    }
    if object.state() != ObjectState::Creating {
        return check_not_failed(object);
    }
    let hint = if object.schema == PUBLIC { "" } else { ", which goes on while its playbook runs" };
    let message = format!("{} is still being filled{hint}", describe(object));
    Err(Error::failed(message).with_sqlstate("55000"))
}
