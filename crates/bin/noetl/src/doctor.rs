//! `noetl doctor`: tries each service that the settings name, and says what to fix.

use std::{collections::BTreeSet, env, fs, path::Path, sync::Arc, time::Duration};

use noetl_connect::{Environment, Shared};
use noetl_core::{Context, Credential, Error, Result, Secret, Settings};
use noetl_net::Security;
use noetl_pb::StatusRequest;
use object_store::ObjectStoreExt;
use sqlx::{Connection, PgConnection};

use crate::{
    engine::{Needs, Target},
    output::data,
    playbook::PlaybookFile,
};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Report {
    problems: usize,
}

impl Report {
    async fn check(
        &mut self,
        what: &str,
        advice: &str,
        probe: impl Future<Output = Result<String>>,
    ) -> Result<()> {
        let late = || Err(Error::unavailable(format!("no answer in {} s", PATIENCE.as_secs())));
        match tokio::time::timeout(PATIENCE, probe).await.unwrap_or_else(|_| late()) {
            Ok(found) => data(format_args!("ok    {what}: {found}")),
            Err(error) => {
                self.problems += 1;
                data(format!("FAIL  {what}: {error}\n      {advice}").trim_end())
            }
        }
    }

    fn conclude(self) -> Result<()> {
        match self.problems {
            0 => Ok(()),
            1 => Err(Error::failed("1 check failed")),
            problems => Err(Error::failed(format!("{problems} checks failed"))),
        }
    }
}

fn unused(what: &str, consequence: &str) -> Result<()> {
    data(format_args!("-     {what}: {consequence}"))
}

fn given(url: &Option<Secret>) -> Option<&str> {
    url.as_ref().map(Secret::expose).filter(|url| !url.is_empty())
}

pub(crate) async fn run(target: &Target) -> Result<()> {
    let (settings, mut report) = (&target.settings, Report::default());
    let advice = "check NOETL_API_TOKEN, NOETL_TLS_CERT, NOETL_TLS_KEY and NOETL_TLS_CA";
    report.check("security", advice, async { security(settings) }).await?;
    if target.is_embedded() {
        let advice = "set NOETL_DATA_DIR to a folder that this user may write";
        report.check("data directory", advice, async { writable(&settings.data_dir) }).await?;
    } else {
        let advice = "check --server and NOETL_API_TOKEN, and that the roles are running";
        report.check("cluster", advice, cluster(target)).await?;
    }
    let (memory_mb, slots) =
        (settings.memory_limit().bytes() / noetl_core::MB, settings.parallelism());
    report
        .check("size", "", async { Ok(format!("{memory_mb} MB of memory, {slots} slots")) })
        .await?;
    let advice = "check the bucket, endpoint and keys, or NOETL_OBJECT_DIR";
    report.check("object store", advice, object_store(settings)).await?;
    match given(&settings.nats_url) {
        Some(_) => {
            let advice = "check NATS_URL, NATS_USER and NATS_PASSWORD, and start NATS with -js";
            report.check("NATS", advice, nats(settings)).await?;
        }
        None => unused("NATS", "NATS_URL is not set, so the KV tier is embedded")?,
    }
    match given(&settings.postgres_url) {
        Some(url) => report.check("PostgreSQL", "check NOETL_POSTGRES_URL", postgres(url)).await?,
        None => unused("PostgreSQL", "NOETL_POSTGRES_URL is not set, so there is no DB tier")?,
    }
    let duckdb = noetl_libduckdb::query(settings, None, "SELECT 1", false).await;
    if duckdb.is_ok() || settings.duckdb_library.is_some() {
        let advice = "set NOETL_DUCKDB_LIBRARY to libduckdb's path";
        report.check("DuckDB", advice, async { duckdb.map(|_| "runs a query".into()) }).await?;
    } else {
        unused("DuckDB", "NOETL_DUCKDB_LIBRARY is not set, so `duckdb` steps cannot run")?;
    }
    for (what, variable, folder) in [
        ("file root", "NOETL_FILE_ROOT", &settings.file_root),
        ("credentials folder", "NOETL_CREDENTIALS_DIR", &settings.credentials_dir),
    ] {
        let Some(folder) = folder else { continue };
        let readable = fs::read_dir(folder).context(folder.display());
        let readable = async { readable.map(|_| folder.display().to_string()) };
        report.check(what, &format!("check {variable}"), readable).await?;
    }
    for name in credential_names(settings) {
        let advice = "check its host, user and password; it is a URL, `key=value` pairs, a token or a JSON object";
        report.check(&format!("credential `{name}`"), advice, credential(settings, &name)).await?;
    }
    report.conclude()
}

