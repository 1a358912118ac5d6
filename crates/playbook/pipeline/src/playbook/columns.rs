//! Where a source's columns come from: its own `schema`, its tables' schemas, or the source itself.

use noetl_connect::{Discovered, Discovery, OnSchemaChange};
use noetl_pb::{Column, Pipeline};
use noetl_playbook::{ColumnSpec, Playbook, SourceStep, Step, StepKind};
use noetl_types::Type;

use super::{fingerprint::is_edited, rebuild::config_of};

/// Whether the source must be asked for its columns, or its key.
pub fn needs_discovery(playbook: &Playbook, step: &Step) -> bool {
    let Some(source) = step.source() else { return false };
    if source.has_changes() {
        return true;
    }
    let declared = declared_by_readers(playbook, step);
    let has = |name: &String| declared.iter().any(|column| column.name == *name);
    source.schema.is_none()
        && (is_inferred(playbook, step)
            || source.incremental.as_ref().is_some_and(|spec| !has(&spec.column))
            // `pop` may name a column that no table keeps.
            || (source.drain && source.tool.capabilities().discovery == Discovery::Exact))
}

/// Whether some reader takes the columns that the source is found to have.
fn is_inferred(playbook: &Playbook, step: &Step) -> bool {
    step.source().is_some_and(|source| source.schema.is_none())
        && playbook.consumers(&step.name).any(|reader| schema_of(reader).is_none())
}

fn schema_of(step: &Step) -> Option<&[ColumnSpec]> {
    match &step.kind {
        StepKind::Table(table) => table.schema.as_deref(),
        _ => None,
    }
}

fn declared_by_readers(playbook: &Playbook, step: &Step) -> Vec<Column> {
    let declared = playbook.consumers(&step.name).filter_map(schema_of).flatten();
    distinct(declared.map(ColumnSpec::column))
}

/// The first of each name.
fn distinct(columns: impl Iterator<Item = Column>) -> Vec<Column> {
    let mut seen = std::collections::HashSet::new();
    columns.filter(|column| seen.insert(column.name.clone())).collect()
}

/// A source's columns, after those of its parent under `for_each`.
pub(super) fn of_source(
    playbook: &Playbook,
    step: &Step,
    source: &SourceStep,
    discovered: Option<&Discovered>,
    parent: &[Column],
) -> Vec<Column> {
    let inherited = parent.iter().filter(|column| !column.hidden).cloned();
    match (&source.schema, discovered) {
        (Some(declared), _) => {
            let inherited =
                inherited.filter(|column| declared.iter().all(|own| own.name != column.name));
            inherited.chain(declared.iter().map(ColumnSpec::column)).collect()
        }
        (None, Some(found)) => {
            distinct(inherited.chain(found.columns.iter().map(ColumnSpec::column)))
        }
        (None, None) => distinct(inherited.chain(declared_by_readers(playbook, step))),
    }
}

/// The columns that a source's inputs must have: its `own` and its tables', but not its parent's.
pub(super) fn sought(
    playbook: &Playbook,
    step: &Step,
    own: &[Column],
    parent: &[Column],
) -> Vec<String> {
    let all = distinct(own.iter().cloned().chain(declared_by_readers(playbook, step)));
    let names = all.into_iter().map(|column| column.name);
    names.filter(|name| parent.iter().all(|column| column.name != *name)).collect()
}

/// The columns to plan an unedited source with, so that a new sample does not needlessly rebuild
/// what reads it. Given no `sample`, it answers only for a source that should not be asked again.
pub fn sticky_columns(
    playbook: &Playbook,
    step: &Step,
    previous: Option<&Pipeline>,
    sample: Option<&Discovered>,
) -> Option<Discovered> {
    let source = step.source().filter(|_| !is_edited(playbook, step, previous))?;
    if source.on_schema_change == Some(OnSchemaChange::Follow) && is_inferred(playbook, step) {
        return None;
    }
    let mut known = config_of(previous?.step(&step.name)?)?.discovered?;
    let Some(sample) = sample else {
        let asking_costs = source.tool.capabilities().discovery == Discovery::CostlySample
            || source.for_each.is_some();
        let keeps_rows =
            source.drain || source.incremental.is_some() || source.tool.capabilities().endless;
        return (asking_costs || keeps_rows).then_some(known);
    };
    if sample.columns.is_empty() {
        return Some(known);
    }
    let exact = source.tool.capabilities().discovery == Discovery::Exact;
    if exact || sample.columns.len() != known.columns.len() {
        return None;
    }
    for column in &mut known.columns {
        let now = sample.columns.iter().find(|now| now.name == column.name)?;
        if widens(&column.r#type, &now.r#type) {
            column.r#type = now.r#type.clone();
        }
    }
    Some(known)
}

fn widens(before: &str, now: &str) -> bool {
    let rank = |name: &str| match name.parse().ok()? {
        Type::Int2 => Some((0, 0)),
        Type::Int4 => Some((0, 1)),
        Type::Int8 => Some((0, 2)),
        Type::Decimal { scale, .. } => Some((0, 3 + u32::from(scale))),
        Type::Numeric => Some((0, 100)),
        Type::Float8 => Some((0, 101)),
        Type::Date => Some((1, 0)),
        Type::Timestamp | Type::TimestampTz => Some((1, 1)),
        _ => None,
    };
    rank(before).zip(rank(now)).is_some_and(|(before, now)| before.0 == now.0 && before.1 < now.1)
}
