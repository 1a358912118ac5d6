//! Plans what SQL creates. Its views, and the tables that it writes, are one pipeline, `public`,
//! which follows other pipelines' relations through taps.

mod alter;

use noetl_catalog::{Edit, Name, PUBLIC, describe};
use noetl_core::{Context, Error, Result};
use noetl_pb::{Binding, CatalogObject, Indices, Relation, Step, StepKind, Stream};
use noetl_plan::{Builder, Names, Query, Upstream, Upstreams};
use noetl_types::Locale;

pub use self::alter::{AlteredTable, Filling, plan_alteration};
pub use crate::relation::WrittenTable;
use crate::{
    relation::{backfill, narrow, primary_key, stored, written_table},
    tap,
};

/// The step of a table that SQL writes, with node ids from a reserved block.
pub fn plan_table(block: u64, table: WrittenTable) -> Step {
    let mut builder = crate::builder(block);
    builder.set_step(&table.name, false);
    let step = written_table(&mut builder, table);
    Step { nodes: builder.take_nodes(), ..step }
}

/// A materialized view to be made in `public`.
#[derive(Clone, Copy)]
pub struct ViewDefinition<'a> {
    pub name: &'a str,
    pub query: &'a str,
    pub bindings: &'a [Binding],
    pub locale: Locale,
}

/// The step of a materialized view.
pub fn plan_view(edit: &Edit<'_>, view: ViewDefinition<'_>) -> Result<Step> {
    ViewInputs::plan(edit, view, &[], &mut crate::builder(edit.block()))
}

/// The step of an index on a table in `public`: a view of these columns and the table's key, stored
/// in that order. All rows with one value in the first column share a vnode.
pub fn plan_index(
    edit: &Edit<'_>,
    name: &str,
    table: u64,
    columns: &[u32],
    uniqueness: noetl_pb::Uniqueness,
) -> Result<Step> {
    let table =
        edit.catalog().get(table).ok_or_else(|| Error::not_found("the table has been dropped"))?;
    let (step, mut builder) = (edit.step_of(table)?, crate::builder(edit.block()));
    builder.set_step(name, false);
    let rows = backfill(&mut builder, step)?;
    let key = stored(step)?.0.layout.iter().flat_map(|layout| &layout.key);
    let picked: Vec<_> =
        columns.iter().chain(key.filter(|k| !columns.contains(k))).copied().collect();
    let key = Some(Indices { columns: (0..picked.len() as u32).collect() });
    let entries = Stream { key, ..builder.project(&rows, &picked) };
    let (stream, relation) = builder.materialize_by(&entries, vec![0], None);
    Ok(Step {
        name: name.to_owned(),
        kind: StepKind::View.into(),
        upstream: vec![table.name.clone()],
        nodes: builder.take_nodes(),
        relation: Some(Relation {
            indexed_columns: columns.len() as u32,
            uniqueness: uniqueness.into(),
            ..relation
        }),
        rows_in_nodes: vec![rows.node],
        rows_out_nodes: vec![stream.node],
        stream: Some(stream),
        ..Step::default()
    })
}

/// The new version of a view, and then of each view in `public` that reads it.
pub fn plan_replacement(
    edit: &Edit<'_>,
    view: &CatalogObject,
    new: ViewDefinition<'_>,
) -> Result<Vec<Step>> {
    let (catalog, mut builder) = (edit.catalog(), crate::builder(edit.block()));
    let affected = catalog.with_dependents([view.id]);
    let mut inputs = new.bindings.iter().filter_map(|name| catalog.get(name.object));
    if let Some(input) = inputs.find(|input| affected.contains(&input.id)) {
        let message =
            format!("\"{}\" cannot read the {}: that would be a cycle", view.name, describe(input));
        return Err(Error::invalid(message).with_sqlstate("42P17"));
    }
    let mut steps = vec![ViewInputs::plan(edit, new, &[], &mut builder)?];
    for step in &edit.pipeline_of(view)?.steps {
        let reads_new =
            step.upstream.iter().any(|input| steps.iter().any(|new| new.name == *input));
        let Some(reader) = catalog.in_schema(PUBLIC, &step.name).filter(|_| reads_new) else {
            continue;
        };
        let (bindings, locale) = (&catalog.bindings(reader), step.locale().parse()?);
        let same = ViewDefinition { name: &step.name, query: &step.query, bindings, locale };
        let planned = ViewInputs::plan(edit, same, &steps, &mut builder);
        steps.push(planned.with_context(|| format!("the {} reads it", describe(reader)))?);
    }
    Ok(steps)
}

