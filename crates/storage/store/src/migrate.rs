//! Copies objects out of the NATS Object Store, and rewrites the control tables' references to them.
//!
//! An object's new ref is derived from its URI. The ref is registered only after the copy has been
//! read back, and references are rewritten only after that. So a migration may stop anywhere and be
//! repeated.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_nats::jetstream::{self, object_store::Object};
use async_stream::try_stream;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use noetl_core::{Context, Error, MB, Result};
use noetl_net::connect_nats;
use noetl_pb::Migrated;
use sqlx::{AssertSqlSafe, PgConnection};
use tokio_util::io::ReaderStream;

use crate::{
    ByteStream, PutOptions, ResultStore, Scope, find_legacy_uris, legacy,
    payload::{self, once, verified},
    records::Location,
    rewrite_legacy_uris,
    store::Tiers,
    tiers::{bucket, kv, postgres},
    uri::{RefKind, Uri, is_plain_key},
    write::new_entry,
};

/// Where the Python NoETL kept results of its `object` tier.
const PYTHON_BUCKET: &str = "noetl_result_objects";
const EXECUTION: &str = "migrated";
/// An object with chunks missing would otherwise be waited for without end.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const COLUMNS: &str = "
    SELECT format('%I.%I', nspname, relname), quote_ident(attname), format_type(atttypid, NULL)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = 'noetl' AND relkind = 'r' AND relname <> 'result_data'
      AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
      AND atttypid = ANY ('{text,varchar,json,jsonb,text[]}'::regtype[])
    ORDER BY 1, 2";

impl ResultStore {
    /// Migrates these URIs, the whole of Python's bucket, and what the control tables refer to.
    pub(crate) fn migrate(
        &self,
        uris: Vec<String>,
        dry_run: bool,
    ) -> BoxStream<'static, Result<Migrated>> {
        let tiers = self.tiers.clone();
        Box::pin(try_stream! {
            let nats = connect_nats(&tiers.kv.settings).await.context("migrating")?;
            let mut migration = Migration {
                tiers, nats: jetstream::new(nats), dry_run, refs: BTreeMap::new(), reports: Vec::new(),
            };
            for uri in uris.into_iter().chain(migration.python_uris().await?) {
                migration.object(uri).await;
                for report in migration.reports.drain(..) {
                    yield report;
                }
            }
            if migration.tiers.postgres.is_set_up() {
                let mut connection = migration.tiers.postgres.connect().await?;
                let columns = sqlx::query_as(COLUMNS).fetch_all(&mut connection).await;
                for column in columns.map_err(postgres::failure)? {
                    migration.column(&mut connection, column).await?;
                    for report in migration.reports.drain(..) {
                        yield report;
                    }
                }
            }
        })
    }
}

struct Migration {
    tiers: Arc<Tiers>,
    nats: jetstream::Context,
    dry_run: bool,
    /// Each URI seen, with its new ref. One that failed maps to itself.
    refs: BTreeMap<String, String>,
    reports: Vec<Migrated>,
}

impl Migration {
    async fn python_uris(&self) -> Result<Vec<String>> {
        let streams: Vec<_> =
            self.nats.stream_names().try_collect().await.map_err(|e| kv::failure(&e))?;
        if !streams.contains(&format!("OBJ_{PYTHON_BUCKET}")) {
            return Ok(Vec::new());
        }
        let bucket =
            self.nats.get_object_store(PYTHON_BUCKET).await.map_err(|e| kv::failure(&e))?;
        let objects = bucket.list().await.map_err(|e| kv::failure(&e))?;
        let uris =
            objects.map_ok(|object| format!("nats_object://{PYTHON_BUCKET}/{}", object.name));
        uris.try_collect().await.map_err(|e| kv::failure(&e))
    }

