//! JetStream, on a real server.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, RetentionPolicy};
use noetl_testkit::{Nats, Noetl, wait_until};

use super::{DEPLOY, RUN, deploy, into_table, numbered, rows, run_and_read, until_rows};
use crate::{assert_has, serving::Sql};

const TOOL: &str = "{kind: nats, stream: in}";

pub(super) fn setup(playbook: &str) -> (Noetl, Nats) {
    let nats = Nats::start();
    nats.create_stream("in", Config::default());
    let noetl = Noetl::new().with(nats.env());
    noetl.write("p.yaml", playbook);
    (noetl, nats)
}

#[test]
fn each_run_goes_on_from_the_last_and_a_view_needs_no_table() {
    let view = "- {step: v, kind: mv, upstream: s, query: 'SELECT count(*) AS n, sum(id) AS total FROM s'}";
    let (noetl, nats) = setup(&(into_table(TOOL, "") + view));
    assert_has(&noetl.fails(1, RUN), "no readable message to infer columns from");
    nats.publish("in", numbered([1, 2, 2]));
    assert_eq!(run_and_read(&noetl), "1; 2; 2");
    assert_eq!(run_and_read(&noetl), "1; 2; 2");
    nats.restart();
    nats.publish("in", numbered(3..=10_000));
    noetl.cli(RUN);
    assert_eq!(
        rows(&noetl, "SELECT n, total, (SELECT count(*) FROM p.t) FROM p.v"),
        "10001,50005002,10001"
    );

    // The stream may no longer have what the view was made of.
    noetl.write("p.yaml", noetl.read("p.yaml").replace("sum(id)", "max(id)"));
    assert_has(&noetl.fails(1, RUN), "--fresh");
    noetl.cli(&[RUN, &["--fresh"]].concat());
    assert_eq!(rows(&noetl, "SELECT * FROM p.v"), "10001,10000");
}

