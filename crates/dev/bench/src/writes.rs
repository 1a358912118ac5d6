//! Durable one-row writes from many clients, against PostgreSQL's.

use anyhow::Result;

use crate::pgbench::{Options, Servers};

const CLIENTS: u32 = 16;

pub(crate) fn run(options: &Options) -> Result<()> {
    let (servers, rows) = (Servers::start(options)?, options.rows);
    let update = format!(
        "\\set id random(1, {rows})\nUPDATE accounts SET balance = balance + 1 WHERE id = :id;"
    );
    let insert =
        "\\set n random(1, 9000000000000000000)\nINSERT INTO events VALUES (:n, 'opened', 1);";
    servers.both("CREATE TABLE events (id bigint PRIMARY KEY, kind text, amount bigint)")?;
    println!("{rows} rows, {CLIENTS} connections, statements a second");
    println!(
        "{:<8} {:<10} {:>8} {:>11} {:>6}",
        "write", "protocol", "NoETL", "PostgreSQL", "share"
    );
    for (write, script) in [("INSERT", insert), ("UPDATE", &update)] {
        for protocol in ["simple", "prepared"] {
            let [ours, theirs] = servers.rates(script, protocol, CLIENTS)?;
            println!("{write:<8} {protocol:<10} {ours:>8.0} {theirs:>11.0} {:>6.2}", ours / theirs);
        }
    }
    Ok(())
}
