//! Source steps, and the parsers that their readers put behind them.

use noetl_connect::{Replay, SourceConfig, chunk_columns};
use noetl_core::{Error, Result};
use noetl_plan::{Builder, route};
use noetl_playbook::{self as yaml, OnError, SourceStep};
use noetl_proto::{
    Column, Decode, ForEach, Input, Log, Node, Read, Recording, Route, SinkFeed, Step, Stream,
    TimeBound, Watermark, decode::Control, node::Op,
};
use noetl_types::Type;

use super::{Planner, columns, fingerprint::is_same_tool, needs_discovery, rebuild::config_of};
use crate::relation::{position, visible};

impl Planner<'_> {
    /// `None` if its columns are not known yet.
    pub(super) fn source(
        &self,
        step: &yaml::Step,
        source: &SourceStep,
        builder: &mut Builder,
    ) -> Result<Option<Step>> {
        let playbook = self.inputs.playbook;
        let discovered = self.inputs.discovered.get(&step.name);
        if discovered.is_none() && needs_discovery(playbook, step) {
            return Ok(None);
        }
        let parent = source.for_each.as_ref().map(|name| self.planned(name)).transpose()?;
        let parent_columns =
            parent.and_then(|parent| parent.stream.as_ref()).map_or(&[][..], |s| &s.columns);
        let columns = columns::of_source(playbook, step, source, discovered, parent_columns);
        let cursor = source.incremental.as_ref().map(|spec| position(&columns, &spec.column));
        let config = SourceConfig {
            name: step.name.clone(),
            step: source.stored(),
            base_dir: self.inputs.run.base_dir.clone(),
            workload: playbook.workload.clone(),
            execution: self.inputs.run.execution,
            follow: self.inputs.run.follow,
            cursor_type: cursor.transpose()?.map(|index| columns[index as usize].r#type.clone()),
            discovered: discovered.cloned(),
        };
        let source_json = serde_json::to_string(&config).map_err(Error::internal)?;

        let mut planned = match self.kept(&step.name) {
            Some(kept) => reconfigured(kept, source_json),
            None => {
                let replay = self.recording(step, source)?;
                match parent {
                    Some(parent) => self.for_each(
                        step,
                        source,
                        parent,
                        ForEach { source_json, replay, ..ForEach::default() },
                        builder,
                    )?,
                    None => {
                        let op = Op::Read(Read { source_json, replay });
                        reading(builder.add(op, Vec::new(), chunk_columns(None), true), true)
                    }
                }
            }
        };
        let stream = planned.stream.get_or_insert_default();
        stream.columns = columns.clone();
        if source.drain && self.inputs.replay_of.is_none() {
            let rows =
                self.decode_chunks(step, stream, columns.clone(), Control::None, true, builder)?;
            let log = builder.add(Op::Log(Log {}), vec![Input::local(rows.node)], Vec::new(), true);
            planned.sink = Some(SinkFeed { node: log, columns, ..SinkFeed::default() });
        }
        Ok(Some(planned))
    }

    fn for_each(
        &self,
        step: &yaml::Step,
        source: &SourceStep,
        parent: &Step,
        spec: ForEach,
        builder: &mut Builder,
    ) -> Result<Step> {
        let mut parents = self.changes_of(parent, builder)?;
        let mut key = parents.key.clone().unwrap_or_default().columns;
        let is_hidden = |column: &u32| parents.columns[*column as usize].hidden;
        if source.incremental.is_some() && key.iter().any(is_hidden) {
            // A cursor belongs to a row's values, and must not pass to the next row in its position.
            parents = builder.project(&parents, &visible(&parents.columns));
            key.clear();
        }
        if key.is_empty() {
            key = (0..parents.columns.len() as u32).collect();
        }
        let sees_repeats = |node: &Node| matches!(&node.op, Some(Op::Table(table)) if table.touch);
        let single = has_one_reader(source);
        let input = route(&parents, if single { &[] } else { &key });
        let sources = self.inputs.playbook.sources_of(&step.name);
        let drained = sources.iter().any(|step| step.source().is_some_and(|source| source.drain));
        let op = Op::ForEach(ForEach {
            key,
            draining: drained && self.inputs.replay_of.is_none(),
            retries_failed: !parent.nodes.iter().any(sees_repeats),
            ..spec
        });
        let node = builder.add(op, vec![input], chunk_columns(Some(&parents.columns)), single);
        let irreplaceable = source.incremental.is_some();
        Ok(Step { rows_in_nodes: vec![parents.node], irreplaceable, ..reading(node, single) })
    }

    fn recording(&self, step: &yaml::Step, source: &SourceStep) -> Result<Option<Recording>> {
        let Some(live) = self.inputs.replay_of else { return Ok(None) };
        match source.tool.capabilities().replay {
            Replay::Recorded => {}
            Replay::Reread => return Ok(None),
            Replay::Unsupported => {
                let what = if source.has_changes() { "captured changes" } else { "its reads" };
                let message = format!("{what} are not recorded, so they cannot be replayed");
                return Err(Error::invalid(message));
            }
        }
        let recorded = live
            .step(&step.name)
            .and_then(|step| Some((step.stream.as_ref()?.node, config_of(step)?)));
        match recorded.filter(|(_, config)| is_same_tool(&config.step.tool, source)) {
            Some((node, config)) => {
                Ok(Some(Recording { pipeline: live.id, node, execution: config.execution }))
            }
            None => {
                Err(Error::invalid("it is new or edited, so there are no recorded reads to replay"))
            }
        }
    }

    /// Parses a source's chunks into `columns`, for one reader.
    pub(super) fn decode(
        &self,
        source: &yaml::Step,
        reader: &yaml::Step,
        columns: Vec<Column>,
        control: Control,
        builder: &mut Builder,
    ) -> Result<Stream> {
        let chunks = self.planned(&source.name)?.stream.clone().unwrap_or_default();
        let declared =
            matches!(&reader.kind, yaml::StepKind::Table(table) if table.schema.is_some());
        // A bad row is the source's, and either step may ask to get past it.
        let lenient = [source, reader].iter().any(|step| step.on_error == OnError::Continue);
        builder.set_step(&source.name, lenient);
        let stream = self.decode_chunks(source, &chunks, columns, control, !declared, builder);
        builder.set_step(&reader.name, reader.on_error == OnError::Continue);
        stream
    }

    fn decode_chunks(
        &self,
        step: &yaml::Step,
        chunks: &Stream,
        mut columns: Vec<Column>,
        control: Control,
        inferred: bool,
        builder: &mut Builder,
    ) -> Result<Stream> {
        let source = step.source().ok_or_else(|| Error::internal("only a source has chunks"))?;
        columns.extend(control_columns(control));
        let decode = Decode {
            source_json: serde_json::to_string(&source.tool).map_err(Error::internal)?,
            source_node: chunks.node,
            control: control.into(),
            inferred: inferred && source.schema.is_none(),
        };
        // Changes must stay in order, and a `for_each`'s retractions on the actor that had the
        // rows. A drain is too small to gain from it.
        let spreads = source.for_each.is_none() && !source.has_changes() && !source.drain;
        let input = Input::new(chunks.node, if spreads { Route::Spread } else { Route::Local });
        let single = chunks.single && !spreads;
        let node = builder.add(Op::Decode(decode), vec![input], columns.clone(), single);
        Ok(Stream {
            node,
            columns,
            single,
            append_only: source.for_each.is_none(),
            ..Stream::default()
        })
    }
}

