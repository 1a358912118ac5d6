//! The relations that SQL can name, and how a name finds one.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::SchemaRef;
use noetl_core::{Error, Result};
use noetl_proto::{Column, Pipeline, Relation, Step, StepKind, node::Op};
use noetl_tables::RelationReader;
use noetl_types::Type;

use crate::{Committed, sql::Name};

/// The schema of everything that is made over SQL.
pub(crate) const PUBLIC: &str = "public";

/// A table, or a view that stores its rows.
#[derive(Debug)]
pub(crate) struct Stored {
    pub pipeline: u64,
    pub schema: String,
    pub name: String,
    /// A view's query.
    pub query: Option<String>,
    pub relation: Relation,
    /// Hidden ones too. All indices below are into these.
    pub columns: Vec<Column>,
    pub types: Vec<Type>,
    pub arrow: SchemaRef,
    pub visible: Vec<usize>,
    /// The storage key. Empty for a multiset.
    pub key: Vec<usize>,
    pub append_only: bool,
}

impl Stored {
    fn new(pipeline: &Pipeline, step: &Step, relation: &Relation) -> Result<Self> {
        let layout = relation.layout.clone().unwrap_or_default();
        let columns = layout.columns;
        let append_only = step.nodes.iter().any(|node| {
            node.id == relation.node && matches!(&node.op, Some(Op::Table(t)) if t.append_only)
        });
        let key = layout.key.iter().filter(|_| !layout.multiset).map(|&k| k as usize).collect();
        Ok(Self {
            pipeline: pipeline.id,
            schema: pipeline.name.clone(),
            name: step.name.clone(),
            query: (step.kind() == StepKind::View).then(|| step.query.clone()),
            relation: relation.clone(),
            types: noetl_types::types(&columns)?,
            arrow: noetl_types::schema(&columns)?,
            visible: (0..columns.len()).filter(|&i| !columns[i].hidden).collect(),
            columns,
            key,
            append_only,
        })
    }

    pub(crate) fn is_view(&self) -> bool {
        self.query.is_some()
    }

    /// The key, if users can see all of it.
    pub(crate) fn primary_key(&self) -> Option<&[usize]> {
        let visible = self.key.iter().all(|&k| !self.columns[k].hidden);
        (visible && !self.key.is_empty()).then_some(&self.key)
    }

    pub(crate) fn refuses_null(&self, column: usize) -> bool {
        self.relation.not_null.contains(&(column as u32))
            || !self.is_view() && self.key.contains(&column)
    }

    pub(crate) fn default_of(&self, column: usize) -> Option<&str> {
        self.relation.defaults.get(&(column as u32)).map(String::as_str)
    }

    pub(crate) fn find_column(&self, name: &str) -> Option<usize> {
        self.visible.iter().copied().find(|&i| self.columns[i].name == name)
    }

    /// The columns that a statement lists, or all if it lists none.
    pub(crate) fn listed_columns(&self, names: &[String]) -> Result<Vec<usize>> {
        if names.is_empty() {
            return Ok(self.visible.clone());
        }
        let mut found = Vec::with_capacity(names.len());
        for name in names {
            let column = self.find_column(name).ok_or_else(|| {
                let message =
                    format!("column \"{name}\" of relation \"{}\" does not exist", self.name);
                Error::invalid(message).with_sqlstate("42703")
            })?;
            if found.contains(&column) {
                let message = format!("column \"{name}\" is named more than once");
                return Err(Error::invalid(message).with_sqlstate("42701"));
            }
            found.push(column);
        }
        Ok(found)
    }

    pub(crate) fn reader(&self, committed: &Committed) -> Result<Option<RelationReader>> {
        let Some(snapshot) = committed.snapshots.get(&self.pipeline) else { return Ok(None) };
        RelationReader::new(snapshot.clone(), &self.relation, committed.vnode_count).map(Some)
    }
}

#[derive(Default)]
pub(crate) struct Catalog {
    pub pipelines: Arc<Vec<Pipeline>>,
    /// By name, whatever the schema.
    relations: BTreeMap<String, Vec<Arc<Stored>>>,
}

impl Catalog {
    pub(crate) fn new(pipelines: Arc<Vec<Pipeline>>) -> Result<Self> {
        let mut relations = BTreeMap::<_, Vec<_>>::new();
        for pipeline in pipelines.iter() {
            for step in &pipeline.steps {
                if let (Some(relation), StepKind::Table | StepKind::View) =
                    (&step.relation, step.kind())
                {
                    let stored = Arc::new(Stored::new(pipeline, step, relation)?);
                    relations.entry(step.name.clone()).or_default().push(stored);
                }
            }
        }
        Ok(Self { pipelines, relations })
    }

    pub(crate) fn relations(&self) -> impl Iterator<Item = &Arc<Stored>> {
        self.relations.values().flatten()
    }

    /// A bare name is looked for along the search path, then in `public`, then in every playbook.
    pub(crate) fn find(&self, name: &Name, path: &[String]) -> Result<Option<&Arc<Stored>>> {
        let named = self.relations.get(&name.relation).map_or(&[][..], Vec::as_slice);
        let within = |schema: &str| named.iter().find(|stored| stored.schema == schema);
        if let Some(schema) = &name.schema {
            return Ok(within(schema));
        }
        match (path.iter().map(String::as_str).chain([PUBLIC]).find_map(within), named) {
            (Some(stored), _) | (None, [stored]) => Ok(Some(stored)),
            (None, []) => Ok(None),
            (None, several) => {
                let choices: Vec<_> =
                    several.iter().map(|s| format!("{}.{name}", s.schema)).collect();
                let message = format!("\"{name}\" is ambiguous: write {}", choices.join(" or "));
                Err(Error::invalid(message).with_sqlstate("42P09"))
            }
        }
    }

    pub(crate) fn get(&self, name: &Name, path: &[String]) -> Result<&Arc<Stored>> {
        self.find(name, path)?.ok_or_else(|| {
            let mut candidates = (self.pipelines.iter())
                .filter(|pipeline| name.schema.as_ref().is_none_or(|s| *s == pipeline.name));
            let message = if candidates.any(|pipeline| pipeline.step(&name.relation).is_some()) {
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
