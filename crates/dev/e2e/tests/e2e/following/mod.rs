//! Pipelines that meet outages and bad rows, and what they say about it.

mod outages;
mod poison;
mod refused;

use crate::assert_has;
use std::{
    io::{Read, Write},
    net::TcpStream,
};

use noetl_testkit::{Noetl, Postgres, Server, wait_until};

const RUN: &[&str] = &["run", "p.yaml"];

fn folder(steps: &str, postgres: Option<&Postgres>) -> Noetl {
    let mut noetl = Noetl::new().with(postgres.map(Postgres::env).unwrap_or_default());
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 50).write("p.yaml", steps);
    noetl
}

fn database(sql: &str) -> Postgres {
    let postgres = Postgres::start();
    postgres.psql(sql);
    postgres
}

/// A server that follows the playbook, and that later commands go to.
fn follow(noetl: &mut Noetl) -> Server {
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    noetl.cli(&["run", "p.yaml", "--follow", "--detach"]);
    server
}

fn rows(noetl: &Noetl, query: &str) -> String {
    let printed = noetl.try_cli(&["sql", query, "--format", "csv"]);
    printed.stdout.lines().skip(1).collect::<Vec<_>>().join(" ") + &printed.stderr
}

#[track_caller]
fn wait_for(expected: &str, mut read: impl FnMut() -> String) {
    let mut last = String::new();
    wait_until(expected, || {
        let now = read();
        if now != last {
            eprintln!("waiting for {expected:?}, with {now:?}");
        }
        last = now;
        last == expected
    });
}

#[track_caller]
fn wait_for_rows(noetl: &Noetl, query: &str, expected: &str) {
    wait_for(expected, || rows(noetl, query));
}

#[track_caller]
fn wait_for_target(postgres: &Postgres, query: &str, expected: &str) {
    wait_for(expected, || postgres.try_psql(query).unwrap_or_else(|e| e).replace('\n', " "));
}

/// The value of the first series whose line starts so, or -1.
fn metric(server: &Server, start: &str) -> f64 {
    let mut socket = TcpStream::connect(("127.0.0.1", server.http_port)).unwrap();
    socket.write_all(b"GET /metrics HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n").unwrap();
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    let line = text.lines().find(|line| line.starts_with(start));
    line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).unwrap_or(-1.0)
}
