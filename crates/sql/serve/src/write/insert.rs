//! The rows that INSERT and COPY add. A row with a key that exists replaces the old one, unless
//! `ON CONFLICT` says otherwise or the table is append-only.

use std::{ops::ControlFlow, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, BooleanArray, FixedSizeBinaryArray, new_null_array},
    compute::concat,
    datatypes::{DataType, Field, Schema},
};
use datafusion::sql::sqlparser::ast::{
    Expr, Insert, ObjectName, Parens, Query, Visit, visit_relations,
};
use noetl_core::{Context, Result};
use noetl_types::{ColumnBuilder, ColumnWriter, Type};

use super::{
    Changes, conflict,
    target::{GIVEN, Target},
    unique,
};
use crate::{
    catalog::Stored,
    copy::Copied,
    query::{Batch, Evident, RowBuffer, suggest},
    sql::{
        self, Statement, constant, is_default_keyword, plain_values, quoted, syntax_error,
        unsupported,
    },
};

/// How many values that are not constants one query works out.
const EXPRESSIONS_PER_QUERY: usize = 200;
/// So few rows are written even when memory is full.
const UNCOUNTED_ROWS: usize = 16;

/// A larger write is not searched for keys that it repeats.
const MAX_COMPARED_KEYS: usize = 1024;

type ValueRows = [Parens<Vec<Expr>>];

pub(super) fn reads_tables(insert: &Insert) -> bool {
    insert.on.is_some() || visit_relations(&insert.source, |_| ControlFlow::Break(())).is_break()
}

/// The columns that `width` values go to.
pub(super) fn filled_columns(
    stored: &Stored,
    listed: &[ObjectName],
    width: usize,
) -> Result<Vec<usize>> {
    let names: Vec<_> = listed.iter().map(sql::last_part).collect();
    let mut columns = stored.listed_columns(&names)?;
    if width > columns.len() || width < names.len() {
        let count = columns.len();
        return Err(syntax_error(format!("INSERT has {width} values for {count} columns")));
    }
    columns.truncate(width);
    Ok(columns)
}

/// Types the parameters that stand for whole values. It answers with a query for the rest.
pub(super) fn suggest_types(
    stored: &Stored,
    insert: &Insert,
    types: &mut [Option<Type>],
) -> Result<Option<Box<Query>>> {
    let Some(source) = &insert.source else { return Ok(None) };
    let _ = source.visit(&mut Evident(types));
    let Some(rows) = plain_values(source) else { return Ok(Some(source.clone())) };
    for row in rows {
        let columns = filled_columns(stored, &insert.columns, row.content.len())?;
        for (value, column) in row.content.iter().zip(columns) {
            suggest(types, value, &stored.types[column]);
        }
    }
    Ok(types.contains(&None).then(|| source.clone()))
}

pub(super) async fn insert(
    target: &mut Target<'_>,
    insert: &Insert,
    statement: &Statement,
) -> Result<Changes> {
    let mut rows = RowBuffer::default();
    match insert.source.as_ref().map(|source| (source, plain_values(source))) {
        None => push_completed(target, &[], Batch { columns: vec![], rows: 1 }, &mut rows).await?,
        Some((_, Some(last))) => {
            let width = last.first().map_or(0, |row| row.content.len());
            let columns = filled_columns(&target.stored, &insert.columns, width)?;
            for leading in statement.leading_rows() {
                let given = values(target, &leading?, &columns).await?;
                push_completed(target, &columns, given, &mut rows).await?;
                target.yield_now().await?;
            }
            let given = values(target, last, &columns).await?;
            if rows.rows() == 0 && given.rows <= UNCOUNTED_ROWS {
                rows = vec![complete(target, &columns, given).await?].into();
            } else {
                push_completed(target, &columns, given, &mut rows).await?;
            }
        }
        Some((query, None)) => {
            let given = target.scope.query(query.clone(), target.parameters).await?;
            let columns = filled_columns(&target.stored, &insert.columns, given.columns.len())?;
            push_rows(target, &columns, given, &mut rows).await?;
        }
    }
    match &insert.on {
        None => add(target, rows).await,
        Some(on) => conflict::resolve(target, rows, on).await,
    }
}

/// Adds a query's rows, which give these columns.
pub(super) async fn push_rows(
    target: &mut Target<'_>,
    columns: &[usize],
    mut given: crate::query::Rows,
    rows: &mut RowBuffer,
) -> Result<()> {
    columns
        .iter()
        .try_for_each(|column| super::rules::check_not_generated(&target.stored, *column))?;
    while let Some(batch) = given.next(usize::MAX).await? {
        push_completed(target, columns, batch, rows).await?;
    }
    Ok(())
}

/// The rows of `CREATE TABLE AS`.
pub(super) async fn fill(target: &mut Target<'_>, query: &Query) -> Result<Changes> {
    let (columns, given) = (
        target.stored.visible.clone(),
        target.scope.query(Box::new(query.clone()), target.parameters).await?,
    );
    let mut changes = Changes::default();
    push_rows(target, &columns, given, &mut changes.written).await?;
    Ok(changes)
}

pub(super) async fn copy(target: &mut Target<'_>, copied: &Copied) -> Result<Changes> {
    let (columns, mut rows) =
        (target.stored.listed_columns(&copied.columns)?, RowBuffer::default());
    for batch in copied.rows.batches() {
        push_completed(target, &columns, batch?, &mut rows).await?;
        target.yield_now().await?;
    }
    add(target, rows).await
}

