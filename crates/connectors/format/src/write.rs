//! Writes rows in each format. The same rows always give the same bytes.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{DataType, Field, Schema, SchemaRef},
};
use noetl_core::{Error, Result};
use noetl_types::{ColumnWriter, Type, cast, json};
use parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties};

use crate::Format;

const ROW_GROUP_ROWS: usize = 128 << 10;

/// Turns batches into the successive parts of one file.
pub struct Writer {
    format: Format,
    delimiter: u8,
    parquet: Option<(ArrowWriter<Vec<u8>>, SchemaRef)>,
    pending: Vec<u8>,
    rows: u64,
}

impl Writer {
    /// Only CSV uses `delimiter`, which is a byte that no number has.
    pub fn new(format: Format, delimiter: u8, schema: &Schema) -> Result<Self> {
        let mut writer = Self { format, delimiter, parquet: None, pending: Vec::new(), rows: 0 };
        match format {
            Format::Csv => {
                for field in schema.fields() {
                    let start = writer.pending.len();
                    writer.pending.extend(field.name().bytes());
                    quote_field(start, delimiter, &mut writer.pending);
                    writer.pending.push(delimiter);
                }
                end_line(delimiter, &mut writer.pending);
            }
            Format::Json => writer.pending.push(b'['),
            Format::Ndjson => {}
            Format::Parquet => {
                let fields = schema.fields().iter().map(|field| {
                    Ok(Field::new(
                        field.name(),
                        stored(Type::from_arrow(field.data_type())?).arrow(),
                        true,
                    ))
                });
                let schema = Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?));
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
                let parquet =
                    ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()));
                writer.parquet = Some((parquet.map_err(Error::failed)?, schema));
            }
        }
        Ok(writer)
    }

    /// A writer for rows that follow others in a CSV or NDJSON file.
    pub fn continuing(format: Format, delimiter: u8, schema: &Schema) -> Result<Self> {
        Ok(Self { pending: Vec::new(), ..Self::new(format, delimiter, schema)? })
    }

    /// The next part of the file.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut out = std::mem::take(&mut self.pending);
        if let Some((parquet, schema)) = &mut self.parquet {
            let columns = batch.columns().iter().zip(schema.fields());
            let columns =
                columns.map(|(column, field)| cast(column, &Type::from_arrow(field.data_type())?));
            let batch = RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?;
            parquet.write(&batch).map_err(Error::failed)?;
            if parquet.in_progress_rows() >= ROW_GROUP_ROWS {
                parquet.flush().map_err(Error::failed)?;
            }
            out = std::mem::take(parquet.inner_mut());
        } else if self.format == Format::Csv {
            write_csv(batch, self.delimiter, &mut out)?;
        } else {
            let rows = JsonRows::new(batch)?;
            for row in 0..batch.num_rows() {
                if self.format == Format::Json {
                    out.extend(if self.rows == 0 && row == 0 { "\n" } else { ",\n" }.bytes());
                }
                rows.write(row, &mut out);
                out.extend((self.format == Format::Ndjson).then_some(b'\n'));
            }
        }
        self.rows += batch.num_rows() as u64;
        Ok(out)
    }

    /// The last part of the file.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        if self.format == Format::Json {
            self.pending.extend(b"\n]\n");
        }
        match self.parquet {
            Some((parquet, _)) => parquet.into_inner().map_err(Error::failed),
            None => Ok(self.pending),
        }
    }
}

/// Parquet's own interval holds no microseconds and no negative parts.
fn stored(ty: Type) -> Type {
    match ty {
        Type::Interval => Type::Text,
        Type::Array(element) => stored(*element).array(),
        other => other,
    }
}

fn column_writers(batch: &RecordBatch) -> Result<Vec<ColumnWriter<'_>>> {
    batch.columns().iter().map(|column| ColumnWriter::new(column.as_ref())).collect()
}

/// NULL is an empty field, and empty text is `""`.
fn write_csv(batch: &RecordBatch, delimiter: u8, out: &mut Vec<u8>) -> Result<()> {
    let writers = column_writers(batch)?;
    for row in 0..batch.num_rows() {
        for (writer, column) in writers.iter().zip(batch.columns()) {
            let start = out.len();
            match column.data_type() {
                _ if writer.is_null(row) => {}
                DataType::Boolean => writer.json(row, out),
                other => {
                    writer.text(row, out);
                    if !other.is_numeric() {
                        quote_field(start, delimiter, out);
                    }
                }
            }
            out.push(delimiter);
        }
        end_line(delimiter, out);
    }
    Ok(())
}

fn end_line(delimiter: u8, out: &mut Vec<u8>) {
    out.pop_if(|last| *last == delimiter);
    out.push(b'\n');
}

/// Puts quotes around the field that starts at `start`, if it needs them. A comma always does, so
/// that a reader cannot take it for the delimiter.
fn quote_field(start: usize, delimiter: u8, out: &mut Vec<u8>) {
    let field = &out[start..];
    let special = |byte: &u8| *byte == delimiter || matches!(byte, b',' | b'"' | b'\r' | b'\n');
    if !field.is_empty() && !field.iter().any(special) {
        return;
    }
    let field = out.split_off(start);
    out.push(b'"');
    for byte in field {
        out.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
    }
    out.push(b'"');
}

/// A batch's rows as JSON objects.
pub struct JsonRows<'a> {
    /// Each column with its key, quoted and followed by a colon.
    columns: Vec<(Vec<u8>, ColumnWriter<'a>)>,
}

impl<'a> JsonRows<'a> {
    pub fn new(batch: &'a RecordBatch) -> Result<Self> {
        let keys = batch.schema_ref().fields().iter().map(|field| {
            let mut key = Vec::new();
            json::write_string(field.name(), &mut key);
            key.push(b':');
            key
        });
        Ok(Self { columns: keys.zip(column_writers(batch)?).collect() })
    }

    fn write(&self, row: usize, out: &mut Vec<u8>) {
        out.push(b'{');
        for (index, (key, writer)) in self.columns.iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            out.extend_from_slice(key);
            writer.json(row, out);
        }
        out.push(b'}');
    }

    /// These rows as a JSON list.
    pub fn list(&self, rows: Range<usize>) -> Vec<u8> {
        let mut out = vec![b'['];
        for row in rows.clone() {
            out.extend((row > rows.start).then_some(b','));
            self.write(row, &mut out);
        }
        out.push(b']');
        out
    }
}
