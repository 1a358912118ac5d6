//! Applies rows to the table: straight by `COPY` where none can meet a stored row, and otherwise
//! through a temporary table. No value is ever a parameter or part of a statement.

use std::collections::BTreeSet;

use noetl_connect::SinkBatch;
use noetl_core::{Epoch, Error, Result};
use noetl_types::{ColumnWriter, Type, row_text};

use super::destination::{Destination, Matching};
use crate::{names::list, wire::Connection};

const COPY_MESSAGE_BYTES: usize = 128 << 10;
/// From this many rows on, the planner needs the staged rows' statistics.
const ANALYZED_ROWS: usize = 5_000;

pub(super) struct Load<'a> {
    pub(super) to: &'a Destination,
    pub(super) batch: &'a SinkBatch,
    pub(super) epoch: Epoch,
    /// Each with whether its text can hold a character that `COPY` needs escaped.
    writers: Vec<(ColumnWriter<'a>, bool)>,
}

impl<'a> Load<'a> {
    pub(super) fn new(to: &'a Destination, batch: &'a SinkBatch, epoch: Epoch) -> Result<Self> {
        if let Matching::Append { op: false, .. } = to.matching
            && let Some(row) = batch.weights.iter().position(|weight| *weight < 0)
        {
            return Err(Error::failed(format!(
                "the row {} was retracted, but table {} has no `_op` column to say so; add \
                 `_op text`, or give the sink a `primary_key` and `mode: upsert`",
                row_text(batch.rows.columns(), row),
                to.table
            )));
        }
        let writer = |column: &'a arrow::array::ArrayRef| {
            let ty = Type::from_arrow(column.data_type())?;
            Ok((
                ColumnWriter::new(column)?,
                matches!(ty, Type::Text | Type::Bytea | Type::Jsonb | Type::Array(_)),
            ))
        };
        Ok(Self {
            to,
            batch,
            epoch,
            writers: batch.rows.columns().iter().map(writer).collect::<Result<_>>()?,
        })
    }

    fn deletes(&self, row: usize) -> bool {
        self.batch.weights[row] < 0
    }

    /// Deletes come first, so that they free any unique value for the rows that follow.
    pub(super) fn rows(&self) -> Vec<usize> {
        let all = 0..self.batch.weights.len();
        all.clone()
            .filter(|row| self.deletes(*row))
            .chain(all.filter(|row| !self.deletes(*row)))
            .collect()
    }

    /// Returns whether every row was new. With `optimistic`, a stored key may be a unique violation.
    pub(super) async fn apply(
        &self,
        connection: &mut Connection,
        rows: &[usize],
        optimistic: bool,
    ) -> Result<bool> {
        let Some(first) = rows.first() else { return Ok(optimistic) };
        let (table, any_delete) = (self.to.table.to_string(), self.deletes(*first));
        let (key, enforced) = match &self.to.matching {
            Matching::Append { op, epoch } => {
                return self.append(connection, rows, *op, *epoch).await.map(|()| false);
            }
            Matching::Key { columns, enforced } => (columns, *enforced),
        };
        let patterns = self.null_patterns(key, rows);
        let direct = match () {
            () if any_delete || !optimistic => false,
            () if enforced && !patterns.iter().flatten().any(|null| *null) => true,
            () => connection.run(&format!("SELECT FROM {table} LIMIT 1")).await?.rows.is_empty(),
        };
        if direct {
            return self.copy(connection, &table, rows, "", ["", ""]).await.map(|()| true);
        }
        self.stage(connection, key, rows).await?;
        let conditions: Vec<_> = patterns.iter().map(|nulls| self.condition(key, nulls)).collect();
        let inserted = self.merge(connection, key, &conditions, any_delete).await?;
        Ok(inserted == rows.len() as u64)
    }

    /// Which key columns are NULL together. Each such pattern gets statements of its own, since no
    /// index or hash join serves `IS NOT DISTINCT FROM`.
    fn null_patterns(&self, key: &[usize], rows: &[usize]) -> BTreeSet<Vec<bool>> {
        let nulls = |row: usize| key.iter().map(move |column| self.writers[*column].0.is_null(row));
        let some = rows.iter().filter(|row| nulls(**row).any(|null| null));
        some.map(|row| nulls(*row).collect()).chain([vec![false; key.len()]]).collect()
    }

    /// The staged rows `s` of one pattern, and what matches them with stored rows `t`.
    fn condition(&self, key: &[usize], nulls: &[bool]) -> (String, String) {
        let (mut own, mut matched) = ("true".to_owned(), "true".to_owned());
        for (name, null) in key.iter().map(|column| &self.to.columns[*column]).zip(nulls) {
            own += &format!(" AND s.{name} IS {}", if *null { "NULL" } else { "NOT NULL" });
            matched += &format!(
                " AND t.{name} {}",
                if *null { "IS NULL".into() } else { format!("= s.{name}") }
            );
        }
        (own, matched)
    }

    /// Returns how many rows it inserted.
    async fn merge(
        &self,
        connection: &mut Connection,
        key: &[usize],
        conditions: &[(String, String)],
        any_delete: bool,
    ) -> Result<u64> {
        let Destination { table, stage, columns, .. } = self.to;
        let others = columns.iter().enumerate().filter(|(index, _)| !key.contains(index));
        let assignments = list(others.map(|(_, name)| format!("{name} = s.{name}")));
        let columns = columns.join(", ");
        for (own, matched) in conditions.iter().filter(|_| any_delete) {
            let sql = format!(
                "DELETE FROM {table} t USING {stage} s WHERE s.noetl_delete AND {own} AND {matched}"
            );
            connection.run(&sql).await?;
        }
        let mut inserted = 0;
        for (own, matched) in conditions {
            let own = format!("NOT s.noetl_delete AND {own}");
            let update = match assignments.as_str() {
                "" => String::new(),
                _ => format!(
                    "UPDATE {table} t SET {assignments} FROM {stage} s WHERE {own} AND {matched};"
                ),
            };
            let sql = format!(
                "{update} INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} \
                 FROM {stage} s WHERE {own} AND NOT EXISTS (SELECT FROM {table} t WHERE {matched})"
            );
            inserted += connection.run(&sql).await?.count().unwrap_or(0);
        }
        Ok(inserted)
    }

    async fn append(
        &self,
        connection: &mut Connection,
        rows: &[usize],
        op: bool,
        epoch: bool,
    ) -> Result<()> {
        let only = |present: bool, text: String| if present { text } else { String::new() };
        let labels = only(op, ", _op".into()) + &only(epoch, ", _epoch".into());
        let [insert, delete] = ["insert", "delete"]
            .map(|word| only(op, format!("\t{word}")) + &only(epoch, format!("\t{}", self.epoch)));
        self.copy(connection, &self.to.table.to_string(), rows, &labels, [&insert, &delete]).await
    }

    async fn stage(
        &self,
        connection: &mut Connection,
        key: &[usize],
        rows: &[usize],
    ) -> Result<()> {
        let Destination { table, stage, columns, .. } = self.to;
        let sql = format!(
            "CREATE TEMP TABLE IF NOT EXISTS {stage} ON COMMIT DELETE ROWS AS SELECT {}, \
             true AS noetl_delete FROM {table} WITH NO DATA; DELETE FROM {stage}",
            columns.join(", ")
        );
        connection.run(&sql).await?;
        self.copy(connection, stage, rows, ", noetl_delete", ["\tf", "\tt"]).await?;
        if rows.len() >= ANALYZED_ROWS {
            let key = key.iter().map(|column| columns[*column].clone());
            let analyzed = list(key.chain(["noetl_delete".to_owned()]));
            connection.run(&format!("ANALYZE {stage} ({analyzed})")).await?;
        }
        Ok(())
    }

    /// `endings` are the values of `more_columns` for an insert and for a delete.
    async fn copy(
        &self,
        connection: &mut Connection,
        into: &str,
        rows: &[usize],
        more_columns: &str,
        endings: [&str; 2],
    ) -> Result<()> {
        let columns = self.to.columns.join(", ");
        connection.start_copy(&format!("COPY {into} ({columns}{more_columns}) FROM STDIN")).await?;
        let mut data = Vec::new();
        for row in rows {
            self.write_row(*row, &mut data);
            data.extend_from_slice(endings[usize::from(self.deletes(*row))].as_bytes());
            data.push(b'\n');
            if data.len() >= COPY_MESSAGE_BYTES {
                connection.send(b'd', &data);
                connection.flush().await?;
                data.clear();
            }
        }
        connection.send(b'd', &data);
        connection.send(b'c', &[]);
        connection.finish().await.map(drop)
    }

    /// As text, so that the table's own types read it, whatever they are.
    fn write_row(&self, row: usize, out: &mut Vec<u8>) {
        for (index, (writer, escapes)) in self.writers.iter().enumerate() {
            if index > 0 {
                out.push(b'\t');
            }
            if writer.is_null(row) {
                out.extend_from_slice(b"\\N");
                continue;
            }
            let start = out.len();
            writer.text(row, out);
            if *escapes && out[start..].iter().any(|byte| *byte < b' ' || *byte == b'\\') {
                for byte in out.split_off(start) {
                    match byte {
                        b'\\' => out.extend_from_slice(b"\\\\"),
                        b'\t' => out.extend_from_slice(b"\\t"),
                        b'\n' => out.extend_from_slice(b"\\n"),
                        b'\r' => out.extend_from_slice(b"\\r"),
                        _ => out.push(byte),
                    }
                }
            }
        }
    }
}
