//! Peak memory in work that is each too large for the memory limit in its own way.

use std::{
    fmt::Write as _,
    fs::File,
    io::{BufWriter, Write},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures::{StreamExt, future::try_join_all};
use noetl_testkit::{Noetl, Postgres};
use sqlx::{Connection, PgConnection};

use crate::{
    measure::{measure, peak_mb},
    session::Session,
};

const MILLION: u64 = 1_000_000;
const NOTE: &str = "md5(n::text) || md5((-n)::text) || md5((n + 7)::text)";

/// Peak memory in statements, transactions and epochs that are larger than the limit
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 256)]
    limit_mb: u32,
    /// All of them, if none is given
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Case {
    /// 10 million narrow rows go from a file into a keyed table
    Table,
    /// One INSERT has 19 MB of VALUES
    Values,
    /// 3 million rows of 100 bytes are inserted, upserted, given new keys and deleted, by one statement each
    Writes,
    /// 30 clients ask for 200 MB each, and do not read it
    Unread,
    /// One updated row joins a million others
    Join,
    /// A 12 KB file, joined with itself, gives 9 million rows to an append sink
    Sink,
    /// One captured transaction has a million rows
    Capture,
    /// 3 million rows of 100 bytes are sorted, grouped, joined, told apart and indexed
    Queries,
    /// Window functions go over one partition of 2 million rows
    Window,
    /// One UPDATE changes 1,000 `string_agg` groups of 200 KB each
    Lists,
    /// One step of a watermark closes 2 million keys of a join
    Watermark,
    /// A Parquet file has row groups of 100 MB
    Parquet,
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(options: &Options) -> Result<()> {
    let cases = if options.cases.is_empty() { Case::value_variants() } else { &options.cases };
    println!("| case | seconds | peak MB | × limit |\n|---|--:|--:|--:|");
    for &case in cases {
        let (mut noetl, started) = (Noetl::new(), Instant::now());
        // In `window`, one commit changes millions of results, which is no runaway view.
        noetl.set("NOETL_MEMORY_LIMIT_MB", options.limit_mb).set("NOETL_VIEW_TIMEOUT_S", 600);
        let peak = match case {
            Case::Table => table(&noetl)?,
            Case::Sink => sink(&noetl)?,
            Case::Capture => capture(noetl)?,
            Case::Parquet => parquet(&noetl)?,
            _ => {
                let mut session = Session::start(noetl).await?;
                match case {
                    Case::Values => values(&mut session).await?,
                    Case::Unread => unread(&mut session).await?,
                    Case::Writes => writes(&mut session).await?,
                    Case::Join => join(&mut session).await?,
                    Case::Queries => queries(&mut session).await?,
                    Case::Window => window(&mut session).await?,
                    Case::Lists => lists(&mut session).await?,
                    _ => watermark(&mut session).await?,
                }
                peak_mb(session.process())?
            }
        };
        let (seconds, ratio) =
            (started.elapsed().as_secs_f64(), peak / f64::from(options.limit_mb));
        println!("| {case:?} | {seconds:.0} | {peak:.0} | {ratio:.2} |");
    }
    Ok(())
}

/// Runs a playbook whose view `total` must be this row, and returns the peak.
fn run_playbook(noetl: &Noetl, playbook: &str, total: &str) -> Result<f64> {
    noetl.write("p.yaml", playbook);
    let run =
        measure(noetl.command("noetl", &["run", "p.yaml", "--print", "total", "--format", "csv"]))?;
    ensure!(run.stdout.lines().nth(1) == Some(total), "not {total}: {}", run.stdout);
    Ok(run.peak_mb)
}

fn write_lines(noetl: &Noetl, header: &str, lines: impl Iterator<Item = String>) -> Result<()> {
    let mut file = BufWriter::new(File::create(noetl.dir().join("rows.csv"))?);
    [header.to_owned()].into_iter().chain(lines).try_for_each(|line| writeln!(file, "{line}"))?;
    Ok(file.flush()?)
}

fn table(noetl: &Noetl) -> Result<f64> {
    write_lines(noetl, "id,v", (0..10 * MILLION).map(|id| format!("{id},{}", id % 10)))?;
    let playbook = "
- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: kept, kind: table, upstream: file, primary_key: [id]}
- {step: total, kind: mv, upstream: kept, query: 'SELECT count(*) AS n, sum(v) AS v FROM kept'}";
    run_playbook(noetl, playbook, "10000000,45000000")
}

