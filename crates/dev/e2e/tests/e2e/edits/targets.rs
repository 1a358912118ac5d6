//! What an edit does to sinks' targets.

use noetl_testkit::{BUCKET, Minio, Noetl};

use super::{PLAYBOOK, RUN, Shop, assert_has};

const VIEW: &str = "SELECT id, n FROM t WHERE id <= 5";

/// The playbook with only its upsert sink.
fn upserting() -> String {
    PLAYBOOK.lines().filter(|line| !line.contains("append")).collect::<Vec<_>>().join("\n")
}

#[test]
fn an_edit_or_a_fresh_run_sends_only_the_difference_and_spares_rows_of_others() {
    let shop = Shop::new(PLAYBOOK);
    shop.run(&[]);
    shop.take_log();
    shop.target("INSERT INTO kept VALUES (99, 1)");
    let version_of_row_2 = || shop.target("SELECT xmin FROM kept WHERE id = 2");
    let written = version_of_row_2();

    shop.edit("id <= 5", "id IN (2, 3, 6)");
    shop.run(&[]);
    assert_eq!(shop.kept(), "2|20 3|30 6|60 99|1");
    assert_eq!(shop.take_log(), "delete|1|10 delete|4|40 delete|5|50 insert|6|60");

    shop.write_rows([1, 2, 6]);
    shop.run(&["--fresh"]);
    assert_eq!(shop.kept(), "2|20 6|60 99|1");
    assert_eq!(shop.take_log(), "delete|3|30");

    for (old, new) in
        [("step: changes", "step: renamed"), ("primary_key", "allow_empty: true, primary_key")]
    {
        shop.edit(old, new);
        shop.run(&[]);
    }
    assert_eq!((shop.take_log(), version_of_row_2()), (String::new(), written));

    shop.write_rows([2, 3]);
    shop.run(&[]);
    assert_eq!(shop.kept(), "2|20 3|30 99|1");
    assert_eq!(shop.take_log(), "delete|6|60 insert|3|30");
}

#[test]
fn a_fresh_run_leaves_history_in_the_targets_and_says_so() {
    let shop = Shop::new(&PLAYBOOK.replace("primary_key", "load: upsert, primary_key"));
    shop.run(&[]);
    shop.take_log();
    shop.noetl.write("t.csv", "id,n,g\n1,10,1\n2,21,0\n");
    let said = shop.run(&["--fresh"]);
    assert_has(&said, "sink `current` left 3 rows in its target");
    assert_eq!(shop.kept(), "1|10 2|21 3|30 4|40 5|50");
    assert_eq!(shop.take_log(), "delete|2|20 insert|2|21");
    assert_eq!(shop.noetl.sql("SELECT count(*) FROM v"), ["2"]);
}

#[test]
fn a_fresh_run_keeps_a_copy_of_a_file_or_an_object_that_has_history() {
    noetl_testkit::needs!("minio");
    let minio = Minio::start();
    let mut shop = Shop::new(&format!(
        "
- {{step: file, kind: source, tool: {{kind: file, path: t.csv}}}}
- {{step: t, kind: table, upstream: file, load: upsert, primary_key: [id]}}
- {{step: to_file, kind: sink, upstream: t, tool: {{kind: file, path: out.csv}}}}
- {{step: to_bucket, kind: sink, upstream: t, mode: upsert, tool: {{kind: s3, auth: s3, bucket: {BUCKET}, prefix: out.csv}}}}
"
    ));
    shop.noetl.set("NOETL_CREDENTIAL_S3", minio.credential());
    shop.run(&[]);
    let history = shop.noetl.read("out.csv");
    shop.write_rows([7]);
    let said = shop.run(&["--fresh"]);
    let copy_of = |sink: &str| {
        let (_, rest) = said.split_once(&format!("`{sink}` left its old rows in ")).unwrap();
        rest.split_once(',').unwrap().0.trim_start_matches(&format!("s3://{BUCKET}/"))
    };
    assert!(!shop.run(&[]).contains("left"));
    assert_eq!(shop.noetl.read(copy_of("to_file")), history);
    assert_eq!(shop.noetl.read("out.csv"), "id,n,g\n7,70,1\n");

    let source = format!(
        "{{kind: s3, auth: s3, bucket: {BUCKET}, prefix: {}, format: csv}}",
        copy_of("to_bucket")
    );
    shop.noetl.write("q.yaml", format!(
        "- {{step: old, kind: source, tool: {source}}}\n- {{step: copy, kind: table, upstream: old}}"
    ));
    shop.noetl.cli(&["run", "q.yaml"]);
    assert_eq!(shop.noetl.sql("SELECT count(*) FROM q.copy"), ["6"]);
}