async fn push_completed(
    target: &mut Target<'_>,
    columns: &[usize],
    given: Batch,
    rows: &mut RowBuffer,
) -> Result<()> {
    let held_bytes = target.held_bytes();
    let whole = complete(target, columns, given).await?;
    target.release_to(held_bytes);
    rows.push(target.scope.server, whole)
}

async fn add(target: &Target<'_>, written: RowBuffer) -> Result<Changes> {
    let changes = Changes { written, ..Changes::default() };
    if target.refuses_duplicates() {
        unique::check(target, &changes).await?;
    } else if let Some(rows) = changes
        .written
        .in_memory()
        .filter(|_| (2..=MAX_COMPARED_KEYS).contains(&changes.written.rows()))
        && target.stored.primary_key().is_some()
        && super::keys::Keys::new(&target.stored).set(rows)?.len() < changes.written.rows()
    {
        let notice = "several of the rows have the same primary key, and the last of them stays";
        target.scope.variables.effects.lock().notices.push(notice.into());
    }
    Ok(changes)
}

async fn values(target: &Target<'_>, rows: &ValueRows, columns: &[usize]) -> Result<Batch> {
    if rows.iter().any(|row| row.content.len() != columns.len()) {
        return Err(syntax_error("VALUES lists must all be the same length"));
    }
    let mut arrays = Vec::with_capacity(columns.len());
    for (position, &column) in columns.iter().enumerate() {
        let default = target.default_expr(column)?;
        let cells = rows.iter().map(|row| &row.content[position]);
        if !cells.clone().all(is_default_keyword) {
            super::rules::check_not_generated(&target.stored, column)?;
        }
        let cells: Vec<_> =
            cells.map(|c| if is_default_keyword(c) { &default } else { c }).collect();
        arrays.push(column_of(target, &cells, column).await?);
    }
    Ok(Batch { columns: arrays, rows: rows.len() })
}

/// One column of a VALUES list. Each value is cast to the column's type by itself.
async fn column_of(target: &Target<'_>, cells: &[&Expr], column: usize) -> Result<ArrayRef> {
    let sql_type = &target.stored.types[column];
    let constants: Vec<_> =
        cells.iter().map(|c| constant(c, sql_type, target.parameters)).collect();
    let others = cells.iter().zip(&constants).filter(|pair| pair.1.is_none());
    let others: Vec<&Expr> = others.map(|pair| *pair.0).collect();
    let mut computed = Vec::with_capacity(others.len());
    for chunk in others.chunks(EXPRESSIONS_PER_QUERY) {
        let items = chunk.iter().enumerate().map(|(i, &expr)| sql::select_item(expr.clone(), i));
        let query = sql::select_from_template("SELECT 1", |s| s.projection = items.collect())?;
        match &target.collect(query).await?.1[..] {
            [row] if row.rows == 1 => {
                for value in &row.columns {
                    computed.push(ColumnWriter::new(&target.assign(value, column)?)?.string(0));
                }
            }
            _ => return Err(unsupported("a set-returning function in VALUES")),
        }
    }

    let mut computed = computed.into_iter();
    let mut builder = ColumnBuilder::new(sql_type, cells.len());
    for constant in constants {
        match constant.unwrap_or_else(|| computed.next().flatten().map(Into::into)) {
            Some(text) => builder.push_text(&text).with_context(|| target.place(column))?,
            None => builder.push_null(),
        }
    }
    Ok(builder.finish())
}

/// Makes whole rows out of values for some of the columns.
async fn complete(target: &mut Target<'_>, columns: &[usize], given: Batch) -> Result<Batch> {
    let mut whole = Batch { columns: Vec::new(), rows: given.rows };
    for column in (0..target.stored.columns.len()).filter(|_| given.rows > 0) {
        whole.columns.push(match columns.iter().position(|&c| c == column) {
            Some(position) => target.assign(&given.columns[position], column)?,
            None => defaults(target, column, given.rows).await?,
        });
    }
    Ok(whole)
}

async fn defaults(target: &mut Target<'_>, column: usize, rows: usize) -> Result<ArrayRef> {
    let sql_type = target.stored.types[column].clone();
    if target.stored.columns[column].hidden && sql_type == Type::Uuid {
        return row_ids(rows);
    }
    if target.stored.default_of(column).is_none() {
        return Ok(new_null_array(&sql_type.arrow(), rows));
    }
    let default = target.default_expr(column)?;
    if constant(&default, &sql_type, &[]).is_some() {
        return target.assign(&column_of(target, &vec![&default; rows], column).await?, column);
    }
    // Over as many rows as are needed, so that a volatile default differs from row to row.
    let schema = Arc::new(Schema::new(vec![Field::new(GIVEN, DataType::Boolean, true)]));
    let blank = Batch { columns: vec![Arc::new(BooleanArray::new_null(rows))], rows };
    target.provide_rows(GIVEN, schema, [blank])?;
    let query = sql::select_from_template(&format!("SELECT 1 FROM {}", quoted(GIVEN)), |select| {
        select.projection = vec![sql::select_item(default, 0)];
    })?;
    let batches = target.collect(query).await?.1;
    let parts: Vec<&dyn Array> = batches.iter().map(|batch| batch.columns[0].as_ref()).collect();
    match concat(&parts)? {
        values if values.len() == rows => target.assign(&values, column),
        _ => Err(unsupported("a set-returning function as a default")),
    }
}

/// Keys for a table that has no primary key: the time, a random number and a count.
fn row_ids(rows: usize) -> Result<ArrayRef> {
    let first = (noetl_core::now_micros() as u128) << 72 | rand::random::<u128>() >> 57;
    let ids = (0..rows as u128).map(|row| (first + row).to_be_bytes());
    Ok(Arc::new(FixedSizeBinaryArray::try_from_iter(ids)?))
}
