//! Plan pieces that playbooks and DDL share: tables, and joining a stored relation late.

use std::collections::BTreeMap;

pub(crate) use noetl_catalog::tap::{backfill_node, stored};
use noetl_core::{Error, Result};
use noetl_pb::{
    Column, Indices, Layout, Node, Relation, Step, StepKind, Stream, Table, Writes, node::Op,
    table::Feed,
};
use noetl_plan::{Builder, route};
use noetl_playbook::nearest;
use noetl_types::Type;

pub(crate) fn visible(columns: &[Column]) -> Vec<u32> {
    (0..columns.len() as u32).filter(|index| !columns[*index as usize].hidden).collect()
}

pub(crate) fn position(columns: &[Column], name: &str) -> Result<u32> {
    let named = |matches: &dyn Fn(&str) -> bool| {
        columns.iter().position(|column| !column.hidden && matches(&column.name))
    };
    let found = named(&|own| own == name).or_else(|| named(&|own| own.eq_ignore_ascii_case(name)));
    found.map(|index| index as u32).ok_or_else(|| {
        let names = || columns.iter().filter(|column| !column.hidden).map(|c| c.name.as_str());
        Error::invalid(match nearest(name, names()) {
            Some(near) => format!("there is no column `{name}`; did you mean `{near}`?"),
            None => format!(
                "there is no column `{name}`, only {}",
                names().collect::<Vec<_>>().join(", ")
            ),
        })
    })
}

pub(crate) fn positions(columns: &[Column], names: &[String]) -> Result<Vec<u32>> {
    names.iter().map(|name| position(columns, name)).collect()
}

/// A table's key, if its user declared one.
pub(crate) fn primary_key(step: &Step) -> Option<Vec<u32>> {
    let node = step.relation.as_ref()?.node;
    let Some(Op::Table(table)) = &step.nodes.iter().find(|own| own.id == node)?.op else {
        return None;
    };
    let layout = table.layout.as_ref()?;
    layout
        .key
        .iter()
        .all(|column| !layout.columns[*column as usize].hidden)
        .then(|| layout.key.clone())
}

pub(crate) fn backfill(builder: &mut Builder, step: &Step) -> Result<Stream> {
    let (relation, stream) = stored(step)?;
    let Node { op, inputs, columns, single, .. } = backfill_node(0, "", relation, stream);
    let node = builder.add(op.expect("a backfill has an operator"), inputs, columns, single);
    // The time bounds stay: the Backfill stops its readers from freeing state until it has ended.
    Ok(Stream { node, ..stream.clone() })
}

/// Puts the wanted columns first, and keeps the rest of the stream's key behind them, hidden.
pub(crate) fn narrow(builder: &mut Builder, stream: &Stream, wanted: &[u32]) -> Stream {
    let key = stream.key.iter().flat_map(|key| &key.columns);
    let hidden_key = key.filter(|column| stream.columns[**column as usize].hidden);
    let columns: Vec<u32> = wanted.iter().chain(hidden_key).copied().collect();
    builder.project(stream, &columns)
}

/// Adds a Table. `input` has the table's `columns` and then the feed's control columns.
pub(crate) fn add_table(
    builder: &mut Builder,
    input: &Stream,
    columns: Vec<Column>,
    key: Vec<u32>,
    spec: Table,
) -> (Stream, Relation) {
    let single = spec.feed() == Feed::Cdc;
    let distribution = if single { Vec::new() } else { key.clone() };
    let edge = route(input, &distribution);
    let stream = Stream {
        columns: columns.clone(),
        key: Some(Indices { columns: key.clone() }),
        single,
        distribution: (!single).then(|| Indices { columns: distribution.clone() }),
        append_only: spec.append_only && !spec.touch,
        ..Stream::default()
    };
    let layout = Some(Layout { columns: columns.clone(), key, multiset: false, distribution });
    let node = builder.add(
        Op::Table(Table { layout: layout.clone(), ..spec }),
        vec![edge],
        columns,
        single,
    );
    (Stream { node, ..stream }, Relation { node, layout, ..Relation::default() })
}

/// A table that SQL writes.
#[derive(Clone)]
pub struct WrittenTable {
    pub name: String,
    pub columns: Vec<Column>,
    /// Empty for none.
    pub key: Vec<u32>,
    pub not_null: Vec<u32>,
    pub defaults: BTreeMap<u32, String>,
    pub append_only: bool,
    pub rules: Option<noetl_pb::TableRules>,
}

/// Its nodes are left in the builder.
pub(crate) fn written_table(builder: &mut Builder, table: WrittenTable) -> Step {
    let WrittenTable { name, mut columns, mut key, not_null, defaults, append_only, rules } = table;
    if key.is_empty() {
        key.push(columns.len() as u32);
        columns.push(Column::hidden("_row_id", Type::Uuid));
    }
    let fed = [&columns[..], &[Column::hidden("_op", Type::Int2)]].concat();
    let writes = builder.add(Op::Writes(Writes {}), Vec::new(), fed.clone(), true);
    let input = Stream { node: writes, columns: fed, single: true, ..Stream::default() };
    let spec = Table { feed: Feed::Writes.into(), append_only, ..Table::default() };
    let (stream, relation) = add_table(builder, &input, columns, key, spec);
    Step {
        name,
        kind: StepKind::Table.into(),
        rows_in_nodes: vec![writes],
        rows_out_nodes: vec![stream.node],
        relation: Some(Relation {
            writes_node: Some(writes),
            not_null,
            defaults,
            rules,
            ..relation
        }),
        stream: Some(stream),
        irreplaceable: true,
        ..Step::default()
    }
}
