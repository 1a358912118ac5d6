//! Plans what SQL creates. Its views, and the tables that it writes, are one pipeline, `public`,
//! which follows other pipelines' relations through taps.

use noetl_catalog::{Edit, Name, PUBLIC};
use noetl_core::Result;
use noetl_plan::{Builder, Upstream, Upstreams};
use noetl_proto::{CatalogObject, Step, StepKind, Stream};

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
    let block = edit.block();
    let mut builder = crate::builder(block);
    builder.set_step(name, true);
    let mut upstreams = ViewInputs { edit, search_path, view: Step::default() };
    let result = noetl_plan::plan_view(query, &mut upstreams, &mut builder)?;
    let (stream, relation) = builder.materialize(&result, None);
    crate::check_size(&mut builder, block)?;
    Ok(Step {
        name: name.to_owned(),
        kind: StepKind::View.into(),
        query: query.to_owned(),
        nodes: builder.take_nodes(),
        relation: Some(relation),
        rows_out_nodes: vec![stream.node],
        stream: Some(stream),
        ..upstreams.view
    })
}

struct ViewInputs<'a, 'b> {
    edit: &'a Edit<'b>,
    search_path: &'a [String],
    /// Gathers the view's upstream names and input nodes.
    view: Step,
}

impl ViewInputs<'_, '_> {
    fn find(&self, schema: Option<&str>, relation: &str) -> Result<(&CatalogObject, &Step)> {
        let object = self.edit.catalog().relation(Name { schema, relation }, self.search_path)?;
        if self.edit.pipeline_of(object)?.name != PUBLIC {
            // Another pipeline's relation is filled only while its driver runs.
            noetl_catalog::check_readable(object)?;
        }
        Ok((object, self.edit.step_of(object)?))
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
            true => (backfill(builder, step)?, name.to_owned()),
            false => (tap::follow(builder, pipeline, step)?, format!("{}.{name}", object.schema)),
        };
        self.view.upstream.push(upstream);
        self.view.rows_in_nodes.push(stream.node);
        Ok(narrow(builder, &stream, wanted))
    }
}
