//! The edits that need no new plan node: objects that have no plan, names, and rules.

use noetl_core::{Error, Result};
use noetl_pb::{CatalogObject, Pipeline, Relation};

use super::Edit;
use crate::{Catalog, PUBLIC, describe, is_hidden};

fn gone() -> Error {
    Error::failed("an object that this changes was dropped meanwhile").with_sqlstate("40001")
}

impl Edit<'_> {
    /// The objects and the plans, as the edit has left them.
    pub fn into_parts(self) -> (Catalog, Vec<Pipeline>) {
        (self.catalog, self.pipelines)
    }

    /// Adds an object that has no plan, and returns its id.
    pub fn add(&mut self, object: CatalogObject) -> Result<u64> {
        if let Some(other) = self.catalog.in_schema(&object.schema, &object.name) {
            return Err(Error::invalid(format!("{} already exists", describe(other)))
                .with_sqlstate("42710"));
        }
        if object.depends_on.iter().any(|input| self.catalog.get(*input).is_none()) {
            return Err(gone());
        }
        let CatalogObject { id, grants, .. } =
            self.catalog.existing_or_new(&object.schema, &object.name, "");
        self.catalog.insert(CatalogObject { id, grants, ..object });
        Ok(id)
    }

    /// Changes anything of an object but its name.
    pub fn update(&mut self, id: u64, change: impl FnOnce(&mut CatalogObject)) -> Result<()> {
        self.catalog.objects.get_mut(&id).map(change).ok_or_else(gone)
    }

    /// Changes what the plan says of a table or an index, apart from how it is stored.
    pub fn update_relation(&mut self, id: u64, change: impl FnOnce(&mut Relation)) -> Result<()> {
        let object = self.catalog.get(id).ok_or_else(gone)?.clone();
        let step =
            self.settled_pipeline(&object)?.steps.iter_mut().find(|step| step.name == object.name);
        step.and_then(|step| step.relation.as_mut()).map(change).ok_or_else(gone)
    }

    /// Gives an object of `public` another [`crate::stored_name`]. Views keep reading it.
    pub fn rename(&mut self, id: u64, name: &str) -> Result<()> {
        let mut object = self.catalog.get(id).ok_or_else(gone)?.clone();
        self.check_name_is_free(name)?;
        self.check_can_rename(&object)?;
        let readers = self
            .catalog
            .objects()
            .filter(|reader| reader.depends_on.contains(&id) && !reader.query.is_empty());
        let bound: Vec<_> =
            readers.map(|view| (view.id, view.name.clone(), self.catalog.bindings(view))).collect();
        if object.pipeline != 0 {
            for step in &mut self.settled_pipeline(&object)?.steps {
                if let Some((.., bindings)) = bound.iter().find(|view| view.1 == step.name) {
                    step.bindings.clone_from(bindings);
                }
                let labels = step.nodes.iter_mut().map(|node| &mut node.step);
                for old in labels
                    .chain(&mut step.upstream)
                    .chain([&mut step.name])
                    .filter(|old| **old == object.name)
                {
                    name.clone_into(old);
                }
            }
        }
        bound.into_iter().try_for_each(|(view, _, bindings)| {
            self.update(view, |view| view.bindings = bindings)
        })?;
        let was_hidden = is_hidden(&object);
        object.name = name.to_owned();
        if was_hidden {
            object.grants.extend(self.catalog.first_grants(&object));
        }
        self.catalog.insert(object);
        Ok(())
    }

    /// A playbook or a connector finds its inputs by their names each time that it starts.
    fn check_can_rename(&self, object: &CatalogObject) -> Result<()> {
        let public = self.catalog.schema(PUBLIC).map_or(0, |schema| schema.pipeline);
        let is_apart = |other: &CatalogObject| ![0, public].contains(&other.pipeline);
        let mut readers =
            self.catalog.objects().filter(|reader| reader.depends_on.contains(&object.id));
        let why = match readers.find(|reader| is_apart(reader)) {
            _ if is_apart(object) => "it belongs to a playbook, or has a connector".to_owned(),
            Some(reader) => format!("the {} reads it by its name", describe(reader)),
            None => return Ok(()),
        };
        Err(Error::invalid(format!("cannot rename the {}: {why}", describe(object)))
            .with_sqlstate("0A000"))
    }

    /// The pipeline of an object, to be changed. A preparation holds copies of its steps, which
    /// would undo the change at the switch.
    fn settled_pipeline(&mut self, object: &CatalogObject) -> Result<&mut Pipeline> {
        let pipeline = self
            .pipelines
            .iter_mut()
            .find(|pipeline| pipeline.id == object.pipeline)
            .ok_or_else(gone)?;
        let mut prepared =
            pipeline.preparation.iter().flat_map(|own| own.steps.iter().chain(&own.candidates));
        if prepared.any(|step| step.name == object.name || step.upstream.contains(&object.name)) {
            let message = format!("another change to the {} is being prepared", describe(object));
            return Err(Error::failed(message).with_sqlstate("55006"));
        }
        self.changed.insert(pipeline.id);
        Ok(pipeline)
    }
}
