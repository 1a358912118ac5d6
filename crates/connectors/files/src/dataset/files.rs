//! Encodes one folder's rows as files of about a given size.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Seek, Write},
    ops::Range,
    path::PathBuf,
    sync::Arc,
};

use arrow::array::RecordBatch;
use noetl_core::Result;
use tokio::task::spawn_blocking;

use crate::{encoding::Encoding, spool::Spool};

/// A file's size is checked after this many rows.
const SLICE_ROWS: usize = 512;
/// What is left goes into a full file too, unless it is over this fraction of what that has.
const REMAINDER_FRACTION: u64 = 4;

/// A temporary file, to be read from its start.
pub(super) struct Encoded {
    pub file: File,
    pub bytes: u64,
}

/// The state is absent while a thread has it.
pub(super) struct Files(Option<State>);

struct State {
    spool: Arc<Spool>,
    extents: VecDeque<Range<u64>>,
    /// The rest of the batch that was read last, each part with its share of the spool's bytes.
    slices: VecDeque<(RecordBatch, u64)>,
    bytes_left: u64,
    encoding: Encoding,
    file_bytes: u64,
    directory: PathBuf,
}

impl Files {
    pub(super) fn new(
        spool: Arc<Spool>,
        folder: &str,
        encoding: Encoding,
        file_bytes: u64,
        directory: PathBuf,
    ) -> Self {
        let extents: VecDeque<_> = spool.folders[folder].clone().into();
        let bytes_left = extents.iter().map(|extent| extent.end - extent.start).sum();
        Self(Some(State {
            spool,
            extents,
            slices: VecDeque::new(),
            bytes_left,
            encoding,
            file_bytes,
            directory,
        }))
    }

    pub(super) async fn next(&mut self) -> Result<Option<Encoded>> {
        let Some(mut state) = self.0.take() else { return Ok(None) };
        let (file, state) = spawn_blocking(move || (state.next_file(), state)).await?;
        self.0 = Some(state);
        file
    }
}

impl State {
    fn next_slice(&mut self) -> Result<Option<RecordBatch>> {
        if self.slices.is_empty()
            && let Some(extent) = self.extents.pop_front()
        {
            let batch = self.spool.read(&extent)?;
            let rows = batch.num_rows();
            for first in (0..rows).step_by(SLICE_ROWS) {
                let count = SLICE_ROWS.min(rows - first);
                let bytes = (extent.end - extent.start) * count as u64 / rows as u64;
                self.slices.push_back((batch.slice(first, count), bytes));
            }
        }
        let next = self.slices.pop_front();
        self.bytes_left -= next.as_ref().map_or(0, |slice| slice.1);
        Ok(next.map(|slice| slice.0))
    }

    fn next_file(&mut self) -> Result<Option<Encoded>> {
        let before = self.bytes_left;
        let Some(first) = self.next_slice()? else { return Ok(None) };
        let mut encoder = self.encoding.start(&first.schema(), &self.spool.survey)?;
        let (mut file, mut bytes, mut next) =
            (tempfile::tempfile_in(&self.directory)?, 0, Some(first));
        while let Some(rows) = next {
            let part = encoder.write(&rows)?;
            file.write_all(&part)?;
            bytes += part.len() as u64;
            let is_full = bytes + encoder.held_bytes() as u64 >= self.file_bytes
                && self.bytes_left > (before - self.bytes_left) / REMAINDER_FRACTION;
            next = if is_full { None } else { self.next_slice()? };
        }
        file.write_all(&encoder.finish()?)?;
        let bytes = file.stream_position()?;
        file.rewind()?;
        Ok(Some(Encoded { file, bytes }))
    }
}
