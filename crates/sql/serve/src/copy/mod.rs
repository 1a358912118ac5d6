//! COPY, from and to the client.

mod binary;
mod format;

use std::sync::Arc;

use arrow::{array::RecordBatch, compute::concat_batches, datatypes::SchemaRef};
pub(crate) use binary::BINARY_HEADER;
use bytes::Bytes;
use datafusion::sql::sqlparser::ast::{CopySource, Query};
pub(crate) use format::CopyFormat;
use format::END_MARK;
use noetl_core::{Error, Result};
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_types::ColumnBuilder;

use crate::{
    query::{Batch, RowBuffer},
    server::ServerState,
    session::Session,
    sql::{self, Name, folded, quoted, unsupported},
    write,
};

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// The query behind `COPY … TO STDOUT`.
pub(crate) fn query(source: &CopySource) -> Result<Box<Query>> {
    match source {
        CopySource::Query(query) => Ok(query.clone()),
        CopySource::Table { table_name, columns } => {
            let name = Name::of(table_name)?;
            let schema = name.schema.map(|schema| quoted(&schema) + ".").unwrap_or_default();
            let columns: Vec<_> = columns.iter().map(|column| quoted(&folded(column))).collect();
            let list = if columns.is_empty() { "*".to_owned() } else { columns.join(", ") };
            sql::parse_query(&format!("SELECT {list} FROM {schema}{}", quoted(&name.relation)))
        }
    }
}

/// All the rows of a `COPY … FROM STDIN`.
pub(crate) struct Copied {
    pub statement: String,
    pub table: Name,
    pub columns: Vec<String>,
    pub rows: RowBuffer,
    schema: SchemaRef,
}

impl Copied {
    /// The rows as one Arrow IPC stream.
    pub(crate) fn encode(&self) -> Result<Bytes> {
        let typed =
            |batch: Result<Batch>| Ok(RecordBatch::try_new(self.schema.clone(), batch?.columns)?);
        let batches = self.rows.batches().map(typed).collect::<Result<Vec<_>>>()?;
        noetl_types::ipc::encode(&concat_batches(&self.schema, &batches)?)
    }
}

/// Parses the client's data, which may be cut anywhere.
pub(crate) struct CopyIn {
    server: Arc<ServerState>,
    copied: Copied,
    format: CopyFormat,
    builders: Vec<ColumnBuilder>,
    /// The field so far, with its quotes and escapes.
    raw: Vec<u8>,
    decoded: Vec<u8>,
    field: usize,
    line: u64,
    batch_bytes: usize,
    quoted: bool,
    escaped: bool,
    after_return: bool,
    ended: bool,
    /// Whether the binary format's header has been read.
    has_header: bool,
}

impl CopyIn {
    pub(crate) fn new(
        session: &Session,
        statement: &str,
        source: &CopySource,
        format: CopyFormat,
    ) -> Result<Self> {
        let CopySource::Table { table_name, columns } = source else {
            return Err(unsupported("COPY into a query"));
        };
        let table = Name::of(table_name)?;
        let stored = session.scope()?.relation(&table)?;
        write::writes_node(&stored)?;
        session.scope()?.check_privilege(stored.id, "INSERT")?;
        let listed = stored.listed_columns(&columns.iter().map(folded).collect::<Vec<_>>())?;
        let copied = Copied {
            statement: statement.to_owned(),
            table,
            columns: listed.iter().map(|&column| stored.columns[column].name.clone()).collect(),
            rows: RowBuffer::default(),
            schema: Arc::new(stored.arrow.project(&listed)?),
        };
        Ok(Self {
            server: session.server.clone(),
            copied,
            format,
            builders: listed.iter().map(|&c| ColumnBuilder::new(&stored.types[c], 0)).collect(),
            raw: Vec::new(),
            decoded: Vec::new(),
            field: 0,
            line: 1,
            batch_bytes: 0,
            quoted: false,
            escaped: false,
            after_return: false,
            ended: false,
            has_header: false,
        })
    }

    pub(crate) fn width(&self) -> usize {
        self.builders.len()
    }

    pub(crate) fn is_binary(&self) -> bool {
        self.format.binary
    }

