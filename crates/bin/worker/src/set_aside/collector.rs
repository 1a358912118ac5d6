//! Gathers the rows that a target refuses in one attempt at a range.

use std::sync::Arc;

use bytes::Bytes;
use noetl_connect::{Refusals, SinkBatch};
use noetl_core::{Epoch, Error, MB, Result, now_micros};
use noetl_pb::SetAsideRow;
use noetl_stream::set_aside::row_json;

use super::{
    mended::{Codec, LaterChanges},
    stored::Entry,
};

/// A sink's rows are rewritten at each change, so one that would keep more than this fails instead.
const MOST_ROWS: usize = 10_000;
const MOST_MB: usize = 64;

pub(super) struct Collector {
    pub step: String,
    pub key: Option<Vec<u32>>,
    pub codec: Arc<Codec>,
    pub epoch: Epoch,
    /// Under `on_error: fail`.
    pub only_if_undone_by: Option<Arc<LaterChanges>>,
    /// With those that were set aside before.
    pub rows: usize,
    pub bytes: usize,
    pub refused: Vec<Entry>,
    pub delivered_before: bool,
}

impl Refusals for Collector {
    fn refuse(&mut self, batch: &SinkBatch, row: usize, error: Error) -> Result<()> {
        let (one, weight) = (batch.slice(row, 1), batch.weights[row]);
        let encoded = Bytes::copy_from_slice(self.codec.encode(one.rows.columns(), 1)?.get(0));
        if self.only_if_undone_by.as_ref().is_some_and(|later| !later.undo(&encoded, weight)) {
            return Err(error);
        }
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + encoded.len());
        if self.rows > MOST_ROWS || self.bytes > MOST_MB * MB as usize {
            let limit = format!("a sink sets at most {MOST_ROWS} rows or {MOST_MB} MB aside");
            return Err(error.context(limit));
        }
        let schema = one.rows.schema();
        let named = |at: usize| (schema.field(at).name().as_str(), one.rows.column(at));
        let key =
            self.key.as_ref().map(|key| row_json(key.iter().map(|at| named(*at as usize)), 0));
        self.refused.push(Entry {
            shown: SetAsideRow {
                step: self.step.clone(),
                key: key.unwrap_or_default(),
                row: row_json((0..one.rows.num_columns()).map(named), 0),
                message: error.message().to_owned(),
                epoch: self.epoch,
                at_micros: now_micros(),
                copies: 1,
                read: 0,
            },
            id: Bytes::copy_from_slice(self.codec.ids(&one)?.get(0)),
            row: encoded,
            weight,
            mended_epoch: 0,
            accepted: false,
        });
        Ok(())
    }

    fn delivered_before(&mut self) {
        self.delivered_before = true;
    }
}
