//! The order that a subquery passes on, and that of `jsonb`, in queries and in views.

use super::pair::Pair;

/// Many batches of rows, in an order that has nothing to do with their key.
const ROWS: &str =
    "INSERT INTO t SELECT n, n % 7, n * 7919 % 20011 FROM generate_series(1, 20000) s (n)";
const SORTED: &str = "WITH r AS (SELECT id, g FROM t ORDER BY total DESC)";

/// A view holds the same rows as each of these gives.
const MAINTAINED: [&str; 21] = [
    "SELECT * FROM r LIMIT 3",
    "SELECT id + 1 AS next FROM r WHERE g = 2 OFFSET 5 LIMIT 4",
    "SELECT * FROM r OFFSET 19995",
    "SELECT * FROM (SELECT * FROM r LIMIT 50) a WHERE g > 2 FETCH FIRST 5 ROWS ONLY",
    "SELECT id FROM r WHERE id IN (SELECT total FROM t WHERE g = 1) LIMIT 5",
    "SELECT (SELECT id FROM r LIMIT 1) AS top",
    "SELECT * FROM (SELECT row_number() OVER () AS n, id FROM r) a WHERE n % 4000 = 1",
    "SELECT id, lag(id) OVER (), first_value(id) OVER (), count(*) OVER () FROM r LIMIT 4",
    "SELECT id, rank() OVER (), sum(id) OVER (ROWS 2 PRECEDING) FROM r LIMIT 5",
    "SELECT md5(string_agg(id::text, ',')) FROM r",
    "SELECT g, array_agg(id), jsonb_agg(id), count(*) FROM r WHERE id % 900 = 0 GROUP BY g ORDER BY g",
    "SELECT string_agg(id::text, ',') AS a, string_agg(g::text, ',' ORDER BY id) AS b FROM r WHERE id < 9",
    "SELECT array_agg(id) FROM r WHERE id < 9 GROUP BY ROLLUP (g) ORDER BY g",
    "SELECT ARRAY(SELECT id FROM r WHERE id < 9) AS ids",
    "SELECT DISTINCT ON (g) g, id FROM (SELECT * FROM t ORDER BY g, total) a ORDER BY g",
    "SELECT unnest(ARRAY[id, -id, g]) AS n FROM r LIMIT 7",
    "SELECT r.id, t.total FROM r LEFT JOIN t ON t.id = r.id + 1 AND t.g = 3 LIMIT 5",
    "SELECT k, array_agg(id) FROM generate_series(0, 2) s (k),
     LATERAL (SELECT id FROM t WHERE g = k ORDER BY total LIMIT 4) a GROUP BY k ORDER BY k",
    "(SELECT id FROM r LIMIT 3) UNION ALL (SELECT id FROM t ORDER BY total LIMIT 3) LIMIT 5",
    "SELECT id FROM t WHERE to_jsonb(total) > '9' ORDER BY to_jsonb(total) LIMIT 3",
    "SELECT id, rank() OVER (ORDER BY id * interval '1 day' + total * interval '1 minute') FROM t
     WHERE id < 30 ORDER BY id",
];

const AD_HOC: [&str; 4] = [
    "SELECT * FROM r",
    "SELECT total FROM (SELECT total FROM t ORDER BY 1) a WHERE total % 2 = 0",
    "SELECT ntile(3) OVER (), id FROM r",
    "SELECT last_value(id) OVER (RANGE UNBOUNDED PRECEDING) FROM r LIMIT 1",
];

#[test]
fn a_subquery_passes_its_order_on() {
    let mut pair = Pair::start();
    pair.both(&format!("CREATE TABLE t (id int PRIMARY KEY, g int, total int); {ROWS}"));
    // PostgreSQL promises no order after a join or within a group. These plans keep it.
    pair.postgres
        .run("SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_sort = off");
    pair.postgres.run("CREATE INDEX ON t (total); ANALYZE t");
    let queries = MAINTAINED.iter().chain(&AD_HOC).map(|query| format!("{SORTED} {query}"));
    let differences = queries.filter_map(|query| {
        let (found, expected) = (pair.engine.try_run(&query), pair.postgres.run(&query));
        let differs = found.as_ref().ok() != Some(&expected);
        differs.then(|| format!("{query}\n  {:.300}", format!("{found:?}")))
    });
    let differences: Vec<_> = differences.collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));

    pair.both("DELETE FROM t WHERE id > 2000");
    for (number, query) in MAINTAINED.iter().enumerate() {
        let query = format!("{SORTED} {}", query.replace("19995", "1900"));
        pair.create_view(&format!("v{number}"), &query, &query);
    }
    assert_eq!(pair.compare_views("when made").len(), MAINTAINED.len());
    pair.crash();
    pair.both(
        "UPDATE t SET total = 50000 - total WHERE id % 3 = 0; DELETE FROM t WHERE id % 50 = 7",
    );
    pair.compare_views("after writes");
    pair.assert_agreed();
}
