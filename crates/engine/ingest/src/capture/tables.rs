//! Finds in a plan the tables that each reader of a database serves.

use std::collections::BTreeMap;

use noetl_connect::{CapturedTable, FormerReader, Host, SourceConfig};
use noetl_core::{Error, Result};
use noetl_pb::{CANDIDATE_SUFFIX, Decode, Node, Pipeline, node::Op};

/// A table, and the Read whose checkpoint it may have to start from.
#[derive(Clone)]
pub(crate) struct Served {
    pub(super) table: CapturedTable,
    pub(super) former_read: Option<u64>,
}

impl PartialEq for Served {
    /// All else about a table is fixed when its node is planned.
    fn eq(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|Self { table, .. }| {
            let CapturedTable { id, tool, on_schema_change, step, environment, .. } = table;
            (id, tool, on_schema_change, step, &environment.workload)
        });
        own == other
    }
}

/// By the id of the Read.
pub(crate) fn of(pipeline: &Pipeline, host: &Host) -> BTreeMap<u64, Result<Vec<Served>>> {
    let mut readers = BTreeMap::new();
    for node in pipeline.nodes() {
        let Some(decode) = node.as_captured() else { continue };
        let tables = readers.entry(decode.source_node).or_insert(Ok(Vec::new()));
        match (served(pipeline, host, node, decode), &mut *tables) {
            (Ok(table), Ok(tables)) => tables.push(table),
            (Err(error), _) => *tables = Err(error),
            (Ok(_), Err(_)) => {}
        }
    }
    readers
}

fn served(pipeline: &Pipeline, host: &Host, node: &Node, decode: &Decode) -> Result<Served> {
    let prepared = node.step.strip_suffix(CANDIDATE_SUFFIX).zip(pipeline.preparation.as_ref());
    let source = match prepared {
        Some((name, preparation)) => preparation.steps.iter().find(|step| step.name == name),
        None => pipeline.step(&node.step),
    };
    let config = source.map(SourceConfig::of_step).transpose()?.flatten();
    let config = config.ok_or_else(|| Error::corrupt("a captured table has no source"))?;
    let planned = config.discovered.clone().unwrap_or_default();

    let reader_of = |id: u64| pipeline.nodes().find(|own| own.inputs.iter().any(|i| i.node == id));
    let numbering = reader_of(node.id).filter(|own| matches!(own.op, Some(Op::NumberCopies(_))));
    let Some(Op::Table(table)) =
        reader_of(numbering.unwrap_or(node).id).and_then(|n| n.op.as_ref())
    else {
        return Err(Error::corrupt("a capture feeds no table"));
    };
    let layout = table.layout.clone().unwrap_or_default();
    let is_in_source_key = |column: &u32| {
        let name = &layout.columns[*column as usize].name;
        planned.key.iter().any(|key| key.eq_ignore_ascii_case(name))
    };
    let has_source_key =
        layout.key.len() == planned.key.len() && layout.key.iter().all(is_in_source_key);
    let former_read =
        [decode.former_source_node, decode.source_node].into_iter().find(|id| *id != 0);
    let former_read = former_read.filter(|_| !decode.has_own_copy);
    let former_reader =
        |id| FormerReader { identity: config.environment(host, id).identity, offset: None };
    let table = CapturedTable {
        id: node.id,
        tool: config.step.tool.clone(),
        environment: config.environment(host, decode.source_node),
        on_schema_change: config.step.on_schema_change.unwrap_or_default(),
        step: node.step.clone(),
        columns: node
            .columns
            .iter()
            .filter(|own| !own.hidden)
            .map(|own| own.name.clone())
            .collect(),
        is_inferred: decode.inferred,
        needs_whole_rows: !has_source_key,
        counts_rows: numbering.is_some(),
        append_only: table.append_only,
        is_candidate: prepared.is_some(),
        is_read: false,
        former_reader: former_read.map(former_reader),
        planned,
    };
    Ok(Served { table, former_read })
}
