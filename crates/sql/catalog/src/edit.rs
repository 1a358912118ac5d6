//! One change to objects and plans, made on a copy of both.

mod across;
mod objects;

use std::collections::BTreeSet;

use noetl_core::{Error, Result};
use noetl_pb::{
    ApplyRequest, CatalogChange, CatalogObject, Follow, ObjectFailure, ObjectKind, ObjectState,
    PLAN_FORMAT_VERSION, Pipeline, Step, StepKind,
};

use crate::{
    Catalog, DEFAULT_OWNER, PUBLIC, describe,
    tap::{feeds, follows},
};

pub struct Edit<'a> {
    before: &'a Catalog,
    pub(crate) catalog: Catalog,
    pub(crate) pipelines: Vec<Pipeline>,
    /// Pipelines by id.
    pub(crate) changed: BTreeSet<u64>,
    dropped: Vec<u64>,
    block: u64,
}

impl<'a> Edit<'a> {
    /// `block` is reserved from meta, for the ids of the nodes and the pipeline that the edit makes.
    pub fn new(catalog: &'a Catalog, pipelines: &[Pipeline], block: u64) -> Self {
        Self {
            before: catalog,
            catalog: catalog.clone(),
            pipelines: pipelines.to_vec(),
            changed: BTreeSet::new(),
            dropped: Vec::new(),
            block,
        }
    }

