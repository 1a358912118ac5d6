//! Merging and garbage collection, seen from the object folder, the logs and `noetl status`.

use std::{collections::BTreeSet, fs, path::PathBuf};

use futures::TryStreamExt;
use noetl_testkit::{Noetl, Process, Server, free_port, http_status, metric, wait_until};
use rand::{RngCore, SeedableRng, rngs::StdRng};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, raw_sql};

use crate::serving::Sql;

const RUNS: &str = ".noetl/objects/state";
/// Where `Noetl::cluster` keeps its compactor.
const COMPACTOR: usize = 1;

pub(crate) fn runs(noetl: &Noetl) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(noetl.dir().join(RUNS)).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.extension() == Some("run".as_ref()))
        .collect()
}

async fn execute(connection: &mut PgConnection, statement: impl Into<String>) {
    raw_sql(AssertSqlSafe(statement.into())).execute(connection).await.unwrap();
}

struct Compactor {
    process: Process,
    port: u16,
}

impl Compactor {
    fn start(noetl: &Noetl, server: &Server, more: &[&str]) -> Self {
        let port = free_port();
        let arguments = ["--meta", &server.address, "--http-listen", &format!("127.0.0.1:{port}")];
        let mut process = noetl.start("noetl-compactor", &[&arguments, more].concat());
        process.wait_until("the compactor", || http_status(port, "/healthz") == Some(200));
        Self { process, port }
    }

    fn metric(&self, name: &str) -> u64 {
        metric(self.port, name)
    }
}

