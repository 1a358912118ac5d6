//! The DuckDB tier: the table `results` in a file of this worker's. The file is open only during a
//! call, so that other tools can query it in between.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use noetl_core::{Result, Settings};
use noetl_libduckdb::{Connection, Parameter};
use tokio::sync::Mutex;

use crate::{PutOptions, records::Entry};

const CREATE: &str = "CREATE TABLE IF NOT EXISTS results \
    (ref VARCHAR, execution_id VARCHAR, name VARCHAR, created_micros BIGINT, payload BLOB)";

pub(crate) struct DuckDb {
    pub(crate) settings: Arc<Settings>,
    pub(crate) file: Arc<Mutex<PathBuf>>,
}

impl DuckDb {
    pub(crate) async fn put(
        &self,
        entry: &Entry,
        options: &PutOptions,
        bytes: Bytes,
    ) -> Result<()> {
        let created = entry.created_micros.to_string();
        let texts = [&entry.envelope.uri, &options.execution, &options.name, &created];
        let mut row: Vec<_> = texts.map(|text| Parameter::Text(text.clone())).into();
        row.push(Parameter::Blob(bytes));
        self.run("INSERT INTO results VALUES ($1, $2, $3, $4::BIGINT, $5)", row).await.map(drop)
    }

    pub(crate) async fn get(&self, uri: &str) -> Result<Option<Bytes>> {
        let uri = vec![Parameter::Text(uri.to_owned())];
        let found = self.run("SELECT payload FROM results WHERE ref = $1", uri).await?;
        Ok(found.into_iter().next().map(Bytes::from))
    }

    pub(crate) async fn delete(&self, uris: &[String]) -> Result<()> {
        if !uris.is_empty() {
            let sql = "DELETE FROM results WHERE ref IN (SELECT unnest(string_split($1, ' ')))";
            self.run(sql, vec![Parameter::Text(uris.join(" "))]).await?;
        }
        Ok(())
    }

    pub(crate) async fn refs_before(&self, micros: i64) -> Result<Vec<String>> {
        if !self.file.lock().await.exists() {
            return Ok(Vec::new());
        }
        let sql = "SELECT ref FROM results WHERE created_micros < $1::BIGINT";
        let refs = self.run(sql, vec![Parameter::Text(micros.to_string())]).await?;
        Ok(refs.iter().map(|uri| String::from_utf8_lossy(uri).into_owned()).collect())
    }

    async fn run(&self, sql: &'static str, parameters: Vec<Parameter>) -> Result<Vec<Vec<u8>>> {
        let (settings, file) = (self.settings.clone(), self.file.clone().lock_owned().await);
        tokio::task::spawn_blocking(move || {
            let connection = Connection::open(&settings, Some(&file), false)?;
            connection.run_script(CREATE)?;
            Ok(connection.prepare(sql)?.run(&parameters)?.strings())
        })
        .await?
    }
}
