//! Results, as DataRow and CopyData messages.

use noetl_core::{Error, Result};
use noetl_types::{ColumnWriter, Type};
use pgwire::messages::{
    copy::{CopyDone, CopyOutResponse},
    data::{FieldDescription, NoData, RowDescription},
};
use tokio::time::Instant;

use super::wire::{Wire, protocol_violation};
use crate::{
    copy::{BINARY_HEADER, CopyFormat},
    query::{Output, Rows},
};

pub(super) const OID_OID: u32 = 26;
const OID_ARRAY_OID: u32 = 1028;

/// The format codes of a Bind: none, one for all, or one each.
#[derive(Default)]
pub(super) struct Formats(pub Vec<u16>);

impl Formats {
    pub(super) fn check(&self, count: usize) -> Result<()> {
        if self.0.len() > 1 && self.0.len() != count || self.0.iter().any(|&code| code > 1) {
            return Err(protocol_violation(&format!("the format codes do not fit {count} values")));
        }
        Ok(())
    }

    pub(super) fn is_binary(&self, position: usize) -> bool {
        self.0.get(position).or(self.0.first()) == Some(&1)
    }
}

fn width(columns: &[Output]) -> Result<i16> {
    i16::try_from(columns.len()).map_err(|_| Error::exhausted("a result has too many columns"))
}

/// `pg_type.typlen`.
pub(crate) fn type_size(sql_type: &Type) -> i16 {
    match sql_type {
        Type::Bool => 1,
        Type::Uuid => 16,
        _ if sql_type.is_decimal() => -1,
        _ => sql_type.arrow().primitive_width().map_or(-1, |bytes| bytes as i16),
    }
}

impl Wire {
    pub(super) fn describe(&mut self, columns: Option<&[Output]>, formats: &Formats) -> Result<()> {
        let Some(columns) = columns else { return self.send(NoData::new()) };
        width(columns)?;
        let fields =
            columns.iter().enumerate().map(|(position, Output { name, sql_type, origin })| {
                let (oid, modifier) =
                    (origin.wire_type.unwrap_or(sql_type.oid()), sql_type.typmod());
                let size = if oid == OID_OID { 4 } else { type_size(sql_type) };
                let format = formats.is_binary(position).into();
                FieldDescription::new(
                    name.clone(),
                    origin.table,
                    origin.column,
                    oid,
                    size,
                    modifier,
                    format,
                )
            });
        self.send(RowDescription::new(fields.collect()))
    }

    /// Sends at most `max_rows` rows, and answers with how many there were.
    pub(super) async fn rows(
        &mut self,
        rows: &mut Rows,
        formats: &Formats,
        max_rows: usize,
    ) -> Result<usize> {
        formats.check(rows.columns.len())?;
        let count = width(&rows.columns)?.to_be_bytes();
        // In binary, an oid is laid out as an `integer` is.
        let wire_types: Vec<_> =
            rows.columns.iter().map(|column| column.origin.wire_type).collect();
        for (position, column) in
            rows.columns.iter_mut().enumerate().filter(|(at, _)| formats.is_binary(*at))
        {
            match wire_types[position] {
                Some(OID_OID) => column.sql_type = Type::Int4,
                Some(OID_ARRAY_OID) => column.sql_type = Type::Int4.array(),
                _ => {}
            }
        }
        let data_row = |writers: &[ColumnWriter], row, out: &mut Vec<u8>| {
            out.extend(count);
            for (position, writer) in writers.iter().enumerate() {
                if formats.is_binary(position) || writer.is_null(row) {
                    let start = out.len();
                    writer.binary_field(row, out);
                    if let (Some(OID_ARRAY_OID), Some(element)) =
                        (wire_types[position], out.get_mut(start + 12..start + 16))
                    {
                        element.copy_from_slice(&OID_OID.to_be_bytes());
                    }
                    continue;
                }
                let start = out.len();
                out.extend([0; 4]);
                writer.text(row, out);
                let length = (out.len() - start - 4) as u32;
                out[start..start + 4].copy_from_slice(&length.to_be_bytes());
            }
        };
        self.each_row(rows, max_rows, b'D', data_row).await
    }

    pub(super) async fn copy_out(&mut self, mut rows: Rows, format: &CopyFormat) -> Result<String> {
        let count = width(&rows.columns)?;
        self.send(CopyOutResponse::new(
            format.binary.into(),
            count,
            vec![format.binary.into(); rows.columns.len()],
        ))?;
        if format.binary {
            return self.copy_out_binary(rows, count).await;
        }
        if format.header {
            self.send_with(b'd', |out| {
                for (position, column) in rows.columns.iter().enumerate() {
                    format.write_field(position, Some(column.name.as_bytes()), out);
                }
                out.push(b'\n');
            });
        }
        let mut text = Vec::new();
        let line = |writers: &[ColumnWriter], row, out: &mut Vec<u8>| {
            for (position, writer) in writers.iter().enumerate() {
                text.clear();
                let value = (!writer.is_null(row)).then(|| writer.text(row, &mut text));
                format.write_field(position, value.map(|()| &text[..]), out);
            }
            out.push(b'\n');
        };
        let sent = self.each_row(&mut rows, usize::MAX, b'd', line).await?;
        self.send(CopyDone::new())?;
        Ok(format!("COPY {sent}"))
    }

    /// Some clients expect the header in one message with the first row, as PostgreSQL sends it.
    async fn copy_out_binary(&mut self, mut rows: Rows, count: i16) -> Result<String> {
        let mut header = BINARY_HEADER;
        let tuple = |writers: &[ColumnWriter], row, out: &mut Vec<u8>| {
            out.extend(std::mem::take(&mut header).iter().chain(&count.to_be_bytes()));
            writers.iter().for_each(|writer| writer.binary_field(row, out));
        };
        let sent = self.each_row(&mut rows, usize::MAX, b'd', tuple).await?;
        self.send_with(b'd', |out| out.extend(header.iter().chain(&(-1_i16).to_be_bytes())));
        self.send(CopyDone::new())?;
        Ok(format!("COPY {sent}"))
    }

    async fn each_row(
        &mut self,
        rows: &mut Rows,
        max_rows: usize,
        kind: u8,
        mut write: impl FnMut(&[ColumnWriter], usize, &mut Vec<u8>),
    ) -> Result<usize> {
        let (mut sent, start) = (0, Instant::now());
        while sent < max_rows {
            let batch = tokio::select! {
                biased;
                batch = rows.next(max_rows - sent) => batch?,
                error = self.disconnected(start) => return Err(error),
            };
            let Some(batch) = batch else { break };
            let writers = batch.writers()?;
            for row in 0..batch.rows {
                self.send_with(kind, |out| write(&writers, row, out));
                if self.is_full() {
                    self.flush().await?;
                }
            }
            sent += batch.rows;
        }
        Ok(sent)
    }
}