    async fn object(&mut self, source: String) {
        if self.refs.contains_key(&source) {
            return;
        }
        let report = self.copy(&source).await.unwrap_or_else(|error| Migrated {
            outcome: "failed".to_owned(),
            error: error.to_string(),
            ..Default::default()
        });
        let new_ref = if report.error.is_empty() { &report.r#ref } else { &source };
        self.refs.insert(source.clone(), new_ref.clone());
        self.reports.push(Migrated { source, ..report });
    }

    async fn copy(&self, source: &str) -> Result<Migrated> {
        let (bucket_name, key) = legacy::split(source)
            .ok_or_else(|| Error::invalid("it is not a URI such as nats_object://bucket/key"))?;
        let name = format!("{bucket_name}/{key}");
        let id = u64::from_str_radix(&payload::sha256(name.as_bytes())[..16], 16)
            .map_err(Error::internal)?;
        let uri = Uri::new(EXECUTION, RefKind::Result, &name, id)?;
        let report = |outcome: &str, size| Migrated {
            r#ref: uri.to_string(),
            outcome: outcome.to_owned(),
            size,
            ..Default::default()
        };
        if let Some(entry) = self.tiers.records.entry(&uri).await? {
            return Ok(report("present", entry.value.envelope.meta.bytes));
        }
        let from = self.nats.get_object_store(bucket_name).await.map_err(|e| kv::failure(&e))?;
        let object = from.get(key).await.map_err(|e| kv::failure(&e))?;
        let size = object.info().size as u64;
        if self.dry_run {
            return Ok(report("planned", size));
        }

        // Under Python's own key, envelopes that say `store: object` find it with no rewriting.
        let keeps_key = bucket_name == PYTHON_BUCKET && is_plain_key(key) && key.len() < 250;
        let key = if keeps_key { key.to_owned() } else { uri.storage_key() };
        let (cloud, path) = (&self.tiers.buckets.cloud, bucket::path(&key)?);
        let mut bytes = if size == 0 { once(Default::default()) } else { read_object(object) };
        let start = payload::read_up_to(&mut bytes, 2).await?;
        let (is_gzip, is_json) = (payload::is_gzip(&start), bucket_name == PYTHON_BUCKET);
        let copied =
            payload::upload_and_hash(cloud, &path, once(start).chain(bytes).boxed()).await?;
        if copied.bytes != size {
            return Err(Error::corrupt(format!("NATS gave {} of its {size} bytes", copied.bytes)));
        }
        let mut copy =
            verified(payload::download(cloud.clone(), path).await?, copied.sha256.clone());
        while copy.try_next().await.context("reading the copy back")?.is_some() {}

        let options = PutOptions { name, ..Default::default() };
        let mut entry =
            new_entry(&uri, &options, self.tiers.buckets.cloud_tier(), Scope::Forever, is_json);
        entry.place = Location::Key(key);
        entry.set_fingerprint(copied);
        if is_gzip && is_json {
            entry.envelope.meta.compression = "gzip".to_owned();
        }
        self.tiers.register(&entry).await?;
        Ok(report("copied", size))
    }

    /// Rewrites the legacy URIs in one column. Postgres has already quoted the names. A row that
    /// changes meanwhile is left for the next migration.
    async fn column(
        &mut self,
        connection: &mut PgConnection,
        (table, column, sql_type): (String, String, String),
    ) -> Result<()> {
        let select = format!(
            "SELECT t.ctid::text AS place, t.{column}::text AS value FROM {table} t \
             WHERE t.ctid > $1::tid AND t.{column}::text ~ $2 ORDER BY t.ctid LIMIT 200"
        );
        let update = format!(
            "UPDATE {table} SET {column} = $1::{sql_type} WHERE ctid = $2::tid AND {column}::text = $3"
        );
        let (source, mut after, mut size) = (format!("{table}.{column}"), "(0,0)".to_owned(), 0);
        loop {
            let page = sqlx::query_as(AssertSqlSafe(select.as_str()))
                .bind(&after)
                .bind(legacy::SCHEME_PATTERN);
            let page: Vec<(String, String)> = page
                .fetch_all(&mut *connection)
                .await
                .map_err(postgres::failure)
                .context(&source)?;
            let Some((last, _)) = page.last() else { break };
            after.clone_from(last);
            for (ctid, old) in page {
                for uri in find_legacy_uris(old.as_bytes()) {
                    self.object(uri).await;
                }
                let new = String::from_utf8_lossy(&rewrite_legacy_uris(old.as_bytes(), &self.refs))
                    .into_owned();
                if new != old && self.dry_run {
                    size += 1;
                } else if new != old {
                    let update =
                        sqlx::query(AssertSqlSafe(update.as_str())).bind(new).bind(ctid).bind(old);
                    let done = update.execute(&mut *connection).await.map_err(postgres::failure);
                    size += done.context(&source)?.rows_affected();
                }
            }
        }
        if size > 0 {
            let outcome = if self.dry_run { "planned" } else { "rewritten" }.to_owned();
            self.reports.push(Migrated { source, outcome, size, ..Default::default() });
        }
        Ok(())
    }
}

/// The NATS client checks the object's digest as its last bytes arrive.
fn read_object(object: Object) -> ByteStream {
    let stream = try_stream! {
        let mut chunks = ReaderStream::with_capacity(object, MB as usize);
        let stalled = |_| Error::unavailable("NATS stopped sending the object");
        while let Some(chunk) = tokio::time::timeout(READ_TIMEOUT, chunks.next()).await.map_err(stalled)? {
            yield chunk.context("NATS")?;
        }
    };
    stream.fuse().boxed()
}
