//! A source or a sink as its user defines it: a tool, and the options that all tools share.
//!
//! These are stored as JSON in plans and are part of a step's fingerprint. So fields keep their
//! order, and a new one is an `Option`.

use std::{ops::Deref, time::Duration};

use noetl_options::{Options, Report};
use noetl_pb::Column;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{DefaultMode, Envelope, OnSchemaChange, SinkConnector, SourceConnector, Tool};

/// It has the fields of its options. In a stored plan, `T` is a [`ToolSpec`](crate::ToolSpec).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceStep<T = Tool<dyn SourceConnector>> {
    pub tool: T,
    #[serde(flatten)]
    pub options: SourceOptions,
}

impl<T> Deref for SourceStep<T> {
    type Target = SourceOptions;

    fn deref(&self) -> &SourceOptions {
        &self.options
    }
}

#[derive(Clone, Debug, PartialEq, Options, Serialize, Deserialize)]
pub struct SourceOptions {
    /// Reads again this often under --follow.
    #[option(shape = Period, retune)]
    pub poll: Option<Duration>,
    /// Gives templates {{ cursor }}.
    pub incremental: Option<Incremental>,
    /// Makes one read for each row of this table or view.
    pub for_each: Option<String>,
    /// The reads of a for_each that are under way at once.
    ///
    /// The limit is for the whole cluster.
    #[option(shape = Count(1, 10_000), retune)]
    #[serde(default = "default_concurrency")]
    pub concurrency: u32,
    /// Reads again after each pass, until a read is empty.
    #[serde(default)]
    pub drain: bool,
    /// Columns with their PostgreSQL types; else they are inferred.
    #[option(shape = Schema)]
    pub schema: Option<Vec<ColumnSpec>>,
    /// A promise that rows are never changed or deleted.
    #[serde(default)]
    pub append_only: bool,
    /// A promise that no row is later than this.
    pub watermark: Option<Watermark>,
    /// What a capture does when its table's columns change.
    #[option(retune)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_schema_change: Option<OnSchemaChange>,
}

fn default_concurrency() -> u32 {
    8
}

impl SourceStep {
    /// Whether its records are changes to a keyed table, and not rows.
    pub fn has_changes(&self) -> bool {
        self.tool.capabilities().envelope == Envelope::Changes
    }

    /// Whether it is an endless source of messages.
    pub fn is_stream(&self) -> bool {
        self.tool.capabilities().endless && !self.has_changes()
    }

    /// Reports the options that cannot go together, or with the tool.
    pub fn check(&self, report: &mut Report<'_>) {
        if self.watermark.as_ref().is_some_and(|own| own.idle.is_some()) && !self.is_stream() {
            report.error("watermark", "`idle` applies only to a stream's partitions", "remove it");
        }
        if report.has("concurrency") && !report.has("for_each") {
            let message = "`concurrency` applies only to `for_each`";
            report.error("concurrency", message, "remove it, or add `for_each`");
        }
        if self.drain && self.for_each.is_some() {
            let message = "a source cannot have both `drain` and `for_each`";
            report.error("drain", message, "drain the source that feeds its parent");
        }
        if self.on_schema_change.is_some() && !self.has_changes() {
            let message = "`on_schema_change` applies only to a source with `cdc: true`";
            report.error("on_schema_change", message, "remove it");
        }
        self.tool.check(report);
        if !self.tool.capabilities().endless {
            return;
        }
        let (noun, hint) = match self.has_changes() {
            true => ("a CDC source", "remove it: CDC follows every change by itself"),
            false => ("an endless source", "remove it: the source follows new rows by itself"),
        };
        for key in ["poll", "incremental", "for_each", "drain"] {
            if report.has(key) && (key != "drain" || self.drain) {
                report.error(key, format!("`{key}` does not apply to {noun}"), hint);
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Options, Serialize, Deserialize)]
pub struct Incremental {
    /// The column whose highest value is the cursor.
    pub column: String,
    /// The cursor of the first read.
    #[serde(default)]
    pub initial: Value,
    /// A duration or number to take off the cursor.
    #[option(shape = Lookback)]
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

#[derive(Clone, Debug, PartialEq, Eq, Options, Serialize, Deserialize)]
pub struct Watermark {
    /// A timestamp column.
    pub column: String,
    /// How far a row may be behind the highest value so far.
    #[serde(default)]
    pub delay: Duration,
    /// A stream's partition holds the watermark back until it has been quiet for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle: Option<Duration>,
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

/// It has the fields of its options.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SinkStep {
    /// The table or view to deliver.
    pub upstream: String,
    pub tool: Tool<dyn SinkConnector>,
    #[serde(flatten)]
    pub options: SinkOptions,
}

impl Deref for SinkStep {
    type Target = SinkOptions;

    fn deref(&self) -> &SinkOptions {
        &self.options
    }
}

#[derive(Clone, Debug, Default, PartialEq, Options, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkOptions {
    /// What a crash may repeat.
    pub delivery: Delivery,
    /// Keeps rows current, or adds a row a change.
    ///
    /// This is as written; [`SinkStep::mode`] has the default.
    pub mode: Option<Mode>,
    /// The key to upsert by; else the upstream's.
    #[option(shape = Names)]
    pub primary_key: Vec<String>,
}

impl SinkStep {
    /// The mode that applies, given whether the sink or its upstream has a key.
    pub fn mode(&self, has_key: bool) -> Mode {
        self.mode.unwrap_or(match self.tool.capabilities().default_mode {
            DefaultMode::Upsert => Mode::Upsert,
            DefaultMode::UpsertByKey if has_key => Mode::Upsert,
            _ => Mode::Append,
        })
    }

    /// Whether it writes its target anew from the current rows.
    pub fn rewrites(&self) -> bool {
        self.tool.capabilities().rewrites && self.mode(false) == Mode::Upsert
    }

    /// Reports the options that cannot go together, or with the tool.
    pub fn check(&self, report: &mut Report<'_>) {
        self.tool.check(report);
        if self.tool.roll().is_some() && self.mode(false) == Mode::Upsert {
            report.error("roll", "`roll` applies only to `mode: append`", "remove one of them");
        }
        let supported = self.tool.capabilities().exactly_once;
        // Whether the upstream has a key is not known yet.
        let modes = [self.mode(true), self.mode(!self.primary_key.is_empty())];
        if self.delivery == Delivery::ExactlyOnce
            && let Some(mode) = modes.iter().find(|mode| !supported.contains(mode))
        {
            let sink = format!("a sink of kind `{}`", self.tool.spec().kind);
            let (sink, hint) = match supported.first() {
                Some(other) => (
                    format!("{sink} with `mode: {}`", mode.name()),
                    format!("use `mode: {}`, or `delivery: at_least_once`", other.name()),
                ),
                None => (sink, "use `delivery: at_least_once`".to_owned()),
            };
            let why = self.tool.capabilities().why_at_least_once;
            let separator = if why.is_empty() { "" } else { ": " };
            report.error(
                "delivery",
                format!("{sink} cannot be `exactly_once`{separator}{why}"),
                hint,
            );
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    #[default]
    AtLeastOnce,
    ExactlyOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Upsert,
    Append,
}

impl Mode {
    pub const ALL: &[Self] = &[Self::Upsert, Self::Append];

    fn name(self) -> &'static str {
        match self {
            Self::Upsert => "upsert",
            Self::Append => "append",
        }
    }
}
