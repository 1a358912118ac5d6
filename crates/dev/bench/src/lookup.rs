//! Reads by primary key over the wire, against PostgreSQL's, one query at a time.

use anyhow::Result;

use crate::pgbench::{Options, Servers};

pub(crate) fn run(options: &Options) -> Result<()> {
    let (servers, rows) = (Servers::start(options)?, options.rows);
    println!("{rows} rows, one connection, mean time of a query");
    println!(
        "{:<8} {:<10} {:>10} {:>14} {:>6}",
        "keys", "protocol", "NoETL µs", "PostgreSQL µs", "ratio"
    );
    for (keys, condition) in [("one", "id = :id"), ("ten", "id BETWEEN :id AND :id + 9")] {
        let script = format!(
            "\\set id random(1, {rows})\nSELECT name, balance FROM accounts WHERE {condition};"
        );
        for protocol in ["simple", "extended", "prepared"] {
            let [ours, theirs] = servers.rates(&script, protocol, 1)?.map(|rate| 1e6 / rate);
            println!("{keys:<8} {protocol:<10} {ours:>10.1} {theirs:>14.1} {:>6.2}", ours / theirs);
        }
    }
    Ok(())
}