struct ViewInputs<'a, 'b> {
    edit: &'a Edit<'b>,
    /// The new versions of steps in `public`, which start from nothing too.
    replaced: &'a [Step],
    /// Gathers the view's upstream names and input nodes.
    view: Step,
}

impl<'a, 'b> ViewInputs<'a, 'b> {
    fn plan(
        edit: &'a Edit<'b>,
        new: ViewDefinition<'_>,
        replaced: &'a [Step],
        builder: &mut Builder,
    ) -> Result<Step> {
        let mut inputs = Self {
            edit,
            replaced,
            view: Step { bindings: new.bindings.to_vec(), ..Step::default() },
        };
        builder.set_step(new.name, true);
        let result = new.locale.enter(|| noetl_plan::plan_view(new.query, &mut inputs, builder))?;
        let (stream, relation) = builder.materialize(&result, None);
        crate::check_size(builder, edit.block())?;
        let mut nodes = builder.take_nodes();
        nodes.iter_mut().for_each(|node| node.locale = new.locale.to_string());
        Ok(Step {
            name: new.name.to_owned(),
            kind: StepKind::View.into(),
            query: new.query.to_owned(),
            nodes,
            relation: Some(relation),
            rows_out_nodes: vec![stream.node],
            stream: Some(stream),
            ..inputs.view
        })
    }

    fn new_version(&self, object: &CatalogObject) -> Option<&'a Step> {
        self.replaced.iter().find(|step| object.schema == PUBLIC && step.name == object.name)
    }

    fn find(&self, schema: Option<&str>, relation: &str) -> Result<(&'a CatalogObject, &'a Step)> {
        let object = self.edit.catalog().relation(Name { schema, relation }, &[])?;
        if noetl_catalog::is_plain_view(object) || self.edit.pipeline_of(object)?.name != PUBLIC {
            // Another pipeline's relation is filled only while its driver runs.
            noetl_catalog::check_readable(object)?;
        }
        Ok((object, self.new_version(object).map_or_else(|| self.edit.step_of(object), Ok)?))
    }
}

impl Upstreams for ViewInputs<'_, '_> {
    fn expand(&self, query: &mut Query) -> Result<()> {
        noetl_plan::expand(
            query,
            self.edit.catalog(),
            Names::Bound(&self.view.bindings),
            &mut |_| Ok(false),
        )
    }

    fn resolve(&self, schema: Option<&str>, name: &str) -> Result<Upstream> {
        Ok(Upstream::Rows(stored(self.find(schema, name)?.1)?.1.columns.clone()))
    }

    fn primary_key(&self, schema: Option<&str>, name: &str) -> Option<Vec<u32>> {
        primary_key(self.find(schema, name).ok()?.1)
    }

    fn open(
        &mut self,
        schema: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        let (object, step) = self.find(schema, name)?;
        let (pipeline, name) = (self.edit.pipeline_of(object)?, &object.name);
        let (stream, upstream) = match pipeline.name == PUBLIC {
            true if self.new_version(object).is_some() => {
                (stored(step)?.1.clone(), name.to_owned())
            }
            true => (backfill(builder, step)?, name.to_owned()),
            false => (tap::follow(builder, pipeline, step)?, format!("{}.{name}", object.schema)),
        };
        self.view.upstream.push(upstream);
        self.view.rows_in_nodes.push(stream.node);
        Ok(narrow(builder, &stream, wanted))
    }
}
