//! CREATE and DROP, as changes to the catalog. Everything made over SQL is one pipeline, which
//! follows playbooks' relations through taps.

use noetl_core::{Error, Result};
use noetl_plan::{Builder, Upstream, Upstreams};
use noetl_proto::{Follow, PLAN_FORMAT_VERSION, Pipeline, Step, StepKind, Stream, node::Op};

pub use crate::relation::WrittenTable;
use crate::{
    relation::{backfill, narrow, primary_key, stored, written_table},
    tap,
};

/// The pipeline, and schema, of what is made over SQL.
pub const PUBLIC: &str = "public";

/// The catalog while a statement changes it.
pub struct Edit {
    pipelines: Vec<Pipeline>,
    changed: Vec<u64>,
    dropped: Vec<Pipeline>,
    block: u64,
}

impl Edit {
    /// `block` is a number from meta's counter, for the ids of whatever is made.
    pub fn new(pipelines: &[Pipeline], block: u64) -> Self {
        Self { pipelines: pipelines.to_vec(), changed: Vec::new(), dropped: Vec::new(), block }
    }

    /// The pipelines to store, and those to drop.
    pub fn finish(mut self) -> (Vec<Pipeline>, Vec<Pipeline>) {
        self.pipelines.retain(|pipeline| self.changed.contains(&pipeline.id));
        (self.pipelines, self.dropped)
    }

    /// The relation that a name means: in `public`, or else in the one playbook that has it.
    pub fn find(&self, schema: Option<&str>, name: &str) -> Result<(&Pipeline, &Step)> {
        let has_it = |pipeline| {
            let step = Pipeline::step(pipeline, name).filter(|step| step.relation.is_some())?;
            Some((pipeline, step))
        };
        let in_schema =
            |schema: &str| self.pipelines.iter().find(|p| p.name == schema).and_then(has_it);
        let found: Vec<_> = match in_schema(schema.unwrap_or(PUBLIC)) {
            Some(found) => vec![found],
            None if schema.is_some() => Vec::new(),
            None => self.pipelines.iter().filter_map(has_it).collect(),
        };
        match found[..] {
            [only] => Ok(only),
            [] => {
                let name = schema.map_or(name.to_owned(), |schema| format!("{schema}.{name}"));
                Err(Error::invalid(format!("relation \"{name}\" does not exist"))
                    .with_sqlstate("42P01"))
            }
            [(one, _), (other, _), ..] => Err(Error::invalid(format!(
                "relation \"{name}\" is ambiguous: write {}.{name} or {}.{name}",
                one.name, other.name
            ))
            .with_sqlstate("42P09")),
        }
    }

    pub fn create_table(&mut self, table: WrittenTable) -> Result<()> {
        let mut builder = crate::builder(self.block);
        builder.set_step(&table.name, false);
        let step = written_table(&mut builder, table);
        self.add_step(PUBLIC, Step { nodes: builder.take_nodes(), ..step })
    }

    /// Returns the view, as it was added.
    pub fn create_view(&mut self, name: &str, query: &str) -> Result<Step> {
        let mut builder = crate::builder(self.block);
        builder.set_step(name, true);
        let mut upstreams = ViewInputs { edit: self, view: Step::default(), name };
        let result = noetl_plan::plan_view(query, &mut upstreams, &mut builder)?;
        let (stream, relation) = builder.materialize(&result, None);
        let view = Step {
            name: name.to_owned(),
            kind: StepKind::View.into(),
            query: query.to_owned(),
            nodes: builder.take_nodes(),
            relation: Some(relation),
            rows_out_nodes: vec![stream.node],
            stream: Some(stream),
            ..upstreams.view
        };
        crate::check_size(&mut builder, self.block)?;
        self.add_step(PUBLIC, view.clone())?;
        Ok(view)
    }

    pub fn drop_relation(&mut self, schema: &str, name: &str, cascade: bool) -> Result<()> {
        if self.find(Some(schema), name)?.0.is_playbook {
            return Err(Error::invalid(format!(
                "{schema}.{name} is a step of the playbook `{schema}`: take it out of the playbook, \
                 or drop them all with DROP SCHEMA"
            ))
            .with_sqlstate("2BP01"));
        }
        let readers = self.sql_views(|view| view.upstream.iter().any(|upstream| upstream == name));
        self.drop_readers(&format!("\"{name}\""), readers, cascade)?;
        self.remove_steps(|pipeline, step| match tap::reading_view(step) {
            Some(view) => view == name,
            None => pipeline == PUBLIC && (step.name == name || step.upstream == [name]),
        });
        Ok(())
    }

