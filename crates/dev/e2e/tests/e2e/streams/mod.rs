//! NATS JetStream, Kafka and webhooks, as sources and sinks, and files that keep coming.

mod campaign;
mod files;
mod kafka;
mod kafka_login;
mod nats;
mod schemas;
mod webhooks;

use noetl_testkit::{Noetl, Server, wait_until};

use crate::serving::Sql;

const RUN: &[&str] = &["run", "p.yaml"];
const DEPLOY: &[&str] = &["run", "p.yaml", "--follow", "--detach"];

/// A source with this tool, and a table with these keys.
fn into_table(tool: &str, table: &str) -> String {
    format!(
        "- {{step: s, kind: source, tool: {tool}}}\n- {{step: t, kind: table, upstream: s, {table}}}\n"
    )
}

fn rows(noetl: &Noetl, query: &str) -> String {
    noetl.sql(query).join("; ")
}

fn run_and_read(noetl: &Noetl) -> String {
    noetl.cli(RUN);
    rows(noetl, "SELECT * FROM p.t ORDER BY 1")
}

/// Starts a server that follows `p.yaml`.
fn deploy(noetl: &mut Noetl) -> (Server, Sql) {
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address).cli(DEPLOY);
    let sql = Sql::connect(&server.url());
    (server, sql)
}

#[track_caller]
fn until_rows(sql: &mut Sql, query: &str, rows: &str) {
    let mut shown = String::new();
    wait_until(rows, || {
        let found = sql.try_run(query).unwrap_or_else(|error| error.to_string());
        if found != shown {
            // A failing test shows what it saw.
            eprintln!("{query}: {found}");
            shown = found;
        }
        shown == rows
    });
}

fn numbered(numbers: impl IntoIterator<Item = i64>) -> impl Iterator<Item = String> {
    numbers.into_iter().map(|id| format!(r#"{{"id": {id}}}"#))
}
