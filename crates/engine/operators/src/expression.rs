//! Evaluates expressions over changes, and decides what a failing row does to the pipeline.

use std::sync::Arc;

use arrow::array::ArrayRef;
use noetl_core::{Error, Result};
use noetl_expr::Evaluator;
use noetl_pb::{Column, Expr, Node};
use noetl_stream::{
    Change, Derivation, OperatorContext, Origin, Signals,
    set_aside::{BadRow, SetAside, row_json},
};
use noetl_types::row_text;

const ROW_TEXT_CHARS: usize = 500;

/// A node's `on_error` rule.
#[derive(Clone)]
pub(crate) struct OnError {
    node: Arc<Node>,
    signals: Signals,
    set_aside: SetAside,
    /// Of all its inputs, in order.
    input_columns: Arc<[Column]>,
}

impl OnError {
    pub(crate) fn new(context: &OperatorContext) -> Self {
        Self {
            node: context.node.clone(),
            signals: context.signals.clone(),
            set_aside: SetAside::new(context),
            input_columns: context.inputs.concat().into(),
        }
    }

    /// Records that the result for a group or a window failed, or returns that with the row named.
    pub(crate) fn result_failed(
        &self,
        error: Error,
        columns: &[ArrayRef],
        row: usize,
    ) -> Result<()> {
        let text = row_text(columns, row);
        if self.node.continue_on_error {
            self.signals.row_error(&self.node, &error, &text);
            return Ok(());
        }
        Err(self.naming_row(error, columns, &text))
    }

    /// Sets input rows aside, or takes them back where these are their retractions. They are kept as
    /// they were at their origin, with the columns that the plan has dropped since.
    pub(crate) fn rows_failed(
        &self,
        failures: Vec<(usize, Error)>,
        change: &Change,
        origin: Option<&Origin<'_>>,
    ) -> Result<()> {
        let (mut rows, errors): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
        let own = Derivation { input: change, columns: &self.input_columns, kept: None };
        let Derivation { input, columns, .. } =
            origin.map_or(own, |origin| origin.trace(&mut rows));
        // A join keeps only the columns that it needs, so its names may not line up.
        let (names, arrays): (Vec<_>, Vec<_>) = match columns.len() == input.columns.len() {
            true => (columns.iter().zip(&input.columns))
                .filter(|(column, _)| !column.hidden)
                .map(|(column, array)| (column.name.clone(), array.clone()))
                .unzip(),
            false => (1..).map(|n| format!("column{n}")).zip(input.columns.clone()).unzip(),
        };
        for (row, error) in rows.into_iter().zip(errors) {
            let whole = row_json(names.iter().map(String::as_str).zip(&arrays), row);
            let (id, copies) = (whole.as_bytes(), input.weight(row));
            if copies < 0 {
                self.set_aside.retract(id, -copies);
                continue;
            }
            let text = &row_text(&arrays, row);
            let error = match self.node.continue_on_error {
                true => error,
                false => self.naming_row(error, &arrays, text),
            };
            let bad = BadRow { id, key: String::new(), whole: whole.clone(), text, copies };
            self.set_aside.add(bad, error)?;
        }
        Ok(())
    }

    fn naming_row(&self, error: Error, columns: &[ArrayRef], text: &str) -> Error {
        let text: String = text.chars().take(ROW_TEXT_CHARS).collect();
        if columns.is_empty() { error } else { error.context(format_args!("row {text}")) }
    }
}

pub(crate) struct Expression {
    evaluator: Evaluator,
    on_error: OnError,
}

impl Expression {
    pub(crate) fn new(context: &OperatorContext, expr: &Expr) -> Result<Self> {
        let evaluator =
            context.node.locale.parse::<noetl_types::Locale>()?.enter(|| Evaluator::new(expr))?;
        Ok(Self { evaluator, on_error: OnError::new(context) })
    }

    /// A row that fails is NULL. Under `on_error: fail` that never commits, since the barrier fails
    /// unless the row has been retracted.
    pub(crate) fn evaluate(
        &self,
        change: &Change,
        origin: Option<&Origin<'_>>,
    ) -> Result<ArrayRef> {
        if let Ok(values) = self.evaluator.evaluate(&change.columns, change.rows) {
            return Ok(values);
        }
        let mut failures = Vec::new();
        let mut collect = |row, error| failures.push((row, error));
        let values = self.evaluator.evaluate_lenient(&change.columns, change.rows, &mut collect);
        self.on_error.rows_failed(failures, change, origin)?;
        Ok(values)
    }
}
