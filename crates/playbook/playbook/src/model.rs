//! What a playbook says. The settings of steps are stored as JSON in plans, so they hold no line
//! numbers, and fields are only ever added, with defaults.

use std::{collections::BTreeMap, time::Duration};

use noetl_proto::Column;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Diagnostics, PlainTool, SinkTool, SourceTool, template::Scope};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Playbook {
    pub name: String,
    /// Always an object.
    pub workload: Value,
    /// Plain steps that run before the pipeline, in file order.
    pub before: Vec<PlainStep>,
    /// The pipeline, upstream steps first.
    pub steps: Vec<Step>,
    pub after: Vec<PlainStep>,
    pub tests: Vec<Test>,
    /// The first place, as `file:line`, that said `store: object`. It has been read as `disk`, and
    /// the caller gives the result store's warning.
    pub retired_store: Option<String>,
    /// The workload values that templates need, with their lines.
    pub(crate) needs: Vec<(usize, String)>,
}

impl Playbook {
    /// Reports the values that templates need and that the workload, after `--set`, lacks.
    pub fn check_workload(&self, workload: &Value, diagnostics: &mut Diagnostics) {
        for (line, name) in &self.needs {
            if let Some(why) = Scope::new(workload).undefined(name) {
                diagnostics.error(*line, why);
            }
        }
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name)
    }

    /// The steps that read the named one.
    pub fn consumers<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Step> {
        self.steps.iter().filter(move |step| step.upstream().iter().any(|input| input == name))
    }

    /// The sources that the named step's rows come from, through any steps between, `for_each`
    /// included. A source counts as its own.
    pub fn sources_of<'a>(&'a self, name: &'a str) -> Vec<&'a Step> {
        let mut reached = std::collections::HashSet::from([name]);
        let mut sources = Vec::new();
        for step in self.steps.iter().rev() {
            if reached.contains(step.name.as_str()) {
                reached.extend(step.upstream().iter().map(String::as_str));
                sources.extend(step.source().map(|_| step));
            }
        }
        sources
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub name: String,
    pub on_error: OnError,
    pub kind: StepKind,
    /// The line that the step starts on.
    pub line: usize,
    /// The line of each of its keys; see [`Step::line_of`].
    pub(crate) lines: BTreeMap<String, usize>,
}

impl Step {
    /// The steps that it reads: `upstream`, or a source's `for_each`.
    pub fn upstream(&self) -> &[String] {
        match &self.kind {
            StepKind::Source(source) => source.for_each.as_slice(),
            StepKind::Table(table) => table.upstream.as_slice(),
            StepKind::View(view) => &view.upstream,
            StepKind::Sink(sink) => std::slice::from_ref(&sink.upstream),
        }
    }

    /// The line on which a key's value starts (for `query: |`, the SQL's first line), else the
    /// step's own.
    pub fn line_of(&self, key: &str) -> usize {
        self.lines.get(key).copied().unwrap_or(self.line)
    }

    pub fn source(&self) -> Option<&SourceStep> {
        match &self.kind {
            StepKind::Source(source) => Some(source),
            _ => None,
        }
    }
}

/// Equal JSON means that the step has not been edited.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum StepKind {
    Source(Box<SourceStep>),
    Table(TableStep),
    #[serde(rename = "mv")]
    View(ViewStep),
    Sink(Box<SinkStep>),
}

impl StepKind {
    /// The word for it in messages.
    pub fn noun(&self) -> &'static str {
        match self {
            Self::Source(_) => "source",
            Self::Table(_) => "table",
            Self::View(_) => "view",
            Self::Sink(_) => "sink",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    #[default]
    Fail,
    Continue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceStep {
    pub tool: SourceTool,
    pub poll: Option<Duration>,
    pub incremental: Option<Incremental>,
    pub for_each: Option<String>,
    /// How many reads of a `for_each` may be under way, in the whole cluster.
    #[serde(default = "default_concurrency")]
    pub concurrency: u32,
    #[serde(default)]
    pub drain: bool,
    pub schema: Option<Vec<ColumnSpec>>,
    #[serde(default)]
    pub append_only: bool,
    pub watermark: Option<Watermark>,
}

fn default_concurrency() -> u32 {
    8
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incremental {
    pub column: String,
    /// `{{ cursor }}` before any row has been read. It may be a template; absent, it is null.
    #[serde(default)]
    pub initial: Value,
    pub lookback: Option<Lookback>,
}

/// What to take off the highest value before it becomes `{{ cursor }}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Lookback {
    /// For a number column.
    Count(u64),
    /// For a date or timestamp column.
    Time(Duration),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    pub column: String,
    #[serde(default)]
    pub delay: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnSpec {
    pub name: String,
    /// The type's one canonical name: `integer`, never `int4`.
    pub r#type: String,
}

impl ColumnSpec {
    pub fn column(&self) -> Column {
        Column::new(&self.name, &self.r#type)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableStep {
    /// With none, SQL writes the table, and it has a `schema`.
    pub upstream: Option<String>,
    pub schema: Option<Vec<ColumnSpec>>,
    /// Empty for no key.
    pub primary_key: Vec<String>,
    /// Already `Upsert` under a source with `drain` or `incremental`.
    pub load: Load,
    pub allow_empty: bool,
    pub append_only: bool,
    pub watermark: Option<Watermark>,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    #[default]
    Mirror,
    Upsert,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    #[default]
    Disk,
    S3,
    Db,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ViewStep {
    pub upstream: Vec<String>,
    pub query: String,
    #[serde(default = "yes")]
    pub materialize: bool,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SinkStep {
    pub upstream: String,
    pub tool: SinkTool,
    #[serde(default)]
    pub delivery: Delivery,
    /// As written; see [`SinkStep::mode`].
    pub mode: Option<Mode>,
    /// Empty to go by the upstream's key.
    #[serde(default)]
    pub primary_key: Vec<String>,
}

impl SinkStep {
    /// The mode that applies, given whether the sink or its upstream has a key.
    pub fn mode(&self, has_key: bool) -> Mode {
        self.mode.unwrap_or(match self.tool {
            SinkTool::File(_) => Mode::Upsert,
            SinkTool::Postgres(_) if has_key => Mode::Upsert,
            _ => Mode::Append,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    #[default]
    AtLeastOnce,
    ExactlyOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Upsert,
    Append,
}

/// A step that runs once, outside the pipeline.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct PlainStep {
    #[serde(rename = "step")]
    pub name: String,
    pub tool: PlainTool,
    #[serde(default)]
    pub store: StoreSpec,
    #[serde(default)]
    pub on_error: OnError,
    #[serde(skip)]
    pub line: usize,
}

/// Where a plain step's result goes. Tier and scope are the result store's own words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct StoreSpec {
    /// Absent to leave it to the router.
    pub tier: Option<String>,
    pub scope: Option<String>,
    pub ttl: Option<Duration>,
    /// `query`, if set.
    pub access_pattern: Option<String>,
    pub durable: bool,
}

pub type Row = Map<String, Value>;

/// Rows to feed to sources, and the rows that tables and views must then hold.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Test {
    pub name: String,
    pub given: BTreeMap<String, Vec<Row>>,
    pub expect: BTreeMap<String, Vec<Row>>,
    #[serde(skip)]
    pub line: usize,
}
