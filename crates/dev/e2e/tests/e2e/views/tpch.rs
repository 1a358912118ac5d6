//! The 22 TPC-H queries as views.

use noetl_testkit::tpch;

use super::pair::Pair;

const SCALE: f64 = 0.002;

/// Chosen so that each query has rows at this small scale.
const PARAMETERS: [&[&str]; 22] = [
    &["90"],
    &["15", "", "EUROPE"],
    &["BUILDING", "1995-03-15"],
    &["1993-07-01"],
    &["AFRICA", "1994-01-01"],
    &["1994-01-01", "0.06", "24"],
    &["PERU", "MOROCCO"],
    &["PERU", "AMERICA", "ECONOMY ANODIZED STEEL"],
    &["green"],
    &["1993-10-01"],
    &["PERU", "0.005"],
    &["MAIL", "SHIP", "1994-01-01"],
    &["special", "requests"],
    &["1995-09-01"],
    &["1996-01-01"],
    &["Brand#45", "MEDIUM POLISHED", "49", "14", "23", "45", "19", "3", "36", "9"],
    &["Brand#13", "JUMBO PKG"],
    &["250"],
    &["Brand#12", "Brand#23", "Brand#34", "1", "10", "20"],
    &["c", "1994-01-01", "PERU"],
    &["PERU"],
    &["13", "31", "23", "29", "30", "18", "17"],
];

fn query(number: usize) -> String {
    tpch::query(number, PARAMETERS[number - 1])
}

#[test]
fn all_22_queries_agree_with_postgres_after_inserts_and_deletes() {
    let mut pair = Pair::start();
    tpch::schema().for_each(|table| pair.both(table));
    pair.postgres.run("CREATE INDEX ON lineitem (l_partkey); CREATE INDEX ON orders (o_custkey)");
    let tables = tpch::tables(SCALE).map(|(table, lines)| (table, Vec::from_iter(lines)));
    let load_half = |pair: &mut Pair, half| {
        for (table, lines) in &tables {
            pair.copy(table, &lines.iter().skip(half).step_by(2).cloned().collect::<String>());
        }
        pair.postgres.run("ANALYZE");
    };

    load_half(&mut pair, 0);
    for number in 1..=22 {
        pair.create_view(&format!("q{number}"), &query(number), &query(number));
    }
    pair.compare_views("after backfill");
    load_half(&mut pair, 1);
    let with_rows = pair.compare_views("after inserts");
    for statement in [
        "DELETE FROM lineitem WHERE (l_orderkey + l_linenumber) % 7 = 0",
        "DELETE FROM orders WHERE o_orderkey % 11 = 0",
        "DELETE FROM partsupp WHERE ps_availqty % 9 = 0",
        "DELETE FROM customer WHERE c_custkey % 13 = 0",
        "DELETE FROM part WHERE p_partkey % 17 = 0",
        "UPDATE supplier SET s_nationkey = 17 WHERE s_suppkey % 6 = 0",
        "UPDATE lineitem SET l_quantity = l_quantity + 5 WHERE l_partkey % 10 = 0",
    ] {
        pair.both(statement);
    }
    pair.compare_views("after deletes");
    for number in 1..=22 {
        pair.compare(&format!("q{number}, ad hoc"), &query(number), &query(number));
    }
    pair.assert_agreed();
    assert_eq!(with_rows.len(), 22, "only these queries have rows: {with_rows:?}");
}
