//! A blocking client of the Postgres protocol that gives every value as text.

use sqlx::{AssertSqlSafe, Connection, PgConnection, Row as _, ValueRef, postgres::PgRow};
use tokio::runtime::Runtime;

pub(crate) type Row = Vec<Option<String>>;

pub(crate) struct Client {
    connection: PgConnection,
    runtime: Runtime,
}

impl Client {
    pub(crate) fn connect(url: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { connection: runtime.block_on(PgConnection::connect(url)).unwrap(), runtime }
    }

    pub(crate) fn try_run(&mut self, sql: &str) -> Result<Vec<Row>, sqlx::Error> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.connection);
        Ok(self.runtime.block_on(rows)?.iter().map(texts).collect())
    }

    pub(crate) fn run(&mut self, sql: &str) -> Vec<Row> {
        self.try_run(sql).unwrap_or_else(|error| panic!("{error}\nin: {sql:.2000}"))
    }

    /// Loads rows in the text format of COPY, with `|` between values.
    pub(crate) fn copy(&mut self, table: &str, lines: &str) {
        let statement = format!("COPY {table} FROM STDIN (DELIMITER '|')");
        self.runtime.block_on(async {
            let mut copy = self.connection.copy_in_raw(&statement).await.unwrap();
            copy.send(lines.as_bytes()).await.unwrap();
            copy.finish().await.unwrap();
        });
    }
}

fn texts(row: &PgRow) -> Row {
    let text = |column| {
        let value = row.try_get_raw(column).unwrap();
        (!value.is_null()).then(|| value.as_str().unwrap().to_owned())
    };
    (0..row.len()).map(text).collect()
}
