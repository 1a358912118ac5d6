//! From a name that a user wrote to an object. Queries, writes, DDL and subscriptions all come here.

use std::fmt;

use noetl_core::{Error, Result};
use noetl_proto::{CatalogObject, ObjectKind};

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

/// Whether an object is of a kind that can be queried.
pub fn is_relation(object: &CatalogObject) -> bool {
    match object.kind() {
        ObjectKind::Table | ObjectKind::MaterializedView => true,
        // One made over SQL keeps its latest read, for the views that are yet to be made.
        ObjectKind::Source => object.schema == PUBLIC,
        _ => false,
    }
}

impl Catalog {
    /// The table or materialized view that a name means, in whatever state it is. A bare name is
    /// looked for along `search_path`, then in `public`, then in the one playbook that has it.
    pub fn resolve(
        &self,
        name: Name<'_>,
        search_path: &[String],
    ) -> Result<Option<&CatalogObject>> {
        let within =
            |schema: &str| self.in_schema(schema, name.relation).filter(|o| is_relation(o));
        if let Some(schema) = name.schema {
            return Ok(within(schema));
        }
        if let Some(found) = search_path.iter().map(String::as_str).chain([PUBLIC]).find_map(within)
        {
            return Ok(Some(found));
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
