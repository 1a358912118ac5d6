//! Sink steps: the change log, or the stored rows, that the driver delivers from.

use noetl_connect::{DefaultMode, Delivery, Roll, ToolSpec};
use noetl_core::{Error, Result};
use noetl_pb::{
    Discard, Indices, Input, Log, Pipeline, SinkFeed, Step, StepKind, Stream, node::Op,
};
use noetl_plan::Builder;
use noetl_playbook::{self as yaml, Mode, Playbook, SinkStep, template::Scope};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::{Planner, fingerprint::is_edited, rebuild::direct_sources};
use crate::relation::{positions, stored, visible};

pub fn sink_mode(sink: &SinkStep, feed: &SinkFeed) -> Mode {
    sink.mode(feed.key.is_some())
}

/// The step that keeps a `storage: db` table in Postgres. No step of a playbook can have this name.
pub fn db_mirror_name(table: &str) -> String {
    format!("{table} (db)")
}

/// Fills in what version 1 of the plan format left out of sinks, where the playbook still says it.
pub fn describe_sinks(playbook: &Playbook, stored: &mut Pipeline) {
    let is_known = |step: &yaml::Step| {
        let feed = stored.step(&step.name).and_then(|step| step.sink.as_ref());
        feed.is_some_and(|feed| feed.target.is_empty()) && !is_edited(playbook, step, Some(stored))
    };
    let known: Vec<_> =
        playbook.steps.iter().filter(|step| is_known(step)).map(|s| &s.name).collect();
    describe_all(playbook, &mut stored.steps, |name| known.contains(&name));
}

/// Notes in each wanted sink's feed where it writes, and how.
pub(super) fn describe_all(
    playbook: &Playbook,
    steps: &mut [Step],
    wanted: impl Fn(&String) -> bool,
) {
    for step in steps.iter_mut().filter(|step| step.kind() == StepKind::Sink) {
        let Some(feed) = &mut step.sink else { continue };
        match playbook.step(&step.name).map(|own| &own.kind) {
            Some(yaml::StepKind::Sink(sink)) if wanted(&step.name) => {
                feed.target = target_of(sink, &playbook.workload);
                feed.upserts = sink_mode(sink, feed) == Mode::Upsert;
                feed.waiting_bytes = sink.tool.roll().map_or(0, Roll::waiting_bytes);
            }
            _ if step.upstream.iter().any(|table| db_mirror_name(table) == step.name) => {
                (feed.target, feed.upserts) = (step.name.clone(), true);
            }
            _ => {}
        }
    }
}

/// A hash, since a URL may hold a secret.
pub(super) fn target_of(sink: &SinkStep, workload: &Value) -> String {
    let (ToolSpec { kind, options }, keys) = (sink.tool.spec(), sink.tool.target_keys());
    let named = options.iter().filter(|(key, value)| {
        !value.is_null() && (keys.is_empty() || keys.contains(&key.as_str()))
    });
    let options = Value::Object(named.map(|(key, value)| (key.clone(), value.clone())).collect());
    let options = Scope::new(workload).value(&options).unwrap_or(options);
    format!("{:032x}", xxh3_128(format!("{kind}{options}").as_bytes()))
}

pub(super) fn notice(step: &yaml::Step, planned: &Step) -> Option<String> {
    let yaml::StepKind::Sink(sink) = &step.kind else { return None };
    let by_default =
        sink.tool.capabilities().default_mode == DefaultMode::UpsertByKey && sink.mode.is_none();
    (by_default && planned.sink.as_ref()?.key.is_none()).then(|| {
        format!("sink `{}` has no key, so it appends; give it a `primary_key` to upsert", step.name)
    })
}

