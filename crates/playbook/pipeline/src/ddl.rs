//! Plans what SQL creates. Its views, and the tables that it writes, are one pipeline, `public`,
//! which follows other pipelines' relations through taps.

mod alter;

use noetl_catalog::{Edit, Name, PUBLIC, describe};
use noetl_core::{Context, Error, Result};
use noetl_plan::{Builder, Upstream, Upstreams};
use noetl_proto::{CatalogObject, Indices, Relation, Step, StepKind, Stream};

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

/// The step of a materialized view.
pub fn plan_view(edit: &Edit<'_>, name: &str, query: &str, search_path: &[String]) -> Result<Step> {
    let names = Names::SearchPath(search_path);
    let inputs = ViewInputs { edit, names, replaced: &[], view: Step::default() };
    inputs.plan(name, query, &mut crate::builder(edit.block()))
}

/// The step of an index on a table in `public`: a view of these columns and the table's key, stored
/// in that order. All rows with one value in the first column share a vnode.
pub fn plan_index(edit: &Edit<'_>, name: &str, table: u64, columns: &[u32]) -> Result<Step> {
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
        relation: Some(Relation { indexed_columns: columns.len() as u32, ..relation }),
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
    query: &str,
    search_path: &[String],
) -> Result<Vec<Step>> {
    let (catalog, mut builder) = (edit.catalog(), crate::builder(edit.block()));
    let affected = catalog.with_dependents([view.id]);
    for (schema, relation) in noetl_plan::relations_in(query)? {
        let input = catalog
            .resolve(Name { schema: schema.as_deref(), relation: &relation }, search_path)?;
        if let Some(input) = input.filter(|input| affected.contains(&input.id)) {
            let message = format!(
                "\"{}\" cannot read the {}: that would be a cycle",
                view.name,
                describe(input)
            );
            return Err(Error::invalid(message).with_sqlstate("42P17"));
        }
    }
    let names = Names::SearchPath(search_path);
    let inputs = ViewInputs { edit, names, replaced: &[], view: Step::default() };
    let mut steps = vec![inputs.plan(&view.name, query, &mut builder)?];
    for step in &edit.pipeline_of(view)?.steps {
        let reads_new =
            step.upstream.iter().any(|input| steps.iter().any(|new| new.name == *input));
        let Some(reader) = catalog.in_schema(PUBLIC, &step.name).filter(|_| reads_new) else {
            continue;
        };
        let names = Names::AsBefore(reader);
        let inputs = ViewInputs { edit, names, replaced: &steps, view: Step::default() };
        let planned = inputs.plan(&step.name, &step.query, &mut builder);
        steps.push(planned.with_context(|| format!("the {} reads it", describe(reader)))?);
    }
    Ok(steps)
}

/// What the names in a query mean.
enum Names<'a> {
    SearchPath(&'a [String]),
    /// The objects that they meant when this view was made.
    AsBefore(&'a CatalogObject),
}

struct ViewInputs<'a, 'b> {
    edit: &'a Edit<'b>,
    names: Names<'a>,
    /// The new versions of steps in `public`, which start from nothing too.
    replaced: &'a [Step],
    /// Gathers the view's upstream names and input nodes.
    view: Step,
}

impl<'a> ViewInputs<'a, '_> {
    fn plan(mut self, name: &str, query: &str, builder: &mut Builder) -> Result<Step> {
        builder.set_step(name, true);
        let result = noetl_plan::plan_view(query, &mut self, builder)?;
        let (stream, relation) = builder.materialize(&result, None);
        crate::check_size(builder, self.edit.block())?;
        Ok(Step {
            name: name.to_owned(),
            kind: StepKind::View.into(),
            query: query.to_owned(),
            nodes: builder.take_nodes(),
            relation: Some(relation),
            rows_out_nodes: vec![stream.node],
            stream: Some(stream),
            ..self.view
        })
    }

    fn resolve_name(&self, name: Name<'_>) -> Result<&'a CatalogObject> {
        let catalog = self.edit.catalog();
        let reader = match self.names {
            Names::SearchPath(search_path) => return catalog.relation(name, search_path),
            Names::AsBefore(reader) => reader,
        };
        let inputs = reader.depends_on.iter().filter_map(|id| catalog.get(*id));
        let mut meant = inputs.filter(|input| {
            input.name == name.relation && name.schema.is_none_or(|schema| schema == input.schema)
        });
        match (meant.next(), meant.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => catalog.relation(name, &[]),
            _ => Err(Error::invalid(format!(
                "it reads several relations named \"{name}\"; replace it with each one's schema written out"
            ))),
        }
    }

    fn new_version(&self, object: &CatalogObject) -> Option<&'a Step> {
        self.replaced.iter().find(|step| object.schema == PUBLIC && step.name == object.name)
    }

    fn find(&self, schema: Option<&str>, relation: &str) -> Result<(&'a CatalogObject, &'a Step)> {
        let object = self.resolve_name(Name { schema, relation })?;
        if self.edit.pipeline_of(object)?.name != PUBLIC {
            // Another pipeline's relation is filled only while its driver runs.
            noetl_catalog::check_readable(object)?;
        }
        Ok((object, self.new_version(object).map_or_else(|| self.edit.step_of(object), Ok)?))
    }
}

impl Upstreams for ViewInputs<'_, '_> {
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
        let pipeline = self.edit.pipeline_of(object)?;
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
