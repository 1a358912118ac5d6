//! A step's fingerprint, which tells whether it has been edited since it was planned.

use noetl_connect::{SourceOptions, ToolSpec};
use noetl_options::Options;
use noetl_pb::Pipeline;
use noetl_playbook::{Mode, OnError, Playbook, SourceStep, Step, StepKind, template::Scope};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    rebuild::{is_touched, stores_rows},
    source::has_one_reader,
};

/// The one retune option that fingerprints cover; `credentials` says why.
pub(super) const CREDENTIAL_KEY: &str = "auth";

pub(super) fn is_edited(playbook: &Playbook, step: &Step, previous: Option<&Pipeline>) -> bool {
    let Some(before) = previous.and_then(|pipeline| pipeline.step(&step.name)) else { return true };
    // Version 0.1.0 hashed every option, and `on_error` as it was then.
    let known = [lasting_options(step), json!(step.kind)];
    let matches = |options: &Value| {
        let rules = [OnError::Fail, OnError::Continue];
        rules.into_iter().any(|rule| before.fingerprint == hash(playbook, step, options, rule))
    };
    !known.iter().any(matches)
}

/// It leaves out `on_error` and the other retune options, which each execution applies afresh.
pub(super) fn fingerprint(playbook: &Playbook, step: &Step) -> String {
    hash(playbook, step, &lasting_options(step), OnError::Fail)
}

/// Gives every node its step's `on_error`, those that were kept from the last plan too.
pub(super) fn apply_on_error(playbook: &Playbook, planned: &mut [noetl_pb::Step]) {
    let goes_on = |name: &str| playbook.step(name).map(|step| step.on_error == OnError::Continue);
    for step in planned {
        let Some(own) = goes_on(&step.name) else { continue };
        for node in &mut step.nodes {
            // A table's parser is named for its source, and either may ask to get past a bad row.
            node.continue_on_error = own || goes_on(&node.step) == Some(true);
        }
    }
}

fn lasting_options(step: &Step) -> Value {
    let mut options = json!(step.kind);
    match &step.kind {
        StepKind::Source(source) => {
            let keys = SourceOptions::keys().into_iter().filter(|key| key.retune);
            remove(&mut options, &keys.map(|key| key.name).collect::<Vec<_>>());
            remove(&mut options["tool"], source.tool.retune_keys());
            // Those options do shape the plan in these two ways.
            options["polled"] = source.poll.is_some().into();
            options["one_reader"] = (source.for_each.is_some() && has_one_reader(source)).into();
        }
        StepKind::Sink(sink) => remove(&mut options["tool"], sink.tool.retune_keys()),
        StepKind::Table(_) | StepKind::View(_) => {}
    }
    options
}

/// Whether a stored tool reads what this source does.
pub(super) fn is_same_tool(stored: &ToolSpec, source: &SourceStep) -> bool {
    let [stored, current] = [stored, source.tool.spec()].map(|spec| {
        let mut options = json!(spec);
        remove(&mut options, source.tool.retune_keys());
        drop_unset(&mut options);
        options
    });
    stored == current
}

fn remove(options: &mut Value, retune_keys: &[&str]) {
    if let Value::Object(options) = options {
        options.retain(|key, _| key == CREDENTIAL_KEY || !retune_keys.contains(&key.as_str()));
    }
}

/// Covers the step's options, and what its neighbours decide about its plan.
fn hash(playbook: &Playbook, step: &Step, options: &Value, on_error: OnError) -> String {
    let shape = match &step.kind {
        StepKind::View(_) => stores_rows(playbook, step),
        StepKind::Table(_) => is_touched(playbook, step),
        _ => false,
    };
    let mut covered = json!([options, on_error, shape]);
    if let Some(target) = chosen_target(playbook, step) {
        covered = json!([covered, target]);
    }
    drop_unset(&mut covered);
    format!("{:032x}", xxh3_128(covered.to_string().as_bytes()))
}

/// The target that the workload picks for a sink to keep current. Another one needs every row, and
/// not just the changes to come.
fn chosen_target(playbook: &Playbook, step: &Step) -> Option<String> {
    let StepKind::Sink(sink) = &step.kind else { return None };
    let template = sink.tool.target_template()?;
    let target = Scope::new(&playbook.workload).text(template).ok()?;
    (target != template && sink.mode != Some(Mode::Append)).then_some(target)
}

/// So that a key added by a later version, and not used, is no edit.
fn drop_unset(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_unset);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_unset),
        _ => {}
    }
}
