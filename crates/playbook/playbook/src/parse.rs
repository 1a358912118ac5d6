//! Builds the model from YAML, keeping as much as can be read.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    Diagnostics, PlainStep, Playbook, Step, Test, keys,
    rules::{self, Declared},
    shape::{Checker, Shape},
    yaml::{self, Body, Node},
};

const MAX_STEPS: usize = 1000;
const RESERVED_NAMES: [&str; 4] = ["public", "noetl", "pg_catalog", "information_schema"];

/// The playbook, and everything that is wrong with it. A step that cannot be read is left out of
/// `steps`, and so is every step that depends on it.
pub fn parse(text: &str, file_name: &str) -> (Playbook, Diagnostics) {
    let mut diagnostics = Diagnostics::new(file_name);
    let mut playbook = Playbook { workload: json!({}), ..Playbook::default() };
    if let Some(root) = yaml::read(text, &mut diagnostics) {
        playbook.name = name(&root, file_name, &mut diagnostics);
        let mut checker = Checker {
            diagnostics: &mut diagnostics,
            variables: Vec::new(),
            needs: Vec::new(),
            retired_store_line: None,
        };
        let steps = top_level(&root, &mut playbook, &mut checker);
        let declared = workflow(steps, &mut playbook, &mut checker);
        playbook.retired_store = checker.retired_store_line.map(|n| format!("{file_name}:{n}"));
        playbook.needs = checker.needs;
        rules::apply(&mut playbook, &declared, &mut diagnostics);
    }
    (playbook, diagnostics)
}

fn name(root: &Node, file_name: &str, diagnostics: &mut Diagnostics) -> String {
    let given = root.get("metadata").and_then(|metadata| metadata.get("name"));
    let name = given.and_then(Node::text).map(str::to_owned).unwrap_or_else(|| {
        let stem = Path::new(file_name).file_stem().unwrap_or("playbook".as_ref());
        let mut stem: String = stem.to_string_lossy().trim().into();
        stem.truncate(stem.floor_char_boundary(63));
        stem.trim().replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "_")
    });
    if RESERVED_NAMES.contains(&name.as_str()) {
        let message = format!("a playbook cannot be named `{name}`, which is a system schema");
        let line = given.map_or(1, |node| node.line);
        diagnostics.error(line, message).hint("choose another name in `metadata: {name: …}`");
    }
    name
}

/// Reads everything but the steps, which it returns.
fn top_level<'a>(root: &'a Node, playbook: &mut Playbook, checker: &mut Checker<'_>) -> &'a [Node] {
    let steps = match &root.body {
        Body::Map(_) => {
            let top = checker.check("playbook", root, Shape::Mapping(keys::PLAYBOOK));
            let top = top.unwrap_or_default();
            playbook.workload = top.get("workload").cloned().unwrap_or(json!({}));
            let nodes = root.get("tests").map_or(&[][..], Node::items);
            for (test, node) in top["tests"].as_array().into_iter().flatten().zip(nodes) {
                let test = typed::<Test>(test.clone(), node, checker);
                playbook.tests.extend(test.map(|test| Test { line: node.line, ..test }));
            }
            match root.get("workflow") {
                Some(workflow) if matches!(workflow.body, Body::List(_)) => workflow.items(),
                _ => return &[],
            }
        }
        _ => root.items(),
    };
    if steps.is_empty() || steps.len() > MAX_STEPS {
        let message =
            format!("a playbook has 1 to {MAX_STEPS} steps, but this has {}", steps.len());
        let hint = "write a list of steps, alone or under `workflow`";
        checker.diagnostics.error(root.line, message).hint(hint);
        return &[];
    }
    steps
}

fn workflow(nodes: &[Node], playbook: &mut Playbook, checker: &mut Checker<'_>) -> Vec<Declared> {
    let mut declared: Vec<Declared> = Vec::new();
    let last_of_pipeline = nodes.iter().rposition(|node| node.get("kind").is_some());
    for (index, node) in nodes.iter().enumerate() {
        let name = node.get("step").and_then(Node::text);
        let label = name.unwrap_or("step");
        let has = |key| node.get(key).is_some();
        let variables =
            [("workload", true), ("row", has("for_each")), ("cursor", has("incremental"))];
        checker.variables = variables.iter().filter(|v| v.1).map(|v| v.0).collect();

        let first = declared.iter().find(|earlier| Some(earlier.name.as_str()) == name);
        let repeated = first.is_some();
        if let Some(first) = first {
            let hint = format!("the first is on line {}; give each its own name", first.line);
            checker.diagnostics.error(node.line, format!("duplicate step `{label}`")).hint(hint);
        }
        if has("kind") || has("upstream") || has("for_each") {
            let step = pipeline_step(label, node, checker);
            playbook.steps.extend(step.filter(|_| !repeated));
        } else if let Some(step) = plain_step(label, node, checker) {
            if declared.iter().all(|earlier| earlier.kind.is_none()) {
                playbook.before.push(step);
            } else if last_of_pipeline < Some(index) {
                playbook.after.push(step);
            } else {
                let message = format!("plain step `{label}` is in the middle of the pipeline");
                let hint = "move it above or below every source, table, view and sink";
                checker.diagnostics.error(node.line, message).hint(hint);
            }
        }
        declared.extend(name.filter(|_| !repeated).map(|name| Declared::new(name, node)));
    }
    declared
}

fn pipeline_step(name: &str, node: &Node, checker: &mut Checker<'_>) -> Option<Step> {
    let checked = checker.check(name, node, keys::PIPELINE_STEP)?;
    // Without a key that was refused, the step would mean something else.
    let lost = |key: &&str| {
        node.get(key).is_some_and(|n| !matches!(n.body, Body::Null)) && checked.get(key).is_none()
    };
    if ["upstream", "schema", "for_each"].iter().any(lost) {
        return None;
    }
    let tool = node.get("tool").map_or(&[][..], Node::entries);
    let lines =
        tool.iter().chain(node.entries()).map(|entry| (entry.key.clone(), entry.value.line));
    Some(Step {
        name: name.to_owned(),
        on_error: serde_json::from_value(checked["on_error"].clone()).unwrap_or_default(),
        kind: typed(checked, node, checker)?,
        line: node.line,
        lines: lines.collect(),
    })
}

fn plain_step(name: &str, node: &Node, checker: &mut Checker<'_>) -> Option<PlainStep> {
    let checked = checker.check(name, node, keys::PLAIN_STEP)?;
    Some(PlainStep { line: node.line, ..typed(checked, node, checker)? })
}

fn typed<T: DeserializeOwned>(checked: Value, node: &Node, checker: &mut Checker<'_>) -> Option<T> {
    serde_json::from_value(checked).map_err(|e| checker.diagnostics.error(node.line, e)).ok()
}
