//! A backup, and a data directory that the release itself restored from it.

use noetl_testkit::{Noetl, wait_until};

use super::{appended, changed, rows, run, unpack};

/// Runs the playbook, edits it and makes views, as before the restore.
fn assert_work_goes_on(noetl: &Noetl) {
    assert_eq!(rows(noetl, "SELECT * FROM spent"), "Ada,30 Grace,40");
    noetl.write("orders.csv", "id,customer,amount\n1,1,10\n2,1,20\n3,2,45\n");
    assert_eq!(changed(&run(noetl, &["shop.yaml"])), "changes:2 file:3 orders:2 totals:2");
    assert_eq!(
        appended(&noetl.read("changes.csv")),
        "1,30,insert 2,40,delete 2,40,insert 2,45,insert"
    );

    let view = "- {step: top, kind: mv, upstream: orders, query: SELECT max(amount) FROM orders}\n";
    noetl.write("shop.yaml", noetl.read("shop.yaml") + view);
    assert_eq!(changed(&run(noetl, &["shop.yaml"])), "file:3 top:1");
    noetl.sql(
        "CREATE TABLE fees (fee int); INSERT INTO fees VALUES (5);
         CREATE MATERIALIZED VIEW billed AS SELECT name, total + fee FROM spent, fees; FLUSH",
    );
    assert_eq!(rows(noetl, "SELECT * FROM shop.top"), "45");
    assert_eq!(rows(noetl, "SELECT * FROM billed"), "Ada,35 Grace,50");
}

#[test]
fn a_backup_restores_and_work_goes_on() {
    let noetl = unpack("0.1.0-backup.tar.xz");
    let restore = ["restore", "--id", "1", "--name", "nightly"];
    let output = noetl.command("noetl-meta", &restore).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_work_goes_on(&noetl);
}

#[test]
fn work_goes_on_in_a_directory_that_was_already_restored() {
    let noetl = unpack("0.1.0-restored.tar.xz");
    assert_work_goes_on(&noetl);
    noetl.sql(
        "INSERT INTO later VALUES (2, 'today');
         CREATE MATERIALIZED VIEW both_tables AS SELECT name, note FROM customers JOIN later USING (id)",
    );
    assert_eq!(rows(&noetl, "SELECT * FROM both_tables"), "Ada,after the restore Grace,today");
    assert_eq!(rows(&noetl, "SELECT name FROM customers"), "Ada Edsger Grace");
}

/// The release numbered such a table's state wrongly, and its compactor took that for garbage.
#[test]
fn a_table_made_after_the_restore_keeps_its_rows_through_compaction() {
    const WRITES: u64 = 40;
    let noetl = unpack("0.1.0-restored.tar.xz");
    let server = noetl.serve();
    let cli = |arguments: &[&str]| noetl.cli(&[arguments, &["--server", &server.address]].concat());
    let inserts = (10..10 + WRITES).map(|id| format!("INSERT INTO later VALUES ({id}, 'new');"));
    cli(&["sql", &inserts.collect::<String>()]);
    wait_until("runs to be merged", || {
        let status = cli(&["status", "--format", "json"]);
        let lines = status.lines().map(|line| serde_json::from_str(line).unwrap());
        lines.filter_map(|line: serde_json::Value| line["runs"].as_u64()).sum::<u64>() < WRITES / 2
    });
    drop(server);
    assert_eq!(rows(&noetl, "SELECT count(*), min(note) FROM later"), "41,after the restore");
}
