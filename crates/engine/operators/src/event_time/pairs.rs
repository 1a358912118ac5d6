//! The output of a temporal join: each left row beside a right one, or beside NULLs.

use arrow::array::new_null_array;
use noetl_codec::RowCodec;
use noetl_core::Result;
use noetl_stream::{BATCH_ROWS, Change, OperatorContext, Output};
use noetl_types::Type;

use crate::{input_types, state::OutputBuffer};

pub(super) struct Pairs {
    codec: RowCodec,
    right_types: Vec<Type>,
    /// For an outer join: a right row of NULLs.
    padding: Option<Vec<u8>>,
    buffer: OutputBuffer,
}

impl Pairs {
    pub(super) fn new(context: &OperatorContext, is_outer: bool) -> Result<Self> {
        let (right_types, mut padding) = (input_types(context, 1)?, Vec::new());
        let nulls: Vec<_> = right_types.iter().map(|own| new_null_array(&own.arrow(), 1)).collect();
        RowCodec::new(&right_types).encoder(&nulls)?.write(0, &mut padding);
        Ok(Self {
            codec: RowCodec::new(&[input_types(context, 0)?, right_types.clone()].concat()),
            right_types,
            padding: is_outer.then_some(padding),
            buffer: OutputBuffer::default(),
        })
    }

    pub(super) async fn push(
        &mut self,
        left: &[u8],
        right: Option<&[u8]>,
        weight: i64,
        out: &mut dyn Output,
    ) -> Result<()> {
        if let Some(right) = right.or(self.padding.as_deref()) {
            self.buffer.push(&[left, right].concat(), None, weight);
        }
        if self.buffer.len() >= BATCH_ROWS { self.flush(out).await } else { Ok(()) }
    }

    pub(super) async fn flush(&mut self, out: &mut dyn Output) -> Result<()> {
        self.buffer.flush(&|rows| self.codec.decode(rows), out).await
    }

    /// For left rows that can never match.
    pub(super) async fn emit_unmatched(
        &self,
        mut left: Change,
        out: &mut dyn Output,
    ) -> Result<()> {
        if self.padding.is_none() {
            return Ok(());
        }
        left.columns
            .extend(self.right_types.iter().map(|own| new_null_array(&own.arrow(), left.rows)));
        out.emit(left).await
    }
}
