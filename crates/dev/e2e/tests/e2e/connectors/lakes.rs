//! Folders of files: `partition_by`, `roll` and `partitions`.

use std::{fs, ops::Range};

use noetl_testkit::{Noetl, wait_until};

use super::{RUN, assert_has, parquet::duckdb, playbook, rows};
use crate::serving::Sql;

const LAKE: &str = "
- {step: file, kind: source, poll: 20ms, tool: {kind: file, path: 'in/*.csv'}, schema: {id: int, day: text}}
- {step: t, kind: table, upstream: file, primary_key: [id]}
- step: lake
  kind: sink
  upstream: t
  mode: append
  delivery: exactly_once
  tool: {kind: file, path: lake, format: parquet, partition_by: [day], roll: {size: 1MB, every: 1h}}
";
const SUMMARY: &str =
    "SELECT count(*), count(DISTINCT id), count(DISTINCT filename) FROM 'lake/*/*.parquet'";

fn add(noetl: &Noetl, ids: Range<usize>) {
    let lines: String =
        ids.clone().map(|id| format!("{id},{}\n", ["mon", "tue"][id % 2])).collect();
    noetl.write("next", format!("id,day\n{lines}"));
    fs::create_dir_all(noetl.dir().join("in")).unwrap();
    fs::rename(noetl.dir().join("next"), noetl.dir().join(format!("in/{:07}.csv", ids.start)))
        .unwrap();
}

#[test]
fn any_value_can_name_a_folder_and_comes_back_from_it() {
    noetl_testkit::needs!("duckdb");
    let upsert = LAKE.replace("append\n  delivery: exactly_once", "upsert");
    let back = "
- {step: files, kind: source, tool: {kind: file, path: 'lake/**/*.parquet', partitions: true}}
- {step: t, kind: table, upstream: files}";
    let noetl = playbook(&upsert.replace(", roll: {size: 1MB, every: 1h}", ""), None);
    noetl.write("back.yaml", back);
    for file in ["1,../up\n2,\n3,a=b c%\n4,NULL\n5,\"\"\n6,é\n", "1,mon\n2,mon\n"] {
        noetl.write("in/a.csv", format!("id,day\n{file}"));
        noetl.cli(&RUN);
        noetl.cli(&["run", "back.yaml"]);
        let query =
            |name| rows(&noetl, &format!("SELECT id, day, day IS NULL FROM {name}.t ORDER BY 1"));
        assert_eq!(query("back"), query("p"));
    }
    assert_eq!(
        duckdb(&noetl, "SELECT DISTINCT filename FROM 'lake/*/*.parquet'"),
        "lake/day=mon/data.parquet"
    );

    noetl.write("p.yaml", upsert);
    assert_has(&noetl.try_cli(&["validate", "p.yaml"]).stderr, "`roll`");
}

#[test]
fn many_epochs_roll_into_few_files_exactly_once_through_crashes() {
    noetl_testkit::needs!("duckdb");
    let mut noetl = playbook(LAKE, None);
    add(&noetl, 0..10);
    let mut server = noetl.set("NOETL_BARRIER_INTERVAL_MS", 20).serve();
    noetl.cli(&["run", "p.yaml", "--follow", "--detach", "--server", &server.address]);
    let folder = noetl.dir().join("lake/day=tue");
    let files = || fs::read_dir(&folder).map_or(0, |all| all.count());
    wait_until("the first read's file", || files() == 1);
    for round in 1..=8 {
        add(&noetl, round * 10..round * 10 + 10);
        let (mut sql, count) = (Sql::connect(&server.url()), (round * 10 + 10).to_string());
        wait_until("the rows", || {
            sql.try_run("SELECT count(*) FROM p.t").is_ok_and(|own| own == count)
        });
    }
    assert_eq!(duckdb(&noetl, SUMMARY), "10|10|2");

    // These fill files, so they do not wait for the hour.
    add(&noetl, 90..300_000);
    wait_until("a full file", || files() > 1);
    noetl.restart(&mut server);
    noetl.cli(&["cancel", "1", "--server", &server.address]);
    drop(server);
    noetl.cli(&RUN);
    let summary = duckdb(&noetl, SUMMARY);
    let files: usize = summary.strip_prefix("300000|300000|").expect(&summary).parse().unwrap();
    assert!(files <= 12, "{summary}");

    // A run that ends leaves nothing waiting, also after an edit.
    noetl.write("p.yaml", LAKE.replace("1MB", "2MB"));
    add(&noetl, 300_000..300_001);
    noetl.cli(&RUN);
    assert_eq!(duckdb(&noetl, SUMMARY), format!("300001|300001|{}", files + 1));
}

#[test]
fn dropping_a_sink_says_that_changes_were_waiting() {
    noetl_testkit::needs!("duckdb");
    let mut noetl = Noetl::new();
    let root = noetl.dir().display().to_string();
    let server = noetl.set("NOETL_FILE_ROOT", root).serve();
    let mut psql = std::process::Command::new(noetl_testkit::program("psql"));
    psql.arg(server.url());
    for statement in [
        "CREATE TABLE t (id int)",
        "INSERT INTO t VALUES (1)",
        "CREATE SINK s FROM t WITH (connector = 'file', path = 'lake/t.csv', mode = 'append', roll.every = '1h')",
        "INSERT INTO t VALUES (2)",
        "FLUSH",
        "DROP TABLE t CASCADE",
    ] {
        psql.args(["-c", statement]);
    }
    let errors = String::from_utf8(psql.output().unwrap().stderr).unwrap();
    assert_has(&errors, "sink \"s\" had changes waiting for a file");
    assert_eq!(duckdb(&noetl, "SELECT id FROM 'lake/*.csv'"), "1");
}
