//! Table steps. How a table is stored depends on what feeds it.

use noetl_core::{Error, Result};
use noetl_pb::{Column, Relation, Step, Stream, Table, decode::Control, table::Feed};
use noetl_plan::Builder;
use noetl_playbook::{self as yaml, ColumnSpec, Load, SourceStep, Storage, TableStep};

use super::{Planner, capture::captured_table, rebuild::is_touched, source::add_watermark};
use crate::relation::{WrittenTable, add_table, positions, visible, written_table};

/// A table's first node and its last.
struct Fed {
    input: u64,
    stored: (Stream, Relation),
}

impl Planner<'_> {
    pub(super) fn table(
        &self,
        step: &yaml::Step,
        table: &TableStep,
        builder: &mut Builder,
    ) -> Result<Step> {
        let declared =
            table.schema.as_ref().map(|schema| schema.iter().map(ColumnSpec::column).collect());
        let upstream = table.upstream.as_ref().and_then(|name| self.inputs.playbook.step(name));
        let mut planned = match &table.upstream {
            None => self.written(step, table, declared.unwrap_or_default(), builder)?,
            Some(name) => {
                let source = upstream.and_then(|upstream| Some((upstream, upstream.source()?)));
                let Fed { input, stored: (stream, relation) } = match source {
                    Some((upstream, source)) => {
                        self.fed_by_source(step, table, upstream, source, declared, builder)?
                    }
                    None => self.fed_by_relation(table, name, declared, builder)?,
                };
                Step {
                    rows_in_nodes: vec![input],
                    rows_out_nodes: vec![stream.node],
                    relation: Some(relation),
                    stream: Some(stream),
                    irreplaceable: table.load == Load::Upsert,
                    ..Step::default()
                }
            }
        };
        let inherited = upstream.and_then(|step| step.source()?.watermark.as_ref());
        let stream = planned.stream.take().unwrap_or_default();
        planned.stream =
            Some(add_watermark(builder, stream, table.watermark.as_ref().or(inherited))?);
        Ok(Step { uncached: table.storage == Storage::S3, ..planned })
    }

    fn written(
        &self,
        step: &yaml::Step,
        table: &TableStep,
        columns: Vec<Column>,
        builder: &mut Builder,
    ) -> Result<Step> {
        if self.inputs.replay_of.is_some() {
            return Err(Error::invalid("SQL writes are not recorded, so they cannot be replayed"));
        }
        let written = WrittenTable {
            name: step.name.clone(),
            key: positions(&columns, &table.primary_key)?,
            columns,
            not_null: Vec::new(),
            defaults: Default::default(),
            append_only: table.append_only,
            rules: None,
        };
        Ok(written_table(builder, written))
    }

    fn fed_by_relation(
        &self,
        table: &TableStep,
        upstream: &str,
        declared: Option<Vec<Column>>,
        builder: &mut Builder,
    ) -> Result<Fed> {
        let input = self.changes_of(self.planned(upstream)?, builder)?;
        let mut rows = match declared {
            Some(columns) => builder.conform(&input, &columns)?,
            None => builder.project(&input, &visible(&input.columns)),
        };
        if !table.primary_key.is_empty() {
            rows = builder.keep_last(&rows, &positions(&rows.columns, &table.primary_key)?, &[]);
        }
        if table.watermark.is_some() {
            // The watermark must wait for every actor's backfill, and only an exchange tells each
            // actor about the others.
            rows.distribution = None;
        }
        Ok(Fed { input: input.node, stored: builder.materialize(&rows, None) })
    }

    fn fed_by_source(
        &self,
        step: &yaml::Step,
        table: &TableStep,
        upstream: &yaml::Step,
        source: &SourceStep,
        declared: Option<Vec<Column>>,
        builder: &mut Builder,
    ) -> Result<Fed> {
        let chunks = self.planned(&upstream.name)?.stream.clone().unwrap_or_default();
        let columns = declared.unwrap_or(chunks.columns);
        let key = positions(&columns, &table.primary_key)?;
        let append_only = table.append_only || source.append_only;

        if source.for_each.is_some() {
            // A parent's rows can be retracted, which may uncover another parent's row of that key.
            let width = columns.len() as u32;
            let input = self.decode(upstream, step, columns, Control::Parent, builder)?;
            let rows = if key.is_empty() {
                input.clone()
            } else {
                builder.keep_last(&input, &key, &[width, width + 1])
            };
            let rows = builder.project(&rows, &visible(&rows.columns));
            return Ok(Fed { input: input.node, stored: builder.materialize(&rows, None) });
        }
        if source.has_changes() {
            let captured = self.inputs.discovered.get(&upstream.name).cloned().unwrap_or_default();
            let input = self.decode(upstream, step, columns.clone(), Control::Cdc, builder)?;
            let stored = captured_table(builder, &input, columns, key, &captured, append_only)?;
            return Ok(Fed { input: input.node, stored });
        }
        if source.is_stream() {
            let (input, stored) =
                self.stream_table(upstream, step, columns, key, append_only, builder)?;
            return Ok(Fed { input, stored });
        }
        let spec = Table {
            mirror: table.load == Load::Mirror,
            allow_empty: table.allow_empty,
            touch: is_touched(self.inputs.playbook, step),
            append_only,
            ..Table::default()
        };
        let (input, stored) = self.read_table(upstream, step, columns, key, spec, builder)?;
        Ok(Fed { input, stored })
    }

    /// A table of a source's reads, and the node that feeds it. With no key, a row is known by its
    /// position, and also by its read where reads add up.
    pub(super) fn read_table(
        &self,
        source: &yaml::Step,
        reader: &yaml::Step,
        columns: Vec<Column>,
        key: Vec<u32>,
        spec: Table,
        builder: &mut Builder,
    ) -> Result<(u64, (Stream, Relation))> {
        let source_node =
            self.planned(&source.name)?.stream.as_ref().map_or(0, |chunks| chunks.node);
        let spec = Table { feed: Feed::Reads.into(), source_node, ..spec };
        let control = match key.is_empty() && !spec.mirror {
            false => Control::Position,
            // A second try may give its rows in another order, and these may not be replaced.
            true if spec.append_only => Control::ReadAndPosition,
            true => Control::FirstTryAndPosition,
        };
        let decoded = self.decode(source, reader, columns.clone(), control, builder)?;
        if !key.is_empty() {
            return Ok((decoded.node, add_table(builder, &decoded, columns, key, spec)));
        }
        let width = decoded.columns.len() as u32;
        let input = builder.project(&decoded, &(0..width).chain([width - 1]).collect::<Vec<_>>());
        let key = (columns.len() as u32..width).collect();
        Ok((decoded.node, add_table(builder, &input, decoded.columns, key, spec)))
    }
}

/// Only a table of a source's own reads can keep the rows that its upstream loses.
pub(super) fn notice(playbook: &yaml::Playbook, step: &yaml::Step) -> Option<String> {
    let yaml::StepKind::Table(table) = &step.kind else { return None };
    let upstream = table.upstream.as_ref()?;
    let follows = (playbook.step(upstream).and_then(yaml::Step::source))
        .is_none_or(|source| source.for_each.is_some() && source.incremental.is_none());
    (follows && table.load == Load::Upsert).then(|| {
        let name = &step.name;
        format!(
            "`load: upsert` does not apply to `{name}`, which loses the rows that `{upstream}` does"
        )
    })
}
