//! Builds the model from YAML, keeping as much as can be read.

use std::collections::BTreeMap;

use noetl_connect::{Kinds, Registry, SinkStep, SourceStep, Tool};
use noetl_options::{
    Checker, Diagnostics, Report,
    yaml::{self, Body, Node},
};
use noetl_schedule::Timetable;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    PlainStep, Playbook, Step, StepKind, StepOptions, Test,
    keys::{Grammar, REPLACEMENTS},
    rules::{self, Declared},
};

const MAX_STEPS: usize = 1000;
const RESERVED_NAMES: [&str; 4] = ["public", "noetl", "pg_catalog", "information_schema"];

/// The playbook, and everything that is wrong with it. A step that cannot be read is left out of
/// `steps`, and so is every step that depends on it.
pub fn parse(text: &str, file_name: &str, connectors: &Registry) -> (Playbook, Diagnostics) {
    let mut diagnostics = Diagnostics::new(file_name);
    let mut playbook = Playbook { workload: json!({}), ..Playbook::default() };
    if let Some(root) = yaml::read(text, &mut diagnostics) {
        playbook.name = name(&root, file_name, &mut diagnostics);
        playbook.schedule = Timetable::read(&root, &mut diagnostics);
        let mut checker = Checker::new(&mut diagnostics);
        checker.replacements = Some(REPLACEMENTS);
        let mut parser = Parser { checker, connectors, grammar: Grammar::new(connectors) };
        let steps = parser.top_level(&root, &mut playbook);
        let declared = parser.workflow(steps, &mut playbook);
        let Checker { needs, retired_store_line, .. } = parser.checker;
        playbook.retired_store = retired_store_line.map(|line| format!("{file_name}:{line}"));
        playbook.needs = needs;
        rules::apply(&mut playbook, &declared, &mut diagnostics);
    }
    (playbook, diagnostics)
}

fn name(root: &Node, file_name: &str, diagnostics: &mut Diagnostics) -> String {
    let name = yaml::playbook_name(root, file_name);
    if RESERVED_NAMES.contains(&name.as_str()) {
        let message = format!("a playbook cannot be named `{name}`, which is a system schema");
        let given = root.get("metadata").and_then(|metadata| metadata.get("name"));
        let line = given.map_or(1, |node| node.line);
        diagnostics.error(line, message).hint("choose another name in `metadata: {name: …}`");
    }
    name
}

struct Parser<'a> {
    checker: Checker<'a>,
    connectors: &'a Registry,
    grammar: Grammar,
}

