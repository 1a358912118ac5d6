//! Lets the steps behind a CDC source be checked without its server, from the declared columns.

use noetl_connect::Discovered;
use noetl_core::Result;
use noetl_playbook::{ColumnSpec, Diagnostics, Playbook, Step, StepKind, TableStep};

use crate::driver::discover::Columns;

/// Each key that is tried plans the whole playbook.
const MOST_KEYS_TRIED: usize = 64;

/// Adds each CDC source whose columns are declared, and returns a note for each key that it had to
/// assume. `mistakes` plans the playbook.
pub(super) fn assume_columns(
    playbook: &Playbook,
    columns: &mut Columns,
    mistakes: impl Fn(&Columns) -> Result<Diagnostics>,
) -> Result<Vec<String>> {
    let mut keyless = Vec::new();
    for step in &playbook.steps {
        let Some(declared) = declared_columns(playbook, step) else { continue };
        let key = declared.iter().take(1).map(|column| column.name.clone()).collect();
        // With whole rows, a table's own `primary_key` is taken as it is.
        columns.insert(step.name.clone(), Discovered { columns: declared, key, whole_rows: true });
        if tables(playbook, step).any(|table| table.primary_key.is_empty()) {
            keyless.push(step.name.as_str());
        }
    }
    // A query may be right for one key alone, as `SELECT * … GROUP BY id` is. So a mistake counts
    // only if no other key mends it.
    let mut fewest = if keyless.is_empty() { 0 } else { mistakes(columns)?.len() };
    for name in &keyless {
        let source = columns[*name].clone();
        for column in source.columns.iter().take(MOST_KEYS_TRIED).skip(1) {
            if fewest == 0 {
                break;
            }
            let mut tried = columns.clone();
            let key = vec![column.name.clone()];
            tried.insert((*name).to_owned(), Discovered { key, ..source.clone() });
            let count = mistakes(&tried)?.len();
            if count < fewest {
                (fewest, *columns) = (count, tried);
            }
        }
    }
    let note = |name: &&str| {
        let key = columns[*name].key.join(", ");
        format!("the key of `{name}` is known only at run time; this plan takes `{key}` for it")
    };
    Ok(keyless.iter().map(note).collect())
}

fn tables<'a>(playbook: &'a Playbook, source: &'a Step) -> impl Iterator<Item = &'a TableStep> {
    playbook.consumers(&source.name).filter_map(|step| match &step.kind {
        StepKind::Table(table) => Some(table),
        _ => None,
    })
}

/// Those of a CDC source's `schema`, or else of its tables if each has one.
fn declared_columns(playbook: &Playbook, step: &Step) -> Option<Vec<ColumnSpec>> {
    let source = step.source().filter(|source| source.has_changes())?;
    source.schema.clone().or_else(|| {
        let schemas: Option<Vec<_>> = tables(playbook, step).map(|t| t.schema.clone()).collect();
        Some(schemas?.concat()).filter(|columns| !columns.is_empty())
    })
}
