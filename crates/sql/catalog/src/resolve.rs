//! From a name that a user wrote to an object. Queries, writes, DDL and subscriptions all come here.

use std::fmt;

use noetl_core::{Error, Result};
use noetl_pb::{Binding, CatalogObject, ObjectKind};

use crate::{Catalog, PUBLIC};

/// A relation's name, with its case already folded.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub schema: Option<&'a str>,
    pub relation: &'a str,
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.relation),
            None => f.write_str(self.relation),
        }
    }
}

/// Each session's own schema starts with this.
pub const TEMPORARY: &str = "pg_temp_";
/// Starts a schema's name that stands for one object. No SQL text can hold it.
const BY_ID: char = '\0';

/// A schema in which any name means this object.
pub fn by_id(id: u64) -> String {
    format!("{BY_ID}{id}")
}

/// The name under which `public` holds an object of a schema that SQL made.
pub fn stored_name(schema: &str, name: &str) -> String {
    if schema == PUBLIC { name.to_owned() } else { format!("{schema}.{name}") }
}

/// A function's name as an object, which cannot clash with a relation's.
pub fn function_name(name: &str) -> String {
    format!("{name}()")
}

/// Whether a transaction has made the object, and not yet committed.
pub fn is_hidden(object: &CatalogObject) -> bool {
    object.schema == PUBLIC && object.name.starts_with(TEMPORARY) && object.name.contains(".#")
}

/// Whether it is a view that SQL made, and that stores no rows.
pub fn is_plain_view(object: &CatalogObject) -> bool {
    object.kind() == ObjectKind::View && object.pipeline == 0
}

/// Whether an object is of a kind that can be queried.
pub fn is_relation(object: &CatalogObject) -> bool {
    match object.kind() {
        ObjectKind::Table | ObjectKind::MaterializedView => true,
        // One made over SQL keeps its latest read, for the views that are yet to be made.
        ObjectKind::Source => object.schema == PUBLIC,
        _ => is_plain_view(object),
    }
}

impl Catalog {
    /// Whether SQL creates in a schema. Any other is a playbook's, if it exists.
    pub fn is_sql_schema(&self, schema: &str) -> bool {
        schema == PUBLIC
            || self
                .schema(schema)
                .map_or(schema.starts_with(TEMPORARY), |found| found.pipeline == 0)
    }

    /// An object's schema and name, as SQL shows them.
    pub fn name_of<'a>(&self, object: &'a CatalogObject) -> (&'a str, &'a str) {
        let parts = object.name.split_once('.').filter(|_| object.schema == PUBLIC);
        let parts = parts.filter(|(schema, _)| *schema != PUBLIC && self.is_sql_schema(schema));
        parts.unwrap_or((&object.schema, &object.name))
    }

    /// The object, of any kind, that SQL shows under this schema and name.
    pub fn lookup(&self, schema: &str, name: &str) -> Option<&CatalogObject> {
        match schema.strip_prefix(BY_ID) {
            Some(id) => self.get(id.parse().ok()?),
            None if self.is_sql_schema(schema) => {
                self.in_schema(PUBLIC, &stored_name(schema, name))
            }
            None => self.in_schema(schema, name),
        }
    }

    /// The objects that SQL shows in a schema.
    pub fn members<'a>(&'a self, schema: &'a str) -> impl Iterator<Item = &'a CatalogObject> {
        self.objects().filter(move |object| self.name_of(object).0 == schema)
    }

    /// The first `wanted` object that a name means along `search_path`, and then in `public`.
    pub fn find(
        &self,
        name: Name<'_>,
        search_path: &[String],
        wanted: impl Fn(&CatalogObject) -> bool,
    ) -> Option<&CatalogObject> {
        let within =
            |schema: &str| self.lookup(schema, name.relation).filter(|object| wanted(object));
        let mut path = search_path.iter().map(String::as_str);
        match name.schema {
            Some("pg_temp") => within(path.find(|schema| schema.starts_with(TEMPORARY))?),
            Some(schema)
                if schema.starts_with(TEMPORARY)
                    && !path.any(|own| own == schema)
                    && self.is_sql_schema(schema) =>
            {
                None
            }
            Some(schema) => within(schema),
            None => path.chain([PUBLIC]).find_map(within),
        }
    }

    /// What the names in a view's query mean. One from plan format 1 names each input as it is called.
    pub fn bindings(&self, view: &CatalogObject) -> Vec<Binding> {
        if !view.bindings.is_empty() {
            return view.bindings.clone();
        }
        let inputs = || view.depends_on.iter().filter_map(|id| self.get(*id));
        let spellings = |input: &CatalogObject| {
            let is_alone = inputs().filter(|other| other.name == input.name).count() == 1;
            let schemas =
                [Some(input.schema.clone()), is_alone.then(String::new)].into_iter().flatten();
            Vec::from_iter(schemas.map(|schema| Binding {
                schema,
                name: input.name.clone(),
                object: input.id,
            }))
        };
        inputs().flat_map(spellings).collect()
    }

    /// The table or view that a name means, in whatever state it is. A bare name that
    /// [`Self::find`] misses is looked for in the one playbook that has it.
    pub fn resolve(
        &self,
        name: Name<'_>,
        search_path: &[String],
    ) -> Result<Option<&CatalogObject>> {
        let found = self.find(name, search_path, is_relation);
        if found.is_some() || name.schema.is_some() {
            return Ok(found);
        }
        let candidates = || self.named(name.relation).filter(|object| is_relation(object));
        if candidates().count() < 2 {
            return Ok(candidates().next());
        }
        let choices: Vec<_> =
            candidates().map(|found| format!("{}.{name}", found.schema)).collect();
        let message = format!("relation \"{name}\" is ambiguous: write {}", choices.join(" or "));
        Err(Error::invalid(message).with_sqlstate("42P09"))
    }

    /// [`Self::resolve`], for a name that must exist.
    pub fn relation(&self, name: Name<'_>, search_path: &[String]) -> Result<&CatalogObject> {
        self.resolve(name, search_path)?.ok_or_else(|| {
            let is_meant = |object: &CatalogObject| {
                object.kind() != ObjectKind::Schema
                    && object.pipeline != 0
                    && name.schema.is_none_or(|schema| schema == object.schema)
            };
            let other = self.named(name.relation).find(|object| is_meant(object));
            let message = if other.is_some_and(|other| other.kind() == ObjectKind::Index) {
                format!("\"{name}\" is an index: query its table")
            } else if other.is_some() {
                format!(
                    "step \"{name}\" stores no rows: only tables and stored views can be queried"
                )
            } else {
                format!("relation \"{name}\" does not exist")
            };
            Error::invalid(message).with_sqlstate("42P01")
        })
    }
}
