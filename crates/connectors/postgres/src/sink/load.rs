//! Sends a batch's rows by `COPY`: straight into their table, or into a staging table. No value is
//! ever a parameter or part of a statement.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use noetl_connect::SinkBatch;
use noetl_core::{Epoch, Error, Result};
use noetl_types::{ColumnWriter, Type, row_text};

use super::{
    destination::{Destination, Matching},
    statements::Staged,
};
use crate::{names::list, wire::Connection};

const COPY_MESSAGE_BYTES: usize = 128 << 10;
/// From this many rows on, the planner needs the staged rows' statistics.
pub(super) const ANALYZED_ROWS: usize = 5_000;

pub(super) struct Load<'a> {
    pub(super) to: &'a Arc<Destination>,
    pub(super) batch: &'a SinkBatch,
    pub(super) epoch: Epoch,
    /// Each with whether its text can hold a character that `COPY` needs escaped.
    writers: Vec<(ColumnWriter<'a>, bool)>,
}

impl<'a> Load<'a> {
    pub(super) fn new(
        to: &'a Arc<Destination>,
        batch: &'a SinkBatch,
        epoch: Epoch,
    ) -> Result<Self> {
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
        let writer = |column: &'a ArrayRef| {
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

    /// The error for a row whose text has a NUL, which PostgreSQL cannot store.
    pub(super) fn unstorable(&self, row: usize) -> Option<Error> {
        let has_nul = |column: &ArrayRef| {
            column
                .as_string_opt::<i32>()
                .is_some_and(|texts| texts.is_valid(row) && texts.value(row).contains('\0'))
        };
        let column = &self.to.columns[self.batch.rows.columns().iter().position(has_nul)?];
        let message = format!("column {column} has a NUL character, which PostgreSQL cannot store");
        Some(Error::failed(message).with_sqlstate("22021"))
    }

    fn nulls_in_key(&self, row: usize) -> impl Iterator<Item = bool> {
        self.to.key().iter().map(move |column| self.writers[*column].0.is_null(row))
    }

    /// Whether the rows could go straight into the table, if none had a key that is there already.
    pub(super) fn are_inserts(&self) -> bool {
        let is_append = matches!(self.to.matching, Matching::Append { .. });
        !self.to.has_policies && (is_append || self.batch.weights.iter().all(|weight| *weight > 0))
    }

    /// A unique index may not refuse a second such row.
    pub(super) fn has_null_key(&self) -> bool {
        self.to.key().iter().any(|column| self.batch.rows.column(*column).null_count() > 0)
    }

    pub(super) async fn insert(&self, connection: &mut Connection, rows: &[usize]) -> Result<()> {
        let matching = &self.to.matching;
        let [insert, delete] = ["insert", "delete"]
            .map(|word| matching.labels([word.into(), self.epoch.to_string()], "\t"));
        let labels = matching.labels(["_op".into(), "_epoch".into()], ", ");
        self.copy(connection, &self.to.table.to_string(), rows, &labels, [&insert, &delete]).await
    }

    /// Adds rows to those that are staged.
    pub(super) async fn stage(
        &self,
        connection: &mut Connection,
        rows: &[usize],
        staged: &mut Staged,
    ) -> Result<()> {
        let Destination { table, stage, columns, .. } = &**self.to;
        if staged.rows == 0 {
            // A pooler would leave the table to another client.
            let at_commit = if connection.is_pooled() { "DROP" } else { "DELETE ROWS" };
            let sql = format!(
                "CREATE TEMP TABLE IF NOT EXISTS {stage} ON COMMIT {at_commit} AS SELECT {}, \
                 true AS noetl_delete FROM {table} WITH NO DATA; DELETE FROM {stage}",
                columns.join(", ")
            );
            connection.run(&sql).await?;
        }
        staged.rows += rows.len();
        staged.any_delete |= rows.iter().any(|row| self.deletes(*row));
        if self.has_null_key() {
            staged.null_patterns.extend(rows.iter().map(|row| self.nulls_in_key(*row).collect()));
        }
        self.copy(connection, stage, rows, ", noetl_delete", ["\tf", "\tt"]).await
    }

    /// Applies rows at once.
    pub(super) async fn apply(&self, connection: &mut Connection, rows: &[usize]) -> Result<()> {
        if matches!(self.to.matching, Matching::Append { .. }) && self.are_inserts() {
            return self.insert(connection, rows).await;
        }
        let (mut staged, mut statements) = (Staged::new(self.to.clone(), self.epoch), Vec::new());
        self.stage(connection, rows, &mut staged).await?;
        analyze(connection, &staged).await?;
        staged.add_statements(false, &mut statements);
        connection.run(&statements.join("; ")).await.map(drop)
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

/// Gives the planner the statistics of many staged rows.
pub(super) async fn analyze(connection: &mut Connection, staged: &Staged) -> Result<()> {
    if staged.rows < ANALYZED_ROWS {
        return Ok(());
    }
    let Destination { stage, columns, .. } = &*staged.to;
    let key = staged.to.key().iter().map(|column| columns[*column].clone());
    let analyzed = list(key.chain(["noetl_delete".to_owned()]));
    connection.run(&format!("ANALYZE {stage} ({analyzed})")).await.map(drop)
}
