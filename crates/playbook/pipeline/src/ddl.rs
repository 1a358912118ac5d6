//! Plans what SQL creates. All of it is one pipeline, `public`, which follows playbooks' relations
//! through taps.

use noetl_catalog::{Edit, Name, PUBLIC};
use noetl_core::Result;
use noetl_plan::{Builder, Upstream, Upstreams};
use noetl_proto::{CatalogObject, Follow, Step, StepKind, Stream, node::Op};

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

/// The step of a materialized view. The taps that it needs are added to the edit.
pub fn plan_view(
    edit: &mut Edit<'_>,
    name: &str,
    query: &str,
    search_path: &[String],
) -> Result<Step> {
    let block = edit.block();
    let mut builder = crate::builder(block);
    builder.set_step(name, true);
    let mut upstreams = ViewInputs { edit, search_path, view: Step::default(), name };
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
    edit: &'a mut Edit<'b>,
    search_path: &'a [String],
    /// Gathers the view's upstream names and input nodes.
    view: Step,
    name: &'a str,
}

impl ViewInputs<'_, '_> {
    fn find(&self, schema: Option<&str>, relation: &str) -> Result<(&CatalogObject, &Step)> {
        let object = self.edit.catalog().relation(Name { schema, relation }, self.search_path)?;
        if object.schema != PUBLIC {
            // A playbook's relation is filled only while its playbook runs.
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
        let stream = if object.schema == PUBLIC {
            let stream = backfill(builder, step)?;
            self.view.upstream.push(name.to_owned());
            stream
        } else {
            let (pipeline, upstream) = (object.pipeline, format!("{}.{name}", object.schema));
            let Stream { columns, key, append_only, .. } = stored(step)?.1.clone();
            let tap = tap::for_view(builder, self.name, step)?;
            let log_node = tap.sink.as_ref().map_or(0, |feed| feed.node);
            let follow = Op::Follow(Follow { pipeline, log_node });
            let node = builder.add(follow, Vec::new(), columns.clone(), true);
            self.view.upstream.push(upstream);
            self.edit.add_tap(pipeline, tap)?;
            Stream { node, columns, key, append_only, single: true, ..Stream::default() }
        };
        self.view.rows_in_nodes.push(stream.node);
        Ok(narrow(builder, &stream, wanted))
    }
}
