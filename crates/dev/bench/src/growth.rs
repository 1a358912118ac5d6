//! How the cost of some work grows with its size.

use anyhow::Result;
use clap::ValueEnum;
use noetl_testkit::Noetl;

use crate::{
    measure::{cpu_seconds, median},
    session::Session,
};

const CHANGES: u64 = 9;

/// The server's CPU time for some work, and for the same at ten times the size
#[derive(clap::Args)]
pub(crate) struct Options {
    /// All of them, if none is given
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Case {
    /// A view with `string_agg` of one group, over 100,000 rows, and then one insert
    List,
    /// A view with `lag` over one partition, likewise
    Lag,
    /// An UPDATE of one row of 100 columns, by its key and by another column
    Columns,
    /// A range of ten keys among 100,000
    Range,
    /// 100 pairs in one `IN`
    Pairs,
    /// Making 30 views on one table
    Views,
}

impl Session {
    async fn cpu(&mut self, sql: &str) -> Result<f64> {
        let before = cpu_seconds(self.process())?;
        self.run(sql).await?;
        Ok(cpu_seconds(self.process())? - before)
    }

    async fn median_cpu(&mut self, sql: impl Fn(u64) -> String) -> Result<f64> {
        let mut costs = Vec::new();
        for number in 0..CHANGES {
            costs.push(self.cpu(&sql(number)).await?);
        }
        Ok(median(costs))
    }

    /// Waits until the merges that earlier work has caused are over.
    async fn settle(&mut self) -> Result<()> {
        let mut quiet_seconds = 0;
        while quiet_seconds < 3 {
            let before = cpu_seconds(self.process())?;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            let is_quiet = cpu_seconds(self.process())? - before < 0.03;
            quiet_seconds = if is_quiet { quiet_seconds + 1 } else { 0 };
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(options: &Options) -> Result<()> {
    let cases = if options.cases.is_empty() { Case::value_variants() } else { &options.cases };
    println!("| case | work | CPU ms | at ten times the size | ratio |\n|---|---|--:|--:|--:|");
    for &case in cases {
        for ((work, small), (_, large)) in
            costs(case, 1).await?.into_iter().zip(costs(case, 10).await?)
        {
            let (small, large) = (small * 1e3, large * 1e3);
            println!("| {case:?} | {work} | {small:.1} | {large:.1} | {:.1} |", large / small);
        }
    }
    Ok(())
}

async fn costs(case: Case, scale: u64) -> Result<Vec<(&'static str, f64)>> {
    let mut session = Session::start(Noetl::new()).await?;
    if let Case::Columns = case {
        let columns: String = (1..100 * scale).map(|number| format!(", c{number} int")).collect();
        session.run(&format!("CREATE TABLE t (id int PRIMARY KEY{columns})")).await?;
        session.run("INSERT INTO t (id, c2) VALUES (1, 1)").await?;
        let update = |column| move |value| format!("UPDATE t SET c1 = {value} WHERE {column} = 1");
        let (by_key, other) =
            (session.median_cpu(update("id")).await?, session.median_cpu(update("c2")).await?);
        return Ok(vec![("by key", by_key), ("by another column", other)]);
    }
    if let Case::Views = case {
        session.run("CREATE TABLE t (id bigint PRIMARY KEY, v bigint)").await?;
        session.load("t", "n, n", 100, 16).await?;
        let mut cost = 0.0;
        for number in 1..=30 * scale {
            let query = format!("SELECT v % {number} AS k, count(*) FROM t GROUP BY 1");
            cost += session.cpu(&format!("CREATE MATERIALIZED VIEW v{number} AS {query}")).await?;
        }
        session.expect("SELECT count(*) FROM v30", 30).await?;
        return Ok(vec![("making them", cost)]);
    }
    let rows = if let Case::Pairs = case { 10_000 } else { 100_000 * scale };
    session.run("CREATE TABLE t (id bigint PRIMARY KEY, v bigint)").await?;
    session.load("t", "2 * n, n", rows, 16).await?;
    session.settle().await?;
    let (view, check, expected) = match case {
        Case::List => (
            "SELECT string_agg(v::text, ',' ORDER BY id) AS s FROM t",
            "SELECT length(s) - length(replace(s, ',', '')) FROM v",
            rows + CHANGES - 1,
        ),
        Case::Lag => (
            "SELECT id, lag(v) OVER (ORDER BY id) AS before FROM t",
            "SELECT count(before) FROM v",
            rows + CHANGES - 1,
        ),
        Case::Range => {
            let range = |_| "SELECT * FROM t WHERE id BETWEEN 500 AND 520".to_owned();
            return Ok(vec![("query", session.median_cpu(range).await?)]);
        }
        _ => {
            let pairs: Vec<_> = (1..=100 * scale).map(|n| format!("({}, {n})", 2 * n)).collect();
            let query = format!("SELECT count(*) FROM t WHERE (id, v) IN ({})", pairs.join(", "));
            session.expect(&query, pairs.len()).await?;
            return Ok(vec![("query", session.median_cpu(|_| query.clone()).await?)]);
        }
    };
    let making = session.cpu(&format!("CREATE MATERIALIZED VIEW v AS {view}")).await?;
    session.settle().await?;
    let insert = |number| format!("INSERT INTO t VALUES ({}, 0)", rows + 2 * number + 1);
    let inserting = session.median_cpu(insert).await?;
    session.expect(check, expected).await?;
    Ok(vec![("making the view", making), ("one insert", inserting)])
}
