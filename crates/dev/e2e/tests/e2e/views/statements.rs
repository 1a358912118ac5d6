//! Statements and transactions, whose outcomes are compared with PostgreSQL's.

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{differential::setting, pair::Pair};

#[test]
fn everyday_statements_do_what_they_do_in_postgres() {
    let mut pair = Pair::start();
    let (mut first, mut second) = (pair.sessions(), pair.sessions());
    for line in include_str!("statements.sql")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("--"))
    {
        match line.strip_prefix("other: ") {
            Some(sql) => pair.compare_outcomes(&mut second, sql),
            None => pair.compare_outcomes(&mut first, line),
        }
    }
    pair.assert_agreed();
}

/// Each session writes rows of its own, since PostgreSQL would make the second writer of a row wait.
#[test]
fn interleaved_transactions_see_what_they_see_in_postgres() {
    const SESSIONS: usize = 3;
    let (mut pair, mut rng) = (Pair::start(), StdRng::seed_from_u64(setting("NOETL_TEST_SEED", 1)));
    pair.both("CREATE TABLE keyed (id int PRIMARY KEY, who int, n int CHECK (n < 14)); CREATE TABLE bag (id int, who int, n int)");
    pair.both("CREATE INDEX ON keyed (n); CREATE VIEW everything AS SELECT * FROM keyed UNION ALL SELECT * FROM bag");
    let totals = "SELECT who, sum(n), count(*) FROM everything GROUP BY who";
    pair.create_view("totals", totals, totals);
    pair.postgres.run(&format!("CREATE VIEW totals AS {totals}"));
    let mut sessions = [(); SESSIONS].map(|()| pair.sessions());
    for _ in 0..600 {
        let (who, n) = (rng.random_range(0..SESSIONS), rng.random_range(0..10));
        let (id, table) =
            (who * 10 + rng.random_range(0..4), ["keyed", "bag"][rng.random_range(0..2)]);
        let sql = match rng.random_range(0..20) {
            0 | 1 => "COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ".to_owned(),
            2 => "COMMIT; BEGIN ISOLATION LEVEL READ COMMITTED".to_owned(),
            3 => "COMMIT".to_owned(),
            4 => "ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ; SAVEPOINT s".to_owned(),
            5 => ["SAVEPOINT s", "ROLLBACK TO s"][n % 2].to_owned(),
            6 | 7 => format!(
                "INSERT INTO keyed VALUES ({id}, {who}, {n}) ON CONFLICT (id) DO UPDATE SET n = keyed.n + 1 RETURNING *"
            ),
            8 | 9 => format!("INSERT INTO bag VALUES ({id}, {who}, {n})"),
            10 => format!("UPDATE {table} SET n = n + {n} WHERE id = {id} RETURNING *"),
            11 => format!(
                "UPDATE {table} SET n = (SELECT count(*) FROM bag) % 9 WHERE who = {who} RETURNING *"
            ),
            12 => format!("DELETE FROM {table} WHERE id = {id} RETURNING *"),
            13 => format!("DELETE FROM {table} WHERE who = {who} AND n > {n} RETURNING *"),
            14 => format!("SELECT * FROM keyed WHERE id = {id}"),
            15 => format!("SELECT * FROM keyed WHERE n = {n}"),
            16 | 17 => "SELECT * FROM totals".to_owned(),
            _ => "SELECT * FROM everything".to_owned(),
        };
        pair.compare_outcomes(&mut sessions[who], &sql);
    }
    pair.crash();
    assert_eq!(pair.compare_views("after a crash"), ["totals"]);
    pair.assert_agreed();
}
