//! Every type, and the aggregates that keep their values, in views and ad hoc under random writes.

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{differential::setting, pair::Pair};

const VALUES: [(&str, [&str; 4]); 16] = [
    ("boolean", ["t", "f", "yes", "0"]),
    ("smallint", ["-32768", "0", "7", "32767"]),
    ("integer", ["-2147483648", "0", "7", "2147483647"]),
    ("bigint", ["-9223372036854775808", "0", "7", "9223372036854775807"]),
    ("real", ["NaN", "-Infinity", "0.1", "1e30"]),
    ("double precision", ["NaN", "Infinity", "0.1", "-1e300"]),
    ("numeric(6,2)", ["-0.005", "0", "1.5", "9999.99"]),
    ("text", ["", "a", "B", "é "]),
    ("bytea", [r"\x", r"\x00", r"\xff", "a"]),
    (
        "uuid",
        [
            "00000000000000000000000000000000",
            "ffffffffffffffffffffffffffffffff",
            "0000000000000000000000000000000a",
            "A0000000000000000000000000000000",
        ],
    ),
    ("date", ["infinity", "0001-01-01 BC", "2024-02-29", "1969-12-31"]),
    ("time", ["00:00", "23:59:59.999999", "12:00", "12:00:00.5"]),
    ("timestamp", ["-infinity", "2024-02-29 12:00", "1969-12-31 23:59:59.5", "epoch"]),
    ("timestamptz", ["infinity", "2024-11-03 01:30-04", "2024-11-03 01:30-05", "epoch"]),
    ("jsonb", ["null", "[1]", r#"{"a": 1}"#, r#""x""#]),
    ("integer[]", ["{}", "{NULL}", "{1,2}", "{1}"]),
];

/// Of any type `v` in the table `@`.
const OF_ANY_TYPE: [&str; 5] = [
    "SELECT v, count(*) FROM @ GROUP BY v",
    "SELECT a.id, b.id AS other, a.v::text FROM @ a JOIN @ b ON a.v = b.v",
    "SELECT id, rank() OVER (ORDER BY v DESC), v < lag(v) OVER (ORDER BY id) AS falls FROM @",
    "SELECT id FROM @ ORDER BY v FETCH FIRST 2 ROWS WITH TIES",
    "SELECT v FROM @ WHERE id < 4 EXCEPT SELECT v FROM @ WHERE id > 5",
];

fn compare_under_writes(pair: &mut Pair, queries: &[String], mut writes: impl FnMut() -> String) {
    pair.both(&writes());
    for (number, query) in queries.iter().enumerate() {
        pair.create_view(&format!("v{number}"), query, query);
    }
    for round in 0..4 {
        if round == 2 {
            pair.crash();
        }
        pair.both(&writes());
        assert!(!pair.compare_views(&format!("round {round}")).is_empty());
    }
    queries.iter().for_each(|query| _ = pair.compare("ad hoc", query, query));
    pair.assert_agreed();
}

#[test]
fn every_type_is_grouped_joined_and_sorted_as_in_postgres() {
    let (mut pair, mut rng) = (Pair::start(), StdRng::seed_from_u64(setting("NOETL_TEST_SEED", 1)));
    let mut queries = Vec::new();
    for (number, (ty, _)) in VALUES.iter().enumerate() {
        pair.both(&format!("CREATE TABLE t{number} (id int PRIMARY KEY, v {ty})"));
        queries.extend(OF_ANY_TYPE.map(|query| query.replace('@', &format!("t{number}"))));
    }
    compare_under_writes(&mut pair, &queries, || {
        let mut script = String::new();
        for (number, (_, values)) in VALUES.iter().enumerate() {
            for _ in 0..5 {
                let value = values.choose(&mut rng).filter(|_| rng.random_bool(0.85));
                let (id, value) = (
                    rng.random_range(0..9),
                    value.map_or("NULL".to_owned(), |text| format!("'{text}'")),
                );
                script += &format!(
                    "DELETE FROM t{number} WHERE id = {id}; INSERT INTO t{number} VALUES ({id}, {value});"
                );
            }
        }
        script
    });
}

#[test]
fn percentiles_regressions_and_recursion_follow_deletes_and_cycles() {
    let (mut pair, mut rng) = (Pair::start(), StdRng::seed_from_u64(setting("NOETL_TEST_SEED", 1)));
    pair.both("CREATE TABLE edges (id int PRIMARY KEY, a int, b int); CREATE TABLE names (a int, name text)");
    pair.both("INSERT INTO names VALUES (1, 'one'), (2, 'two'), (99, 'none')");
    pair.both("CREATE FUNCTION span(x int, y int) RETURNS int LANGUAGE sql AS 'SELECT abs(x - y)'");
    let queries = [
        "SELECT a % 2 AS k, percentile_cont(0.3) WITHIN GROUP (ORDER BY b), percentile_disc(0.5) WITHIN GROUP (ORDER BY b DESC), mode() WITHIN GROUP (ORDER BY b) FROM edges GROUP BY 1",
        "SELECT round(corr(a, b)::numeric, 9)::float8 AS corr, covar_pop(a, id), regr_slope(a, id), regr_count(a, b) FROM edges",
        "SELECT id, ntile(3) OVER (ORDER BY id), percent_rank() OVER (ORDER BY a), cume_dist() OVER (PARTITION BY a % 2 ORDER BY b) FROM edges",
        "SELECT a, jsonb_object_agg(id, b), sum(span(a, b)) FROM edges GROUP BY a",
        "SELECT name, jsonb_agg(e ORDER BY id) FROM names n LEFT JOIN edges e ON e.a = n.a GROUP BY name",
        "SELECT to_jsonb(edges) FROM edges",
        "SELECT * FROM edges FULL JOIN names USING (a)",
        "SELECT id, sum(b) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING EXCLUDE CURRENT ROW),
         avg(b) OVER (PARTITION BY a ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE CURRENT ROW) FROM edges",
        "WITH RECURSIVE paths (a, b) AS (SELECT a, b FROM edges UNION SELECT p.a, e.b FROM paths p JOIN edges e ON e.a = p.b) SELECT * FROM paths",
        "WITH RECURSIVE walks (at, hops) AS (SELECT 1, 0 UNION ALL SELECT b, hops + 1 FROM walks JOIN edges ON a = at WHERE hops < 3) SELECT * FROM walks",
    ];
    compare_under_writes(&mut pair, &queries.map(String::from), || {
        let remainder = rng.random_range(0..2);
        let row = |id| {
            format!("({id}, {}, nullif({}, 7))", rng.random_range(0..7), rng.random_range(0..8))
        };
        let rows = Vec::from_iter((remainder..14).step_by(2).map(row)).join(", ");
        format!("DELETE FROM edges WHERE id % 2 = {remainder}; INSERT INTO edges VALUES {rows}")
    });
}
