//! Prints a result's rows as a table, as CSV or as JSON lines.

use arrow::array::ArrayRef;
use clap::ValueEnum;
use noetl_core::Result;
use noetl_pb::Column;
use noetl_types::{ColumnWriter, Type};

use crate::output;

/// A table is aligned this many rows at a time, so that a large result takes little memory.
const TABLE_ROWS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Table,
    /// With a header; NULL is an empty field, and empty text is `""`
    Csv,
    /// One object a line
    Json,
}

pub(crate) struct Printer {
    format: Format,
    names: Vec<String>,
    types: Vec<Type>,
    /// Table rows that wait for their columns' widths.
    held: Vec<Vec<String>>,
    drawn: bool,
    rows: usize,
}

impl Printer {
    pub(crate) fn start(format: Format, columns: &[Column]) -> Result<Self> {
        let names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        if format == Format::Csv {
            let mut header = Vec::new();
            for (index, name) in names.iter().enumerate() {
                csv_field(index, Some(name), &mut header);
            }
            header.push(b'\n');
            output::write(&header)?;
        }
        Ok(Self {
            format,
            names,
            types: noetl_types::types(columns)?,
            held: Vec::new(),
            drawn: false,
            rows: 0,
        })
    }

    pub(crate) fn types(&self) -> &[Type] {
        &self.types
    }

    pub(crate) fn print(&mut self, columns: &[ArrayRef], rows: usize) -> Result<()> {
        let exact = columns.iter().zip(&self.types).map(|(c, to)| noetl_types::cast(c, to));
        let columns = exact.collect::<Result<Vec<_>>>()?;
        let writers =
            columns.iter().map(|c| ColumnWriter::new(c.as_ref())).collect::<Result<Vec<_>>>()?;
        let mut out = Vec::new();
        for row in 0..rows {
            let texts =
                writers.iter().map(|writer| (!writer.is_null(row)).then(|| text(writer, row)));
            match self.format {
                Format::Table => {
                    self.held
                        .push(texts.map(|text| text.unwrap_or_else(|| "NULL".into())).collect());
                    continue;
                }
                Format::Csv => {
                    texts.enumerate().for_each(|(i, text)| csv_field(i, text.as_deref(), &mut out));
                }
                Format::Json => self.json_object(&writers, row, &mut out),
            }
            out.push(b'\n');
        }
        self.rows += rows;
        if self.held.len() >= TABLE_ROWS {
            self.flush()?;
        }
        output::write(&out)
    }

    fn json_object(&self, writers: &[ColumnWriter], row: usize, out: &mut Vec<u8>) {
        out.push(b'{');
        for (index, (name, writer)) in self.names.iter().zip(writers).enumerate() {
            if index > 0 {
                out.push(b',');
            }
            // Writing to memory cannot fail.
            let _ = serde_json::to_writer(&mut *out, name);
            out.push(b':');
            writer.json(row, out);
        }
        out.push(b'}');
    }

    /// Prints the rows that are held back, or the header of a table that has none.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let is_due = self.format == Format::Table && !(self.drawn && self.held.is_empty());
        if is_due { self.draw() } else { Ok(()) }
    }

    /// Ends the result, and returns how many rows it had.
    pub(crate) fn finish(mut self) -> Result<usize> {
        self.flush().map(|()| self.rows)
    }

    fn draw(&mut self) -> Result<()> {
        self.drawn = true;
        let columns = self.names.iter().zip(&self.types).map(|(n, t)| (n.as_str(), t.is_number()));
        output::data(output::table(columns, self.held.drain(..)))
    }
}

fn text(writer: &ColumnWriter, row: usize) -> String {
    let mut bytes = Vec::new();
    writer.text(row, &mut bytes);
    String::from_utf8(bytes).unwrap_or_default()
}

/// As PostgreSQL's `COPY … CSV` writes it.
fn csv_field(index: usize, text: Option<&str>, out: &mut Vec<u8>) {
    if index > 0 {
        out.push(b',');
    }
    match text {
        Some(text) if text.is_empty() || text.contains([',', '"', '\n', '\r']) => {
            out.extend_from_slice(format!("\"{}\"", text.replace('"', "\"\"")).as_bytes());
        }
        text => out.extend_from_slice(text.unwrap_or_default().as_bytes()),
    }
}