#[test]
fn new_columns_and_keys_reach_a_table_that_noetl_made() {
    let shop = Shop::new(&upserting());
    shop.run(&[]);
    shop.target("ALTER TABLE kept ADD note text; UPDATE kept SET note = 'mine' WHERE id = 1");
    let mut last = VIEW;
    for (query, columns, rows) in [
        (
            "SELECT id, n / 4.0 AS n, g FROM t WHERE id <= 2",
            "id, n::float, g, note",
            "1|2.5|1|mine 2|5|0|",
        ),
        ("SELECT g, sum(n) AS total FROM t GROUP BY g", "*", "0||120 1||90"),
        (
            "SELECT g, id > 4 AS late, sum(n) AS total FROM t GROUP BY 1, 2",
            "g, late, total",
            "0|f|60 0|t|60 1|f|40 1|t|50",
        ),
        ("SELECT id > 4 AS late, sum(n) AS total FROM t GROUP BY 1", "late, total", "f|100 t|110"),
    ] {
        shop.edit(last, query);
        shop.run(&[]);
        let columns = columns.replace('*', "g, note, total");
        assert_eq!(
            shop.target(&format!("SELECT {columns} FROM kept ORDER BY 1, 2")),
            rows,
            "{query}"
        );
        last = query;
    }
    shop.write_rows([1, 6]);
    shop.run(&[]);
    assert_eq!(shop.target("SELECT * FROM kept ORDER BY late"), "|10|f |60|t");
    assert_has(&shop.target("INSERT INTO kept (late) VALUES (true)"), "duplicate key");
}

#[test]
fn a_table_of_the_users_own_is_never_altered_and_the_refusal_has_the_statement() {
    let shop = Shop::new(&upserting());
    shop.target("CREATE TABLE kept (id bigint PRIMARY KEY, n bigint)");
    shop.run(&[]);
    shop.edit(VIEW, "SELECT g, sum(n)::bigint AS n FROM t GROUP BY g");
    let error = shop.noetl.fails(1, RUN);
    assert_eq!(shop.noetl.sql("SELECT max(id) FROM v"), ["5"]);
    assert_eq!(shop.kept(), "1|10 2|20 3|30 4|40 5|50");

    let statement = error.split_once("first run: ").unwrap().1.lines().next().unwrap();
    shop.postgres.psql(statement.split(", ADD UNIQUE").next().unwrap());
    shop.run(&[]);
    assert_eq!(shop.target("SELECT g, n, id FROM kept ORDER BY 1"), "0|120| 1|90|");
}

