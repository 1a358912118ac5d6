//! What a playbook says. A step's fingerprint is a hash of its options as JSON, so they hold no
//! line numbers, fields keep their order, and a new one is an `Option`.

use std::{collections::BTreeMap, time::Duration};

use noetl_connect::{ColumnSpec, PlainConnector, SinkStep, SourceStep, Tool, Watermark};
use noetl_options::{Diagnostics, Options, Report, template::Scope};
use noetl_schedule::Timetable;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Playbook {
    pub name: String,
    /// Always an object.
    pub workload: Value,
    pub schedule: Option<Timetable>,
    /// The time between barriers while rows arrive, if it is less than the usual one.
    pub freshness: Option<Duration>,
    /// The most slots that the pipeline runs in.
    pub parallelism: Option<u32>,
    /// Plain steps that run before the pipeline, in file order.
    pub before: Vec<PlainStep>,
    /// The pipeline, upstream steps first.
    pub steps: Vec<Step>,
    pub after: Vec<PlainStep>,
    pub tests: Vec<Test>,
    /// The first place, as `file:line`, that said `store: object`. It has been read as `disk`, and
    /// the caller gives the result store's warning.
    pub retired_store: Option<String>,
    /// It stands for one statement of SQL.
    pub is_from_sql: bool,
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

    /// Where each source reads and each sink writes, by step, for people to read.
    pub fn places(&self) -> BTreeMap<String, String> {
        let places = self.steps.iter().filter_map(|step| {
            let tool = match &step.kind {
                StepKind::Source(source) => source.tool.spec(),
                StepKind::Sink(sink) => sink.tool.spec(),
                _ => return None,
            };
            Some((step.name.clone(), tool.place(&self.workload)))
        });
        places.collect()
    }

    /// The steps that read the named one.
    pub fn consumers<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Step> {
        self.steps.iter().filter(move |step| step.upstream().iter().any(|input| input == name))
    }

    /// A sentence for each source that no step reads, which is allowed but seldom meant.
    pub fn unused_source_warnings(&self) -> Vec<String> {
        let sources = self.steps.iter().filter(|step| step.source().is_some());
        let unused = sources.filter(|step| self.consumers(&step.name).next().is_none());
        let warning = |Step { name, .. }: &Step| {
            format!(
                "source `{name}` feeds nothing, so its rows go nowhere; give a table or an mv \
                 `upstream: {name}`"
            )
        };
        unused.map(warning).collect()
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

/// The schema and the relation, if an `upstream` is outside the playbook: `other.orders`.
pub fn external_name(upstream: &str) -> Option<(&str, &str)> {
    upstream.split_once('.').filter(|(schema, name)| !schema.is_empty() && !name.is_empty())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub name: String,
    pub desc: Option<String>,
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

    /// Those of its upstreams that are in another playbook, or in SQL's `public`.
    pub fn external_upstream(&self) -> impl Iterator<Item = &String> {
        self.upstream().iter().filter(|name| external_name(name).is_some())
    }

    /// The line on which a key's value starts (for `query: |`, the SQL's first line), else the
    /// step's own.
    pub fn line_of(&self, key: &str) -> usize {
        self.lines.get(key).copied().unwrap_or(self.line)
    }

    /// Whether two steps differ only in where they are written.
    pub fn says_the_same(&self, other: &Self) -> bool {
        (&self.desc, self.on_error, &self.kind) == (&other.desc, other.on_error, &other.kind)
    }

    pub(crate) fn report<'a>(&'a self, diagnostics: &'a mut Diagnostics) -> Report<'a> {
        Report { diagnostics, lines: &self.lines, line: self.line }
    }

    pub fn table(&self) -> Option<&TableStep> {
        match &self.kind {
            StepKind::Table(table) => Some(table),
            _ => None,
        }
    }

    pub fn source(&self) -> Option<&SourceStep> {
        match &self.kind {
            StepKind::Source(source) => Some(source),
            _ => None,
        }
    }
}

/// Equal JSON means that the step has not been edited.
#[derive(Clone, Debug, PartialEq, Serialize)]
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

/// The keys that every step has.
#[derive(Options, Deserialize)]
pub struct StepOptions {
    /// The step's name.
    #[option(shape = Name)]
    pub step: String,
    /// What the step is for.
    #[option(retune)]
    pub desc: Option<String>,
    /// What a bad row or a failing expression does.
    #[option(retune)]
    #[serde(default)]
    pub on_error: OnError,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    #[default]
    Fail,
    Continue,
}

#[derive(Clone, Debug, Default, PartialEq, Options, Serialize, Deserialize)]
#[serde(default)]
pub struct TableStep {
    /// The step that feeds it; with none, SQL writes it.
    #[option(shape = OneStep)]
    pub upstream: Option<String>,
    /// Columns with their PostgreSQL types; else those of its upstream.
    #[option(shape = Schema)]
    pub schema: Option<Vec<ColumnSpec>>,
    /// The columns that identify a row.
    #[option(shape = Names)]
    pub primary_key: Vec<String>,
    /// Whether rows that a read lacks are deleted.
    ///
    /// Parsing sets it to `Upsert` under a stream, or a source with `drain` or `incremental`.
    pub load: Load,
    /// Lets an empty read delete every row.
    pub allow_empty: bool,
    /// A promise that rows are never changed or deleted.
    pub append_only: bool,
    /// A promise that no row is later than this.
    pub watermark: Option<Watermark>,
    /// Where the rows are kept.
    #[option(shape = Storage::shape().into_tier())]
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    #[default]
    Mirror,
    Upsert,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    #[default]
    Disk,
    S3,
    Db,
}

#[derive(Clone, Debug, PartialEq, Options, Serialize, Deserialize)]
pub struct ViewStep {
    /// The steps that the query reads.
    #[option(shape = Names)]
    pub upstream: Vec<String>,
    /// A PostgreSQL SELECT.
    #[option(shape = Template)]
    pub query: String,
    /// If false, it stores no rows and only feeds later steps.
    #[serde(default = "yes")]
    pub materialize: bool,
    /// Whether a window's rows show as they change, or once the watermark has closed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emit: Option<Emit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Emit {
    Changes,
    Final,
}

fn yes() -> bool {
    true
}

/// A step that runs once, outside the pipeline.
#[derive(Clone, Debug, PartialEq)]
pub struct PlainStep {
    pub name: String,
    pub tool: Tool<dyn PlainConnector>,
    pub store: StoreSpec,
    pub on_error: OnError,
}

const TIERS: &[&str] = &["auto", "memory", "kv", "disk", "s3", "gcs", "db", "duckdb", "eventlog"];

/// Where a plain step's result goes. Tier and scope are the result store's own words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Options, Deserialize)]
#[serde(default)]
pub struct StoreSpec {
    /// Forces a tier.
    #[option(shape = Tier(TIERS))]
    tier: Option<String>,
    /// Another name for `tier`.
    #[option(shape = Tier(TIERS))]
    kind: Option<String>,
    /// Its lifetime.
    #[option(shape = Choice(&["step", "execution", "workflow", "forever", "permanent"]))]
    pub scope: Option<String>,
    /// Deletes it after this long.
    pub ttl: Option<Duration>,
    /// Keeps it in the DB tier.
    #[option(shape = Choice(&["query"]))]
    pub access_pattern: Option<String>,
    /// Waits until it is in the cloud tier.
    pub durable: bool,
}

impl StoreSpec {
    /// `None` leaves it to the result store's router.
    pub fn tier(&self) -> Option<&str> {
        self.tier.as_deref().or(self.kind.as_deref()).filter(|tier| *tier != "auto")
    }
}

pub type Row = Map<String, Value>;

/// Rows to feed to sources, and the rows that tables and views must then hold.
#[derive(Clone, Debug, PartialEq, Options, Deserialize)]
pub struct Test {
    /// What the test shows.
    pub name: String,
    /// The rows of each source.
    #[option(shape = RowsByStep)]
    #[serde(default)]
    pub given: BTreeMap<String, Vec<Row>>,
    /// The rows that each table or view must hold, in any order.
    #[option(shape = RowsByStep)]
    pub expect: BTreeMap<String, Vec<Row>>,
    #[serde(skip)]
    pub line: usize,
}
