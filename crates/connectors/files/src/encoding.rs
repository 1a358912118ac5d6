//! A sink's rows as the bytes of a file.

use std::io::Write;

use arrow::{array::RecordBatch, datatypes::Schema};
use async_stream::try_stream;
use flate2::{Compression, write::GzEncoder};
use futures::{TryStreamExt, stream::BoxStream};
use noetl_connect::{EpochRange, Mode, SinkBatch, SinkBatches};
use noetl_core::Result;
use noetl_format::{Format, Writer};
use tokio::task::spawn_blocking;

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
    pub(crate) fn continuing(self, schema: &Schema) -> Result<Encoder> {
        Ok(self.encoder(Writer::continuing(self.format, self.delimiter, schema)?))
    }

    /// One whole file, a part at a time. In upsert mode it has the rows as they are, under `schema`.
    /// In append mode it has labelled changes, and with no changes it has no parts.
    pub(crate) fn parts(
        self,
        mode: Mode,
        schema: &Schema,
        range: &EpochRange,
        mut batches: SinkBatches,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let mut encoder = (mode == Mode::Upsert).then(|| self.start(schema)).transpose()?;
        let epoch = range.last();
        let encode = move |encoder: Option<Encoder>, batch: SinkBatch| -> Result<_> {
            let rows =
                if mode == Mode::Upsert { batch.rows } else { batch.labelled(mode, epoch)? };
            let mut encoder = encoder.map_or_else(|| self.start(&rows.schema()), Ok)?;
            Ok((encoder.write(&rows)?, Some(encoder)))
        };
        Ok(Box::pin(try_stream! {
            while let Some(batch) = batches.try_next().await? {
                let (part, next) = spawn_blocking(move || encode(encoder, batch)).await??;
                encoder = next;
                yield part;
            }
            if let Some(encoder) = encoder {
                yield spawn_blocking(|| encoder.finish()).await??;
            }
        }))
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
}
