//! Targets as they are in production: with constraints, policies, publications and a pooler.

use noetl_testkit::PgBouncer;

use super::{RUN, Setup, capture::simple};

/// Captures each table, and upserts it into the one of that name in the schema `copy`.
fn copying(sql: &str, tables: &[&str]) -> Setup {
    let steps = "
- {step: #_changes, kind: source, tool: {kind: postgres, table: #, cdc: true}}
- {step: #, kind: table, upstream: #_changes}
- {step: #_copy, kind: sink, upstream: #, tool: {kind: postgres, table: copy.#}}";
    let sql = format!("{sql}; CREATE SCHEMA copy; SET search_path = copy; {sql}");
    Setup::new(&sql, &tables.iter().map(|table| steps.replace('#', table)).collect::<String>())
}

#[test]
fn valid_changes_trip_no_unique_or_foreign_key_by_their_order() {
    let tables = ["lines", "people"];
    let setup = copying(
        "CREATE TABLE people (id int PRIMARY KEY, email text NOT NULL UNIQUE, boss int REFERENCES people);
         CREATE TABLE lines (id int PRIMARY KEY, person int NOT NULL REFERENCES people)",
        &tables,
    );
    for change in [
        "INSERT INTO people VALUES (3, 'c', NULL), (2, 'b', 3), (1, 'a', 2); INSERT INTO lines VALUES (1, 1), (2, 2)",
        "UPDATE people SET email = 'x' WHERE id = 1; UPDATE people SET email = 'a' WHERE id = 2;
         UPDATE people SET email = 'b' WHERE id = 1",
        "INSERT INTO people VALUES (4, 'd', NULL); UPDATE lines SET person = 4 WHERE id = 1;
         DELETE FROM people WHERE id = 1; UPDATE people SET email = 'b' WHERE id = 4",
        "DELETE FROM lines; DELETE FROM people",
    ] {
        setup.change_and_run(change);
        tables.iter().for_each(|table| setup.assert_same(table, &format!("copy.{table}")));
    }
}

#[test]
fn a_target_may_have_row_security_or_publish_all_its_tables() {
    let mut setup = simple(
        "\n- {step: own, kind: sink, upstream: kept, tool: {kind: postgres, auth: writer, table: guarded}}",
    );
    setup.psql(
        "CREATE PUBLICATION everything FOR ALL TABLES; CREATE USER writer; CREATE TABLE guarded (LIKE t INCLUDING ALL);
         ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE POLICY mine ON guarded USING (id < 9);
         GRANT ALL ON guarded TO writer; CREATE SCHEMA AUTHORIZATION writer",
    );
    setup
        .noetl
        .set("NOETL_CREDENTIAL_WRITER", setup.postgres.url().replace("//postgres", "//writer"));
    for change in ["", "UPDATE t SET v = 'x'; DELETE FROM t WHERE id = 1"] {
        setup.change_and_run(change);
        ["guarded", super::capture::COPY].iter().for_each(|copy| setup.assert_same("t", copy));
    }
    setup.psql("INSERT INTO t VALUES (9, 'z')");
    setup.assert_run_fails(&["row-level security"]);
}

const FROM_FILE: &str = "
- {step: read, kind: source, tool: {kind: file, path: rows.jsonl}}
- {step: kept, kind: table, upstream: read, primary_key: [id], storage: db}
- {step: out, kind: sink, upstream: kept, delivery: exactly_once, tool: {kind: postgres, table: copy}}";

#[test]
fn text_with_a_nul_is_named_and_arrives_once_it_is_mended() {
    let setup = Setup::new("", &FROM_FILE.replace(", storage: db", ""));
    setup.noetl.write("rows.jsonl", r#"{"id": 1, "v": "a\u0000b"}"#);
    setup.assert_run_fails(&["column \"v\"", "NUL"]);
    setup.noetl.write("rows.jsonl", r#"{"id": 1, "v": "ab"}"#);
    setup.run();
    assert_eq!(setup.psql("TABLE copy"), "1|ab");
}

#[test]
fn sinks_and_the_db_tier_work_behind_a_pooler() {
    let mut setup = Setup::new("", FROM_FILE);
    let pooler = PgBouncer::start(&setup.postgres);
    setup
        .noetl
        .set("NOETL_POSTGRES_URL", pooler.url())
        .set("NOETL_CREDENTIAL_POSTGRES", pooler.url());
    for value in ["a", "b"] {
        setup.noetl.write("rows.jsonl", format!(r#"{{"id": 1, "v": "{value}"}}"#));
        let finished = setup.noetl.try_cli(RUN);
        assert!(finished.code == 0 && !finished.stderr.contains("WARN"), "{finished:?}");
        assert_eq!(setup.psql("TABLE copy; TABLE p.kept"), format!("1|{value}\n1|{value}"));
    }
}

#[test]
fn a_large_first_load_leaves_the_table_its_key() {
    let setup = super::capture::capture(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 120000)",
        "t",
        "",
    );
    setup.run();
    setup.assert_same("t", super::capture::COPY);
    let refused = setup.postgres.try_psql("INSERT INTO \"t copy\" VALUES (7)").unwrap_err();
    assert!(refused.contains("t copy_id_key"), "{refused}");
}
