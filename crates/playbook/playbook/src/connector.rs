//! What `CREATE SOURCE`, `CREATE SINK` and `CREATE TABLE … WITH (connector …)` mean: each is a
//! playbook of one or two steps, and is checked, planned and run as one.
//!
//! A table is a source and a table. So is a source, whose table has no key and serves all its views.

use noetl_connect::{Envelope, Registry};
use noetl_core::{Error, Result};
use noetl_options::{Checker, Key, Options, Shape};
use noetl_pb::{ConnectorObject, StepKind as ObjectKind};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ColumnSpec, Diagnostics, OnError, Playbook, SourceStep, Step, StepKind, Storage, TableStep,
    rules::{self, Declared},
};

const MAX_NAME_BYTES: usize = 63;
/// The options of a table that its source does not have too.
const TABLE_KEYS: [&str; 4] = ["primary_key", "load", "allow_empty", "storage"];
const QUEUE_HINT: &str = "a drain has an end, so it belongs in a playbook";
const PLAYBOOK_KEYS: [(&str, &str); 3] =
    [("drain", QUEUE_HINT), ("pop", QUEUE_HINT), ("schema", "list the columns after the name")];

type Pairs = Vec<(String, Value)>;

/// The playbook that keeps an object current. `name` is its pipeline's.
pub fn of_connector(name: &str, object: &ConnectorObject, registry: &Registry) -> Result<Playbook> {
    if object.name.contains('.') || !(1..=MAX_NAME_BYTES).contains(&object.name.len()) {
        return Err(Error::invalid(format!(
            "\"{}\": the name of an object with a connector has 1 to {MAX_NAME_BYTES} bytes, and \
             no dot",
            object.name
        )));
    }
    let mut pairs = Pairs::new();
    for option in &object.options {
        let value = serde_json::from_str(&option.value_json).map_err(Error::corrupt)?;
        pairs.push((option.key.clone(), value));
    }
    if let Some((key, hint)) = PLAYBOOK_KEYS.iter().find(|(key, _)| has(&pairs, key)) {
        return Err(refused(key, "in SQL", hint));
    }
    let on_error = Key::optional("on_error", OnError::shape(), "What a bad row does");
    let on_error = Option::deserialize(&take(&mut pairs, vec![on_error])?["on_error"]);
    let on_error = on_error.map_err(Error::internal)?.unwrap_or_default();
    // Rules ask which keys were written.
    let lines = pairs.iter().map(|(key, _)| (first_part(key).to_owned(), 0)).collect();
    let step = |name: &str, kind| Step {
        name: name.to_owned(),
        desc: None,
        on_error,
        kind,
        line: 0,
        lines: Clone::clone(&lines),
    };
    let steps = if object.kind() == ObjectKind::Sink {
        let sink = registry.sink_with(&object.upstream, &pairs)?;
        vec![(step(&object.name, StepKind::Sink(Box::new(sink))), "sink")]
    } else {
        let source_name = format!("{} (source)", object.name);
        let (source, table) = source_and_table(object, pairs, registry)?;
        let table = TableStep { upstream: Some(source_name.clone()), ..table };
        vec![
            (step(&source_name, StepKind::Source(Box::new(source))), "source"),
            (step(&object.name, StepKind::Table(table)), "table"),
        ]
    };
    let declared: Vec<_> = steps.iter().map(|(step, kind)| Declared::of(step, kind)).collect();
    let steps = steps.into_iter().map(|(step, _)| step).collect();
    let mut playbook = Playbook {
        name: name.to_owned(),
        workload: json!({}),
        steps,
        is_from_sql: true,
        ..Playbook::default()
    };
    let mut diagnostics = Diagnostics::without_lines("WITH");
    rules::apply(&mut playbook, &declared, &mut diagnostics);
    diagnostics.into_result().map(|()| playbook)
}

fn source_and_table(
    object: &ConnectorObject,
    mut pairs: Pairs,
    registry: &Registry,
) -> Result<(SourceStep, TableStep)> {
    let written: Vec<&str> = TABLE_KEYS.into_iter().filter(|key| has(&pairs, key)).collect();
    let keys = TableStep::keys().into_iter().filter(|key| TABLE_KEYS.contains(&key.name));
    let table = take(&mut pairs, keys.collect())?;
    let mut table = TableStep::deserialize(table).map_err(Error::internal)?;
    let source = registry.source_with(&pairs)?;

    if object.kind() == ObjectKind::Source {
        let hint = "use CREATE TABLE with the same options";
        if let Some(key) = written.first() {
            return Err(refused(key, "to a source", hint));
        }
        if source.tool.capabilities().envelope != Envelope::Rows {
            let message = format!("only a table can take a source's changes: {hint}");
            return Err(Error::invalid(message).with_sqlstate("0A000"));
        }
        table.allow_empty = true;
    }
    if table.storage == Storage::Db {
        return Err(refused("storage = 'db'", "in SQL", "copy the table with CREATE SINK"));
    }
    let endless = source.tool.capabilities().endless;
    if (endless || source.for_each.is_some())
        && let Some(key) = written.iter().find(|key| ["load", "allow_empty"].contains(key))
    {
        let place = if endless { "to a source that never ends" } else { "with `for_each`" };
        return Err(refused(key, place, "remove it"));
    }
    let spec = |column: &noetl_pb::Column| ColumnSpec {
        name: column.name.clone(),
        r#type: column.r#type.clone(),
    };
    table.schema = (!object.columns.is_empty()).then(|| object.columns.iter().map(spec).collect());
    Ok((source, table))
}

fn first_part(key: &str) -> &str {
    key.split_once('.').map_or(key, |(first, _)| first)
}

fn has(pairs: &Pairs, wanted: &str) -> bool {
    pairs.iter().any(|(key, _)| first_part(key) == wanted)
}

/// Removes the pairs of these keys, and checks them.
fn take(pairs: &mut Pairs, keys: Vec<Key>) -> Result<Value> {
    let is_own = |pair: &mut (String, Value)| keys.iter().any(|k| k.name == first_part(&pair.0));
    let own: Pairs = pairs.extract_if(.., is_own).collect();
    let mut diagnostics = Diagnostics::without_lines("WITH");
    let root = noetl_options::from_pairs(&own, &mut diagnostics);
    let checked = Checker::new(&mut diagnostics).check("WITH", &root, &Shape::Mapping(keys));
    diagnostics.into_result().map(|()| checked.unwrap_or_else(|| json!({})))
}

fn refused(key: &str, place: &str, hint: &str) -> Error {
    Error::invalid(format!("`{key}` does not apply {place}: {hint}")).with_sqlstate("0A000")
}
