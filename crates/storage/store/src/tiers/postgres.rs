//! The DB tier: one row of `noetl.result_data` for each result. `payload` has its exact bytes, and
//! `data` has them as `jsonb`, for queries, if Postgres can read them as that.
//!
//! Each statement is unnamed, and in a transaction, which keeps it on one of a pooler's connections.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use noetl_core::{Error, ErrorKind, Result, Settings};
use sqlx::{
    Connection, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::sync::OnceCell;

use crate::{PutOptions, records::Entry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const UNDEFINED_TABLE: &str = "42P01";
/// `CREATE SCHEMA IF NOT EXISTS` would need the right to make one even if it is there.
const CREATE: &str = "
    DO $$ BEGIN IF to_regnamespace('noetl') IS NULL THEN CREATE SCHEMA noetl; END IF; END $$;
    CREATE TABLE IF NOT EXISTS noetl.result_data (
        ref text NOT NULL,
        execution_id text NOT NULL,
        name text NOT NULL,
        content_type text NOT NULL,
        created_at timestamptz NOT NULL DEFAULT now(),
        data jsonb,
        payload bytea NOT NULL,
        -- A hash index takes refs of any length.
        EXCLUDE USING hash (ref WITH =)
    )";
const INSERT: &str = "
    INSERT INTO noetl.result_data (ref, execution_id, name, content_type, payload, data)
    VALUES ($1, $2, $3, $4, $5, CASE WHEN $6 THEN convert_from($5, 'UTF8')::jsonb END)";

pub(crate) struct Postgres {
    pub(crate) settings: Arc<Settings>,
    pub(crate) pool: OnceCell<PgPool>,
}

impl Postgres {
    pub(crate) fn is_set_up(&self) -> bool {
        self.options().is_some()
    }

    fn options(&self) -> Option<Result<PgConnectOptions>> {
        let url = self.settings.postgres_url.as_ref().filter(|url| !url.expose().is_empty())?;
        let invalid = |_| Error::invalid("NOETL_POSTGRES_URL is not a postgres:// URL");
        // A pooler refuses this start-up parameter.
        Some(
            url.expose()
                .parse::<PgConnectOptions>()
                .map(|own| own.extra_float_digits(None))
                .map_err(invalid),
        )
    }

    fn required_options(&self) -> Result<PgConnectOptions> {
        let unset = || Error::failed("the `db` tier needs PostgreSQL: set NOETL_POSTGRES_URL");
        self.options().ok_or_else(unset)?
    }

    /// Connects directly. The pool would report only a timeout, and hide the cause.
    pub(crate) async fn connect(&self) -> Result<PgConnection> {
        let options = self.required_options()?;
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, PgConnection::connect_with(&options));
        connected.await.map_err(|_| Error::unavailable("PostgreSQL: no answer"))?.map_err(failure)
    }

    async fn pool(&self) -> Result<&PgPool> {
        let open = || async {
            self.ensure_table().await?;
            let pool = PgPoolOptions::new().max_connections(4).acquire_timeout(CONNECT_TIMEOUT);
            Ok(pool.connect_lazy_with(self.required_options()?))
        };
        self.pool.get_or_try_init(open).await
    }

    async fn ensure_table(&self) -> Result<()> {
        let mut connection = self.connect().await?;
        let exists =
            sqlx::raw_sql("SELECT FROM pg_class WHERE oid = to_regclass('noetl.result_data')");
        let exists = exists.execute(&mut connection).await.map_err(failure)?.rows_affected() > 0;
        // Of two processes that create it at once, one fails, and finds it there next time.
        if !exists && sqlx::raw_sql(CREATE).execute(&mut connection).await.is_err() {
            sqlx::raw_sql(CREATE).execute(&mut connection).await.map_err(failure)?;
        }
        let _ = connection.close().await;
        Ok(())
    }

    /// Runs a query. If the table has been dropped, this creates it and runs the query again.
    async fn query<'a, T, F: Future<Output = sqlx::Result<T>>>(
        &'a self,
        query: impl Fn(&'a PgPool) -> F,
    ) -> Result<T> {
        let pool = self.pool().await?;
        match query(pool).await {
            Err(error) if has_class(&error, &[UNDEFINED_TABLE]) => {
                tracing::warn!("the table noetl.result_data is gone, so it is created again");
            }
            outcome => return outcome.map_err(failure),
        }
        self.ensure_table().await?;
        query(pool).await.map_err(failure)
    }

    pub(crate) async fn put(
        &self,
        entry: &Entry,
        options: &PutOptions,
        bytes: &[u8],
    ) -> Result<()> {
        let envelope = &entry.envelope;
        let inserted = self.query(|pool| async move {
            let insert = |as_json: bool| async move {
                let mut transaction = pool.begin().await?;
                let names =
                    [&envelope.uri, &options.execution, &options.name, &envelope.meta.content_type];
                let query =
                    names.into_iter().fold(sqlx::query(INSERT), |query, name| query.bind(name));
                query
                    .bind(bytes)
                    .bind(as_json)
                    .persistent(false)
                    .execute(&mut *transaction)
                    .await?;
                transaction.commit().await
            };
            match insert(envelope.meta.content_type.contains("json")).await {
                // Classes 22 and 54: not JSON after all, or JSON that `jsonb` cannot hold.
                Err(error) if has_class(&error, &["22", "54"]) => insert(false).await,
                inserted => inserted,
            }
        });
        inserted.await
    }

    pub(crate) async fn get(&self, uri: &str) -> Result<Option<Bytes>> {
        let select = "SELECT payload FROM noetl.result_data WHERE ref = $1";
        let found: Option<Vec<u8>> = self
            .query(|pool| async move {
                let mut transaction = pool.begin().await?;
                let found = sqlx::query_scalar(select)
                    .bind(uri)
                    .persistent(false)
                    .fetch_optional(&mut *transaction)
                    .await?;
                transaction.commit().await.map(|()| found)
            })
            .await?;
        Ok(found.map(Bytes::from))
    }

    pub(crate) async fn delete(&self, uri: &str) -> Result<()> {
        let delete = "DELETE FROM noetl.result_data WHERE ref = $1";
        self.query(|pool| async move {
            let mut transaction = pool.begin().await?;
            sqlx::query(delete).bind(uri).persistent(false).execute(&mut *transaction).await?;
            transaction.commit().await
        })
        .await
    }
}

fn has_class(error: &sqlx::Error, classes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| classes.iter().any(|class| code.starts_with(class)))
}

pub(crate) fn failure(error: sqlx::Error) -> Error {
    let is_transient =
        error.as_database_error().is_none() || has_class(&error, &["08", "40", "53", "57"]);
    let kind = if is_transient { ErrorKind::Unavailable } else { ErrorKind::Failed };
    Error::with_causes(kind, &error).context("PostgreSQL")
}
