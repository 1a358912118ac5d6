//! Writes rows in each format. The same rows always give the same bytes.

use std::ops::Range;

use arrow::{
    array::RecordBatch,
    datatypes::{DataType, Schema},
};
use noetl_core::Result;
use noetl_types::{ColumnWriter, json};

use crate::{Format, Survey, csv::is_special, parquet::ParquetWriter};

/// Turns batches into the successive parts of one file.
pub struct Writer {
    format: Format,
    delimiter: u8,
    parquet: Option<ParquetWriter>,
    pending: Vec<u8>,
    rows: u64,
}

impl Writer {
    /// Only CSV uses `delimiter`, which is a byte that no number has.
    pub fn new(format: Format, delimiter: u8, schema: &Schema, survey: &Survey) -> Result<Self> {
        let mut writer = Self { format, delimiter, parquet: None, pending: Vec::new(), rows: 0 };
        match format {
            Format::Csv => {
                for (index, field) in schema.fields().iter().enumerate() {
                    let (start, name) = (writer.pending.len(), field.name().as_bytes());
                    writer.pending.extend(name);
                    // These quotes tell NoETL's reader that the file is not a spreadsheet's.
                    if index == 0 && survey.is_misleading
                        || needs_quotes(name, delimiter, schema.fields().len())
                    {
                        quote(start, &mut writer.pending);
                    }
                    writer.pending.push(delimiter);
                }
                end_line(delimiter, &mut writer.pending);
            }
            Format::Json => writer.pending.push(b'['),
            Format::Ndjson => {}
            Format::Parquet => writer.parquet = Some(ParquetWriter::new(schema, survey)?),
        }
        Ok(writer)
    }

    /// About how much of the file it has yet to give out, for the rows so far.
    pub fn held_bytes(&self) -> usize {
        self.parquet.as_ref().map_or(0, ParquetWriter::held_bytes)
    }

    /// A writer for rows that follow others in a CSV or NDJSON file.
    pub fn continuing(format: Format, delimiter: u8, schema: &Schema) -> Result<Self> {
        Ok(Self {
            pending: Vec::new(),
            ..Self::new(format, delimiter, schema, &Survey::default())?
        })
    }

    /// The next part of the file.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut out = std::mem::take(&mut self.pending);
        if let Some(parquet) = &mut self.parquet {
            out = parquet.write(batch)?;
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
        self.parquet.map_or(Ok(self.pending), ParquetWriter::finish)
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
                    if !other.is_numeric() && needs_quotes(&out[start..], delimiter, writers.len())
                    {
                        quote(start, out);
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

/// A comma always does, so that a reader cannot take it for the delimiter, and so does any other that a
/// reader might choose for a file of one column. Between tabs, a backslash might be an escape.
fn needs_quotes(field: &[u8], delimiter: u8, columns: usize) -> bool {
    let special = |byte: &u8| {
        *byte == delimiter
            || matches!(byte, b',' | b'"' | b'\r' | b'\n' | 0x1a)
            || *byte == b'\\' && delimiter == b'\t'
    };
    field.trim_ascii().is_empty() || field.iter().any(special) || columns == 1 && is_special(field)
}

/// Puts quotes around the field that starts at `start`.
fn quote(start: usize, out: &mut Vec<u8>) {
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

    pub fn object(&self, row: usize) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(row, &mut out);
        out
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
