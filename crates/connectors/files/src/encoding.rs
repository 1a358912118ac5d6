//! A sink's rows as the bytes of a file.

use std::{io::Write, path::PathBuf};

use arrow::{
    array::RecordBatch,
    datatypes::{Schema, SchemaRef},
};
use async_stream::try_stream;
use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use noetl_connect::{EpochRange, Mode, SinkBatch, SinkBatches};
use noetl_core::Result;
use noetl_format::{Format, Survey, Writer, delimiter_of};
use tokio::task::spawn_blocking;

use crate::spool::{Batches, Spool};

/// The rows as a file holds them: in append mode, with `_op` and `_epoch`.
pub(crate) fn rows_for(mode: Mode, range: &EpochRange, batches: SinkBatches) -> Batches {
    let last = range.last();
    let rows = move |batch: SinkBatch| {
        if mode == Mode::Upsert { Ok(batch.rows) } else { batch.labelled(mode, last) }
    };
    batches.map(move |batch| rows(batch?)).boxed()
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
        let delimiter = delimiter_of(name).unwrap_or(b',');
        Some(Self { format, zipped: name.ends_with(".gz") && format != Format::Parquet, delimiter })
    }

    /// That of a file whose name tells nothing else.
    pub(crate) fn extension(self) -> String {
        format!(".{}{}", self.format.extension(), if self.zipped { ".gz" } else { "" })
    }

    pub(crate) fn start(self, schema: &Schema, survey: &Survey) -> Result<Encoder> {
        Ok(self.encoder(Writer::new(self.format, self.delimiter, schema, survey)?))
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
        schema: SchemaRef,
        mut batches: Batches,
        spool_directory: PathBuf,
    ) -> BoxStream<'static, Result<Vec<u8>>> {
        Box::pin(try_stream! {
            let mut survey = Survey::default();
            if Survey::is_needed(self.format, &schema) {
                let spool = Spool::fill(&spool_directory, batches, &[]).await?;
                (survey, batches) = (spool.survey.clone(), spool.into_batches());
            }
            let mut encoder = (mode == Mode::Upsert).then(|| self.start(&schema, &survey)).transpose()?;
            while let Some(rows) = batches.try_next().await? {
                let mut own = encoder.map_or_else(|| self.start(&rows.schema(), &survey), Ok)?;
                let (part, own) = spawn_blocking(move || (own.write(&rows), own)).await?;
                encoder = Some(own);
                yield part?;
            }
            if let Some(encoder) = encoder {
                yield spawn_blocking(|| encoder.finish()).await??;
            }
        })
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

    pub(crate) fn held_bytes(&self) -> usize {
        self.writer.held_bytes()
    }

    /// The last part of the file.
    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        let part = self.writer.finish()?;
        let Some(mut zip) = self.zip else { return Ok(part) };
        zip.write_all(&part)?;
        Ok(zip.finish()?)
    }
}