impl Planner<'_> {
    pub(super) fn sink(
        &self,
        step: &yaml::Step,
        sink: &SinkStep,
        builder: &mut Builder,
    ) -> Result<Step> {
        let upstream = self.planned(&sink.upstream)?;
        // The rows of another pipeline are not in this one's state, so a rewrite needs a copy.
        let rewrites_upstream = sink.rewrites()
            && sink.primary_key.is_empty()
            && !self.external.contains_key(&sink.upstream);
        let (input, reads) = match &upstream.relation {
            None => self.query(step, &upstream.query, builder)?,
            Some(_) if rewrites_upstream => (stored(upstream)?.1.clone(), Step::default()),
            Some(_) => (self.changes_for(step, upstream, builder)?, Step::default()),
        };
        let mut planned = Step {
            rows_in_nodes: vec![input.node],
            irreplaceable: reads.irreplaceable,
            ..Step::default()
        };
        if sink.tool.capabilities().discards {
            planned.rows_out_nodes = vec![input.node];
            planned.sink = Some(feed(builder, Op::Discard(Discard {}), &input));
            return Ok(planned);
        }

        // An edit computes what the target has from stored rows, and a `for_each` stores none.
        let sources = direct_sources(self.inputs.playbook, step);
        let keeps_copy = sources.iter().any(|(_, source)| source.for_each.is_some());
        let input = if keeps_copy { builder.materialize(&input, None).0 } else { input };
        let mut rows = builder.project(&input, &visible(&input.columns));
        if !sink.primary_key.is_empty() {
            let key = positions(&rows.columns, &sink.primary_key)?;
            if sink.mode(true) == Mode::Upsert {
                rows = builder.keep_last(&rows, &key, &[]);
            }
            rows.key = Some(Indices { columns: key });
        }
        if sink.rewrites() {
            let (rows, relation) = match rewrites_upstream {
                true => (rows, stored(upstream)?.0.clone()),
                false => builder.materialize(&rows, None),
            };
            planned.sink = Some(SinkFeed {
                snapshot: Some(relation),
                ..feed(builder, Op::Discard(Discard {}), &rows)
            });
            return Ok(planned);
        }
        let mut log = feed(builder, Op::Log(Log {}), &rows);
        if sink.mode == Some(Mode::Upsert) && sink.tool.capabilities().empty_key {
            // A view of one row, such as a global aggregate, has an empty key.
            log.key = rows.key;
        }
        let takes_no_key = sink.tool.capabilities().no_key;
        let deletes_equal_rows = takes_no_key && sink.delivery == Delivery::ExactlyOnce;
        if sink_mode(sink, &log) == Mode::Upsert && log.key.is_none() && !deletes_equal_rows {
            let (upstream, or) = (
                &sink.upstream,
                if takes_no_key { ", or else `delivery: exactly_once`" } else { "" },
            );
            return Err(Error::invalid(format!(
                "`mode: upsert` needs a `primary_key`, since `{upstream}` has no key{or}"
            )));
        }
        Ok(Step { sink: Some(log), ..planned })
    }

    /// A table with no key takes its hidden one along, which tells equal rows apart.
    pub(super) fn db_mirror(&self, table: &yaml::Step, builder: &mut Builder) -> Result<Step> {
        let name = db_mirror_name(&table.name);
        if let Some(kept) = self.kept(&table.name).and(self.kept(&name)) {
            return Ok(kept.clone());
        }
        let rows = stored(self.planned(&table.name)?)?.1;
        if rows.key.is_none() {
            return Err(Error::invalid("`storage: db` needs a `primary_key` on this table"));
        }
        Ok(Step {
            name,
            kind: StepKind::Sink.into(),
            upstream: vec![table.name.clone()],
            rows_in_nodes: vec![rows.node],
            sink: Some(feed(builder, Op::Log(Log {}), rows)),
            nodes: builder.take_nodes(),
            ..Step::default()
        })
    }
}

fn feed(builder: &mut Builder, op: Op, rows: &Stream) -> SinkFeed {
    SinkFeed {
        node: builder.add(op, vec![Input::local(rows.node)], Vec::new(), rows.single),
        columns: rows.columns.clone(),
        key: rows.key.clone().filter(|key| !key.columns.is_empty()),
        ..SinkFeed::default()
    }
}
