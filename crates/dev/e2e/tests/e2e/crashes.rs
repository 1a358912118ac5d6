//! `kill -9` at many moments of a run, and the same command again.

use std::{fmt::Write, thread, time::Instant};

use noetl_testkit::{Noetl, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng};

const ROWS: usize = 120_000;
const KILLS: u32 = 14;
const RUN: &[&str] = &["run", "p.yaml"];

const PLAYBOOK: &str = "
- {step: raw, kind: source, tool: {kind: file, path: 'in/*.csv'}}
- {step: keyed, kind: table, upstream: raw, primary_key: [id]}
- {step: keyless, kind: table, upstream: raw}
- {step: by_key, kind: mv, upstream: keyed, query: 'SELECT g, count(*) c, sum(n) s, min(n) lo FROM keyed GROUP BY g'}
- {step: by_row, kind: mv, upstream: keyless, query: 'SELECT g, count(*) c, sum(n) s FROM keyless GROUP BY g'}
- {step: direct, kind: mv, upstream: raw, query: 'SELECT g, count(*) c, max(n) hi FROM raw GROUP BY g'}
- {step: total, kind: mv, upstream: by_key, query: 'SELECT sum(c) c, count(DISTINCT lo) d FROM by_key'}
- {step: out, kind: sink, upstream: by_key, tool: {kind: file, path: by_key.csv}}
";

/// Keys repeat within files and across them, so the result depends on source order.
fn write_input(noetl: &Noetl, seed: u64, rows: usize) {
    let mut random = StdRng::seed_from_u64(seed);
    for file in 0..12 {
        let mut text = "id,g,n\n".to_owned();
        for _ in 0..rows / 12 {
            let (id, g, n) = (
                random.random_range(0..rows / 3),
                random.random_range(0..50),
                random.random_range(0..1000),
            );
            writeln!(text, "{id},{g},{n}").unwrap();
        }
        noetl.write(&format!("in/{file:02}.csv"), text);
    }
}

fn fresh() -> Noetl {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 20).write("p.yaml", PLAYBOOK);
    noetl
}

fn results(noetl: &Noetl) -> (String, String) {
    let queries = "SELECT * FROM p.by_key ORDER BY g; SELECT * FROM p.by_row ORDER BY g;
        SELECT * FROM p.direct ORDER BY g; SELECT * FROM p.total;
        SELECT count(*), sum(id * n) FROM p.keyed; SELECT count(*), sum(id * n) FROM p.keyless";
    (noetl.cli(&["sql", queries, "--format", "csv"]), noetl.read("by_key.csv"))
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_as_a_clean_one() {
    let (clean, killed) = (fresh(), fresh());
    let mut random = StdRng::seed_from_u64(1);
    // The second input changes and deletes rows of the first.
    for (seed, rows) in [(1, ROWS), (2, ROWS / 2)] {
        write_input(&clean, seed, rows);
        write_input(&killed, seed, rows);
        let started = Instant::now();
        clean.cli(RUN);
        let whole_run = started.elapsed();

        for _ in 0..KILLS {
            let process = killed.start("noetl", RUN);
            thread::sleep(whole_run.mul_f64(random.random_range(0.01..0.3)));
            drop(process);
        }
        killed.cli(RUN);
        assert_eq!(results(&killed), results(&clean), "input {seed}");
    }
}

/// Kills a run once it has committed some of its input, but not all.
fn interrupt_half_way(noetl: &Noetl) {
    write_input(noetl, 3, 3 * ROWS);
    let server = noetl.serve();
    noetl.cli(&["run", "p.yaml", "--detach", "--server", &server.address]);
    let count = [
        "sql",
        "SELECT count(*) > 0 AS begun FROM p.keyless",
        "--format",
        "json",
        "--server",
        &server.address,
    ];
    wait_until("a checkpoint with rows", || noetl.try_cli(&count).stdout.contains("true"));
}

#[test]
fn a_killed_run_goes_on_from_its_checkpoint() {
    let noetl = fresh();
    interrupt_half_way(&noetl);
    let committed: usize = noetl.sql("SELECT count(*) FROM p.keyless")[0].parse().unwrap();
    assert!((1..3 * ROWS).contains(&committed), "{committed} rows were committed");

    noetl.cli(&["run", "p.yaml", "--summary", "s.json"]);
    let summary: serde_json::Value = serde_json::from_str(&noetl.read("s.json")).unwrap();
    assert_eq!(noetl.sql("SELECT count(*) FROM noetl.execution"), ["1"]);
    // Counts are committed with the rows, so any row read twice would show.
    assert_eq!(summary["steps"][0]["rows_out"], 3 * ROWS);
}

#[test]
fn resuming_on_a_changed_file_is_refused_and_the_next_run_starts_again() {
    let noetl = fresh();
    interrupt_half_way(&noetl);
    write_input(&noetl, 4, 120);
    let error = noetl.fails(1, RUN);
    assert!(error.contains("changed"), "{error}");

    noetl.cli(RUN);
    assert_eq!(
        noetl.sql("SELECT (SELECT count(*) FROM p.keyless), (SELECT sum(c) FROM p.direct)"),
        ["120,120"]
    );
}
