//! What an edit does for steps that read another pipeline: it keeps one tap for each Follow node,
//! and refuses cycles.

use std::collections::BTreeSet;

use noetl_core::{Error, Result};
use noetl_pb::{CANDIDATE_SUFFIX, CatalogObject, Pipeline, Step};

use super::Edit;
use crate::{
    PUBLIC, describe,
    tap::{self, feeds, follows},
};

impl Edit<'_> {
    /// Stores a pipeline in place of its last version, with its objects and the taps that it reads.
    pub(super) fn put_pipeline(&mut self, pipeline: Pipeline, owner: &str) -> Result<()> {
        for step in &pipeline.steps {
            self.add_missing_taps(pipeline.schema(), step)?;
        }
        self.catalog.lower(&pipeline, &self.pipelines, owner);
        self.refuse_cycle(&pipeline)?;
        self.changed.insert(pipeline.id);
        let last = self.pipelines.extract_if(.., |last| last.id == pipeline.id).next();
        self.pipelines.push(pipeline);
        self.remove_unread_taps(&last.unwrap_or_default().steps);
        Ok(())
    }

    pub(crate) fn add_missing_taps(&mut self, schema: &str, reader: &Step) -> Result<()> {
        for follow in follows(reader) {
            let upstream = self.pipelines.iter().find(|other| other.id == follow.pipeline);
            let steps = upstream.map_or(&[][..], |upstream| &upstream.steps);
            if steps.iter().any(|tap| feeds(tap, follow)) {
                continue;
            }
            let is_read = |step: &&Step| {
                step.relation.as_ref().is_some_and(|rows| rows.node == follow.relation_node)
            };
            let of = steps.iter().find(is_read).ok_or_else(|| {
                Error::conflict(format!("what `{}` reads was changed meanwhile", reader.name))
            })?;
            let reader = reader.name.trim_end_matches(CANDIDATE_SUFFIX);
            let name = format!("reader:{schema}.{reader}:{}", follow.log_node);
            self.add_tap(follow.pipeline, tap::new(name, of, follow.log_node)?)?;
        }
        Ok(())
    }

    /// Takes away the pipelines that these objects have to themselves, and the taps that fed them.
    pub(super) fn drop_connector_pipelines(&mut self, ids: &BTreeSet<u64>) {
        let objects = ids.iter().filter_map(|id| self.catalog.get(*id));
        let used: BTreeSet<u64> = objects.map(|object| object.pipeline).collect();
        let is_own = |one: &mut Pipeline| one.connector.is_some() && used.contains(&one.id);
        let gone: Vec<Pipeline> = self.pipelines.extract_if(.., is_own).collect();
        for pipeline in gone {
            self.remove_unread_taps(&pipeline.steps);
            self.dropped.push(pipeline.id);
        }
    }

    /// A playbook is run and dropped whole, so here it counts as one object that reads all that its
    /// steps do.
    fn refuse_cycle(&self, pipeline: &Pipeline) -> Result<()> {
        let members = |id: u64| self.catalog.objects().filter(move |other| other.pipeline == id);
        let inputs = |object: &CatalogObject| -> Vec<&CatalogObject> {
            object.depends_on.iter().filter_map(|id| self.catalog.get(*id)).collect()
        };
        let mut seen = BTreeSet::new();
        for first in members(pipeline.id).flat_map(inputs).filter(|o| o.pipeline != pipeline.id) {
            let mut pending = vec![first];
            while let Some(object) = pending.pop() {
                if object.pipeline == pipeline.id {
                    return Err(Error::invalid(format!(
                        "the playbook `{}` cannot read the {}: that would be a cycle, which leads \
                         back to the {}",
                        pipeline.name,
                        describe(first),
                        describe(object)
                    )));
                }
                if object.schema == PUBLIC && seen.insert(object.id) {
                    pending.extend(inputs(object));
                } else if !seen.contains(&object.id) {
                    seen.extend(members(object.pipeline).map(|member| member.id));
                    pending.extend(members(object.pipeline).flat_map(inputs));
                }
            }
        }
        Ok(())
    }
}
