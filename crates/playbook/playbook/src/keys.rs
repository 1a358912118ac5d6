//! The shape of a whole playbook, put together from the options of its steps and of their tools.

use noetl_connect::{Registry, SinkOptions, SourceOptions};
use noetl_options::{Key, Options, Replacements, Shape};
use noetl_schedule::Timetable;
use serde_json::{Value, json};

use crate::{StepOptions, StoreSpec, TableStep, Test, ViewStep};

pub(crate) struct Grammar {
    /// Without the steps themselves.
    pub playbook: Shape,
    pub pipeline_step: Shape,
    pub plain_step: Shape,
}

impl Grammar {
    pub(crate) fn new(connectors: &Registry) -> Self {
        let step = |own: Vec<Key>, shared: Vec<Key>| [StepOptions::keys(), own, shared].concat();
        let source = vec![Key::required("tool", connectors.sources.shape(), "What to read")];
        let sink = vec![
            Key::required("upstream", Shape::OneStep, "The table or view to deliver"),
            Key::required("tool", connectors.sinks.shape(), "Where to deliver it"),
        ];
        let plain = vec![
            Key::required("tool", connectors.plain_steps.shape(), "What to run, once"),
            Key::optional("store", Shape::Shorthand(StoreSpec::keys()), "Where the result is kept"),
        ];
        Self {
            playbook: top_level(),
            pipeline_step: Shape::Tagged(vec![
                ("source", step(source, SourceOptions::keys())),
                ("table", step(Vec::new(), TableStep::keys())),
                ("mv", step(Vec::new(), ViewStep::keys())),
                ("sink", step(sink, SinkOptions::keys())),
            ]),
            plain_step: Shape::Mapping(step(plain, Vec::new())),
        }
    }
}

fn top_level() -> Shape {
    use Shape::*;
    let metadata = vec![
        Key::optional("name", Name, "The schema of its tables and views; else the file's name"),
        Key::optional("description", Text, "What the playbook is for"),
        Key::optional("path", Text, "A label for its place among your playbooks"),
    ];
    Mapping(vec![
        Key::optional(
            "apiVersion",
            Choice(&["noetl.io/v2"]),
            "The version of the playbook language",
        ),
        Key::optional("kind", Choice(&["Playbook"]), "What this file is"),
        Key::optional("metadata", Mapping(metadata), "The playbook's name"),
        Key::optional("workload", Data, "Values for templates, which --set overrides"),
        Timetable::key(),
        Key::optional("freshness", Period, "The time between checkpoints while rows arrive"),
        Key::optional("parallelism", Count(1, 32768), "The most slots that the pipeline runs in"),
        Key::required("workflow", Steps, "The steps"),
        Key::optional("tests", List(Box::new(Test::shape())), "Cases for `noetl test`"),
    ])
}

/// The JSON Schema of a playbook, for editors.
pub fn json_schema(connectors: &Registry) -> Value {
    let Grammar { playbook, pipeline_step, plain_step } = Grammar::new(connectors);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "NoETL playbook",
        "anyOf": [playbook.json_schema(), Shape::Steps.json_schema()],
        "definitions": {"step": {"anyOf": [pipeline_step.json_schema(), plain_step.json_schema()]}},
    })
}

pub(crate) const REPLACEMENTS: Replacements =
    Replacements { key: instead_of_key, tool: instead_of_tool };

/// What to write in place of a key of the imperative NoETL.
fn instead_of_key(key: &str) -> Option<&'static str> {
    Some(match key {
        "next" | "arcs" => "steps are connected by `upstream`, and plain steps run in file order",
        "loop" | "iterator" => "use a source with `for_each`, or with `drain: true` for a queue",
        "case" | "when" | "eval" => "choose rows with WHERE or CASE in an `mv`",
        "vars" | "set" | "set_ctx" | "args" => "use `workload`, or keep the values in a table",
        "sink" | "save" => "add a step with `kind: sink`",
        "pipe" | "workbook" => "write each task as a step of its own",
        "spec" => "use `on_error` on the step, and `retry` or `timeout` on an http tool",
        "keychain" => "name a credential with `auth`",
        "executor" => "choose where it runs with --server",
        _ => return None,
    })
}

/// What to use in place of a tool of the imperative NoETL.
fn instead_of_tool(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "python" | "script" | "shell" | "container" => {
            "transform rows with SQL in an `mv`, or put the code behind an `http` tool"
        }
        "playbook" | "playbooks" | "workbook" => "run the other playbook with its own `noetl run`",
        "noop" => "remove the step: a pipeline needs no start or end",
        "transfer" => "use a source, a table and a sink",
        "snowflake" | "ducklake" | "secrets" => "use a postgres, http, bucket or file tool",
        _ => return None,
    })
}