#[test]
fn many_short_runs_leave_few_objects() {
    let noetl = Noetl::new();
    noetl.write(
        "p.yaml",
        "- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: rows, kind: table, upstream: file, primary_key: [id]}",
    );
    let mut ever = BTreeSet::new();
    for round in 0..16 {
        let rows: String = (0..2000).map(|id| format!("{id},{round}\n")).collect();
        noetl.write("rows.csv", format!("id,round\n{rows}"));
        noetl.cli(&["run", "p.yaml"]);
        ever.extend(runs(&noetl));
    }
    let left = runs(&noetl).len();
    assert!(left * 2 < ever.len(), "{left} of {} objects are left", ever.len());
    assert_eq!(noetl.sql("SELECT count(*), min(round) FROM p.rows"), ["2000,15"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_wait_for_a_compactor_and_several_share_the_work() {
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    server.processes.remove(COMPACTOR);
    let mut connection = PgConnection::connect(&server.url()).await.unwrap();
    execute(&mut connection, "CREATE TABLE t (id int PRIMARY KEY)").await;
    let writer = tokio::spawn(async move {
        for id in 0..200 {
            execute(&mut connection, format!("INSERT INTO t VALUES ({id})")).await;
        }
        raw_sql("SELECT count(*) FROM t").fetch_one(&mut connection).await.unwrap().get::<i64, _>(0)
    });
    wait_until("status to say why writes wait", || {
        noetl.cli(&["status", "--server", &server.address]).contains("is a compactor running?")
    });

    let orphan = noetl.write(&format!("{RUNS}/0-1.run"), "left by a deployment that is over");
    let unmerged = runs(&noetl);
    let foreign = noetl.write(&format!("{RUNS}/notes.txt"), "not a run");
    let compactors = [(); 2].map(|()| Compactor::start(&noetl, &server, &[]));
    assert_eq!(writer.await.unwrap(), 200);
    wait_until("garbage to go", || runs(&noetl).len() < 24 && runs(&noetl).is_disjoint(&unmerged));
    assert!(foreign.exists() && !orphan.exists());
    let total = |name| compactors.iter().map(|compactor| compactor.metric(name)).sum::<u64>();
    assert!(total("noetl_compactor_merges_total") > 0);
    wait_until("the deletes to be counted", || {
        total("noetl_compactor_deleted_objects_total") >= unmerged.len() as u64
    });
    let log: String = compactors.iter().map(|compactor| compactor.process.log()).collect();
    assert!(log.contains("public: layers") || log.contains("public: space_amplification"), "{log}");
}

#[test]
fn writes_that_made_no_object_survive_a_crash_a_restore_and_a_merge() {
    let noetl = Noetl::new();
    let mut server = noetl.cluster(2);
    server.processes.remove(COMPACTOR);
    let mut sql = Sql::connect(&server.url());
    sql.run(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM t",
    );
    let (mut rows, mut inline) = (0, 0);
    while inline < 5 {
        assert!(rows < 100, "only {inline} of {rows} writes were inline");
        let before = runs(&noetl);
        sql.run(&format!("INSERT INTO t VALUES ({rows})"));
        (rows, inline) = (rows + 1, inline + i32::from(runs(&noetl) == before));
    }
    let meta = |arguments: &[&str]| {
        let output = noetl.command("noetl-meta", arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    meta(&["backup", "--server", &server.address]);
    drop(server);
    let (check, all) = ("SELECT count(*), (SELECT * FROM v) FROM t", [format!("{rows},{rows}")]);
    assert_eq!(noetl.sql(check), all);

    for folder in ["meta", "disk_cache", "objects/state"] {
        fs::remove_dir_all(noetl.dir().join(".noetl").join(folder)).unwrap();
    }
    meta(&["restore"]);
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    wait_until("a merge", || {
        sql.run("INSERT INTO t VALUES (-1); DELETE FROM t WHERE id = -1");
        metric(server.http_port, "noetl_compactor_merges_total") > 0
    });
    drop(server);
    assert_eq!(noetl.sql(check), all);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_scan_keeps_its_files_until_it_ends() {
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    server.processes.remove(COMPACTOR);
    let mut writer = PgConnection::connect(&server.url()).await.unwrap();
    execute(&mut writer, "CREATE TABLE t (id int PRIMARY KEY, version int)").await;
    execute(&mut writer, "INSERT INTO t SELECT n, 1 FROM generate_series(1, 100000) AS s(n)").await;
    let scanned = runs(&noetl);

    // Far more than the buffers between the scan and a client that has stopped reading.
    let mut reader = PgConnection::connect(&server.url()).await.unwrap();
    let mut rows = raw_sql("SELECT version, repeat(id::text, 100) FROM t").fetch(&mut reader);
    rows.try_next().await.unwrap().unwrap();

    execute(&mut writer, "UPDATE t SET version = 2").await;
    let compactor = Compactor::start(&noetl, &server, &[]);
    wait_until("a merge", || compactor.metric("noetl_compactor_merges_total") > 0);
    let orphan = noetl.write(&format!("{RUNS}/0-1.run"), "shows when a collection has run");
    wait_until("a collection", || !orphan.exists());
    assert!(scanned.is_subset(&runs(&noetl)));

    let mut count = 1;
    while let Some(row) = rows.try_next().await.unwrap() {
        assert_eq!(row.get::<i32, _>(0), 1);
        count += 1;
    }
    assert_eq!(count, 100_000);
    wait_until("the scanned files to go", || scanned.is_disjoint(&runs(&noetl)));
}

#[test]
fn another_clusters_store_is_left_alone() {
    let (ours, theirs) = (Noetl::new(), Noetl::new());
    theirs.cli(&["sql", "CREATE TABLE t (id int); INSERT INTO t VALUES (1)"]);
    let before = runs(&theirs);
    let server = ours.serve();
    let folder = theirs.dir().join(".noetl/objects");
    let compactor = Compactor::start(&ours, &server, &["--object-dir", folder.to_str().unwrap()]);
    wait_until("the refusal", || compactor.process.log().contains("garbage collection failed"));
    assert!(compactor.process.log().contains("belongs to cluster"));
    assert_eq!(http_status(compactor.port, "/readyz"), Some(503));
    assert!(!before.is_empty() && runs(&theirs) == before);
}

#[test]
fn a_pool_that_is_mostly_waste_is_compacted() {
    let mut noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    server.processes.remove(COMPACTOR);
    noetl.set("NOETL_SERVER", &server.address);
    let put = |seed: u64| {
        let mut bytes = vec![0; 10 << 20];
        StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
        noetl.write("payload.bin", bytes);
        let envelope = noetl.cli(&["store", "put", "payload.bin", "--tier", "disk"]);
        serde_json::from_str::<Value>(&envelope).unwrap()["ref"].as_str().unwrap().to_owned()
    };
    let results: Vec<_> = (0..4).map(put).collect();
    let data_pool = |field: &str| {
        let status = noetl.cli(&["status", "--format", "json"]);
        let mut lines = status.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.find(|line| line["pool"] == "data").and_then(|pool| pool[field].as_u64())
    };
    wait_until("the uploads", || {
        data_pool("used_bytes") >= Some(40 << 20) && data_pool("unspilled_bytes") == Some(0)
    });
    let cached_mb = || {
        let pattern = format!("{}/.noetl/disk_cache/**/*.blob", noetl.dir().display());
        let sizes = glob::glob(&pattern).unwrap().flatten().filter_map(|file| file.metadata().ok());
        sizes.map(|file| file.len()).sum::<u64>() >> 20
    };
    wait_until("the payloads to reach RocksDB", || cached_mb() >= 40);
    for result in &results {
        noetl.cli(&["store", "rm", result]);
    }

    let compactor = Compactor::start(&noetl, &server, &[]);
    wait_until("a compaction", || compactor.metric("noetl_compactor_pool_compactions_total") > 0);
    assert!(compactor.process.log().contains("beside live_bytes"));
    wait_until("the space to come back", || cached_mb() < 10);
}
