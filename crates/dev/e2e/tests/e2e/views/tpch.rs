//! The 22 TPC-H queries as views. The data and the query texts come from the `tpchgen` crate.

use std::fmt::Display;

use tpchgen::{
    distribution::Distributions,
    generators::{
        CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
        PartSuppGenerator, RegionGenerator, SupplierGenerator,
    },
    q_and_a::queries,
    text::TextPool,
};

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
    let mut text = queries::query(number as i32).unwrap().replace("day (3)", "day");
    for (position, value) in PARAMETERS[number - 1].iter().enumerate().rev() {
        text = text.replace(&format!(":{}", position + 1), value);
    }
    // Q15 creates a view, queries it and drops it.
    match text.replace(":s", "").split(';').collect::<Vec<_>>()[..] {
        [view, query, _, _] => {
            let definition = view.replace("create view", "with").replacen(" as", " as (", 1);
            format!("{definition}) {query}")
        }
        ref statements => statements[0].to_owned(),
    }
}

fn lines(rows: impl Iterator<Item = impl Display>) -> Vec<String> {
    rows.map(|row| format!("{}\n", row.to_string().trim_end_matches('|'))).collect()
}

fn tables() -> [(&'static str, Vec<String>); 8] {
    let words = Distributions::static_default();
    let text = &TextPool::new(1 << 20, words);
    macro_rules! rows {
        ($generator:ident $(, $scale:expr)?) => {
            lines($generator::new_with_distributions_and_text_pool($($scale, 1, 1,)? words, text).iter())
        };
    }
    // At a small scale the generator repeats some pairs of part and supplier.
    let mut supplies = lines(PartSuppGenerator::new_with_text_pool(SCALE, 1, 1, text).iter());
    let mut pairs = std::collections::HashSet::new();
    supplies.retain(|line| pairs.insert(line.split('|').take(2).collect::<Vec<_>>().join("|")));
    [
        ("region", rows!(RegionGenerator)),
        ("nation", rows!(NationGenerator)),
        ("supplier", rows!(SupplierGenerator, SCALE)),
        ("part", rows!(PartGenerator, SCALE)),
        ("partsupp", supplies),
        ("customer", rows!(CustomerGenerator, SCALE)),
        ("orders", rows!(OrderGenerator, SCALE)),
        ("lineitem", rows!(LineItemGenerator, SCALE)),
    ]
}

#[test]
fn all_22_queries_agree_with_postgres_after_inserts_and_deletes() {
    let mut pair = Pair::start();
    include_str!("tpch.sql").trim().split_inclusive(';').for_each(|table| pair.both(table.trim()));
    pair.postgres.run("CREATE INDEX ON lineitem (l_partkey); CREATE INDEX ON orders (o_custkey)");
    let tables = tables();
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
