//! Lowers a planned pipeline to objects: one for its schema, and one for each step but the taps.

use std::collections::BTreeSet;

use noetl_pb::{
    CatalogObject, Column, Grant, ObjectColumn, ObjectKind, ObjectState, Pipeline, Step, StepKind,
    node::Op,
};

use crate::{
    Catalog, PUBLIC,
    tap::{feeds, follows},
};

impl Catalog {
    /// Makes the pipeline's objects match its steps. An object keeps its id and owner for as long as
    /// it keeps its name. `pipelines` must hold those that this one follows, lowered already.
    pub(crate) fn lower(&mut self, pipeline: &Pipeline, pipelines: &[Pipeline], owner: &str) {
        if pipeline.connector.is_some() {
            return self.lower_connector(pipeline, pipelines, owner);
        }
        let is_gone = |object: &&CatalogObject| {
            // A failed object has no step, and stays until it is dropped or its playbook is planned.
            object.pipeline == pipeline.id
                && object.kind() != ObjectKind::Schema
                && (object.state() != ObjectState::Failed || pipeline.is_playbook)
                && pipeline.step(&object.name).is_none()
        };
        for id in self.objects().filter(is_gone).map(|object| object.id).collect::<Vec<_>>() {
            self.remove(id);
        }
        let schema = self.existing_or_new("", &pipeline.name, owner);
        self.insert(CatalogObject { pipeline: pipeline.id, ..schema });

        for step in &pipeline.steps {
            self.lower_step(pipeline, step, pipelines, owner);
        }
    }

    /// All the steps of such a pipeline are one object.
    fn lower_connector(&mut self, pipeline: &Pipeline, pipelines: &[Pipeline], owner: &str) {
        let Some(connector) = &pipeline.connector else { return };
        let Some(step) = pipeline.step(&connector.name) else { return };
        let is_new = self.in_schema(PUBLIC, &connector.name).is_none();
        let mut object = self.existing_or_new(PUBLIC, &connector.name, owner);
        object.set_kind(match connector.kind() {
            StepKind::Source => ObjectKind::Source,
            StepKind::Sink => ObjectKind::Sink,
            _ => ObjectKind::Table,
        });
        if is_new {
            object.set_state(ObjectState::Creating);
        }
        set_columns(&mut object, columns_of(step));
        let inputs = pipeline.steps.iter().flat_map(|own| self.inputs_of(pipeline, own, pipelines));
        object.depends_on = inputs.collect();
        let node = step.relation.as_ref().map_or(0, |relation| relation.node);
        self.insert(CatalogObject { pipeline: pipeline.id, node, ..object });
    }

    /// Makes one step's object match it. The steps that it reads must be lowered already.
    pub(crate) fn lower_step(
        &mut self,
        pipeline: &Pipeline,
        step: &Step,
        pipelines: &[Pipeline],
        owner: &str,
    ) {
        let Some(kind) = kind_of(step) else { return };
        let mut object = self.existing_or_new(&pipeline.name, &step.name, owner);
        let node = step.relation.as_ref().map_or(0, |relation| relation.node);
        object.depends_on = self.inputs_of(pipeline, step, pipelines);
        if node == 0 || node != object.node {
            object.set_state(self.first_state(step, &object.depends_on));
        }
        object.set_kind(kind);
        set_columns(&mut object, columns_of(step));
        object.bindings.clone_from(&step.bindings);
        let query = step.query.clone();
        self.insert(CatalogObject { pipeline: pipeline.id, node, query, failure: None, ..object });
    }

    pub(crate) fn existing_or_new(
        &mut self,
        schema: &str,
        name: &str,
        owner: &str,
    ) -> CatalogObject {
        self.in_schema(schema, name).cloned().unwrap_or_else(|| {
            self.last_id += 1;
            let object = CatalogObject {
                id: self.last_id,
                schema: schema.to_owned(),
                name: name.to_owned(),
                owner: owner.to_owned(),
                ..CatalogObject::default()
            };
            CatalogObject { grants: self.first_grants(&object), ..object }
        })
    }

    pub(crate) fn first_grants(&self, object: &CatalogObject) -> Vec<Grant> {
        self.schema(self.name_of(object).0)
            .map(|schema| schema.default_grants.clone())
            .unwrap_or_default()
    }

    fn inputs_of(&self, pipeline: &Pipeline, step: &Step, pipelines: &[Pipeline]) -> Vec<u64> {
        let own = step.upstream.iter().filter_map(|name| self.in_schema(&pipeline.name, name));
        let followed = follows(step).filter_map(|follow| {
            let upstream = pipelines.iter().find(|other| other.id == follow.pipeline)?;
            let tap = upstream.steps.iter().find(|tap| feeds(tap, follow))?;
            self.in_schema(upstream.schema(), tap.upstream.first()?)
        });
        let ids: BTreeSet<u64> = own
            .chain(followed)
            .map(|object| object.id)
            .chain(step.bindings.iter().map(|name| name.object))
            .collect();
        ids.into_iter().collect()
    }

    /// Rows that were stored before a relation was made take some barriers to reach it.
    fn first_state(&self, step: &Step, inputs: &[u64]) -> ObjectState {
        let joins_late = step.relation.is_some()
            && step.nodes.iter().any(|n| matches!(n.op, Some(Op::Backfill(_) | Op::Follow(_))));
        let mut inputs = inputs.iter().filter_map(|id| self.get(*id));
        let is_copied = step.copy_node().is_some();
        match joins_late || is_copied || inputs.any(|input| input.state() == ObjectState::Creating)
        {
            true => ObjectState::Creating,
            false => ObjectState::Live,
        }
    }
}

fn kind_of(step: &Step) -> Option<ObjectKind> {
    Some(match step.kind() {
        StepKind::Source => ObjectKind::Source,
        StepKind::Table => ObjectKind::Table,
        StepKind::View if indexed_columns(step) > 0 => ObjectKind::Index,
        StepKind::View if step.relation.is_some() => ObjectKind::MaterializedView,
        StepKind::View => ObjectKind::View,
        StepKind::Sink => ObjectKind::Sink,
        StepKind::Tap => return None,
    })
}

fn indexed_columns(step: &Step) -> usize {
    step.relation.as_ref().map_or(0, |relation| relation.indexed_columns as usize)
}

fn columns_of(step: &Step) -> &[Column] {
    let stored = step.relation.as_ref().and_then(|relation| relation.layout.as_ref());
    let all = (stored.map(|layout| &layout.columns))
        .or(step.stream.as_ref().map(|stream| &stream.columns))
        .or(step.sink.as_ref().map(|feed| &feed.columns))
        .map_or(&[][..], Vec::as_slice);
    match indexed_columns(step) {
        0 => all,
        count => all.get(..count).unwrap_or(all),
    }
}

fn set_columns(object: &mut CatalogObject, columns: &[Column]) {
    let mut before = std::mem::take(&mut object.columns);
    for column in columns.iter().filter(|column| !column.hidden) {
        let (id, comment) = match before.iter().position(|old| old.name == column.name) {
            Some(position) => {
                let old = before.remove(position);
                (old.id, old.comment)
            }
            None => {
                object.last_column_id += 1;
                (object.last_column_id, String::new())
            }
        };
        let (name, r#type) = (column.name.clone(), column.r#type.clone());
        object.columns.push(ObjectColumn { id, name, r#type, comment });
    }
}
