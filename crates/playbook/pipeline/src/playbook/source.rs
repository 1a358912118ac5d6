//! Source steps, and the parsers that their readers put behind them.

use noetl_connect::{Replay, SourceConfig, Spooling, chunk_columns};
use noetl_core::{Error, Result};
use noetl_pb::{
    Column, Decode, FetchInputs, ForEach, Input, Log, Node, Read, Recording, Route, SinkFeed, Step,
    Stream, TimeBound, Watermark, decode::Control, node::Op,
};
use noetl_plan::{Builder, route};
use noetl_playbook::{self as yaml, OnError, SourceStep};
use noetl_types::Type;

use super::{
    Planner, columns, fingerprint::is_same_tool, needs_discovery, rebuild::config_of, stream,
};
use crate::relation::{position, positions, visible};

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
        let kept = self.kept(&step.name);
        let shares_inputs = may_share_inputs(playbook, step, source)
            && kept.is_none_or(|kept| fetcher_of(kept).is_some());
        let config = SourceConfig {
            shares_inputs,
            columns: match source.tool.capabilities().has_many_inputs {
                true => columns::sought(playbook, step, &columns, parent_columns),
                false => Vec::new(),
            },
            spooling: spooling(playbook, step, source),
            name: step.name.clone(),
            step: source.stored(),
            base_dir: self.inputs.run.base_dir.clone(),
            workload: playbook.workload.clone(),
            execution: self.inputs.run.execution,
            follow: self.inputs.run.follow,
            cursor_type: cursor.transpose()?.map(|index| columns[index as usize].r#type.clone()),
            discovered: discovered.cloned(),
            freshness: playbook.freshness,
            stream: source.is_stream().then(|| stream::config(playbook, step, source, &columns)),
        };
        let source_json = serde_json::to_string(&config).map_err(Error::internal)?;

        let mut planned = match kept {
            _ if source.has_changes() => {
                self.recording(step, source)?;
                self.capture(step, source, source_json, builder)?
            }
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
                        let op = Op::Read(Read {
                            source_json: source_json.clone(),
                            replay,
                            retired: false,
                        });
                        let single = !source.is_stream() || source.tool.capabilities().pushed;
                        let node = builder.add(op, Vec::new(), chunk_columns(None), single);
                        if shares_inputs {
                            let op =
                                Op::FetchInputs(FetchInputs { source_json, source_node: node });
                            builder.add(
                                op,
                                vec![Input::new(node, Route::Spread)],
                                chunk_columns(None),
                                false,
                            );
                        }
                        // Retention may have dropped the messages that its readers are made of.
                        Step { irreplaceable: source.is_stream(), ..reading(node, single) }
                    }
                }
            }
        };
        let stream = planned.stream.get_or_insert_default();
        stream.columns = columns.clone();
        if source.drain && self.inputs.replay_of.is_none() {
            let rows = self.decode_chunks(
                step,
                stream,
                columns.clone(),
                decode_spec(Control::None, true),
                builder,
            )?;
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
        let table = reader.table();
        let mut spec = decode_spec(control, table.is_none_or(|table| table.schema.is_none()));
        if let Some(table) = table.filter(|_| control == Control::Operation) {
            let key = positions(&columns, &table.primary_key)?;
            spec.key = key.into_iter().map(|at| columns[at as usize].name.clone()).collect();
        }
        // A bad row is the source's, and either step may ask to get past it.
        let lenient = [source, reader].iter().any(|step| step.on_error == OnError::Continue);
        builder.set_step(&source.name, lenient);
        let stream = self.decode_chunks(source, &chunks, columns, spec, builder);
        builder.set_step(&reader.name, reader.on_error == OnError::Continue);
        stream
    }

    fn decode_chunks(
        &self,
        step: &yaml::Step,
        chunks: &Stream,
        mut columns: Vec<Column>,
        spec: Decode,
        builder: &mut Builder,
    ) -> Result<Stream> {
        let source = step.source().ok_or_else(|| Error::internal("only a source has chunks"))?;
        let control = spec.control();
        columns.extend(control_columns(control));
        let decode = Decode {
            source_json: serde_json::to_string(&source.tool).map_err(Error::internal)?,
            source_node: chunks.node,
            inferred: spec.inferred && source.schema.is_none(),
            has_own_copy: control == Control::Cdc,
            trims_padding: true,
            ..spec
        };
        // Changes to keys must stay in order, and a `for_each`'s retractions on the actor that had the
        // rows. A drain is too small to gain from it.
        let spreads = source.for_each.is_none()
            && !matches!(control, Control::Cdc | Control::Operation)
            && !source.drain;
        let fetcher = self.planned(&step.name).ok().and_then(fetcher_of);
        let input = Input::new(
            fetcher.unwrap_or(chunks.node),
            if spreads { Route::Spread } else { Route::Local },
        );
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

/// Whether every worker may read some of the source's files, which loses the order of their rows.
fn may_share_inputs(playbook: &yaml::Playbook, step: &yaml::Step, source: &SourceStep) -> bool {
    let goes_by_arrival = |table: &yaml::Step| {
        let own = table.table().filter(|own| {
            own.watermark.is_some()
                || (own.append_only || source.append_only) && !own.primary_key.is_empty()
        });
        own.is_some() && playbook.sources_of(&table.name).iter().any(|own| own.name == step.name)
    };
    source.tool.capabilities().has_many_inputs
        && source.for_each.is_none()
        && source.incremental.is_none()
        && !source.drain
        && source.watermark.is_none()
        && !playbook.steps.iter().any(goes_by_arrival)
}

fn spooling(playbook: &yaml::Playbook, step: &yaml::Step, source: &SourceStep) -> Option<Spooling> {
    if source.incremental.is_none() || source.for_each.is_some() || source.drain {
        return None;
    }
    let tables = playbook.consumers(&step.name).map(yaml::Step::table);
    let keyless = tables.filter(|table| table.is_none_or(|table| table.primary_key.is_empty()));
    let only_appends = keyless
        .map(|table| source.append_only || table.is_some_and(|own| own.append_only))
        .max()?;
    Some(if only_appends { Spooling::InOneEpoch } else { Spooling::Whole })
}

/// The FetchInputs that follows a source's Read, if one does.
fn fetcher_of(source: &Step) -> Option<u64> {
    let read = source.stream.as_ref()?.node;
    let follows =
        |node: &&Node| matches!(&node.op, Some(Op::FetchInputs(own)) if own.source_node == read);
    source.nodes.iter().find(follows).map(|node| node.id)
}

fn decode_spec(control: Control, inferred: bool) -> Decode {
    Decode { control: control.into(), inferred, ..Decode::default() }
}

fn reading(node: u64, single: bool) -> Step {
    Step { stream: Some(Stream { node, single, ..Stream::default() }), ..Step::default() }
}

/// A kept source with this execution's settings. The last one's `pop` log goes, and so does any copy
/// that it read for an edit.
fn reconfigured(kept: &Step, json: String) -> Step {
    let mut step = Step { sink: None, ..kept.clone() };
    let own = kept.stream.as_ref().map(|stream| stream.node);
    step.nodes.retain(|node| match &node.op {
        Some(Op::Decode(_) | Op::Log(_)) => false,
        Some(Op::Read(_)) => Some(node.id) == own,
        Some(Op::FetchInputs(fetch)) => Some(fetch.source_node) == own,
        _ => true,
    });
    for node in &mut step.nodes {
        if let Some(
            Op::Read(Read { source_json, .. })
            | Op::ForEach(ForEach { source_json, .. })
            | Op::FetchInputs(FetchInputs { source_json, .. }),
        ) = &mut node.op
        {
            source_json.clone_from(&json);
        }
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
        Control::Operation => vec![Column::hidden("_op", Type::Int2)],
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