#[test]
fn a_missing_grant_refuses_the_edit_beforehand() {
    let mut shop = Shop::new(&upserting());
    shop.target("CREATE ROLE etl LOGIN PASSWORD 'x'; GRANT CREATE ON SCHEMA public TO etl");
    shop.target("CREATE TABLE other (id bigint, n bigint); GRANT SELECT ON other TO etl");
    let url = format!("postgresql://etl:x@127.0.0.1:{}/postgres", shop.postgres.port());
    shop.noetl.set("NOETL_CREDENTIAL_POSTGRES", url);
    shop.run(&[]);
    shop.edit("table: kept", "table: other");
    assert_has(&shop.noetl.fails(1, RUN), r#"GRANT INSERT, UPDATE ON "other" TO "etl""#);
}

#[test]
fn an_edit_gets_past_rows_that_the_target_refused() {
    let shop = Shop::new(&upserting());
    shop.target("CREATE TABLE kept (id bigint PRIMARY KEY, n bigint CHECK (n <> 30))");
    assert_has(&shop.noetl.fails(1, RUN), "refused the row (3, 30)");
    shop.edit("id <= 5", "id <= 5 AND n <> 30");
    shop.run(&[]);
    assert_eq!(shop.kept(), "1|10 2|20 4|40 5|50");

    shop.write_rows(1..=2);
    shop.target("ALTER TABLE kept DROP n");
    assert_has(&shop.noetl.fails(1, RUN), "no column `n`");
    shop.edit("id, n FROM", "id FROM");
    shop.run(&[]);
    assert_eq!(shop.target("TABLE kept ORDER BY 1"), "1 2");
}

#[test]
fn a_file_of_changes_takes_new_columns_unless_it_has_a_header() {
    let noetl = Noetl::new();
    noetl.write("t.csv", "id,n\n1,10\n");
    let run = |path: &str, query: &str| {
        let playbook = PLAYBOOK.lines().take(4).collect::<Vec<_>>().join("\n").replace(VIEW, query);
        let sink = format!(
            "- {{step: out, kind: sink, upstream: v, mode: append, tool: {{kind: file, path: {path}}}}}"
        );
        noetl.write("p.yaml", format!("{playbook}\n{sink}"));
        noetl.try_cli(RUN)
    };
    assert_eq!(run("o.ndjson", "SELECT id FROM t").code, 0);
    assert_eq!(run("o.ndjson", "SELECT id, n FROM t").code, 0);
    let log = noetl.read("o.ndjson");
    let lines: Vec<_> = log.lines().map(|line| line.split(r#","_epoch"#).next().unwrap()).collect();
    let wanted = [
        r#"{"id":1,"_op":"insert""#,
        r#"{"id":1,"_op":"delete""#,
        r#"{"id":1,"n":10,"_op":"insert""#,
    ];
    assert_eq!(lines, wanted);

    assert_has(&run("o.csv", "SELECT id, n FROM t").stderr, "starts again from all its rows");
    assert_has(&run("o.csv", "SELECT n FROM t").stderr, "give the sink another `path`");
    assert_eq!(
        (noetl.read("o.csv").lines().count(), noetl.sql("SELECT * FROM v")),
        (2, vec!["1,10".to_owned()])
    );
}

#[test]
fn a_sink_on_a_view_that_stores_nothing_gets_the_difference_too() {
    let playbook = PLAYBOOK.replace("query:", "materialize: false, query:");
    let shop = Shop::new(&playbook.replace(VIEW, "SELECT g AS id, max(n) AS n FROM t GROUP BY g"));
    shop.run(&[]);
    shop.take_log();
    shop.edit("FROM t", "FROM t WHERE id < 6");
    shop.run(&[]);
    assert_eq!(
        (shop.kept(), shop.take_log()),
        ("0|40 1|50".into(), "delete|0|60 insert|0|40".into())
    );
}

#[test]
fn a_table_follows_its_files_new_columns_while_its_sibling_keeps_its_rows() {
    let sibling = "- {step: seen, kind: table, upstream: file, load: upsert, schema: [{id: int}]}";
    let schema = "schema: [{id: int}, {n: int}], primary_key";
    let shop = Shop::new(&(PLAYBOOK.replace("primary_key", schema) + sibling));
    shop.run(&[]);
    shop.noetl.write("t.csv", "id,m\n1,10\n2,22\n");
    shop.edit("{n: int}", "{m: int}");
    shop.edit("id, n FROM", "id, m AS n FROM");
    shop.run(&[]);
    assert_eq!(shop.kept(), "1|10 2|22");
    assert_eq!(shop.noetl.sql("SELECT count(*) FROM seen"), ["8"]);
}

#[test]
fn rows_set_aside_stay_through_a_rename_and_are_not_retracted_by_new_columns() {
    let shop = Shop::new(&PLAYBOOK.replace("mode: append", "mode: append, on_error: continue"));
    shop.run(&[]);
    shop.postgres.psql("TRUNCATE log; ALTER TABLE log ADD CHECK (n <> 60 AND n <> 10)");
    shop.edit("id <= 5", "id > 1");
    shop.run(&[]);
    shop.edit("step: changes", "step: history");
    assert_has(&shop.run(&[]), "`history` has 2 rows set aside");

    shop.postgres.psql("ALTER TABLE log DROP CONSTRAINT log_n_check");
    shop.edit("id, n FROM t WHERE id > 1", "id, n, g FROM t WHERE id > 5");
    shop.run(&[]);
    let deletes = "delete|1|10 delete|2|20 delete|3|30 delete|4|40 delete|5|50";
    assert_eq!(shop.take_log(), format!("{deletes} insert|6|60"));
    assert_eq!(shop.noetl.sql("SELECT count(*) FROM noetl.set_aside"), ["0"]);
}
