//! What each written row must obey: NOT NULL, CHECK, and the length or precision of its types.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, StringArray},
    datatypes::DataType,
};
use noetl_core::{Error, Result};
use noetl_expr::Evaluator;
use noetl_pb::{Call, Expr, Literal, expr::Kind};
use noetl_types::Type;

use super::{Changes, returning, target::Target};
use crate::{catalog::Stored, query::Batch, sql};

pub(super) async fn check(target: &mut Target<'_>, changes: &Changes) -> Result<()> {
    let stored = target.stored.clone();
    for batch in changes.written.batches() {
        let batch = batch?;
        check_not_null(&stored, &batch)?;
        for (name, condition) in &stored.rules.checks {
            let mut query = returning::query(
                target,
                &[datafusion::sql::sqlparser::ast::SelectItem::Wildcard(Default::default())],
                Some(batch.clone()),
            )?;
            let violated = sql::parse_expression(&format!("NOT ({condition})"))?;
            sql::first_select(&mut query.body)
                .into_iter()
                .for_each(|select| select.selection = Some(violated.clone()));
            if let Some(row) = target.scope.query(query, &[]).await?.next(1).await? {
                let row = noetl_types::row_text(&row.columns, 0);
                let message = format!(
                    "new row for relation \"{}\" violates check constraint \"{name}\": row {row}",
                    stored.name
                );
                return Err(Error::failed(message).with_sqlstate("23514"));
            }
        }
        tokio::task::consume_budget().await;
    }
    Ok(())
}

pub(super) fn check_not_null(stored: &Stored, batch: &Batch) -> Result<()> {
    for (index, column) in batch.columns.iter().enumerate() {
        if column.null_count() > 0
            && stored.refuses_null(index)
            && let Some(row) = (0..batch.rows).find(|&row| column.is_null(row))
        {
            let message = format!(
                "null value in column \"{}\" of relation \"{}\" violates not-null constraint: row {}",
                stored.columns[index].name,
                stored.name,
                noetl_types::row_text(&batch.pick(&stored.visible).columns, row),
            );
            return Err(Error::failed(message).with_sqlstate("23502"));
        }
    }
    Ok(())
}

pub(super) fn check_not_generated(stored: &Stored, column: usize) -> Result<()> {
    if stored.rules.sequences.get(&(column as u32)).is_some_and(|own| own.identity == "a") {
        let message = format!(
            "column \"{}\" is GENERATED ALWAYS, so it takes only DEFAULT",
            stored.columns[column].name
        );
        return Err(Error::invalid(message).with_sqlstate("428C9"));
    }
    Ok(())
}

/// The number in a type such as `character varying(30)`.
pub(crate) fn modifier(declared: &str) -> Option<usize> {
    declared.split_once('(')?.1.split_once(')')?.0.parse().ok()
}

/// Values as a column of the declared type keeps them.
pub(super) fn fitted(values: ArrayRef, declared: &str) -> Result<ArrayRef> {
    let Some(most) = modifier(declared) else { return Ok(values) };
    if *values.data_type() != DataType::Utf8 {
        let typed = |ty: &Type, kind| Expr { r#type: ty.to_string(), kind: Some(kind) };
        let ty = Type::from_arrow(values.data_type())?;
        let arguments = vec![
            typed(&ty, Kind::Column(0)),
            typed(&Type::Int4, Kind::Literal(Literal { text: Some(most.to_string()) })),
        ];
        let rounded = Evaluator::new(&typed(
            &ty,
            Kind::Call(Call { function: "round_seconds".into(), arguments }),
        ))?;
        return rounded.evaluate(std::slice::from_ref(&values), values.len());
    }
    let texts = values.as_string::<i32>();
    if texts.iter().flatten().all(|text| text.len() <= most) {
        return Ok(values);
    }
    // As in PostgreSQL, only spaces may be cut off.
    let cut =
        |text| match str::char_indices(text).nth(most).map(|(end, _)| str::split_at(text, end)) {
            None => Ok(text),
            Some((kept, rest)) if rest.trim_matches(' ').is_empty() => Ok(kept),
            Some(_) => {
                Err(Error::failed(format!("value too long for type {declared}"))
                    .with_sqlstate("22001"))
            }
        };
    Ok(Arc::new(
        texts.iter().map(|text| text.map(cut).transpose()).collect::<Result<StringArray>>()?,
    ))
}
