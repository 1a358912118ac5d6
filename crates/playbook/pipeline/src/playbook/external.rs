//! The tables and views that a playbook reads from other playbooks, or from SQL's `public`.

use std::collections::HashMap;

use noetl_catalog::{Catalog, Name, describe};
use noetl_core::{Error, Result};
use noetl_pb::{ObjectKind, Pipeline, Step};
use noetl_playbook::{self as yaml, Diagnostics, external_name};

use super::Inputs;

/// What exists outside a playbook.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub catalog: &'a Catalog,
    pub pipelines: &'a [Pipeline],
}

pub(super) struct External<'a> {
    pub pipeline: &'a Pipeline,
    /// Under the name that the playbook uses, which no step of its own can have.
    pub step: Step,
}

/// By name. One that is missing is reported, and the steps that read it are then not planned.
pub(super) fn resolve<'a>(
    inputs: &Inputs<'a>,
    diagnostics: &mut Diagnostics,
) -> HashMap<String, External<'a>> {
    let mut found = HashMap::new();
    let Some(surroundings) = inputs.surroundings else { return found };
    for reader in &inputs.playbook.steps {
        if inputs.replay_of.is_some() && matches!(reader.kind, yaml::StepKind::Sink(_)) {
            continue;
        }
        for name in reader.external_upstream() {
            let external = match inputs.replay_of {
                Some(_) => Err(Error::invalid("it is not recorded, so it cannot be replayed")),
                None => find(surroundings, reader, name),
            };
            match external {
                Ok(external) => _ = found.insert(name.clone(), external),
                Err(error) => {
                    let key = if reader.source().is_some() { "for_each" } else { "upstream" };
                    let message = format!("`{}` reads `{name}`: {}", reader.name, error.message());
                    diagnostics.error(reader.line_of(key), message);
                }
            }
        }
    }
    found
}

fn find<'a>(within: Surroundings<'a>, reader: &yaml::Step, name: &str) -> Result<External<'a>> {
    let (schema, relation) = external_name(name).unwrap_or_default();
    let object = within.catalog.relation(Name { schema: Some(schema), relation }, &[])?;
    noetl_catalog::check_readable(object)?;
    let needs_table = matches!(reader.kind, yaml::StepKind::Sink(_) | yaml::StepKind::Source(_));
    if needs_table && object.kind() == ObjectKind::Source {
        return Err(Error::invalid("it is a source, and this takes a table or a view"));
    }
    let pipeline = within.pipelines.iter().find(|pipeline| pipeline.id == object.pipeline);
    let (pipeline, step) = pipeline
        .and_then(|pipeline| Some((pipeline, pipeline.step(&object.name)?)))
        .ok_or_else(|| Error::internal(format!("{} has no plan", describe(object))))?;
    Ok(External { pipeline, step: Step { name: name.to_owned(), ..step.clone() } })
}
