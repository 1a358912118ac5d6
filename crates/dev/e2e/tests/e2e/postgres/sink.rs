//! Upserts, appends, refusals and crashes of the PostgreSQL sink.

use std::{fs, thread, time::Duration};

use noetl_testkit::wait_until;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{RUN, Setup};

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, g text, n int);";

/// `items` read into the table `kept`, and these steps.
fn items(sql: &str, steps: &str) -> Setup {
    let read = "
- {step: read, kind: source, tool: {kind: postgres, query: 'SELECT * FROM items'}}
- {step: kept, kind: table, upstream: read, primary_key: [id], allow_empty: true}";
    Setup::new(&format!("{ITEMS} {sql}"), &format!("{read}{steps}"))
}

#[test]
fn upserts_follow_null_keys_and_leave_other_rows_and_columns_alone() {
    let setup = items(
        "INSERT INTO items VALUES (1, 'a', 1), (2, NULL, 2), (3, NULL, NULL), (4, 'b', NULL);
         CREATE TABLE shared (id int, g text, n int, note text DEFAULT 'new');
         INSERT INTO shared VALUES (1, 'stale', 0, 'mine'), (99, 'foreign', 0, 'mine')",
        "
- {step: groups, kind: mv, upstream: kept, query: 'SELECT g, n % 2 AS odd, sum(id) AS ids FROM kept GROUP BY 1, 2'}
- {step: all, kind: mv, upstream: kept, query: 'SELECT count(*) AS n FROM kept'}
- {step: to_all, kind: sink, upstream: all, mode: upsert, tool: {kind: postgres, table: total}}
- {step: to_groups, kind: sink, upstream: groups, tool: {kind: postgres, table: groups}}
- {step: to_shared, kind: sink, upstream: kept, tool: {kind: postgres, table: shared}}",
    );
    for change in [
        "",
        "INSERT INTO items VALUES (5, NULL, NULL), (6, NULL, 4)",
        "DELETE FROM items WHERE id > 1",
    ] {
        setup.change_and_run(change);
        setup.assert_same("total", "(SELECT count(*) FROM items)");
        setup.assert_same("groups", "(SELECT g, n % 2, sum(id) FROM items GROUP BY 1, 2)");
    }
    assert_eq!(setup.psql("TABLE shared ORDER BY id"), "1|a|1|mine\n99|foreign|0|mine");
}

#[test]
fn a_wide_batch_arrives_in_one_commit() {
    let columns: Vec<_> = (1..12).map(|n| format!("id + {n} AS c{n}")).collect();
    let setup = Setup::new(
        &format!(
            "CREATE TABLE wide AS SELECT id, {} FROM generate_series(1, 9000) id",
            columns.join(", ")
        ),
        "
- {step: read, kind: source, tool: {kind: postgres, query: 'SELECT * FROM wide'}}
- {step: kept, kind: table, upstream: read, primary_key: [id]}
- {step: out, kind: sink, upstream: kept, tool: {kind: postgres, table: copy}}",
    );
    for change in ["", "UPDATE wide SET c1 = 0", "UPDATE wide SET id = id + 3000"] {
        setup.change_and_run(change);
        setup.assert_same("wide", "copy");
        assert_eq!(setup.psql("SELECT count(DISTINCT xmin::text) FROM copy"), "1");
    }
}

#[test]
fn a_refusal_names_the_row_and_loses_nothing() {
    let setup = items(
        "INSERT INTO items SELECT id, 'g', id FROM generate_series(1, 500) id;
         CREATE TABLE strict (id int PRIMARY KEY, g text, n int CONSTRAINT lucky CHECK (n <> 313))",
        "\n- {step: out, kind: sink, upstream: kept, tool: {kind: postgres, table: strict}}",
    );
    setup.assert_run_fails(&["`out`", "refused the row (313, g, 313)", "lucky"]);
    assert_eq!(setup.psql("SELECT count(*) FROM strict"), "0");
    setup.change_and_run("ALTER TABLE strict DROP CONSTRAINT lucky");
    setup.assert_same("items", "strict");

    setup.psql(
        "CREATE TABLE child (id int REFERENCES strict DEFERRABLE INITIALLY DEFERRED);
         INSERT INTO child VALUES (42); DELETE FROM items WHERE id < 100",
    );
    setup.assert_run_fails(&["refused to delete the row (42, g, 42)"]);
    setup.psql("DROP TABLE child; ALTER TABLE strict DROP COLUMN g");
    setup.assert_run_fails(&["no column `g`"]);
}

