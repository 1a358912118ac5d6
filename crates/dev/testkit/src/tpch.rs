//! TPC-H's tables and queries. The data and the query texts come from the `tpchgen` crate.

use std::{collections::HashSet, fmt::Display, sync::LazyLock};

use tpchgen::{
    distribution::Distributions,
    generators::{
        CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
        PartSuppGenerator, RegionGenerator, SupplierGenerator,
    },
    q_and_a::queries,
    text::TextPool,
};

/// Rows in the text format of COPY, with `|` between values.
pub type Lines = Box<dyn Iterator<Item = String>>;

/// One `CREATE TABLE` for each table.
pub fn schema() -> impl Iterator<Item = &'static str> {
    include_str!("tpch.sql").trim().split_inclusive(';').map(str::trim)
}

/// A query, by its number from 1, with its placeholders filled in.
pub fn query(number: usize, parameters: &[&str]) -> String {
    let mut text = queries::query(number as i32).unwrap().replace("day (3)", "day");
    for (position, value) in parameters.iter().enumerate().rev() {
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

fn lines(rows: impl Iterator<Item = impl Display> + 'static) -> Lines {
    Box::new(rows.map(|row| format!("{}\n", row.to_string().trim_end_matches('|'))))
}

pub fn tables(scale: f64) -> [(&'static str, Lines); 8] {
    static TEXT: LazyLock<TextPool> =
        LazyLock::new(|| TextPool::new(1 << 20, Distributions::static_default()));
    let (words, text) = (Distributions::static_default(), &*TEXT);
    macro_rules! rows {
        ($generator:ident $(, $scale:expr)?) => {
            lines($generator::new_with_distributions_and_text_pool($($scale, 1, 1,)? words, text).iter())
        };
    }
    // At a small scale the generator repeats some pairs of part and supplier.
    let mut pairs = HashSet::new();
    let supplies = PartSuppGenerator::new_with_text_pool(scale, 1, 1, text).iter();
    let supplies = supplies.filter(move |row| pairs.insert((row.ps_partkey, row.ps_suppkey)));
    [
        ("region", rows!(RegionGenerator)),
        ("nation", rows!(NationGenerator)),
        ("supplier", rows!(SupplierGenerator, scale)),
        ("part", rows!(PartGenerator, scale)),
        ("partsupp", lines(supplies)),
        ("customer", rows!(CustomerGenerator, scale)),
        ("orders", rows!(OrderGenerator, scale)),
        ("lineitem", rows!(LineItemGenerator, scale)),
    ]
}