impl Parser<'_> {
    /// Reads everything but the steps, which it returns.
    fn top_level<'a>(&mut self, root: &'a Node, playbook: &mut Playbook) -> &'a [Node] {
        let steps = match &root.body {
            Body::Map(_) => {
                let top = self.checker.check("playbook", root, &self.grammar.playbook);
                let top = top.unwrap_or_default();
                playbook.workload = top.get("workload").cloned().unwrap_or(json!({}));
                playbook.freshness = self.typed(&top["freshness"], root).flatten();
                playbook.parallelism = self.typed(&top["parallelism"], root).flatten();
                let nodes = root.get("tests").map_or(&[][..], Node::items);
                for (test, node) in top["tests"].as_array().into_iter().flatten().zip(nodes) {
                    let test = self.typed::<Test>(test, node);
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
            self.checker.diagnostics.error(root.line, message).hint(hint);
            return &[];
        }
        steps
    }

    fn workflow(&mut self, nodes: &[Node], playbook: &mut Playbook) -> Vec<Declared> {
        let mut declared: Vec<Declared> = Vec::new();
        let last_of_pipeline = nodes.iter().rposition(|node| node.get("kind").is_some());
        for (index, node) in nodes.iter().enumerate() {
            let name = node.get("step").and_then(Node::text);
            let label = name.unwrap_or("step");
            let has = |key| node.get(key).is_some();
            self.checker.allow_variables_of(node);

            let first = declared.iter().find(|earlier| Some(earlier.name.as_str()) == name);
            let repeated = first.is_some();
            if let Some(first) = first {
                let hint = format!("the first is on line {}; give each its own name", first.line);
                self.checker
                    .diagnostics
                    .error(node.line, format!("duplicate step `{label}`"))
                    .hint(hint);
            }
            if has("kind") || has("upstream") || has("for_each") {
                let step = self.pipeline_step(label, node);
                playbook.steps.extend(step.filter(|_| !repeated));
            } else if let Some(step) = self.plain_step(label, node) {
                if declared.iter().all(|earlier| earlier.kind.is_none()) {
                    playbook.before.push(step);
                } else if last_of_pipeline < Some(index) {
                    playbook.after.push(step);
                } else {
                    let message = format!("plain step `{label}` is in the middle of the pipeline");
                    let hint = "move it above or below every source, table, view and sink";
                    self.checker.diagnostics.error(node.line, message).hint(hint);
                }
            }
            declared.extend(name.filter(|_| !repeated).map(|name| Declared::new(name, node)));
        }
        declared
    }

    fn pipeline_step(&mut self, name: &str, node: &Node) -> Option<Step> {
        let checked = self.checker.check(name, node, &self.grammar.pipeline_step)?;
        // Without a key that was refused, the step would mean something else.
        let lost = |key: &&str| {
            node.get(key).is_some_and(|n| !matches!(n.body, Body::Null))
                && checked.get(key).is_none()
        };
        if ["upstream", "schema", "for_each"].iter().any(lost) {
            return None;
        }
        let connectors = self.connectors;
        let kind = match checked["kind"].as_str()? {
            "source" => StepKind::Source(Box::new(SourceStep {
                tool: self.tool(&connectors.sources, &checked, node)?,
                options: self.typed(&checked, node)?,
            })),
            "table" => StepKind::Table(self.typed(&checked, node)?),
            "mv" => StepKind::View(self.typed(&checked, node)?),
            _ => StepKind::Sink(Box::new(SinkStep {
                upstream: self.typed(&checked["upstream"], node)?,
                tool: self.tool(&connectors.sinks, &checked, node)?,
                options: self.typed(&checked, node)?,
            })),
        };
        let StepOptions { step, desc, on_error } = self.typed(&checked, node)?;
        Some(Step { name: step, desc, on_error, kind, line: node.line, lines: key_lines(node) })
    }

    fn plain_step(&mut self, name: &str, node: &Node) -> Option<PlainStep> {
        let checked = self.checker.check(name, node, &self.grammar.plain_step)?;
        let tool = self.tool(&self.connectors.plain_steps, &checked, node)?;
        let diagnostics = &mut *self.checker.diagnostics;
        tool.check(&mut Report { diagnostics, lines: &key_lines(node), line: node.line });
        let StepOptions { step, on_error, .. } = self.typed(&checked, node)?;
        let store = self.typed::<Option<_>>(&checked["store"], node)?.unwrap_or_default();
        Some(PlainStep { name: step, tool, store, on_error })
    }

    fn tool<C: ?Sized + 'static>(
        &mut self,
        kinds: &Kinds<C>,
        step: &Value,
        node: &Node,
    ) -> Option<Tool<C>> {
        let tool = kinds.tool(&self.typed(&step["tool"], node)?);
        tool.map_err(|error| self.checker.diagnostics.error(node.line, error)).ok()
    }

    fn typed<T: DeserializeOwned>(&mut self, checked: &Value, node: &Node) -> Option<T> {
        T::deserialize(checked)
            .map_err(|error| self.checker.diagnostics.error(node.line, error))
            .ok()
    }
}

/// The line of the value of each key of a step, and of its `tool`.
fn key_lines(step: &Node) -> BTreeMap<String, usize> {
    let tool = step.get("tool").map_or(&[][..], Node::entries);
    tool.iter().chain(step.entries()).map(|entry| (entry.key.clone(), entry.value.line)).collect()
}
