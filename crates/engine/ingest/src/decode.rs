//! Parses chunks into rows, and remembers whether the current read had any, or any bad ones.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, Int64Array, UInt32Array, make_comparator},
    compute::{SortOptions, take},
};
use async_trait::async_trait;
use noetl_codec::Rows;
use noetl_connect::{DecodeOptions, Decoded, Decoder, Sampled, ToolSpec};
use noetl_core::{Context, Error, Result};
use noetl_pb::{Barrier, Column, decode::Control};
use noetl_state::WriteBatch;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};
use noetl_types::{Type, cast, row_text};
use prost::Message;

use crate::{
    Ingest,
    capture::is_unfinished_mark,
    chunks::{self, FIRST_TRY, PARENT},
    rejects::Rejects,
};

/// Kept under the actor's first vnode. Whoever owns that vnode later takes it over.
#[derive(Clone, Copy, PartialEq, Message)]
struct Seen {
    #[prost(uint64, tag = "1")]
    read: u64,
    #[prost(bool, tag = "2")]
    any_rows: bool,
    #[prost(bool, tag = "3")]
    faulty: bool,
}

/// A column that comes from the parent row, and that the read may repeat.
struct Inherited {
    output: usize,
    input: usize,
    column_type: Type,
}

pub(crate) struct Decode {
    context: OperatorContext,
    decoder: Box<dyn Decoder>,
    source_node: u64,
    control: Control,
    inherited: Vec<Inherited>,
    rejects: Rejects,
    seen: Seen,
    saved: Option<Seen>,
    /// A capture has said in this epoch that its first copy of the table is not whole.
    is_unfinished: bool,
}

