//! Edits of a pipeline that follows its sources on a server.

use noetl_testkit::{Server, wait_until};

use super::{DEPLOY, PLAYBOOK, Shop, assert_has};
use crate::{connectors::api::Api, serving::Sql};

/// The shop, with `t` captured from PostgreSQL and deployed.
fn deployed() -> (Shop, Server) {
    let tool = "tool: {kind: postgres, table: t, cdc: true}";
    let mut shop = Shop::new(&PLAYBOOK.replace("tool: {kind: file, path: t.csv}", tool));
    shop.postgres.psql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT i, i * 10 FROM generate_series(1, 6) i");
    let server = shop.noetl.serve();
    shop.noetl.set("NOETL_SERVER", &server.address).cli(DEPLOY);
    until_kept(&shop, "1|10 2|20 3|30 4|40 5|50");
    let logged = || shop.postgres.try_psql("SELECT count(*) FROM log");
    wait_until("the other sink", || logged().as_deref() == Ok("5"));
    (shop, server)
}

fn until_kept(shop: &Shop, rows: &str) {
    wait_until(rows, || shop.kept() == rows);
}

fn slots(shop: &Shop) -> String {
    shop.target("SELECT count(*) FROM pg_replication_slots")
}

#[test]
fn a_change_that_fails_leaves_the_live_version_running() {
    let (shop, server) = deployed();
    for (edits, code, cause) in [
        (&[("id, n FROM", "id, nn FROM")][..], 2, "nn"),
        (&[("id, n FROM", "id, n / (id - 4) AS n FROM")], 1, "division by zero"),
        (
            &[
                ("primary_key", "allow_empty: true, primary_key"),
                ("id, n FROM", "id, n / 0 AS n FROM"),
            ],
            1,
            "step `v`",
        ),
        (&[("table: t,", "table: missing,")], 1, "missing"),
    ] {
        let working = shop.noetl.read("p.yaml");
        edits.iter().for_each(|(old, new)| shop.edit(old, new));
        assert_has(&shop.noetl.fails(code, &[DEPLOY, &["--replace"]].concat()), cause);
        assert_eq!(slots(&shop), "1");
        shop.noetl.write("p.yaml", working);
    }
    shop.target("DELETE FROM t WHERE id > 1");
    until_kept(&shop, "1|10");
    let running = "SELECT execution_id FROM noetl.execution WHERE status = 'running'";
    assert_eq!(Sql::connect(&server.url()).run(running), "1");
}

#[test]
fn subscribers_and_other_pipelines_views_get_the_difference_in_one_epoch() {
    let (shop, server) = deployed();
    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM p.v");
    let mut watch = shop.noetl.start("noetl", &["watch", "p.v", "--format", "csv"]);
    wait_until("the first rows", || watch.log().lines().count() == 6);

    shop.edit("id, n FROM t WHERE id <= 5", "id, n, -n AS other FROM t WHERE id > 2");
    shop.noetl.cli(DEPLOY);
    sql.script("FLUSH\nSELECT n FROM total => 180");
    wait_until("the difference", || watch.log().lines().count() == 9);
    let log = watch.log();
    let mut changes: Vec<_> = log.lines().skip(6).filter_map(|line| line.split_once(',')).collect();
    changes.sort_unstable();
    let epoch = changes[0].0;
    assert_eq!(changes, [(epoch, "-1,1,10"), (epoch, "-1,2,20"), (epoch, "1,6,60")]);
    watch.signal(libc::SIGKILL);

    shop.edit("id, n, -n", "id, -n");
    assert_has(&shop.noetl.fails(1, DEPLOY), r#"the materialized view "total" relies on it"#);
    shop.target("UPDATE t SET n = 61 WHERE id = 6");
    wait_until("the view to go on", || sql.run("SELECT n FROM total") == "181");
}

#[test]
fn a_lost_slot_is_mended_with_the_difference() {
    let (mut shop, server) = deployed();
    drop(server);
    wait_until("the slot to be dropped", || {
        shop.target("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
        slots(&shop) == "0"
    });
    shop.take_log();
    shop.target("DELETE FROM t WHERE id < 5");
    shop.noetl.set("NOETL_SERVER", "");
    shop.run(&["--fresh"]);
    assert_eq!((shop.kept(), slots(&shop)), ("5|50".into(), "1".into()));
    assert_eq!(shop.take_log(), "delete|1|10 delete|2|20 delete|3|30 delete|4|40");
}

#[test]
fn a_sink_that_is_behind_merges_epochs() {
    let (shop, server) = deployed();
    let mut sql = Sql::connect(&server.url());
    shop.postgres.psql(
        "CREATE TABLE gate (); CREATE TABLE writes (n int);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           WHILE EXISTS (SELECT FROM gate) LOOP PERFORM pg_sleep(0.05); END LOOP;
           INSERT INTO writes VALUES (new.n); RETURN new; END $$;
         CREATE TRIGGER note BEFORE UPDATE ON kept FOR EACH ROW EXECUTE FUNCTION note()",
    );
    let mut write_while_held = |first: u32| {
        shop.postgres.psql("TRUNCATE writes; INSERT INTO gate DEFAULT VALUES");
        for n in first..first + 5 {
            shop.target(&format!("UPDATE t SET n = {n} WHERE id = 1"));
            wait_until("the view", || sql.run("SELECT n FROM p.v WHERE id = 1") == n.to_string());
        }
        shop.target("DELETE FROM gate");
        until_kept(&shop, &format!("1|{} 2|20 3|30 4|40 5|50", first + 4));
        shop.target("TABLE writes")
    };
    // The two sinks commit together, and one of them keeps a history.
    assert_eq!(write_while_held(11), "11 12 13 14 15");
    let history = "SELECT n FROM log WHERE id = 1 AND _op = 'insert' ORDER BY _epoch";
    assert_eq!(shop.target(history), "10 11 12 13 14 15");

    shop.edit("- {step: changes", "# {step: changes");
    shop.noetl.cli(DEPLOY);
    assert_eq!(write_while_held(21), "21 25");
}

#[test]
fn a_new_source_that_stays_down_fails_the_edit_and_not_the_live_version() {
    let (shop, _server) = deployed();
    let api = Api::start(&[]);
    api.answer("/", 503, "away");
    let tool = format!("{{kind: http, url: '{}/', retry: {{attempts: 1}}}}", api.url);
    let added = format!(
        "- {{step: api, kind: source, poll: 1s, schema: {{n: int}}, tool: {tool}}}
- {{step: fetched, kind: table, upstream: api}}"
    );
    shop.noetl.write("p.yaml", shop.noetl.read("p.yaml") + &added);
    assert_has(&shop.noetl.fails(1, DEPLOY), "503");
    shop.target("DELETE FROM t WHERE id > 1");
    until_kept(&shop, "1|10");
}