fn sink(noetl: &Noetl) -> Result<f64> {
    write_lines(noetl, "k,v", (0..3000).map(|_| "1,2".to_owned()))?;
    let playbook = "
- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: pairs, kind: mv, upstream: file, query: 'SELECT a.k, b.v FROM file a JOIN file b USING (k)'}
- {step: out, kind: sink, upstream: pairs, mode: append, tool: {kind: file, path: out.csv}}
- {step: total, kind: mv, upstream: pairs, query: 'SELECT count(*) AS n FROM pairs'}";
    let peak = run_playbook(noetl, playbook, "9000000")?;
    ensure!(noetl.read("out.csv").lines().count() == 9_000_001, "the sink lacks rows");
    Ok(peak)
}

fn capture(noetl: Noetl) -> Result<f64> {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE t (id bigint PRIMARY KEY, note text)");
    let noetl = noetl.with(postgres.env());
    let playbook = "
- {step: changes, kind: source, tool: {kind: postgres, cdc: true, table: t}}
- {step: kept, kind: table, upstream: changes}
- {step: total, kind: mv, upstream: kept, query: 'SELECT count(*) AS n FROM kept'}";
    run_playbook(&noetl, playbook, "0")?;
    postgres.psql(&format!("INSERT INTO t SELECT n, {NOTE} FROM generate_series(1, {MILLION}) n"));
    run_playbook(&noetl, playbook, "1000000")
}

fn parquet(noetl: &Noetl) -> Result<f64> {
    let copy = format!(
        "COPY (SELECT n AS id, {NOTE} AS note FROM generate_series(1, 3000000) s(n)) \
         TO 'rows.parquet' (ROW_GROUP_SIZE 1000000)"
    );
    let mut duckdb = std::process::Command::new(noetl_testkit::program("duckdb"));
    duckdb.current_dir(noetl.dir()).args(["-c", &copy]);
    measure(duckdb)?;
    let playbook = "
- {step: file, kind: source, tool: {kind: file, path: rows.parquet}}
- {step: total, kind: mv, upstream: file, query: 'SELECT sum(length(note)) AS n FROM file'}";
    run_playbook(noetl, playbook, "288000000")
}

async fn values(session: &mut Session) -> Result<()> {
    session.run("CREATE TABLE t (id bigint PRIMARY KEY, v int)").await?;
    let mut insert = "INSERT INTO t VALUES (0, 1)".to_owned();
    (1..1_500_000).try_for_each(|id| write!(insert, ", ({id}, 1)"))?;
    session.run(&insert).await?;
    session.expect("SELECT count(*), sum(v) FROM t", "1500000|1500000").await
}

async fn unread(session: &mut Session) -> Result<()> {
    session.run("CREATE TABLE t (id bigint PRIMARY KEY, note text)").await?;
    session.load("t", "n, repeat(md5(n::text), 32)", 200_000, 1024).await?;
    let url = session.server.url();
    let mut clients = try_join_all((0..30).map(|_| PgConnection::connect(&url))).await?;
    let mut answers: Vec<_> =
        clients.iter_mut().map(|c| sqlx::raw_sql("SELECT * FROM t").fetch(c)).collect();
    for first in futures::future::join_all(answers.iter_mut().map(StreamExt::next)).await {
        // Those that find no memory left are refused.
        if let Some(Err(error)) = first {
            let code = error.as_database_error().and_then(|error| error.code());
            ensure!(code.as_deref() == Some("53200"), error.to_string());
        }
    }
    tokio::time::sleep(Duration::from_secs(3)).await;
    session.expect("SELECT length(note) FROM t WHERE id = 7", 1024).await
}

async fn writes(session: &mut Session) -> Result<()> {
    let statements = format!(
        "CREATE TABLE t (id bigint PRIMARY KEY, v bigint, note text);
         INSERT INTO t SELECT n, 0, {NOTE} FROM generate_series(1, 3000000) s(n);
         INSERT INTO t SELECT n, 1, '' FROM generate_series(1, 3000000) s(n)
             ON CONFLICT (id) DO UPDATE SET v = excluded.v;
         UPDATE t SET id = id - 1; DELETE FROM t WHERE id >= 10"
    );
    session.run(&statements).await?;
    session.expect("SELECT count(*), sum(v) FROM t", "10|10").await
}

