//! A statement's result, and the limit that it runs under.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use arrow::{
    array::{ArrayRef, BooleanArray, RecordBatch, StringArray},
    compute::{concat, filter},
};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use noetl_core::{Error, Result};
use noetl_types::{ColumnWriter, Type};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::RowBuffer;

/// Ends work when its time is up or its client cancels it.
#[derive(Clone)]
pub(crate) struct Limit {
    time: Duration,
    deadline: Instant,
    cancel: CancellationToken,
}

impl Limit {
    pub(crate) fn new(time: Duration, cancel: CancellationToken) -> Self {
        Self { time, deadline: Instant::now() + time, cancel }
    }

    pub(crate) async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // Work that is always ready would otherwise never be stopped.
        if !self.cancel.is_cancelled() && Instant::now() < self.deadline {
            tokio::select! {
                biased;
                result = AssertUnwindSafe(work).catch_unwind() => {
                    return result.unwrap_or_else(|_| Err(panicked()));
                }
                () = self.cancel.cancelled() => {}
                () = tokio::time::sleep_until(self.deadline) => {}
            }
        }
        let error = if self.cancel.is_cancelled() {
            Error::cancelled("canceling statement due to user request")
        } else {
            let time = humantime::format_duration(self.time);
            Error::exhausted(format!("canceling statement due to statement timeout ({time})"))
        };
        Err(error.with_sqlstate("57014"))
    }
}

pub(super) fn panicked() -> Error {
    Error::internal("the statement hit a bug; see the server's log")
}

/// A column of a result.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Output {
    pub name: String,
    pub sql_type: Type,
    pub origin: super::Origin,
}

/// Some rows of a result. There may be no columns.
#[derive(Clone)]
pub(crate) struct Batch {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
}

impl Batch {
    pub(crate) fn writers(&self) -> Result<Vec<ColumnWriter<'_>>> {
        self.columns.iter().map(|column| ColumnWriter::new(column.as_ref())).collect()
    }

    pub(crate) fn slice(&self, offset: usize, rows: usize) -> Self {
        Self { columns: self.columns.iter().map(|c| c.slice(offset, rows)).collect(), rows }
    }

    pub(crate) fn pick(&self, columns: &[usize]) -> Self {
        Self {
            columns: columns.iter().map(|&c| self.columns[c].clone()).collect(),
            rows: self.rows,
        }
    }

    /// The rows where `keep` is true, and not NULL.
    pub(crate) fn filter(&self, keep: &BooleanArray) -> Result<Self> {
        let columns = self.columns.iter().map(|column| filter(column, keep));
        Ok(Self { columns: columns.collect::<Result<_, _>>()?, rows: keep.true_count() })
    }

    /// Of one or more batches with the same columns.
    pub(crate) fn concat(batches: &[Self]) -> Result<Self> {
        let column = |column: usize| {
            concat(&batches.iter().map(|batch| &*batch.columns[column]).collect::<Vec<_>>())
        };
        let columns = (0..batches[0].columns.len()).map(column).collect::<Result<_, _>>()?;
        Ok(Self { columns, rows: batches.iter().map(|batch| batch.rows).sum() })
    }

    pub(crate) fn to_ipc(&self) -> Result<bytes::Bytes> {
        let columns = self.columns.iter().map(|column| ("", column.clone(), true));
        noetl_types::ipc::encode(&RecordBatch::try_from_iter_with_nullable(columns)?)
    }

    pub(crate) fn bytes(&self) -> usize {
        let size = |column: &ArrayRef| column.to_data().get_slice_memory_size();
        self.columns.iter().map(|column| size(column).unwrap_or_default()).sum()
    }
}

impl From<RecordBatch> for Batch {
    fn from(batch: RecordBatch) -> Self {
        let (_, columns, rows) = batch.into_parts();
        Self { columns, rows }
    }
}

pub(crate) struct Rows {
    pub columns: Vec<Output>,
    /// `None` if the rows have been worked out already.
    pub limit: Option<Limit>,
    batches: BoxStream<'static, Result<Batch>>,
    /// What a portal has not taken of the last batch.
    rest: Option<Batch>,
    tag: Option<String>,
}

impl Rows {
    pub(crate) fn streamed(
        columns: Vec<Output>,
        batches: BoxStream<'static, Result<Batch>>,
        limit: Option<Limit>,
    ) -> Self {
        Self { columns, limit, batches, rest: None, tag: None }
    }

    pub(crate) fn ready(columns: Vec<Output>, batches: Vec<Batch>) -> Self {
        Self::streamed(columns, futures::stream::iter(batches).map(Ok).boxed(), None)
    }

    pub(crate) fn buffered(columns: Vec<Output>, rows: RowBuffer) -> Self {
        Self::streamed(columns, futures::stream::iter(rows.into_batches()).boxed(), None)
    }

    pub(crate) fn of_text<const N: usize>(columns: [(&str, Vec<String>); N]) -> Self {
        let rows = columns.first().map_or(0, |column| column.1.len());
        let (outputs, columns) = (columns.into_iter())
            .map(|(name, values)| {
                let values: ArrayRef = Arc::new(StringArray::from(values));
                (
                    Output {
                        name: name.to_owned(),
                        sql_type: Type::Text,
                        origin: Default::default(),
                    },
                    values,
                )
            })
            .unzip();
        Self::ready(outputs, vec![Batch { columns, rows }])
    }

    /// Gives it a command tag other than `SELECT n`.
    pub(crate) fn tagged(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    pub(crate) fn tag(&self, rows_sent: usize) -> String {
        self.tag.clone().unwrap_or_else(|| format!("SELECT {rows_sent}"))
    }

    /// The next rows, at most `max_rows` and never none. Each column has exactly its output's type.
    pub(crate) async fn next(&mut self, max_rows: usize) -> Result<Option<Batch>> {
        let mut batch = loop {
            let batch = match (self.rest.take(), &self.limit) {
                (Some(rest), _) => Some(rest),
                (None, None) => self.batches.next().await.transpose()?,
                (None, Some(limit)) => {
                    tokio::task::consume_budget().await;
                    let batches = &mut self.batches;
                    limit.run(async { batches.next().await.transpose() }).await?
                }
            };
            match batch {
                Some(batch) if batch.rows == 0 => {}
                Some(batch) => break batch,
                None => return Ok(None),
            }
        };
        if batch.rows > max_rows {
            self.rest = Some(batch.slice(max_rows, batch.rows - max_rows));
            batch = batch.slice(0, max_rows);
        }
        for (column, output) in batch.columns.iter_mut().zip(&self.columns) {
            if *column.data_type() != output.sql_type.arrow() {
                *column = noetl_types::cast(column, &output.sql_type)?;
            }
        }
        Ok(Some(batch))
    }
}