    /// The objects, as the edit has left them so far.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn block(&self) -> u64 {
        self.block
    }

    /// The step that keeps an object current. A failed object has none.
    pub fn step_of(&self, object: &CatalogObject) -> Result<&Step> {
        let step = self.pipeline_of(object)?.step(&object.name);
        step.ok_or_else(|| Error::internal(format!("{} has no plan", describe(object))))
    }

    pub fn pipeline_of(&self, object: &CatalogObject) -> Result<&Pipeline> {
        crate::check_not_failed(object)?;
        let pipeline = self.pipelines.iter().find(|pipeline| pipeline.id == object.pipeline);
        pipeline.ok_or_else(|| Error::internal(format!("{} has no pipeline", describe(object))))
    }

    /// What meta must store.
    pub fn finish(mut self) -> CatalogChange {
        let is_changed = |object: &&CatalogObject| self.before.get(object.id) != Some(object);
        let ids_before = self.before.objects().map(|object| object.id);
        self.pipelines.retain(|pipeline| self.changed.contains(&pipeline.id));
        CatalogChange {
            version: self.before.version,
            put: self.catalog.objects().filter(is_changed).cloned().collect(),
            drop: ids_before.filter(|id| self.catalog.get(*id).is_none()).collect(),
            plans: Some(ApplyRequest { put: self.pipelines, drop: self.dropped, driver: None }),
            plan_deltas: Vec::new(),
        }
    }

    /// Makes the objects match the plans, for plans that were stored without objects.
    pub fn lower_all(&mut self) {
        let is_orphan = |object: &&CatalogObject| {
            object.pipeline != 0
                && !self.pipelines.iter().any(|pipeline| {
                    let schema =
                        if object.schema.is_empty() { &object.name } else { &object.schema };
                    pipeline.id == object.pipeline && pipeline.schema() == schema
                })
        };
        let orphans: Vec<_> = self.catalog.objects().filter(is_orphan).map(|o| o.id).collect();
        orphans.into_iter().for_each(|id| self.catalog.remove(id));
        // Playbooks first, since SQL's views read them.
        let (playbooks, others): (Vec<_>, Vec<_>) =
            self.pipelines.iter().partition(|pipeline| pipeline.is_playbook);
        for pipeline in playbooks.into_iter().chain(others) {
            self.catalog.lower(pipeline, &self.pipelines, DEFAULT_OWNER);
        }
    }

    /// Stores a playbook's pipeline in place of its last version. It is refused if that would take
    /// a relation from under a reader in another pipeline.
    pub fn put_playbook(&mut self, pipeline: Pipeline) -> Result<()> {
        if self.catalog.schema(&pipeline.name).is_some_and(|schema| schema.pipeline == 0) {
            let message = format!(
                "the schema \"{}\" was made over SQL: give the playbook another name",
                pipeline.name
            );
            return Err(Error::invalid(message).with_sqlstate("42P06"));
        }
        self.withdraw(pipeline.id, None);
        let last = self.pipelines.iter().find(|last| last.id == pipeline.id);
        if last.map_or(0, |last| last.revision) != pipeline.revision {
            return Err(Error::conflict(format!(
                "pipeline `{}` was changed meanwhile",
                pipeline.name
            )));
        }
        last.into_iter().try_for_each(|last| self.check_taps_stay(last, &pipeline))?;
        self.put_pipeline(pipeline, DEFAULT_OWNER)
    }

    /// Refuses a new version that lacks a tap which another pipeline reads.
    pub(crate) fn check_taps_stay(&self, last: &Pipeline, next: &Pipeline) -> Result<()> {
        let mut lost = last.steps.iter().filter(|tap| next.step(&tap.name).is_none());
        let Some((tap, reader)) = lost.find_map(|tap| Some((tap, self.reader_of(tap)?))) else {
            return Ok(());
        };
        let message = format!(
            "`{}` would be removed, or lose a column, its key or `append_only`, but the {} relies on \
             it; drop that first",
            tap.upstream.join(", "),
            describe(reader)
        );
        Err(Error::failed(message).with_sqlstate("2BP01"))
    }

    /// Adds a table or view to `public`, and returns its id.
    pub fn create(&mut self, step: Step, owner: &str) -> Result<u64> {
        self.check_name_is_free(&step.name)?;
        self.add_missing_taps(PUBLIC, &step)?;
        self.add_public();
        let public = self.catalog.schema(PUBLIC).map_or(0, |schema| schema.pipeline);
        let index = self.add_step(public, step)?;
        let public = &self.pipelines[index];
        self.catalog.lower_step(
            public,
            &public.steps[public.steps.len() - 1],
            &self.pipelines,
            owner,
        );
        Ok(self.catalog.last_id)
    }

    /// Makes the schema `public` and its pipeline, unless they exist.
    pub fn add_public(&mut self) {
        if self.catalog.schema(PUBLIC).is_none() {
            let public = Pipeline {
                id: self.block,
                name: PUBLIC.into(),
                format_version: PLAN_FORMAT_VERSION,
                ..Pipeline::default()
            };
            self.catalog.lower(&public, &[], DEFAULT_OWNER);
            self.changed.insert(public.id);
            self.pipelines.push(public);
        }
    }

    /// Adds an object with a connector to `public`, given its pipeline, and returns its id.
    pub fn create_connector(&mut self, pipeline: Pipeline, owner: &str) -> Result<u64> {
        pipeline.connector.iter().try_for_each(|new| self.check_name_is_free(&new.name))?;
        self.put_pipeline(pipeline, owner)?;
        Ok(self.catalog.last_id)
    }

    fn check_name_is_free(&self, name: &str) -> Result<()> {
        if self.catalog.in_schema(PUBLIC, name).is_none() {
            return Ok(());
        }
        Err(Error::invalid(format!("relation \"{name}\" already exists")).with_sqlstate("42P07"))
    }

    /// Adds a tap: a step that logs a relation's changes for a reader outside its pipeline.
    pub fn add_tap(&mut self, pipeline: u64, tap: Step) -> Result<()> {
        self.add_step(pipeline, tap).map(drop)
    }

    pub fn remove_taps(&mut self, unwanted: impl Fn(&Step) -> bool) {
        self.remove_steps(|_, step| step.kind() == StepKind::Tap && unwanted(step));
    }

    /// Drops objects that were made over SQL, or playbooks' schemas with all that they
    /// hold. What reads them goes too with `cascade`, and else the drop is refused.
    pub fn drop(&mut self, ids: &[u64], cascade: bool) -> Result<()> {
        let mut doomed = BTreeSet::new();
        for object in ids.iter().filter_map(|id| self.catalog.get(*id)) {
            let CatalogObject { schema, name, pipeline, .. } = object;
            if object.kind() == ObjectKind::Schema && *pipeline == 0 {
                if let Some(member) = self.catalog.members(name).next().filter(|_| !cascade) {
                    let message = format!(
                        "cannot drop the {}, because it holds the {}; add CASCADE",
                        describe(object),
                        describe(member)
                    );
                    return Err(Error::invalid(message).with_sqlstate("2BP01"));
                }
                doomed.extend(self.catalog.members(name).chain([object]).map(|member| member.id));
            } else if object.kind() == ObjectKind::Schema {
                let members = self.catalog.objects().filter(|other| other.pipeline == *pipeline);
                doomed.extend(members.map(|member| member.id));
            } else if schema == PUBLIC || schema == crate::ROLES {
                doomed.insert(object.id);
                doomed.extend(self.catalog.parts_of(object.id).map(|part| part.id));
            } else {
                return Err(Error::invalid(format!(
                    "{schema}.{name} is a step of the playbook `{schema}`: take it out of the \
                     playbook, or drop them all with DROP SCHEMA"
                ))
                .with_sqlstate("2BP01"));
            }
        }
        if !cascade {
            self.refuse_readers(&doomed)?;
        }
        let doomed = self.catalog.with_dependents(doomed);
        self.unplan(&doomed);
        for object in doomed.iter().filter_map(|id| self.catalog.get(*id)) {
            if object.kind() == ObjectKind::Schema && object.pipeline != 0 {
                self.pipelines.retain(|pipeline| pipeline.id != object.pipeline);
                self.dropped.push(object.pipeline);
            }
        }
        doomed.into_iter().for_each(|id| self.catalog.remove(id));
        Ok(())
    }

    /// Takes a step that failed out of its pipeline, so that the others can run. A view is marked
    /// as failed, with the views that read it. So is the view that a tap feeds; a subscriber's tap
    /// just goes.
    pub fn isolate(&mut self, pipeline: &Pipeline, step: &Step, failure: &ObjectFailure) {
        let view = match step.kind() {
            StepKind::Tap => self.reader_of(step),
            _ => self.catalog.of_step(pipeline, step),
        };
        match view.map(|view| view.id) {
            Some(view) => self.fail(view, failure),
            None => self.remove_steps(|id, other| id == pipeline.id && other.name == step.name),
        }
    }

    /// Fails the views whose input from another pipeline is gone, and that would go stale unseen.
    pub fn fail_disconnected_views(&mut self) {
        let is_fed = |follow: &Follow| {
            self.pipelines.iter().flat_map(|pipeline| &pipeline.steps).any(|tap| feeds(tap, follow))
        };
        let is_cut_off =
            |view: &&CatalogObject| self.step_of(view).is_ok_and(|step| !follows(step).all(is_fed));
        let views: Vec<_> = self.catalog.objects().filter(is_cut_off).map(|view| view.id).collect();
        let message = "a playbook's relation that it read has been dropped".to_owned();
        let failure = ObjectFailure { message, sqlstate: "42P01".into() };
        views.into_iter().for_each(|view| self.fail(view, &failure));
    }

    fn fail(&mut self, id: u64, failure: &ObjectFailure) {
        let Some(view) = self.catalog.get(id).map(describe) else { return };
        let message = format!("it reads the {view}, which failed: {}", failure.message);
        let inherited = ObjectFailure { message, ..failure.clone() };
        let failed = self.catalog.with_dependents([id]);
        self.unplan(&failed);
        for object in self.catalog.objects.values_mut().filter(|o| failed.contains(&o.id)) {
            object.set_state(ObjectState::Failed);
            object
                .failure
                .get_or_insert(if object.id == id { failure } else { &inherited }.clone());
            object.node = 0;
            if object.schema != PUBLIC {
                // Its playbook can run again only once the input has been dropped and made again.
                object.depends_on.clear();
            }
        }
    }

    fn refuse_readers(&self, doomed: &BTreeSet<u64>) -> Result<()> {
        for object in doomed.iter().filter_map(|id| self.catalog.get(*id)) {
            let is_reader = |reader: &&CatalogObject| {
                !doomed.contains(&reader.id) && reader.depends_on.contains(&object.id)
            };
            let readers: Vec<_> = self.catalog.objects().filter(is_reader).map(describe).collect();
            if !readers.is_empty() {
                return Err(Error::invalid(format!(
                    "cannot drop the {}, because it is used by the {}; drop that first, or add \
                     CASCADE",
                    describe(object),
                    readers.join(" and the ")
                ))
                .with_sqlstate("2BP01"));
            }
        }
        Ok(())
    }

    /// Removes these objects' steps, the taps on them, and the taps that fed them.
    fn unplan(&mut self, ids: &BTreeSet<u64>) {
        self.drop_connector_pipelines(ids);
        let objects = || ids.iter().filter_map(|id| self.catalog.get(*id));
        let steps = || objects().filter_map(|o| Some((o.pipeline, self.step_of(o).ok()?)));
        let names: BTreeSet<_> = steps().map(|(id, step)| (id, step.name.clone())).collect();
        let followed: Vec<Follow> = steps().flat_map(|(_, step)| follows(step)).copied().collect();
        self.remove_steps(|pipeline, step| {
            let is_named = |name: &String| names.contains(&(pipeline, name.clone()));
            match step.kind() {
                StepKind::Tap => {
                    step.upstream.iter().any(is_named) || followed.iter().any(|f| feeds(step, f))
                }
                _ => is_named(&step.name),
            }
        });
    }

    /// The view of another pipeline that reads a tap's log.
    fn reader_of(&self, tap: &Step) -> Option<&CatalogObject> {
        self.pipelines.iter().find_map(|pipeline| {
            let view = pipeline.steps.iter().find(|view| follows(view).any(|f| feeds(tap, f)))?;
            self.catalog.of_step(pipeline, view)
        })
    }

    /// Returns the pipeline's position.
    fn add_step(&mut self, id: u64, step: Step) -> Result<usize> {
        let index = self.pipelines.iter().position(|pipeline| pipeline.id == id);
        let index = index.ok_or_else(|| Error::not_found("the pipeline has been dropped"))?;
        let pipeline = &mut self.pipelines[index];
        pipeline.format_version = pipeline.format_version.max(PLAN_FORMAT_VERSION);
        pipeline.steps.push(step);
        self.changed.insert(id);
        Ok(index)
    }

    pub(crate) fn remove_steps(&mut self, unwanted: impl Fn(u64, &Step) -> bool) {
        for pipeline in &mut self.pipelines {
            let before = pipeline.steps.len();
            pipeline.steps.retain(|step| !unwanted(pipeline.id, step));
            self.changed.extend((pipeline.steps.len() < before).then_some(pipeline.id));
        }
        self.fail_disconnected_candidates();
    }
}
