//! The state of every operator, views made over SQL, and a subscription.

use noetl_testkit::Noetl;

use super::{changed, rows, run, unpack};

const ARCHIVE: &str = "0.1.0-operators.tar.xz";

/// Compares each view in `views.txt` with its query, and gives the views' rows.
fn views_equal_their_queries(noetl: &Noetl) -> Vec<(String, Vec<String>)> {
    let list = noetl.read("views.txt");
    let views: Vec<_> = list.lines().map(|line| line.split_once(' ').unwrap()).collect();
    let results = |queries: Vec<String>| {
        let script = queries.join("; SELECT 1 AS next_result; ");
        let output = noetl.cli(&["sql", &script, "--format", "csv"]);
        let sorted = |result: &str| {
            let mut rows: Vec<_> = result.trim_start().lines().skip(1).map(str::to_owned).collect();
            rows.sort();
            rows
        };
        output.split("next_result\n1\n").map(sorted).collect::<Vec<_>>()
    };
    let stored = results(views.iter().map(|(name, _)| format!("SELECT * FROM {name}")).collect());
    let computed = results(views.iter().map(|(_, query)| (*query).to_owned()).collect());
    assert_eq!((stored.len(), computed.len()), (views.len(), views.len()));
    for ((view, stored), computed) in views.iter().zip(&stored).zip(&computed) {
        assert!(!stored.is_empty(), "{view:?}");
        assert_eq!(stored, computed, "{view:?}");
    }
    views.iter().map(|(name, _)| (*name).to_owned()).zip(stored).collect()
}

#[test]
fn every_operator_goes_on_from_its_stored_state() {
    let noetl = unpack(ARCHIVE);
    let before = views_equal_their_queries(&noetl);
    assert_eq!(changed(&run(&noetl, &["ops.yaml"])), "", "nothing is rebuilt");

    // The first events fall in windows that are open, and the last closes them.
    noetl.sql(
        "DELETE FROM items WHERE id % 7 = 0 OR n = 22 OR id > 297;
         UPDATE items SET n = n + 40, f = 9, seen = '2999-01-01' WHERE id IN (2, 3, 155);
         DELETE FROM other WHERE id IN (2, 3); UPDATE other SET n = 33 WHERE id = 4;
         DELETE FROM loose WHERE n = 8; INSERT INTO loose VALUES (5), (13);
         INSERT INTO a VALUES (0, 70, '2026-01-01 00:00:56'), (1, 1, '2026-01-01 00:00:57');
         INSERT INTO b VALUES (1, 63, '2026-01-01 00:00:58'), (0, 3, '2026-01-01 00:00:55'); FLUSH;
         INSERT INTO a VALUES (1, 71, '2026-01-01 00:09:00');
         INSERT INTO b VALUES (1, 72, '2026-01-01 00:09:00');
         INSERT INTO names (k) VALUES (2); INSERT INTO notes VALUES ('second'); FLUSH",
    );
    for (before, after) in before.iter().zip(views_equal_their_queries(&noetl)) {
        assert_ne!(*before, after, "the changes reach every view");
    }
    assert_eq!(rows(&noetl, "SELECT name FROM shouted"), "ONE UNNAMED ZERO");
    for (statement, refusal) in [
        ("INSERT INTO names VALUES (5, NULL)", "not-null"),
        ("DELETE FROM notes", "append"),
        ("DROP TABLE names", "named"),
        ("DROP SCHEMA feeds", "two_playbooks"),
    ] {
        let error = noetl.try_cli(&["sql", statement]).stderr;
        assert!(error.to_lowercase().contains(refusal), "{statement}: {error}");
    }
}

#[test]
fn tables_of_sources_pass_on_only_what_changed() {
    let noetl = unpack(ARCHIVE);
    noetl.write("orders.csv", "id,region,amount\n1,east,10\n2,east,25\n");
    noetl.write("regions.csv", "region\neast\n");
    noetl.write("after-3.csv", "id\n4\n");
    let rows_out = run(&noetl, &["feeds.yaml"]);
    for (step, emitted, held) in [
        ("mirrored", 3, "1,east,10 2,east,25"),
        ("kept", 2, "1,east,10 2,east,25 3,west,30"),
        ("keyless", 3, "1,east,10 2,east,25"),
        ("direct", 3, "east,35"),
        ("copied", 3, "east,35"),
        ("counted", 2, "1"),
        ("regions", 1, "east"),
        ("polled", 2, "1"),
        ("history", 1, "1 2 3 4"),
    ] {
        assert_eq!(rows(&noetl, &format!("SELECT * FROM feeds.{step}")), held, "{step}");
        assert_eq!(rows_out[step], emitted, "{step}");
    }
    assert_eq!(rows(&noetl, "SELECT shop FROM feeds.shops"), "Mill Quay");
    assert_eq!(noetl.read("report.csv"), "region,total\neast,35\n");
    noetl.sql("FLUSH");
    assert_eq!(rows(&noetl, "SELECT * FROM two_playbooks"), "east,26");
}

#[test]
fn a_subscription_resumes_after_the_last_epoch_that_its_client_had() {
    let noetl = unpack(ARCHIVE);
    let position = noetl.read("subscription.txt");
    // The client comes back at once, since a worker soon ends a subscription that is this old.
    let arguments = ["watch", "ops.other", "--format", "csv"].into_iter();
    let arguments: Vec<_> = arguments.chain(position.split_whitespace()).collect();
    let mut watch = noetl.start("noetl", &arguments);
    let changes = |log: String| {
        let rows = log.lines().filter(|line| line.starts_with(|c: char| c.is_ascii_digit()));
        let mut rows: Vec<_> = rows.filter_map(|row| Some(row.split_once(',')?.1)).collect();
        rows.sort_unstable();
        rows.join(" ")
    };
    watch.wait_until("the missed change", || changes(noetl.read("noetl-0.log")).contains(' '));
    watch.stop(libc::SIGINT);
    assert_eq!(changes(watch.log()), "-1,1,1,5 1,1,1,16");
}

#[test]
fn views_of_the_clock_come_back_from_a_time_in_the_future() {
    let noetl = unpack("0.1.0-clock.tar.xz");
    noetl.sql("INSERT INTO visits VALUES (3, now() - INTERVAL '1 minute'); FLUSH");
    assert_eq!(rows(&noetl, "SELECT * FROM recent"), "2 3");
    assert_eq!(rows(&noetl, "SELECT * FROM due"), "1 3");
}

/// The release stored row 3 although it was late, and its view never had that row.
#[test]
fn a_stored_watermark_now_keeps_late_changes_out_of_its_table() {
    let noetl = unpack(ARCHIVE);
    noetl.sql(
        "INSERT INTO readings VALUES (4, '2026-01-01 00:02:00'), (5, '2026-01-01 00:05:01');
         DELETE FROM readings WHERE id < 4; FLUSH",
    );
    assert_eq!(changed(&run(&noetl, &["late.yaml"])), "", "nothing is rebuilt");
    assert_eq!(rows(&noetl, "SELECT id FROM readings"), "1 3 5");
    assert_eq!(
        rows(&noetl, "SELECT * FROM minutes"),
        "2026-01-01 00:00:00,1 2026-01-01 00:05:00,1"
    );
}