    pub fn drop_pipeline(&mut self, name: &str, cascade: bool) -> Result<()> {
        let is_it = |pipeline: &Pipeline| pipeline.name == name && pipeline.is_playbook;
        let index = self.pipelines.iter().position(is_it).ok_or_else(|| {
            Error::invalid(format!("no playbook is named \"{name}\"")).with_sqlstate("3F000")
        })?;
        let readers = self.pipelines[index].steps.iter().filter_map(tap::reading_view);
        let readers = readers.map(str::to_owned).collect();
        self.drop_readers(&format!("the playbook \"{name}\""), readers, cascade)?;
        self.dropped.push(self.pipelines.remove(index));
        Ok(())
    }

    /// Adds a step at a pipeline's end. `public` is made if this is its first.
    pub fn add_step(&mut self, pipeline: &str, step: Step) -> Result<()> {
        if pipeline == PUBLIC && !self.pipelines.iter().any(|own| own.name == PUBLIC) {
            self.pipelines.push(Pipeline {
                id: self.block,
                name: PUBLIC.to_owned(),
                format_version: PLAN_FORMAT_VERSION,
                ..Pipeline::default()
            });
        }
        let found = self.pipelines.iter_mut().find(|own| own.name == pipeline);
        let pipeline =
            found.ok_or_else(|| Error::not_found(format!("no pipeline is named `{pipeline}`")))?;
        if pipeline.step(&step.name).is_some() {
            let message = format!("relation \"{}\" already exists", step.name);
            return Err(Error::invalid(message).with_sqlstate("42P07"));
        }
        pipeline.steps.push(step);
        self.changed.push(pipeline.id);
        Ok(())
    }

    pub fn remove_steps(&mut self, unwanted: impl Fn(&str, &Step) -> bool) {
        for pipeline in &mut self.pipelines {
            let before = pipeline.steps.len();
            pipeline.steps.retain(|step| !unwanted(&pipeline.name, step));
            self.changed.extend((pipeline.steps.len() < before).then_some(pipeline.id));
        }
    }

    fn sql_views(&self, wanted: impl Fn(&Step) -> bool) -> Vec<String> {
        let steps = self.pipelines.iter().filter(|p| p.name == PUBLIC).flat_map(|p| &p.steps);
        let views = steps.filter(|step| step.kind() == StepKind::View && wanted(step));
        views.map(|view| view.name.clone()).collect()
    }

    fn drop_readers(&mut self, of: &str, mut readers: Vec<String>, cascade: bool) -> Result<()> {
        readers.dedup();
        if !cascade && !readers.is_empty() {
            return Err(Error::invalid(format!(
                "cannot drop {of}, because it is used by the materialized view \"{}\"; drop that \
                 first, or add CASCADE",
                readers.join("\" and \"")
            ))
            .with_sqlstate("2BP01"));
        }
        for reader in readers {
            // One reader may have gone with another.
            if self.find(Some(PUBLIC), &reader).is_ok() {
                self.drop_relation(PUBLIC, &reader, true)?;
            }
        }
        Ok(())
    }
}

struct ViewInputs<'a> {
    edit: &'a mut Edit,
    /// Gathers the view's upstream names and input nodes.
    view: Step,
    name: &'a str,
}

impl Upstreams for ViewInputs<'_> {
    fn resolve(&self, schema: Option<&str>, name: &str) -> Result<Upstream> {
        Ok(Upstream::Rows(stored(self.edit.find(schema, name)?.1)?.1.columns.clone()))
    }

    fn primary_key(&self, schema: Option<&str>, name: &str) -> Option<Vec<u32>> {
        primary_key(self.edit.find(schema, name).ok()?.1)
    }

    fn open(
        &mut self,
        schema: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        let (pipeline, step) = self.edit.find(schema, name)?;
        let stream = if pipeline.is_playbook {
            let (id, schema) = (pipeline.id, pipeline.name.clone());
            let Stream { columns, key, append_only, .. } = stored(step)?.1.clone();
            let tap = tap::for_view(builder, self.name, step)?;
            let follow =
                Follow { pipeline: id, log_node: tap.sink.as_ref().map_or(0, |feed| feed.node) };
            let node = builder.add(Op::Follow(follow), Vec::new(), columns.clone(), true);
            self.view.upstream.push(format!("{schema}.{name}"));
            self.edit.add_step(&schema, Step { name: format!("{}:{node}", tap.name), ..tap })?;
            Stream { node, columns, key, append_only, single: true, ..Stream::default() }
        } else {
            self.view.upstream.push(name.to_owned());
            backfill(builder, step)?
        };
        self.view.rows_in_nodes.push(stream.node);
        Ok(narrow(builder, &stream, wanted))
    }
}
