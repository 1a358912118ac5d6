//! What is particular to an endless source of messages.

use noetl_connect::{Discovered, StreamConfig};
use noetl_core::Result;
use noetl_pb::{Column, Relation, Stream, Table, decode::Control, table::Feed};
use noetl_plan::Builder;
use noetl_playbook::{self as yaml, OnError, Playbook, SourceStep};

use super::Planner;
use crate::relation::add_table;

pub(super) fn config(
    playbook: &Playbook,
    step: &yaml::Step,
    source: &SourceStep,
    columns: &[Column],
) -> StreamConfig {
    let goes_on = |step: &yaml::Step| step.on_error == OnError::Continue;
    let of_table = || playbook.consumers(&step.name).find_map(|own| own.table()?.watermark.clone());
    StreamConfig {
        columns: Discovered::from(columns.to_vec()).columns,
        watermark: source.watermark.clone().or_else(of_table),
        is_lenient: goes_on(step) || playbook.consumers(&step.name).all(goes_on),
    }
}

impl Planner<'_> {
    /// A table of a stream's messages, and the node that feeds it. With a key it takes them in each
    /// partition's order. With none it only grows.
    pub(super) fn stream_table(
        &self,
        source: &yaml::Step,
        reader: &yaml::Step,
        columns: Vec<Column>,
        key: Vec<u32>,
        append_only: bool,
        builder: &mut Builder,
    ) -> Result<(u64, (Stream, Relation))> {
        let spec = Table { append_only: append_only || key.is_empty(), ..Table::default() };
        if key.is_empty() {
            return self.read_table(source, reader, columns, key, spec, builder);
        }
        let input = self.decode(source, reader, columns.clone(), Control::Operation, builder)?;
        let spec = Table { feed: Feed::Writes.into(), ..spec };
        Ok((input.node, add_table(builder, &input, columns, key, spec)))
    }
}
