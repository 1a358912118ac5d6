//! Random queries, as views and ad hoc, under random writes and crashes.
//!
//! `NOETL_TEST_SEED` picks another run, and `NOETL_TEST_QUERIES` a longer one.

use super::{
    generate::{Generator, SCHEMA},
    pair::Pair,
};

const ROUNDS: usize = 7;

pub(super) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn random_views_agree_with_postgres_across_crashes() {
    let seed = setting("NOETL_TEST_SEED", 1);
    println!("NOETL_TEST_SEED={seed}");
    let (mut pair, mut generator) = (Pair::start(), Generator::new(seed));
    SCHEMA.into_iter().for_each(|table| pair.both(table));
    let count = setting("NOETL_TEST_QUERIES", 24) as usize;
    // PostgreSQL refuses a few of them, such as a FULL JOIN that it cannot hash.
    let candidates = (0..count * 2).map(|_| generator.view());
    let queries: Vec<_> =
        candidates.filter(|q| pair.postgres.try_run(q).is_ok()).take(count).collect();
    assert_eq!(queries.len(), count, "PostgreSQL refuses most generated queries");

    let mut with_rows = std::collections::HashSet::new();
    for round in 0..ROUNDS {
        // Half of the views start on empty tables, and the others are backfilled.
        for (number, query) in queries.iter().enumerate() {
            if round == number % 2 * ROUNDS / 3 {
                pair.create_view(&format!("v{number}"), query, query);
            }
        }
        if round > 0 {
            generator.writes().iter().for_each(|statement| pair.both(statement));
        }
        if round % 3 == 1 {
            pair.crash();
        }
        with_rows.extend(pair.compare_views(&format!("round {round}")));
    }
    for query in &queries {
        pair.compare("ad hoc", query, query);
    }
    pair.assert_agreed();
    assert!(with_rows.len() * 2 > count, "most views never had a row");
}
