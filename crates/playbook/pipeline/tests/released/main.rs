//! Plans that version 0.1.0 stored: their steps are kept, and their sources are read as they were.

use std::collections::{HashMap, HashSet};

use noetl_catalog::BLOCK_BITS;
use noetl_connect::SourceConfig;
use noetl_pb::Pipeline;
use noetl_pipeline::{Inputs, Run, compile};
use serde_json::{Map, Value};

const PLAYBOOK: &str = include_str!("tools.yaml");

/// By step: its `fingerprint`, and for a source its `source_json`.
fn released() -> Map<String, Value> {
    serde_json::from_str(include_str!("plan.json")).unwrap()
}

fn plan(text: &str, previous: Option<&Pipeline>) -> Pipeline {
    let (playbook, mut diagnostics) =
        noetl_playbook::parse(text, "tools.yaml", &noetl_connectors::builtin());
    let discovered = released().into_iter().filter_map(|(name, step)| {
        Some((name, SourceConfig::parse(&step.get("source")?.to_string()).unwrap().discovered?))
    });
    let inputs = Inputs {
        playbook: &playbook,
        run: &Run { execution: 1, base_dir: "/data".into(), follow: false },
        discovered: &discovered.collect::<HashMap<_, _>>(),
        previous,
        replaced: None,
        occupied: &HashSet::new(),
        replay_of: None,
        surroundings: None,
        block: if previous.is_some() { 2 } else { 1 },
    };
    let steps = compile(&inputs, &mut diagnostics).unwrap().steps;
    diagnostics.into_result().unwrap();
    Pipeline { steps, ..Pipeline::default() }
}

/// The steps that keep none of the previous plan's nodes, or that have none and a new fingerprint.
fn rebuilt(text: &str, previous: &Pipeline) -> Vec<String> {
    let steps = plan(text, Some(previous)).steps.into_iter();
    let is_new = |step: &noetl_pb::Step| match step.nodes.first() {
        Some(node) => node.id >> BLOCK_BITS == 2,
        None => step.fingerprint != previous.step(&step.name).unwrap().fingerprint,
    };
    steps.filter(is_new).map(|step| step.name).collect()
}

#[test]
fn no_unedited_step_is_rebuilt() {
    let (mut previous, released) = (plan(PLAYBOOK, None), released());
    assert_eq!(previous.steps.len(), released.len());
    for step in &mut previous.steps {
        step.fingerprint = released[&step.name]["fingerprint"].as_str().unwrap().to_owned();
    }
    assert_eq!(rebuilt(PLAYBOOK, &previous), [""; 0]);
    assert_eq!(
        rebuilt(&PLAYBOOK.replace("batch_size: 5", "batch_size: 6"), &previous),
        ["to_http"]
    );
    assert_eq!(rebuilt(&PLAYBOOK.replace("table: totals", "table: t"), &previous), ["to_postgres"]);
}

#[test]
fn sources_are_stored_and_read_as_they_were() {
    let (pipeline, connectors) = (plan(PLAYBOOK, None), noetl_connectors::builtin());
    let mut sources = released();
    sources.retain(|_, step| step.get("source").is_some());
    assert_eq!(sources.len(), 8);
    for (name, step) in sources {
        let stored = step["source"].to_string();
        let planned = SourceConfig::of_step(pipeline.step(&name).unwrap()).unwrap().unwrap();
        // The planner works these out from the steps around the source.
        let planned =
            SourceConfig { shares_inputs: false, columns: Vec::new(), spooling: None, ..planned };
        assert_eq!(serde_json::to_string(&planned).unwrap(), stored);
        let tool = SourceConfig::parse(&stored).unwrap().step.tool;
        assert_eq!(*connectors.sources.tool(&tool).unwrap().spec(), planned.step.tool);
    }
}

#[test]
fn retuning_keeps_a_step_unless_its_plan_or_its_credential_changes() {
    let previous = plan(PLAYBOOK, None);
    for (old, new, expected) in [
        ("poll: 10s", "poll: 20s", &[][..]),
        ("concurrency: 3", "concurrency: 30", &[]),
        ("attempts: 2", "attempts: 9", &[]),
        ("rate: 10/s", "rate: 1/s", &[]),
        ("timeout: 1s", "timeout: 2s", &[]),
        ("poll: 10s", "desc: once", &["file_full"]),
        ("rate: 10/s", "rate:", &["http_full"]),
        ("on_error: continue", "on_error: fail", &[]),
        ("s3, auth: none", "s3, auth: other", &["to_s3"]),
    ] {
        assert!(PLAYBOOK.contains(old));
        assert_eq!(rebuilt(&PLAYBOOK.replace(old, new), &previous), expected, "{new}");
    }
}