impl Decode {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        spec: &noetl_pb::Decode,
    ) -> Result<Self> {
        let wanted: Vec<Column> =
            context.node.columns.iter().filter(|c| !c.hidden).cloned().collect();
        let mut inherited = Vec::new();
        for (output, column) in wanted.iter().enumerate() {
            let is_it = |parent: &Column| !parent.hidden && parent.name == column.name;
            if let Some(input) = context.inputs[0].iter().position(is_it) {
                inherited.push(Inherited { output, input, column_type: column.r#type.parse()? });
            }
        }
        let optional = inherited.iter().map(|column| wanted[column.output].name.clone()).collect();
        let config = ingest.source_config(context.node.id, spec.source_node)?;
        let sampled = config.as_ref().filter(|_| spec.inferred).and_then(|config| {
            let names = config.discovered.as_ref()?.columns.iter().map(|column| &*column.name);
            Some(Sampled::new(&config.name, names))
        });
        let options = DecodeOptions {
            sampled,
            inferred: spec.inferred,
            optional,
            trims_padding: spec.trims_padding,
            key: spec.key.clone(),
        };
        let tool = ingest.host.connectors.sources.tool(&ToolSpec::parse(&spec.source_json)?)?;
        Ok(Self {
            context: context.clone(),
            decoder: tool.decoder(&wanted, options)?,
            source_node: spec.source_node,
            control: spec.control(),
            inherited,
            rejects: Rejects::new(ingest, context, spec, &*tool)?,
            seen: Seen::default(),
            saved: None,
            is_unfinished: false,
        })
    }

    /// The rows of one chunk, with their control columns.
    async fn rows_of(&mut self, input: &Change, chunk: usize) -> Result<Change> {
        let weight = input.weight(chunk);
        let parent = input.columns.get(PARENT).and_then(|column| column.as_binary_opt::<i32>());
        let parent = parent.map_or(&[][..], |parents| parents.value(chunk));
        let records = chunks::from_arrays(&input.columns, chunk);
        let mut decoded = self.decoder.decode(&records)?;
        self.seen.faulty |= weight > 0 && !decoded.rejected.is_empty();
        self.rejects.take(&records, &mut decoded, weight, parent).await?;
        let Decoded { mut columns, rows, positions, .. } = decoded;
        self.seen.any_rows |= rows > 0;

        let repeated = |column: usize| {
            take(&input.columns[column], &UInt32Array::from_value(chunk as u32, rows), None)
        };
        let mut clashes = Vec::new();
        for Inherited { output, input, column_type } in &self.inherited {
            let name = &self.context.node.columns[*output].name;
            let parent = cast(&repeated(*input)?, column_type)
                .with_context(|| format!("column `{name}`"))?;
            let read = std::mem::replace(&mut columns[*output], parent);
            clashes.extend(clashes_with_parent(name, &read, &columns[*output])?);
        }
        match self.control {
            Control::None | Control::Cdc | Control::Operation => {}
            Control::Position => columns.push(Arc::new(positions)),
            Control::ReadAndPosition => {
                columns.push(Arc::new(Int64Array::from_value(self.seen.read as i64, rows)));
                columns.push(Arc::new(positions));
            }
            Control::FirstTryAndPosition => {
                columns.extend([repeated(FIRST_TRY)?, Arc::new(positions)]);
            }
            Control::Parent => columns.extend([repeated(PARENT)?, Arc::new(positions)]),
        }
        let change = match weight {
            1 => Change::inserts(columns, rows),
            _ => Change::weighted(columns, vec![weight; rows]),
        };
        if clashes.is_empty() {
            return Ok(change);
        }
        let mut keep = vec![true; rows];
        for (row, error) in clashes {
            if std::mem::take(&mut keep[row]) {
                self.rejects.reject(error, &row_text(&change.columns, row), weight, parent)?;
                self.seen.faulty |= weight > 0;
            }
        }
        change.filter(&keep.into())
    }

    async fn load(&mut self) -> Result<Seen> {
        let mut keys = Rows::default();
        self.context.vnodes.iter().for_each(|vnode| keys.push(&vnode.to_be_bytes()));
        let mut latest = Seen::default();
        for stored in self.context.table(0).get_many(&keys).await?.into_iter().flatten() {
            let seen: Seen = chunks::stored(stored)?;
            if seen.read > latest.read {
                latest = seen;
            } else if seen.read == latest.read {
                latest.any_rows |= seen.any_rows;
                latest.faulty |= seen.faulty;
            }
        }
        Ok(latest)
    }
}

fn clashes_with_parent(
    name: &str,
    read: &ArrayRef,
    parent: &ArrayRef,
) -> Result<Vec<(usize, Error)>> {
    let order = make_comparator(read, parent, SortOptions::default())?;
    let clash = |row| {
        let [read, parent] =
            [read, parent].map(|column| row_text(std::slice::from_ref(column), row));
        let message =
            format!("column `{name}` is {read} in a row that was read, but {parent} in its parent");
        (row, Error::failed(message))
    };
    Ok((0..read.len())
        .filter(|row| read.is_valid(*row) && order(*row, *row).is_ne())
        .map(clash)
        .collect())
}

#[async_trait]
impl Operator for Decode {
    async fn change(&mut self, _input: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        // A capture sends each table's chunks to all, one at a time.
        if self.control == Control::Cdc {
            let chunk = chunks::from_arrays(&change.columns, 0);
            let is_own = chunk.position as u64 == self.context.node.id;
            self.is_unfinished |= is_own && is_unfinished_mark(&chunk);
            if !is_own || is_unfinished_mark(&chunk) {
                return Ok(());
            }
        }
        let mut parts = Vec::new();
        let mut rows = 0;
        for chunk in 0..change.rows {
            let part = self.rows_of(&change, chunk).await?;
            rows += part.rows;
            parts.push(part);
            if rows >= BATCH_ROWS || chunk + 1 == change.rows {
                let joined = Change::concat(std::mem::take(&mut parts))?;
                let step = rows.div_ceil(rows.div_ceil(BATCH_ROWS).max(1)).max(1);
                for offset in (0..rows).step_by(step) {
                    out.emit(joined.slice(offset, step.min(rows - offset))).await?;
                }
                rows = 0;
            }
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        if self.saved.is_none() {
            self.seen = self.load().await?;
            self.saved = Some(self.seen);
        }
        let read = frontier.read_of(self.source_node, barrier);
        if let Some(read) = read.filter(|read| *read != self.seen.read) {
            self.seen = Seen { read, ..Seen::default() };
        }
        if let Some(vnode) = self.context.vnodes.first().filter(|_| self.saved != Some(self.seen)) {
            let mut batch = WriteBatch::default();
            batch.put(&vnode.to_be_bytes(), &self.seen.encode_to_vec());
            self.context.table(0).write(barrier.epoch, batch);
            self.saved = Some(self.seen);
        }
        self.rejects.barrier(read, frontier.complete);
        if self.control == Control::Cdc {
            frontier.complete = !std::mem::take(&mut self.is_unfinished);
        }
        if self.control == Control::None {
            frontier.continued_read = 0;
        }
        frontier.any_rows = self.seen.any_rows;
        frontier.faulty = self.seen.faulty;
        Ok(())
    }
}