/// Asks the server of each capture what stands in its way.
pub(crate) async fn check_playbook(file: &PlaybookFile, settings: &Settings) -> Result<()> {
    let request = file.read()?;
    let mut playbook = crate::playbook::parse(&request, settings).await?;
    noetl_playbook::apply_set(&mut playbook.workload, &request.set)?;
    let (mut report, mut statements) = (Report::default(), Vec::new());
    let captures = playbook
        .steps
        .iter()
        .filter_map(|step| Some((step, step.source().filter(|own| own.has_changes())?)));
    let captures: Vec<_> = captures.collect();
    for (step, source) in &captures {
        let environment = Environment {
            settings: Arc::new(settings.clone()),
            base_dir: request.base_dir.clone().into(),
            any_file: true,
            workload: playbook.workload.clone(),
            step: step.name.clone(),
            identity: probe_name(),
            shared: Shared::default(),
            records: Arc::new(noetl_connect::LocalRecords::default()),
            columns: Vec::new(),
        };
        let probe = async {
            let obstacles = source.tool.source(&environment)?.obstacles().await?;
            for statement in obstacles.iter().filter_map(|obstacle| obstacle.statement.clone()) {
                statements.extend((!statements.contains(&statement)).then_some(statement));
            }
            let problems: Vec<_> = obstacles.into_iter().map(|obstacle| obstacle.problem).collect();
            if problems.is_empty() {
                Ok("it can be captured".into())
            } else {
                Err(Error::failed(problems.join("; ")))
            }
        };
        report.check(&format!("source `{}`", step.name), "", probe).await?;
    }
    if captures.is_empty() {
        unused(&request.file_name, "it captures nothing; `noetl validate` checks the rest")?;
    }
    if !statements.is_empty() {
        data(format_args!("\n-- Have a DBA run:\n{}", statements.join("\n")))?;
    }
    report.conclude()
}

fn security(settings: &Settings) -> Result<String> {
    let security = Security::from_settings(settings)?;
    let token =
        security.token().map_or("no token, so only loopback is served", |_| "a token is set");
    Ok(format!("{token}; TLS is {}", if settings.tls_ca.is_some() { "on" } else { "off" }))
}

fn probe_name() -> String {
    format!("doctor-{:016x}", rand::random::<u64>())
}

fn writable(folder: &Path) -> Result<String> {
    let probe = folder.join(probe_name());
    let written = fs::create_dir_all(folder).and_then(|()| fs::write(&probe, "probe"));
    written.and_then(|()| fs::remove_file(&probe)).context(folder.display())?;
    Ok(format!("{} can be written", folder.display()))
}

async fn cluster(target: &Target) -> Result<String> {
    let status = target.with(Needs::Worker, async |engine| {
        engine.worker().await?;
        engine.client.status(StatusRequest {}).await
    });
    let status = status.await?;
    if status.compactors.is_empty() {
        return Err(Error::failed("no compactor is running, so writes will slow down"));
    }
    let (members, workers) = (status.members.len(), status.workers.len());
    Ok(format!(
        "meta members: {members}, workers: {workers}, compactors: {}",
        status.compactors.len()
    ))
}

async fn object_store(settings: &Settings) -> Result<String> {
    let store = noetl_objects::cloud(settings)?;
    let probe = probe_name().into();
    store.put(&probe, "probe".into()).await?;
    store.get(&probe).await?.bytes().await?;
    store.delete(&probe).await?;
    Ok(format!("{store} takes writes, reads and deletes"))
}

async fn nats(settings: &Settings) -> Result<String> {
    let server = noetl_net::connect_nats(settings).await?.server_info();
    if !server.jetstream {
        return Err(Error::failed("JetStream is off"));
    }
    Ok(format!("version {}, with JetStream", server.version))
}

async fn postgres(url: &str) -> Result<String> {
    let failed = |error| match error {
        // Its message could quote the password.
        sqlx::Error::Configuration(_) => {
            Error::invalid("it is not a URL such as postgresql://user@host/db")
        }
        error => Error::failed(error),
    };
    // A pooler refuses this start-up parameter.
    let options =
        url.parse::<sqlx::postgres::PgConnectOptions>().map_err(failed)?.extra_float_digits(None);
    let mut connection = PgConnection::connect_with(&options).await.map_err(failed)?;
    let settings = "SELECT current_setting('server_version'), current_setting('wal_level')";
    let (version, wal_level): (String, String) = sqlx::query_as(settings)
        .persistent(false)
        .fetch_one(&mut connection)
        .await
        .map_err(failed)?;
    Ok(describe_postgres(&version, &wal_level))
}

fn describe_postgres(version: &str, wal_level: &str) -> String {
    let cdc =
        if wal_level == "logical" { "ready for CDC" } else { "CDC would need wal_level = logical" };
    format!("PostgreSQL {version}; {cdc}")
}

fn credential_names(settings: &Settings) -> BTreeSet<String> {
    let variables = env::vars_os().filter_map(|(name, _)| {
        Some(name.to_str()?.strip_prefix("NOETL_CREDENTIAL_")?.to_lowercase())
    });
    let files = settings.credentials_dir.iter().flat_map(fs::read_dir).flatten().flatten();
    let files = files.filter(|file| file.path().is_file());
    let files = files.filter_map(|file| file.file_name().into_string().ok());
    variables.chain(files.filter(|name| !name.starts_with('.'))).collect()
}

async fn credential(settings: &Settings, name: &str) -> Result<String> {
    let credential = settings.credentials().get(name)?;
    if matches!(&credential, Credential::Text(text) if text.expose().is_empty()) {
        return Err(Error::failed("it is empty"));
    }
    for probe in noetl_connectors::builtin().credential_probes {
        if let Some(server) = probe(name, &credential, settings).await? {
            return Ok(server);
        }
    }
    Ok("well formed, but not tried: only a playbook says where it is used".to_owned())
}
