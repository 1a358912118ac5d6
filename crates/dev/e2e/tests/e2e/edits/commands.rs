//! `noetl diff` and `noetl refresh`.

use serde_json::{Value, json};

use super::{PLAYBOOK, Shop, assert_has};

fn diff(shop: &Shop, flags: &[&str]) -> Vec<Value> {
    let printed = shop.noetl.cli(&[&["diff", "p.yaml", "--format", "json"], flags].concat());
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn actions(shop: &Shop) -> String {
    let action = |step: &Value| format!("{}:{}", step["step"], step["action"]).replace('"', "");
    diff(shop, &[]).iter().map(action).collect::<Vec<_>>().join(" ")
}

#[test]
fn diff_says_what_a_run_would_do_and_changes_nothing() {
    let shop = Shop::new(&PLAYBOOK.replace("step: file,", "step: file, poll: 1m,"));
    assert_eq!(actions(&shop), "file:add t:add v:add current:add changes:add");
    shop.run(&[]);
    assert_eq!(actions(&shop), "file:keep t:keep v:keep current:keep changes:keep");

    shop.edit("poll: 1m", "poll: 2m");
    shop.edit("step: t,", "step: t, desc: Orders,");
    shop.edit("id <= 5", "id >= 3");
    shop.edit("step: changes", "step: history");
    let wanted = "file:retune t:retune v:rebuild current:rebuild history:add changes:drop";
    assert_eq!(actions(&shop), wanted);
    for _ in 0..2 {
        let view = diff(&shop, &["--rows"]).remove(2);
        assert_eq!((&view["rows_added"], &view["rows_removed"]), (&json!(1), &json!(2)));
        let sample = view["sample"].as_array().unwrap();
        assert!(
            sample.len() == 3 && sample.contains(&json!({"id": 6, "n": 60, "_op": "insert"})),
            "{view}"
        );
    }
    assert_eq!(shop.noetl.sql("SELECT max(id) FROM v"), ["5"]);
    assert_eq!(shop.kept(), "1|10 2|20 3|30 4|40 5|50");

    shop.edit("id, n FROM", "id, n / (id - 4) AS n FROM");
    assert_has(&shop.noetl.fails(1, &["diff", "p.yaml", "--rows"]), "division by zero");
    shop.edit("n / (id - 4) AS n", "n");
    shop.run(&[]);
    assert_eq!(shop.kept(), "3|30 4|40 5|50 6|60");
}

#[test]
fn refresh_reads_one_table_again_and_passes_on_the_difference() {
    let tool = "tool: {kind: postgres, table: t, cdc: true}";
    let before =
        "- {step: note, tool: {kind: postgres, command: 'INSERT INTO runs DEFAULT VALUES'}}";
    let shop = Shop::new(
        &(before.to_owned() + &PLAYBOOK.replace("tool: {kind: file, path: t.csv}", tool)),
    );
    shop.postgres.psql("CREATE TABLE runs (); CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 10), (2, 0)");
    assert_has(&shop.noetl.fails(2, &["refresh", "p.t"]), "no playbook named `p` has run");
    shop.run(&[]);
    shop.take_log();
    // A rewrite sends no changes.
    shop.postgres.psql("ALTER TABLE t ALTER n TYPE int USING n * 2");
    for changes in ["delete|1|10 insert|1|20", ""] {
        shop.noetl.cli(&["refresh", "p.t"]);
        assert_eq!((shop.kept(), shop.take_log()), ("1|20 2|0".into(), changes.into()));
    }
    assert_eq!(
        shop.target("SELECT (SELECT count(*) FROM runs), count(*) FROM pg_replication_slots"),
        "1|1"
    );
    assert_has(&shop.noetl.fails(2, &["refresh", "p.v"]), "no table `v`");
}

#[test]
fn another_credential_is_a_retune_only_for_the_same_database() {
    let mut shop = Shop::new(PLAYBOOK);
    shop.postgres.psql("CREATE ROLE other SUPERUSER LOGIN");
    shop.postgres.psql("CREATE DATABASE elsewhere");
    let url = |path| format!("postgres://other@127.0.0.1:{}/{path}", shop.postgres.port());
    let (same, moved) = (url("postgres"), url("elsewhere"));
    shop.noetl.set("NOETL_CREDENTIAL_SAME", same).set("NOETL_CREDENTIAL_MOVED", moved);
    shop.run(&[]);
    shop.take_log();

    shop.edit("table: log", "table: log, auth: same");
    shop.edit("kind: mv", "kind: mv, on_error: continue");
    assert_eq!(actions(&shop), "file:keep t:keep v:retune current:keep changes:retune");
    shop.write_rows(2..=6);
    shop.run(&[]);
    assert_eq!(shop.take_log(), "delete|1|10");
    shop.edit("auth: same", "auth: postgres");
    shop.edit("<= 5", "<= 4");
    shop.run(&[]);
    assert_eq!(shop.take_log(), "delete|5|50");

    shop.edit("auth: postgres", "auth: moved");
    assert_eq!(actions(&shop), "file:keep t:keep v:keep current:keep changes:rebuild");
    assert_has(&shop.run(&[]), "`changes` starts again from all its rows");
}