#[test]
fn a_subject_and_a_start_choose_the_messages() {
    let columns = "schema: {id: int, _offset: bigint, _subject: text, _key: text, _headers: jsonb}";
    let tool = "{kind: nats, stream: in, subject: 'in.a.*', start: '{{ workload.start }}'}";
    let (noetl, nats) = setup(&into_table(tool, columns));
    nats.publish("in.a.x", numbered([1]));
    let second = nats.with(async |jetstream| {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Trace", "t1");
        jetstream
            .publish_with_headers("in.a.y", headers, r#"{"id": 2}"#.into())
            .await
            .unwrap()
            .await
            .unwrap();
        std::time::SystemTime::from(
            jetstream.get_stream("in").await.unwrap().cached_info().state.last_timestamp,
        )
    });
    nats.publish("in.b", numbered([3]));
    let read = |start: &str| {
        noetl.cli(&[RUN, &["--fresh", "--set", &format!("start={start}")]].concat());
        rows(&noetl, "SELECT id, _offset, _subject, _key, _headers ->> 'Trace' FROM p.t ORDER BY 1")
    };
    assert_eq!(read("earliest"), "1,1,in.a.x,x,; 2,2,in.a.y,y,t1");
    assert_eq!(read(&humantime::format_rfc3339_micros(second).to_string()), "2,2,in.a.y,y,t1");
    assert_eq!(read("latest"), "");
    nats.publish("in.a.z", numbered([4]));
    noetl.cli(&[RUN, &["--set", "start=latest"]].concat());
    assert_eq!(rows(&noetl, "SELECT id FROM p.t"), "4");
}

#[test]
fn an_unreadable_message_is_named_or_set_aside() {
    let (noetl, nats) = setup(&into_table(TOOL, "schema: {id: int}"));
    nats.publish("in", [r#"{"id": 1}"#, r#"{"id": "two"}"#, "{", "", r#"{"id": 5}"#]);
    assert_has(&noetl.fails(1, RUN), "stream `in`, offset 2, column `id`");
    noetl.write("p.yaml", into_table(TOOL, "schema: {id: int}, on_error: continue"));
    noetl.try_cli(RUN);
    assert_eq!(rows(&noetl, "SELECT * FROM p.t ORDER BY 1"), "1; 5");
    let errors = noetl.cli(&["errors", "p.yaml"]);
    ["offset 2", "offset 3", "offset 4"].iter().for_each(|place| assert_has(&errors, place));
}

#[test]
fn lost_messages_and_another_stream_stop_the_source() {
    let (noetl, nats) = setup(&into_table(TOOL, "schema: {id: int}"));
    let make_again = |config| {
        nats.with(async |jetstream| _ = jetstream.delete_stream("in").await.unwrap());
        nats.create_stream("in", config);
    };
    nats.publish("in", numbered(1..=2));
    noetl.cli(RUN);
    make_again(Config { max_messages: 5, ..Config::default() });
    nats.publish("in", numbered(1..=3));
    assert_has(&noetl.fails(1, RUN), "it has been made again");

    noetl.cli(&[RUN, &["--fresh"]].concat());
    nats.publish("in", numbered(4..=10));
    assert_has(&noetl.fails(1, RUN), "has dropped messages 4 to 5");
    assert_eq!(rows(&noetl, "SELECT count(*) FROM p.t"), "3");

    make_again(Config { retention: RetentionPolicy::WorkQueue, ..Config::default() });
    assert_has(&noetl.fails(1, RUN), "`limits`");
}

#[test]
fn upserts_and_deletes_apply_in_order() {
    let tool = "{kind: nats, stream: in, envelope: upsert}";
    let (noetl, nats) = setup(&into_table(tool, "schema: {id: int, v: text}"));
    assert_has(&noetl.fails(2, RUN), "a table that has a `primary_key`");
    noetl.write("p.yaml", into_table(tool, "schema: {id: int, v: text}, primary_key: id"));
    nats.publish("in.1", (0..9000).map(|n| format!(r#"{{"v": "{n}"}}"#)));
    nats.publish("in.2", [r#"{"id": 2, "v": "gone"}"#, ""]);
    nats.publish("in.3", [r#"{"v": "a"}"#, "", r#"{"v": "b"}"#]);
    assert_eq!(run_and_read(&noetl), "1,8999; 3,b");
    nats.publish("in.1", [""]);
    assert_eq!(run_and_read(&noetl), "3,b");
}

#[test]
fn the_sink_keeps_values_within_their_token_and_checks_its_stream() {
    let playbook = "- {step: s, kind: source, tool: {kind: file, path: t.csv}}
- {step: t, kind: table, upstream: s, primary_key: id}
- {step: out, kind: sink, upstream: t, mode: upsert, delivery: exactly_once, on_error: continue,
   tool: {kind: nats, subject: 'out.{{ row.region }}.x'}}";
    let (noetl, nats) = setup(playbook);
    noetl.write("t.csv", "id,region\n1,a.b *\n2,\n");
    assert_has(&noetl.fails(1, RUN), "no JetStream stream takes the subject `out.>`");
    nats.create_stream(
        "out",
        Config { duplicate_window: Duration::from_secs(5), ..Config::default() },
    );
    assert_has(&noetl.fails(1, RUN), "duplicate window");
    nats.with(async |jetstream| _ = jetstream.delete_stream("out").await.unwrap());
    nats.create_stream("out", Config::default());
    noetl.try_cli(RUN);
    assert_has(&noetl.cli(&["errors", "p.yaml"]), "a value is null");
    noetl.write("t.csv", "id,region\n3,c\n");
    noetl.try_cli(RUN);
    let shown = |(subject, text): (String, String)| {
        format!("{subject} {}", text.split(r#","_epoch""#).next().unwrap())
    };
    assert_eq!(
        nats.messages("out").into_iter().map(shown).collect::<Vec<_>>(),
        [
            r#"out.a%2Eb%20%2A.x {"id":1,"region":"a.b *","_op":"upsert""#,
            r#"out.a%2Eb%20%2A.x {"id":1,"region":"a.b *","_op":"delete""#,
            r#"out.c.x {"id":3,"region":"c","_op":"upsert""#,
        ]
    );
}

#[test]
fn freshness_commits_while_rows_arrive_and_a_restarted_server_is_followed() {
    let steps = into_table(TOOL, "schema: {id: int}");
    let (mut noetl, nats) = setup(&format!("freshness: 20ms\nworkflow:\n{steps}"));
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 3_600_000);
    let (_server, mut sql) = deploy(&mut noetl);
    for id in 1..=4 {
        nats.publish("in", numbered([id]));
        until_rows(&mut sql, "SELECT count(*) FROM p.t", &id.to_string());
        if id == 2 {
            nats.restart();
            noetl.cli(DEPLOY);
        }
    }
    until_rows(&mut sql, "SELECT position FROM noetl.sources", "0:5");
}

#[test]
fn sql_makes_a_source_with_a_watermark_a_final_view_and_a_sink() {
    let (noetl, nats) = setup("");
    nats.create_stream("out", Config::default());
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    let click = |second: u32| format!(r#"{{"at": "2026-01-01T00:00:{second:02}Z"}}"#);
    nats.publish("in", [1, 9, 12].map(click));
    sql.script(
        "CREATE SOURCE clicks (at timestamptz, WATERMARK FOR at AS at - INTERVAL '5 seconds') WITH (connector = 'nats', stream = 'in')
         CREATE MATERIALIZED VIEW counts AS SELECT window_end, count(*) AS n FROM TUMBLE(clicks, at, INTERVAL '10s') GROUP BY 1 EMIT ON WINDOW CLOSE;
         CREATE SINK report FROM counts WITH (connector = 'nats', subject = 'out')
         SELECT * FROM counts",
    );
    nats.publish("in", [8, 15].map(click));
    wait_until("the closed window", || !nats.messages("out").is_empty());
    assert_eq!(sql.run("SELECT * FROM counts"), "2026-01-01 00:00:10+00|3");
    assert_has(&nats.messages("out")[0].1, r#""n":3,"_op":"insert""#);
}