    pub(crate) fn push_batch(&mut self, batch: Batch) -> Result<()> {
        if batch.columns.len() != self.width() {
            let (given, wanted) = (batch.columns.len(), self.width());
            return Err(Error::invalid(format!("COPY has {given} columns of data for {wanted}")));
        }
        let typed = batch.columns.iter().zip(&self.builders);
        let columns = typed.map(|(column, builder)| noetl_types::cast(column, builder.sql_type()));
        let batch = Batch { columns: columns.collect::<Result<_>>()?, rows: batch.rows };
        for start in (0..batch.rows).step_by(BATCH_ROWS) {
            let rows = BATCH_ROWS.min(batch.rows - start);
            self.copied.rows.push(&self.server, batch.slice(start, rows))?;
        }
        Ok(())
    }

    pub(crate) fn push(&mut self, data: &[u8]) -> Result<()> {
        if self.format.binary {
            return self.push_binary(data);
        }
        let CopyFormat { csv, delimiter, quote, escape, .. } = self.format;
        for &byte in data {
            let ends_line = byte == b'\n' || byte == b'\r';
            if self.ended || std::mem::take(&mut self.after_return) && byte == b'\n' {
                continue;
            } else if self.escaped {
                self.escaped = false;
            } else if csv && byte == quote {
                self.quoted = !self.quoted;
            } else if self.quoted || !csv && byte == b'\\' {
                self.escaped = !csv || byte == escape;
            } else if ends_line || byte == delimiter {
                self.after_return = byte == b'\r';
                self.end_field(ends_line)?;
                continue;
            }
            self.raw.push(byte);
        }
        if self.raw.len() > MAX_MESSAGE_BYTES {
            return Err(self.malformed("a field is longer than 64 MB"));
        }
        Ok(())
    }

    fn end_field(&mut self, ends_line: bool) -> Result<()> {
        if ends_line && self.field == 0 && self.raw == END_MARK {
            self.ended = true;
        } else if !(self.format.header && self.line == 1) {
            self.push_value()?;
            if ends_line && self.field + 1 < self.width() {
                let missing = &self.copied.columns[self.field + 1];
                return Err(self.malformed(&format!("missing data for column \"{missing}\"")));
            }
        }
        self.batch_bytes += self.raw.len();
        self.raw.clear();
        self.field = if ends_line { 0 } else { self.field + 1 };
        self.line += u64::from(ends_line);
        if ends_line && self.is_batch_full() {
            self.end_batch()?;
        }
        Ok(())
    }

    fn is_batch_full(&self) -> bool {
        self.builders[0].len() >= BATCH_ROWS || self.batch_bytes >= BATCH_BYTES
    }

    fn push_value(&mut self) -> Result<()> {
        let Some(builder) = self.builders.get_mut(self.field) else {
            return Err(self.malformed("extra data after the last column"));
        };
        if self.raw == self.format.null.as_bytes() {
            builder.push_null();
            return Ok(());
        }
        let mut value = &self.raw;
        if value.contains(if self.format.csv { &self.format.quote } else { &b'\\' }) {
            self.decoded.clear();
            self.format.decode(&self.raw, &mut self.decoded);
            value = &self.decoded;
        }
        sql::utf8(value).and_then(|text| builder.push_text(text)).map_err(|error| {
            let (table, column) = (&self.copied.table, &self.copied.columns[self.field]);
            error.context(format!("COPY {table}, line {}, column \"{column}\"", self.line))
        })
    }

    fn end_batch(&mut self) -> Result<()> {
        let rows = self.builders[0].len();
        let columns = self.builders.iter_mut().map(ColumnBuilder::finish).collect();
        self.batch_bytes = 0;
        self.push_batch(Batch { columns, rows })
    }

    fn malformed(&self, why: &str) -> Error {
        let message = format!("COPY {}, line {}: {why}", self.copied.table, self.line);
        Error::failed(message).with_sqlstate("22P04")
    }

    pub(crate) fn finish(mut self) -> Result<Copied> {
        if self.format.binary && (self.field > 0 || !self.raw.is_empty()) {
            return Err(self.malformed("the data ends in the middle of a row"));
        }
        if self.quoted {
            return Err(self.malformed("a quoted field has no end"));
        }
        if self.field > 0 || !self.raw.is_empty() {
            self.end_field(true)?;
        }
        self.end_batch()?;
        Ok(self.copied)
    }
}
