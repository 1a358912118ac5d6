//! The shapes of plans, as `explain` prints them. `noetl-e2e` checks their rows against PostgreSQL.

mod adhoc;
mod refusals;
mod shapes;

use noetl_core::{Error, Result};
use noetl_pb::{Column, Node, Stream, TimeBound, Writes, node::Op};

use crate::{Builder, Upstream, Upstreams, builder::indices, builder::placed, explain, plan_view};

/// A table whose first column is `id` has that key. One with an `at` column is append-only, and has
/// a watermark on it.
const TABLES: [(&str, &str); 5] = [
    ("shops", "id:integer zone:integer name:text"),
    ("sales", "id:integer shop:integer units:bigint sold:timestamptz"),
    ("notes", "shop:integer stars:integer words:text[]"),
    ("views", "page:integer at:timestamp"),
    ("clicks", "page:integer at:timestamp"),
];

#[derive(Default)]
struct Tables {
    opened: Vec<(String, Vec<u32>)>,
    continue_on_error: bool,
}

fn columns(name: &str) -> Result<Vec<Column>> {
    let missing = || Error::invalid(format!("no table `{name}`"));
    let (_, columns) = TABLES.iter().find(|table| table.0 == name).ok_or_else(missing)?;
    let pairs = columns.split(' ').filter_map(|column| column.split_once(':'));
    pairs.map(|(name, kind)| Ok(Column::new(name, kind.parse::<noetl_types::Type>()?))).collect()
}

impl Upstreams for Tables {
    fn resolve(&self, _: Option<&str>, name: &str) -> Result<Upstream> {
        match name {
            "big_sales" => Ok(Upstream::Query("SELECT * FROM sales WHERE units > 9".to_owned())),
            "endless" => Ok(Upstream::Query("SELECT * FROM endless".to_owned())),
            _ => columns(name).map(Upstream::Rows),
        }
    }

    fn primary_key(&self, _: Option<&str>, name: &str) -> Option<Vec<u32>> {
        (columns(name).ok()?[0].name == "id").then(|| vec![0])
    }

    fn open(
        &mut self,
        _: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        self.opened.push((name.to_owned(), wanted.to_vec()));
        builder.set_step(name, false);
        let columns = columns(name)?;
        let node = builder.add(Op::Writes(Writes {}), Vec::new(), columns.clone(), false);
        let mut stream = Stream { node, ..placed(columns, &[0]) };
        stream.key = self.primary_key(None, name).map(|key| indices(&key));
        if stream.columns[1].name == "at" {
            stream.bounds =
                vec![TimeBound { column: 1, watermark_nodes: vec![node], lag_micros: 0 }];
            (stream.append_only, stream.distribution) = (true, None);
        }
        let stream = builder.project(&stream, wanted);
        builder.set_step("view", self.continue_on_error);
        Ok(stream)
    }
}

fn try_plan(sql: &str) -> Result<(Stream, Vec<Node>)> {
    try_plan_with(sql, false)
}

fn try_plan_with(sql: &str, continue_on_error: bool) -> Result<(Stream, Vec<Node>)> {
    let mut builder = Builder::new(1);
    builder.set_step("view", continue_on_error);
    let stream =
        plan_view(sql, &mut Tables { continue_on_error, ..Tables::default() }, &mut builder)?;
    Ok((stream, builder.take_nodes()))
}

fn plan(sql: &str) -> (Stream, String) {
    let (stream, nodes) = try_plan(sql).unwrap_or_else(|error| panic!("{error}\nin: {sql}"));
    let text = explain(
        &[noetl_pb::Step { nodes: nodes.clone(), ..Default::default() }],
        &[],
        &Default::default(),
    );
    (stream, text.split_once("view:\n").map_or("", |parts| parts.1).to_owned())
}

/// Compares the lines of the plan, without their branches.
#[track_caller]
fn assert_plan(sql: &str, lines: &[&str]) {
    let text = plan(sql).1;
    let found = text.lines().map(|line| line.trim_start_matches([' ', '│', '├', '└', '─']));
    assert!(found.eq(lines.iter().copied()), "{sql}\n{text}");
}
