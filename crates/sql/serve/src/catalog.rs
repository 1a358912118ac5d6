//! The relations that SQL can read and write, with their columns and keys.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::SchemaRef;
use noetl_catalog::Catalog;
use noetl_core::{Error, Result};
use noetl_pb::{
    Column, ObjectState, Pipeline, Relation, Step, StepKind, TableRules, Uniqueness, node::Op,
};
use noetl_tables::RelationReader;
use noetl_types::Type;

use crate::{Committed, sql::Name};

/// A table, an index, or a view that stores its rows.
#[derive(Debug)]
pub(crate) struct Stored {
    pub id: u64,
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
    pub rules: TableRules,
    /// Its unique indexes, also those that are still being filled.
    pub uniques: Vec<Unique>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unique {
    /// The index's id and name.
    pub index: u64,
    pub name: String,
    pub columns: Vec<usize>,
}

impl Stored {
    fn new(id: u64, pipeline: &Pipeline, step: &Step, relation: &Relation) -> Result<Self> {
        let layout = relation.layout.clone().unwrap_or_default();
        let columns = layout.columns;
        let append_only = step.nodes.iter().any(|node| {
            node.id == relation.node && matches!(&node.op, Some(Op::Table(t)) if t.append_only)
        });
        let key = layout.key.iter().filter(|_| !layout.multiset).map(|&k| k as usize).collect();
        Ok(Self {
            id,
            pipeline: pipeline.id,
            schema: pipeline.schema().to_owned(),
            name: step.name.clone(),
            query: (step.kind() == StepKind::View).then(|| step.query.clone()),
            relation: relation.clone(),
            types: noetl_types::types(&columns)?,
            arrow: noetl_types::schema(&columns)?,
            visible: (0..columns.len()).filter(|&i| !columns[i].hidden).collect(),
            columns,
            key,
            append_only,
            rules: relation.rules.clone().unwrap_or_default(),
            uniques: Vec::new(),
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

    /// The name of its primary key's constraint.
    pub(crate) fn key_name(&self) -> String {
        match self.rules.key_name.as_str() {
            "" => format!(
                "{}_pkey",
                self.name.split_once('.').map_or(self.name.as_str(), |parts| parts.1)
            ),
            given => given.to_owned(),
        }
    }

    pub(crate) fn refuses_null(&self, column: usize) -> bool {
        self.relation.not_null.contains(&(column as u32))
            || !self.is_view() && self.key.contains(&column)
    }

    pub(crate) fn default_of(&self, column: usize) -> Option<String> {
        let numbered = self.rules.sequences.get(&(column as u32));
        let numbered =
            numbered.map(|own| format!("nextval({})", crate::system::oid_of(own.sequence)));
        numbered.or_else(|| self.relation.defaults.get(&(column as u32)).cloned())
    }

    /// The table's columns that one of its indexes was asked for.
    pub(crate) fn columns_of(&self, index: &Self) -> Vec<usize> {
        let asked = &index.columns[..index.relation.indexed_columns as usize];
        asked.iter().filter_map(|column| self.find_column(&column.name)).collect()
    }

    /// Its name in a statement of our own, which needs no privilege to read it.
    pub(crate) fn in_sql(&self) -> String {
        format!(
            "{}.{}",
            crate::sql::quoted(&noetl_catalog::by_id(self.id)),
            crate::sql::quoted(&self.name)
        )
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

/// The catalog of objects, with what is needed to read each relation.
#[derive(Default)]
pub(crate) struct Relations {
    pub objects: Arc<Catalog>,
    /// By object id. A view that has failed stores nothing.
    stored: BTreeMap<u64, Arc<Stored>>,
}

impl Relations {
    pub(crate) fn new(objects: Arc<Catalog>, pipelines: &[Pipeline]) -> Result<Self> {
        let mut stored = BTreeMap::new();
        for pipeline in pipelines {
            for step in &pipeline.steps {
                let object = objects.in_schema(pipeline.schema(), &step.name);
                if let Some((object, relation)) = object.zip(step.relation.as_ref()) {
                    stored.insert(object.id, Stored::new(object.id, pipeline, step, relation)?);
                }
            }
        }
        let unique = |index: &Stored| {
            let table = stored.get(objects.get(index.id)?.depends_on.first()?)?;
            Some((
                table.id,
                Unique {
                    index: index.id,
                    name: index.name.clone(),
                    columns: table.columns_of(index),
                },
            ))
        };
        let indexes =
            stored.values().filter(|index| index.relation.uniqueness() != Uniqueness::None);
        for (table, unique) in Vec::from_iter(indexes.filter_map(unique)) {
            stored.entry(table).and_modify(|table| table.uniques.push(unique));
        }
        Ok(Self {
            objects,
            stored: stored.into_iter().map(|(id, one)| (id, Arc::new(one))).collect(),
        })
    }

    pub(crate) fn stored(&self, id: u64) -> Option<&Arc<Stored>> {
        self.stored.get(&id)
    }

    /// The indexes of a table that hold all its rows.
    pub(crate) fn indexes_of(&self, table: &Stored) -> impl Iterator<Item = &Arc<Stored>> {
        let live =
            self.objects.indexes_of(table.id).filter(|index| index.state() == ObjectState::Live);
        live.filter_map(|index| self.stored(index.id))
    }

    /// The relation that a name means, unless it is still being filled or has failed.
    pub(crate) fn get(&self, name: &Name, path: &[String]) -> Result<&Arc<Stored>> {
        let object = self.objects.relation(name.into(), path)?;
        noetl_catalog::check_readable(object)?;
        self.stored(object.id).ok_or_else(|| Error::internal(format!("\"{name}\" has no plan")))
    }
}

impl<'a> From<&'a Name> for noetl_catalog::Name<'a> {
    fn from(name: &'a Name) -> Self {
        Self { schema: name.schema.as_deref(), relation: &name.relation }
    }
}