#[test]
fn append_refuses_a_retraction_that_the_table_cannot_show() {
    let setup = items(
        "INSERT INTO items VALUES (1, 'a', 1); CREATE TABLE log (LIKE items)",
        "\n- {step: out, kind: sink, upstream: kept, mode: append, tool: {kind: postgres, table: log}}",
    );
    setup.run();
    setup.psql("UPDATE items SET n = 2");
    setup.assert_run_fails(&["(1, a, 1)", "`_op`"]);
    setup.change_and_run("ALTER TABLE log ADD _op text");
    assert_eq!(setup.psql("TABLE log"), "1|a|1|\n1|a|1|delete\n1|a|2|insert");
}

#[test]
fn a_drain_appends_and_pops_each_row_once_through_kills_and_restarts() {
    let setup = Setup::new(
        "CREATE TABLE queue AS SELECT id, 0 AS pops FROM generate_series(1, 3000) id;
         ALTER TABLE queue ADD PRIMARY KEY (id)",
        "
- step: pending
  kind: source
  drain: true
  tool: {kind: postgres, query: 'SELECT id FROM queue WHERE pops = 0 ORDER BY id LIMIT 50'}
- {step: work, kind: table, upstream: pending, primary_key: [id]}
- step: out
  kind: sink
  upstream: work
  mode: append
  delivery: exactly_once
  tool: {kind: postgres, table: log, pop: 'UPDATE queue SET pops = pops + 1 WHERE id = :id'}",
    );
    let mut random = StdRng::seed_from_u64(1);
    for round in 1..=8 {
        let mut process = setup.noetl.start("noetl", RUN);
        let enough = format!("SELECT count(*) >= {} FROM queue WHERE pops > 0", round * 250);
        wait_until("more rows to be popped", || setup.psql(&enough) == "t");
        thread::sleep(Duration::from_millis(random.random_range(0..30)));
        if round % 4 == 0 {
            setup.postgres.restart();
        }
        process.stop(libc::SIGKILL);
    }
    setup.run();
    assert_eq!(
        setup.psql("SELECT count(*), count(DISTINCT id), max(_op), min(_op) FROM log"),
        "3000|3000|insert|insert"
    );
    assert_eq!(setup.psql("SELECT min(pops), max(pops) FROM queue"), "1|1");
}

#[test]
fn a_target_that_is_down_holds_up_no_barrier_and_loses_nothing() {
    let setup = Setup::new(
        "",
        "
- {step: file, kind: source, poll: 100ms, tool: {kind: file, path: 'in/*.csv'}}
- {step: kept, kind: table, upstream: file, primary_key: [id]}
- {step: out, kind: sink, upstream: kept, mode: append, delivery: exactly_once, tool: {kind: postgres, table: log}}",
    );
    let logged = |ids: &str| {
        setup.postgres.try_psql("SELECT array_agg(id ORDER BY id) FROM log").is_ok_and(|l| l == ids)
    };
    let add = |id: u32| {
        let draft = setup.noetl.write("in/draft", format!("id\n{id}\n"));
        fs::rename(&draft, draft.with_file_name(format!("{id}.csv"))).unwrap();
    };
    add(1);
    let server = setup.noetl.serve();
    let remote =
        |arguments: &[&str]| setup.noetl.cli(&[arguments, &["--server", &server.address]].concat());
    remote(&["run", "p.yaml", "--follow", "--detach"]);
    wait_until("the first row", || logged("{1}"));

    setup.postgres.stop();
    for id in 2..=3 {
        add(id);
        let count = || remote(&["sql", "SELECT count(*) AS n FROM p.kept", "--format", "csv"]);
        wait_until("the table to go on", || count() == format!("n\n{id}\n"));
    }
    setup.postgres.restart();
    wait_until("the rows that waited", || logged("{1,2,3}"));
}

#[test]
fn storage_db_keeps_a_copy_with_or_without_a_key() {
    let setup = items(
        "INSERT INTO items VALUES (1, 'a', 1), (2, 'a', 1), (3, 'a', 1), (4, NULL, 2)",
        "
- {step: keyed, kind: table, upstream: read, primary_key: [id], storage: db}
- {step: keyless, kind: table, upstream: read, schema: [{g: text}, {n: int}], storage: db}",
    );
    let assert_copied = || {
        setup.assert_same("items", "p.keyed");
        setup.assert_same("(SELECT g, n FROM items)", "(SELECT g, n FROM p.keyless)");
    };
    for change in ["", "DELETE FROM items WHERE id IN (1, 4); INSERT INTO items VALUES (5, 'b', 1)"]
    {
        setup.change_and_run(change);
        assert_copied();
    }
    setup.psql("DELETE FROM items WHERE id = 2");
    setup.noetl.cli(&["run", "p.yaml", "--fresh"]);
    assert_copied();
}