/// Whether one actor makes all the reads of a `for_each`, to keep to a rate or to one at a time.
pub(super) fn has_one_reader(source: &SourceStep) -> bool {
    source.tool.capabilities().rate_limited || source.concurrency == 1
}

fn reading(node: u64, single: bool) -> Step {
    Step { stream: Some(Stream { node, single, ..Stream::default() }), ..Step::default() }
}

/// A kept source with this execution's settings. The last one's `pop` log goes, and so does any copy
/// that it read for an edit.
fn reconfigured(kept: &Step, json: String) -> Step {
    let mut step = Step { sink: None, ..kept.clone() };
    let own = kept.stream.as_ref().map(|stream| stream.node);
    step.nodes.retain(|node| match node.op {
        Some(Op::Decode(_) | Op::Log(_)) => false,
        Some(Op::Read(_)) => Some(node.id) == own,
        _ => true,
    });
    if let Some(Node {
        op: Some(Op::Read(Read { source_json, .. }) | Op::ForEach(ForEach { source_json, .. })),
        ..
    }) = step.nodes.last_mut()
    {
        *source_json = json;
    }
    step
}

fn control_columns(control: Control) -> Vec<Column> {
    let position = Column::hidden("_pos", Type::Int8);
    match control {
        Control::None => Vec::new(),
        Control::Position => vec![position],
        Control::ReadAndPosition | Control::FirstTryAndPosition => {
            vec![Column::hidden("_read", Type::Int8), position]
        }
        Control::Cdc => {
            vec![Column::hidden("_unchanged", Type::Bytea), Column::hidden("_op", Type::Int2)]
        }
        Control::Parent => vec![Column::hidden("_parent", Type::Bytea), position],
    }
}

pub(super) fn add_watermark(
    builder: &mut Builder,
    stream: Stream,
    spec: Option<&yaml::Watermark>,
) -> Result<Stream> {
    let Some(spec) = spec else { return Ok(stream) };
    let column = position(&stream.columns, &spec.column)?;
    let type_name = &stream.columns[column as usize].r#type;
    if !matches!(type_name.parse()?, Type::Timestamp | Type::TimestampTz) {
        let name = &spec.column;
        return Err(Error::invalid(format!(
            "`watermark` needs a timestamp, and `{name}` is {type_name}"
        )));
    }
    let delay_micros = i64::try_from(spec.delay.as_micros()).unwrap_or(i64::MAX);
    let op = Op::Watermark(Watermark { column, delay_micros });
    let node =
        builder.add(op, vec![Input::local(stream.node)], stream.columns.clone(), stream.single);
    let bounds = vec![TimeBound { column, watermark_nodes: vec![node], lag_micros: 0 }];
    Ok(Stream { node, bounds, ..stream })
}
