//! The patient-facility-throughput example (`examples/pft`), beside a bare async client.
//!
//! The client makes the same calls at the same concurrency, and for each claim writes the records
//! and counts and pops the queue in one transaction. Each side gets a new PostgreSQL and mock API.

use std::{fs, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_testkit::{Noetl, Postgres, Process, free_port, http_status, in_repository};
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};

use crate::measure::measure;

/// The patient-facility-throughput example, beside a bare async client
#[derive(Args)]
pub(crate) struct Options {
    /// In each of 10 facilities
    #[arg(long, default_value_t = 1000)]
    patients: u32,
    #[arg(long, default_value_t = 32)]
    concurrency: usize,
    /// What each API call takes
    #[arg(long, default_value_t = 20)]
    latency_ms: u32,
}

const TARGETS: &str = "
    CREATE TABLE pft_test_patient_records (
        facility_mapping_id int, patient_id int, data_type text, record_id int, detail jsonb,
        PRIMARY KEY (facility_mapping_id, patient_id, data_type, record_id));
    CREATE TABLE pft_test_validation_log (
        facility_mapping_id int, data_type text, count_done bigint, count_total int, records bigint,
        PRIMARY KEY (facility_mapping_id, data_type))";

const CLAIM: &str = "
    SELECT facility_mapping_id, patient_id, data_type FROM pft_test_patient_work_queue
    WHERE status = 'pending' ORDER BY 1, 2, 3 LIMIT 200";

const WRITE_AND_POP: &str = "
    WITH fetched AS (
        SELECT * FROM jsonb_to_recordset($1) AS row (facility int, patient int, type text, data jsonb)
    ), written AS (
        INSERT INTO pft_test_patient_records
        SELECT facility, patient, type, record_id, detail
        FROM fetched, jsonb_to_recordset(data) AS record (record_id int, detail jsonb)
        ON CONFLICT (facility_mapping_id, patient_id, data_type, record_id)
        DO UPDATE SET detail = excluded.detail
    ), counted AS (
        INSERT INTO pft_test_validation_log AS log
        SELECT facility, type, count(*), min(patients), sum(jsonb_array_length(data))
        FROM fetched JOIN pft_test_facilities ON facility_mapping_id = facility GROUP BY 1, 2
        ON CONFLICT (facility_mapping_id, data_type) DO UPDATE
        SET count_done = log.count_done + excluded.count_done, records = log.records + excluded.records
    )
    UPDATE pft_test_patient_work_queue SET status = 'done' FROM fetched
    WHERE (facility_mapping_id, patient_id, data_type) = (facility, patient, type)";

const OUTCOME: &str = "
    SELECT facility_mapping_id, data_type, count_done, count_total, records
    FROM pft_test_validation_log ORDER BY 1, 2;
    SELECT count(*), sum(hashtext(r::text)) FROM pft_test_patient_records r;
    SELECT status, count(*) FROM pft_test_patient_work_queue GROUP BY 1";

pub(crate) fn run(options: &Options) -> Result<()> {
    let (bare, expected) = on_new_services(options, |_, database, api| {
        let started = Instant::now();
        tokio::runtime::Runtime::new()?.block_on(bare_client(
            database,
            api,
            options.concurrency,
        ))?;
        Ok(started.elapsed().as_secs_f64())
    })?;
    let (run, found) = on_new_services(options, |noetl, database, api| {
        let playbook = fs::read_to_string(in_repository("examples/pft/playbook.yaml"))?;
        ensure!(playbook.contains("concurrency: 32"), "the example's concurrency has changed");
        noetl.write(
            "pft.yaml",
            playbook.replace("concurrency: 32", &format!("concurrency: {}", options.concurrency)),
        );
        noetl.set("NOETL_CREDENTIAL_PG_K8S", database);
        measure(
            noetl.command(
                "noetl",
                &["run", "pft.yaml", "--quiet", "--set", &format!("api_url={api}")],
            ),
        )
    })?;
    ensure!(found == expected, "NoETL wrote\n{found}\nand the bare client\n{expected}");
    let Options { patients, concurrency, latency_ms } = options;
    println!(
        "10 facilities × {patients} patients × 5 types, {concurrency} calls at once, {latency_ms} ms a call"
    );
    println!("bare client  {bare:.2} s");
    println!(
        "NoETL        {:.2} s, {:.2}× ({:.1} s of CPU, {:.0} MB at most)",
        run.seconds,
        run.seconds / bare,
        run.cpu_seconds,
        run.peak_mb
    );
    Ok(())
}

/// Starts a new PostgreSQL and mock API for `work`. Returns its result, and a digest of what it
/// left in the database.
fn on_new_services<T>(
    options: &Options,
    work: impl FnOnce(&mut Noetl, &str, &str) -> Result<T>,
) -> Result<(T, String)> {
    let (mut noetl, postgres, port) = (Noetl::new(), Postgres::start(), free_port());
    let setup = fs::read_to_string(in_repository("examples/pft/setup.sql"))?;
    postgres.psql(
        &setup.replace(":facilities", "10").replace(":patients", &options.patients.to_string()),
    );
    postgres.psql(TARGETS);
    let mut mock = Command::new(in_repository("examples/pft/mock_api.py"));
    mock.args(["--port", &port.to_string(), "--latency-ms", &options.latency_ms.to_string()]);
    let mut mock = Process::start(mock, &noetl.dir().join("mock.log"));
    mock.wait_until("the mock API", || http_status(port, "/calls").is_some());
    let result = work(&mut noetl, &postgres.url(), &format!("http://127.0.0.1:{port}"))?;
    Ok((result, postgres.psql(OUTCOME)))
}

async fn bare_client(database: &str, api: &str, concurrency: usize) -> Result<()> {
    let (mut database, http) = (PgConnection::connect(database).await?, reqwest::Client::new());
    loop {
        let claimed: Vec<(i32, i32, String)> =
            sqlx::query_as(CLAIM).fetch_all(&mut database).await?;
        if claimed.is_empty() {
            return Ok(());
        }
        let fetches = stream::iter(claimed).map(|row| fetch(&http, api, row));
        let fetched: Vec<Value> = fetches.buffer_unordered(concurrency).try_collect().await?;
        sqlx::query(WRITE_AND_POP).bind(Value::from(fetched)).execute(&mut database).await?;
    }
}

async fn fetch(http: &reqwest::Client, api: &str, row: (i32, i32, String)) -> Result<Value> {
    let (facility, patient, data_type) = row;
    let mut data = Vec::new();
    for number in 1.. {
        let url =
            format!("{api}/facilities/{facility}/patients/{patient}/{data_type}?page={number}");
        let mut page: Value = http.get(url).send().await?.error_for_status()?.json().await?;
        data.append(page["data"].as_array_mut().context("a page has no data")?);
        if page["paging"]["hasMore"] != true {
            break;
        }
    }
    Ok(json!({"facility": facility, "patient": patient, "type": data_type, "data": data}))
}
