//! The `query` source: one statement, run read-only and streamed.

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use mysql_async::{BinaryProtocol, Conn, QueryResult, Statement, prelude::Queryable};
use noetl_connect::{
    Chunk, Discovered, Environment, Operation, Piece, Pieces, Source, Split, Variables,
};
use noetl_core::{Error, Result};
use noetl_database::rows::Cutter;
use noetl_pb::Column;

use crate::{
    server::{Server, failure},
    types::{Kind, TextRow},
};

/// Templates are escaped by the rules of standard SQL, which these modes turn on.
const SESSION: &str = "SET SESSION TRANSACTION READ ONLY; \
    SET sql_mode = concat_ws(',', nullif(@@sql_mode, ''), 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES')";

pub(crate) struct QuerySource {
    auth: String,
    template: String,
    environment: Environment,
}

impl QuerySource {
    pub(crate) fn new(auth: &str, template: &str, environment: &Environment) -> Self {
        let (auth, template) = (auth.to_owned(), template.to_owned());
        Self { auth, template, environment: environment.clone() }
    }

    /// As a prepared statement, the query cannot be several, and its floats arrive exactly.
    async fn prepare(&self, variables: &Variables) -> Result<(Conn, Statement)> {
        let sql = self.environment.scope(variables).mysql(&self.template)?;
        let mut connection = Server::of(&self.auth, &self.environment)?.connect().await?;
        connection.query_drop(SESSION).await.map_err(failure)?;
        let statement = connection.prep(sql).await.map_err(failure)?;
        if statement.num_columns() == 0 {
            return Err(Error::failed("a source's `query` must return rows"));
        }
        Ok((connection, statement))
    }
}

fn describe(columns: &[mysql_async::Column]) -> Vec<(String, Kind)> {
    columns.iter().map(|column| (column.name_str().into(), Kind::of_result(column))).collect()
}

#[async_trait]
impl Source for QuerySource {
    async fn discover(&self, variables: &Variables) -> Result<Discovered> {
        let (connection, statement) = self.prepare(variables).await?;
        connection.disconnect().await.map_err(failure)?;
        let spec = |(name, kind): (String, Kind)| Column::new(&name, kind.sql_type());
        Ok(describe(&statement.columns()).into_iter().map(spec).collect::<Vec<_>>().into())
    }

    async fn open(&self, variables: &Variables, _: &Split, _: Option<Bytes>) -> Result<Pieces> {
        let (mut connection, statement) = self.prepare(variables).await?;
        let chunks = try_stream! {
            let result = connection.exec_iter(statement, ()).await.map_err(failure)?;
            let columns = describe(result.columns_ref());
            for await chunk in chunks(result, columns) {
                yield chunk?;
            }
            connection.disconnect().await.map_err(failure)?;
        };
        let piece = |chunk| Piece { chunk, offset: Bytes::new() };
        Ok(Box::pin(chunks.map_ok(piece)))
    }
}

/// Cuts a result, which has these columns, into chunks.
pub(crate) fn chunks<'a>(
    mut result: QueryResult<'a, 'static, BinaryProtocol>,
    columns: Vec<(String, Kind)>,
) -> impl Stream<Item = Result<Chunk>> + 'a {
    let (names, kinds): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let (mut cutter, mut text) = (Cutter::new(names), TextRow::default());
    try_stream! {
        while let Some(row) = result.next().await.map_err(failure)? {
            text.clear();
            for (kind, value) in kinds.iter().zip(row.unwrap()) {
                let changed = |_| Error::unavailable("a column changed while it was read");
                text.push(kind, &value).map_err(changed)?;
            }
            cutter.push(Operation::Upsert, &text.cells());
            if cutter.is_full() {
                yield cutter.cut()?;
            }
        }
        if !cutter.is_empty() {
            yield cutter.cut()?;
        }
    }
}
