//! Appends a batch to a CSV, NDJSON or JSON file exactly once.
//!
//! Before a batch is written, a hidden file beside the target notes which it is and the bytes that
//! it will take. A batch that was torn or is repeated is written over from that same offset, and
//! an older one is skipped.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
};

use arrow::{
    array::RecordBatch,
    datatypes::{Schema, SchemaRef},
};
use flate2::read::MultiGzDecoder;
use noetl_connect::{Mode, SinkBatch, resume};
use noetl_core::{Context, Epoch, Error, Result};
use noetl_format::{Format, Survey};
use noetl_types::row_text;
use serde::{Deserialize, Serialize};

use super::FileTarget;
use crate::encoding::{Encoder, Encoding};

const NOTE: &str = "noetl-progress";
const MAX_HEADER_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Intent {
    incarnation: String,
    epoch: Epoch,
    start: u64,
    end: u64,
}

/// The target, locked, and how much of it stays ahead of a batch.
struct Place {
    file: File,
    length: u64,
    /// The file has this batch or a later one, and more after it.
    is_done: bool,
}

impl Place {
    fn of(target: &FileTarget, epoch: Epoch) -> Result<Self> {
        let mut options = OpenOptions::new();
        let file =
            options.read(true).write(true).create(true).truncate(false).open(&target.path)?;
        file.lock()?;
        let note = target.companion(NOTE);
        let last: Option<Intent> = match fs::read(&note) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            read => Some(resume::decode(&read?).context(note.display())?),
        };
        let (mut length, mut is_done) = (file.metadata()?.len(), false);
        if let Some(last) = last {
            let order = (last.incarnation == target.incarnation).then(|| epoch.cmp(&last.epoch));
            let repeat = order.is_some_and(|order| order.is_eq());
            is_done = order.is_some_and(|order| order.is_lt()) || repeat && length > last.end;
            // A later batch of the same sink shows that the last one was whole.
            let torn = order.is_none() && length < last.end && is_torn(&file, length)?;
            if (repeat || torn) && length >= last.start {
                length = last.start;
            }
        }
        Ok(Self { file, length, is_done })
    }

    /// Where a batch starts, and any byte that joins it to what is there.
    fn joint(&self, encoding: Encoding) -> Result<(u64, Option<u8>)> {
        let Self { file, length, .. } = self;
        if *length == 0 || encoding.format != Format::Json {
            return Ok((*length, (!encoding.zipped && is_torn(file, *length)?).then_some(b'\n')));
        }
        let tail = tail(file, *length, 4096)?;
        let items = tail.trim_ascii_end();
        let items = items.strip_suffix(b"]").unwrap_or(items).trim_ascii_end();
        let mut first = [0];
        file.read_exact_at(&mut first, 0)?;
        let joint = match (first, items.last()) {
            ([b'['], Some(b'[')) => b' ',
            ([b'['], Some(b'}')) => b',',
            _ => return Err(Error::failed("it exists, and is not a JSON list of objects")),
        };
        Ok((length - (tail.len() - items.len()) as u64, Some(joint)))
    }
}

/// A batch, encoded into a temporary file, since its note needs its length beforehand.
pub(super) struct Spool {
    bytes: File,
    encoder: Encoder,
    epoch: Epoch,
    starts_file: bool,
    /// Whether the rows get `_op` and `_epoch`.
    is_labelled: bool,
}

impl Spool {
    pub(super) fn new(target: &FileTarget, epoch: Epoch) -> Result<Self> {
        let (place, encoding) = (Place::of(target, epoch)?, target.encoding);
        let starts_file = place.length == 0;
        let is_labelled = starts_file || has_labels(target, &place.file)?;
        let schema = if is_labelled { labelled_schema(target)? } else { target.schema.clone() };
        let encoder = match starts_file || encoding.format == Format::Json {
            true => encoding.start(&schema, &Survey::default())?,
            false => encoding.continuing(&schema)?,
        };
        let bytes = tempfile::tempfile_in(target.folder())?;
        Ok(Self { bytes, encoder, epoch, starts_file, is_labelled })
    }

    pub(super) fn add(&mut self, batch: &SinkBatch) -> Result<()> {
        let rows = match batch.weights.iter().position(|weight| *weight < 0) {
            _ if self.is_labelled => batch.labelled(Mode::Append, self.epoch)?,
            None => batch.rows.clone(),
            Some(row) => {
                return Err(Error::failed(format!(
                    "it has no `_op` column, so it cannot take the retraction of {}",
                    row_text(batch.rows.columns(), row)
                )));
            }
        };
        Ok(self.bytes.write_all(&self.encoder.write(&rows)?)?)
    }

    pub(super) fn append_to(self, target: &FileTarget) -> Result<()> {
        let Self { mut bytes, encoder, epoch, starts_file, .. } = self;
        bytes.write_all(&encoder.finish()?)?;
        let mut place = Place::of(target, epoch)?;
        if place.is_done {
            return Ok(());
        }
        if starts_file != (place.length == 0) {
            return Err(Error::unavailable("another writer has changed it"));
        }
        let (start, joint) = place.joint(target.encoding)?;
        // In JSON, the joint takes the place of the batch's own opening bracket.
        let skipped = u64::from(joint.is_some() && target.encoding.format == Format::Json);
        let end = start + u64::from(joint.is_some()) + bytes.stream_position()? - skipped;
        let intent = Intent { incarnation: target.incarnation.clone(), epoch, start, end };
        target.put(&target.companion(NOTE), &resume::encode(&intent)?)?;

        bytes.seek(SeekFrom::Start(skipped))?;
        place.file.seek(SeekFrom::Start(start))?;
        place.file.write_all(joint.as_slice())?;
        io::copy(&mut bytes, &mut place.file)?;
        place.file.set_len(end)?;
        Ok(place.file.sync_all()?)
    }
}

/// Refuses a CSV file that has other columns than the sink.
pub(super) fn check_header(target: &FileTarget) -> Result<()> {
    if target.path.metadata().is_ok_and(|file| file.len() > 0) {
        has_labels(target, &File::open(&target.path)?)?;
    }
    Ok(())
}

fn labelled_schema(target: &FileTarget) -> Result<SchemaRef> {
    let rows = RecordBatch::new_empty(target.schema.clone());
    Ok(SinkBatch::new(rows, Vec::new()).labelled(Mode::Append, 0)?.schema())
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

/// Whether a file that is not empty takes `_op` and `_epoch`. Only a CSV header can lack them.
fn has_labels(target: &FileTarget, file: &File) -> Result<bool> {
    let encoding = target.encoding;
    if encoding.format != Format::Csv {
        return Ok(true);
    }
    let reader: Box<dyn Read> =
        if encoding.zipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut reader = BufReader::new(reader.take(MAX_HEADER_BYTES));
    let mut found = Vec::new();
    // A quoted name may hold a line break.
    while reader.read_until(b'\n', &mut found)? > 0
        && found.iter().filter(|byte| **byte == b'"').count() % 2 == 1
    {}
    let header = |schema: &Schema| {
        Encoding { zipped: false, ..encoding }.start(schema, &Survey::default())?.finish()
    };
    let wanted = header(&*labelled_schema(target)?)?;
    let (found, wanted) = (found.trim_ascii_end(), wanted.trim_ascii_end());
    if found != wanted && found != header(&target.schema)?.trim_ascii_end() {
        let wanted = String::from_utf8_lossy(wanted);
        return Err(Error::failed(format!(
            "it exists, and its header is not `{wanted}`; give the sink another `path`"
        )));
    }
    Ok(found == wanted)
}
