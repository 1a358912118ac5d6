//! A sink's rows as the bytes of a file.

use std::{io::Write, sync::Arc};

use arrow::{
    array::{ArrayRef, Int64Array, RecordBatch, StringArray},
    datatypes::Schema,
};
use flate2::{Compression, write::GzEncoder};
use noetl_core::{Error, Result};
use noetl_format::Writer;
use noetl_playbook::Format;

use crate::{Mode, SinkBatch};

/// The rows of a batch, followed by `_op` and `_epoch`.
pub(crate) fn labelled(batch: &SinkBatch, mode: Mode) -> Result<RecordBatch> {
    let added = if mode == Mode::Upsert { "upsert" } else { "insert" };
    let ops = batch.weights.iter().map(|weight| if *weight > 0 { added } else { "delete" });
    let labels: [(&str, ArrayRef); 2] = [
        ("_op", Arc::new(StringArray::from_iter_values(ops))),
        ("_epoch", Arc::new(Int64Array::from_value(batch.epoch as i64, batch.weights.len()))),
    ];
    let names = batch.rows.schema_ref().fields().iter().map(|field| field.name().as_str());
    if let Some(taken) = names.clone().find(|name| labels.iter().any(|label| label.0 == *name)) {
        return Err(Error::invalid(format!(
            "the sink adds `{taken}`, so rename that column in an `mv`"
        )));
    }
    let columns = names.zip(batch.rows.columns().iter().cloned()).chain(labels);
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))?)
}

/// A file's format and compression.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoding {
    pub format: Format,
    pub zipped: bool,
    /// A comma, unless the name of a CSV file asks for another.
    pub delimiter: u8,
}

impl Encoding {
    pub(crate) fn of(name: &str, format: Option<Format>) -> Option<Self> {
        let format = format.or_else(|| Format::of_name(name))?;
        let lower = name.to_ascii_lowercase();
        let delimiter = match (format, lower.trim_end_matches(".gz").rsplit_once('.')) {
            (Format::Csv, Some((_, "tsv"))) => b'\t',
            (Format::Csv, Some((_, "psv"))) => b'|',
            _ => b',',
        };
        Some(Self { format, zipped: name.ends_with(".gz") && format != Format::Parquet, delimiter })
    }

    pub(crate) fn start(self, schema: &Schema) -> Result<Encoder> {
        Ok(self.encoder(Writer::new(self.format, self.delimiter, schema)?))
    }

    /// For rows that go after others in a CSV or NDJSON file.
    pub(crate) fn go_on(self, schema: &Schema) -> Result<Encoder> {
        Ok(self.encoder(Writer::continuing(self.format, self.delimiter, schema)?))
    }

    fn encoder(self, writer: Writer) -> Encoder {
        Encoder {
            writer,
            zip: self.zipped.then(|| GzEncoder::new(Vec::new(), Compression::fast())),
        }
    }
}

pub(crate) struct Encoder {
    writer: Writer,
    zip: Option<GzEncoder<Vec<u8>>>,
}

impl Encoder {
    /// The next part of the file.
    pub(crate) fn write(&mut self, rows: &RecordBatch) -> Result<Vec<u8>> {
        let part = self.writer.write(rows)?;
        let Some(zip) = &mut self.zip else { return Ok(part) };
        zip.write_all(&part)?;
        Ok(std::mem::take(zip.get_mut()))
    }

    /// The last part of the file.
    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        let part = self.writer.finish()?;
        let Some(mut zip) = self.zip else { return Ok(part) };
        zip.write_all(&part)?;
        Ok(zip.finish()?)
    }

    /// The rest of the file, when these are its last rows.
    pub(crate) fn finish_with(mut self, rows: &RecordBatch) -> Result<Vec<u8>> {
        let mut bytes = self.write(rows)?;
        bytes.extend(self.finish()?);
        Ok(bytes)
    }
}
