//! Appends a batch to a CSV, NDJSON or JSON file exactly once.
//!
//! Before a batch is written, a hidden file beside the target notes which it is and the bytes that
//! it will take. A batch that was torn or is repeated is written over from that same offset, and
//! an older one is skipped.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::FileExt,
};

use arrow::array::RecordBatch;
use flate2::read::MultiGzDecoder;
use noetl_connect::{Mode, SinkBatch, resume};
use noetl_core::{Context, Epoch, Error, Result};
use noetl_format::Format;
use noetl_types::row_text;
use serde::{Deserialize, Serialize};

use super::FileTarget;
use crate::encoding::Encoding;

const MAX_HEADER_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Intent {
    incarnation: String,
    epoch: Epoch,
    start: u64,
    end: u64,
}

pub(super) fn append(target: &FileTarget, epoch: Epoch, batch: &SinkBatch) -> Result<()> {
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(&target.path)?;
    file.lock()?;
    let note = target.companion("noetl-progress");
    let last: Option<Intent> = match fs::read(&note) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        read => Some(resume::decode(&read?).context(note.display())?),
    };
    let mut length = file.metadata()?.len();
    if let Some(last) = last {
        let order = (last.incarnation == target.incarnation).then(|| epoch.cmp(&last.epoch));
        let repeat = order.is_some_and(|order| order.is_eq());
        if order.is_some_and(|order| order.is_lt()) || repeat && length > last.end {
            return Ok(());
        }
        // A later batch of the same sink shows that the last one was whole.
        let torn = order.is_none() && length < last.end && is_torn(&file, length)?;
        if (repeat || torn) && length >= last.start {
            length = last.start;
        }
    }
    let (start, bytes) = continuation(target, &file, length, epoch, batch)?;
    let end = start + bytes.len() as u64;
    let intent = Intent { incarnation: target.incarnation.clone(), epoch, start, end };
    target.put(&note, &resume::encode(&intent)?)?;
    file.write_all_at(&bytes, start)?;
    file.set_len(end)?;
    Ok(file.sync_all()?)
}

/// Refuses a CSV file that has other columns than these rows.
pub(super) fn check_header(target: &FileTarget, rows: RecordBatch) -> Result<()> {
    let has_header = target.path.metadata().is_ok_and(|file| file.len() > 0);
    if target.encoding.format == Format::Csv && has_header {
        let batch = SinkBatch { rows, weights: Vec::new() };
        let labelled = batch.labelled(Mode::Append, 0)?;
        fit_header(&File::open(&target.path)?, target.encoding, labelled, &batch)?;
    }
    Ok(())
}

/// Whether the file stops in the middle of a line.
fn is_torn(file: &File, length: u64) -> Result<bool> {
    Ok(!matches!(tail(file, length, 1)?[..], [] | [b'\n']))
}

fn tail(file: &File, length: u64, most: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length.min(most) as usize];
    file.read_exact_at(&mut bytes, length.saturating_sub(most))?;
    Ok(bytes)
}

/// What to write and where, so that the batch follows the file's first `length` bytes.
fn continuation(
    target: &FileTarget,
    file: &File,
    length: u64,
    epoch: Epoch,
    batch: &SinkBatch,
) -> Result<(u64, Vec<u8>)> {
    let encoding = target.encoding;
    let mut rows = batch.labelled(Mode::Append, epoch)?;
    if length == 0 {
        return Ok((0, encoding.start(&rows.schema())?.finish_with(&rows)?));
    }
    if encoding.format == Format::Json {
        let tail = tail(file, length, 4096)?;
        let items = tail.trim_ascii_end();
        let items = items.strip_suffix(b"]").unwrap_or(items).trim_ascii_end();
        let mut bytes = encoding.start(&rows.schema())?.finish_with(&rows)?;
        let mut first = [0];
        file.read_exact_at(&mut first, 0)?;
        bytes[0] = match (first, items.last()) {
            ([b'['], Some(b'[')) => b' ',
            ([b'['], Some(b'}')) => b',',
            _ => return Err(Error::failed("it exists, and is not a JSON list of objects")),
        };
        return Ok((length - (tail.len() - items.len()) as u64, bytes));
    }
    if encoding.format == Format::Csv {
        rows = fit_header(file, encoding, rows, batch)?;
    }
    let mut bytes = encoding.continuing(&rows.schema())?.finish_with(&rows)?;
    if !encoding.zipped && is_torn(file, length)? {
        bytes.insert(0, b'\n');
    }
    Ok((length, bytes))
}

/// The rows with `_op` and `_epoch` or without, as the file's header has them.
fn fit_header(
    file: &File,
    encoding: Encoding,
    labelled: RecordBatch,
    batch: &SinkBatch,
) -> Result<RecordBatch> {
    let reader: Box<dyn Read> =
        if encoding.zipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut reader = BufReader::new(reader.take(MAX_HEADER_BYTES));
    let mut found = Vec::new();
    // A quoted name may hold a line break.
    while reader.read_until(b'\n', &mut found)? > 0
        && found.iter().filter(|byte| **byte == b'"').count() % 2 == 1
    {}
    let header =
        |rows: &RecordBatch| Encoding { zipped: false, ..encoding }.start(&rows.schema())?.finish();
    let wanted = header(&labelled)?;
    if found.trim_ascii_end() == wanted.trim_ascii_end() {
        return Ok(labelled);
    }
    if found.trim_ascii_end() != header(&batch.rows)?.trim_ascii_end() {
        let wanted = String::from_utf8_lossy(wanted.trim_ascii_end());
        return Err(Error::failed(format!(
            "it exists, and its header is not `{wanted}`; give the sink another `path`"
        )));
    }
    match batch.weights.iter().position(|weight| *weight < 0) {
        Some(row) => Err(Error::failed(format!(
            "it has no `_op` column, so it cannot take the retraction of {}",
            row_text(batch.rows.columns(), row)
        ))),
        None => Ok(batch.rows.clone()),
    }
}