async fn join(session: &mut Session) -> Result<()> {
    let schema = "CREATE TABLE dims (k int PRIMARY KEY, name text);
        CREATE TABLE facts (id bigint PRIMARY KEY, k int);
        INSERT INTO dims VALUES (1, repeat('a', 200));
        CREATE MATERIALIZED VIEW v AS SELECT id, name FROM facts JOIN dims USING (k)";
    session.run(schema).await?;
    session.load("facts", "n, 1", MILLION, 16).await?;
    session.run("UPDATE dims SET name = repeat('b', 200)").await?;
    session.expect("SELECT count(*), min(left(name, 1)) FROM v", "1000000|b").await
}

async fn queries(session: &mut Session) -> Result<()> {
    session.run("CREATE TABLE t (id bigint PRIMARY KEY, other bigint, note text)").await?;
    session.load("t", &format!("n, 3000001 - n, {NOTE}"), 3 * MILLION, 112).await?;
    let sorted = "SELECT row_number() OVER (ORDER BY note) AS place FROM t";
    session.expect(&format!("SELECT max(place) FROM ({sorted}) q"), 3 * MILLION).await?;
    session
        .expect("SELECT count(*) FROM (SELECT note FROM t GROUP BY note) q", 3 * MILLION)
        .await?;
    let joined = "SELECT count(*) FROM t a JOIN t b ON b.id = a.other WHERE a.note <> b.note";
    session.expect(joined, 3 * MILLION).await?;
    session.expect("SELECT count(DISTINCT note) FROM t", 3 * MILLION).await?;
    let others = "SELECT count(*) FROM t WHERE note NOT IN (SELECT note FROM t WHERE id > 5)";
    session.expect(others, 5).await?;
    session.run("CREATE INDEX by_other ON t (other)").await?;
    session.expect("SELECT id FROM t WHERE other = 1", 3 * MILLION).await
}

async fn window(session: &mut Session) -> Result<()> {
    let schema = "CREATE TABLE t (id bigint PRIMARY KEY, v bigint);
        CREATE MATERIALIZED VIEW v AS SELECT sum(step) AS steps, max(running) AS running, min(tied) AS tied
        FROM (SELECT v - lag(v) OVER (ORDER BY id) AS step, count(*) OVER (ORDER BY id) AS running,
            count(v) OVER (ORDER BY id % 2) AS tied FROM t) q";
    session.run(schema).await?;
    session.load("t", "n, 2 * n", 2 * MILLION, 16).await?;
    session.run("DELETE FROM t WHERE id = 1").await?;
    session.expect("SELECT * FROM v", "3999996|1999999|1000000").await
}

async fn lists(session: &mut Session) -> Result<()> {
    let schema = "CREATE TABLE t (id bigint PRIMARY KEY, g bigint, note text);
        CREATE MATERIALIZED VIEW v AS SELECT g, string_agg(note, '' ORDER BY id) AS notes FROM t GROUP BY g";
    session.run(schema).await?;
    session.load("t", "n, (n - 1) / 200, repeat(md5(n::text), 32)", 200_000, 1024).await?;
    session.run("UPDATE t SET note = '' WHERE id % 200 = 0").await?;
    session.expect("SELECT count(*), max(length(notes)) FROM v", "1000|203776").await
}

async fn watermark(session: &mut Session) -> Result<()> {
    let playbook = "
- {step: a, kind: table, schema: {id: bigint, at: timestamp}, append_only: true, watermark: {column: at, delay: 1s}}
- step: pairs
  kind: mv
  upstream: a
  query: SELECT count(*) AS n FROM a JOIN a b ON a.id = b.id AND b.at BETWEEN a.at AND a.at + INTERVAL '1 second'";
    session.submit(playbook);
    session.load("p.a", "n, TIMESTAMP '2026-01-01'", 2 * MILLION, 16).await?;
    session.run("INSERT INTO p.a VALUES (0, '2026-02-01'); FLUSH; FLUSH").await?;
    session.expect("SELECT n FROM p.pairs", 2 * MILLION + 1).await
}
