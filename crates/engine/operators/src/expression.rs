//! Evaluates expressions over changes, and decides what a failing row does to the pipeline.

use std::sync::Arc;

use arrow::array::ArrayRef;
use noetl_core::{Error, Result};
use noetl_expr::Evaluator;
use noetl_proto::{Expr, Node};
use noetl_stream::{
    Change, OperatorContext, Signals,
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
    input_names: Arc<[String]>,
}

impl OnError {
    pub(crate) fn new(context: &OperatorContext) -> Self {
        Self {
            node: context.node.clone(),
            signals: context.signals.clone(),
            set_aside: SetAside::new(context),
            input_names: context.inputs.iter().flatten().map(|c| c.name.clone()).collect(),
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

    /// Sets an input row aside, or takes it back if this is its retraction.
    pub(crate) fn row_failed(&self, error: Error, change: &Change, row: usize) -> Result<()> {
        // A join keeps only the columns that it needs, so its names may not line up.
        let numbers: Vec<_> = (1..=change.columns.len()).map(|n| format!("column{n}")).collect();
        let has_names = self.input_names.len() == numbers.len();
        let names = if has_names { &self.input_names[..] } else { &numbers };
        let whole = row_json(names.iter().map(String::as_str).zip(&change.columns), row);
        let (id, copies) = (whole.as_bytes(), change.weight(row));
        if copies < 0 {
            self.set_aside.retract(id, -copies);
            return Ok(());
        }
        let text = &row_text(&change.columns, row);
        let error = match self.node.continue_on_error {
            true => error,
            false => self.naming_row(error, &change.columns, text),
        };
        let bad = BadRow { id, key: String::new(), whole: whole.clone(), text, copies };
        self.set_aside.add(bad, error)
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
        Ok(Self { evaluator: Evaluator::new(expr)?, on_error: OnError::new(context) })
    }

    /// A row that fails is NULL. Under `on_error: fail` that never commits, since the barrier fails
    /// unless the row has been retracted.
    pub(crate) fn evaluate(&self, change: &Change) -> Result<ArrayRef> {
        if let Ok(values) = self.evaluator.evaluate(&change.columns, change.rows) {
            return Ok(values);
        }
        let mut failures = Vec::new();
        let mut collect = |row, error| failures.push((row, error));
        let values = self.evaluator.evaluate_lenient(&change.columns, change.rows, &mut collect);
        for (row, error) in failures {
            self.on_error.row_failed(error, change, row)?;
        }
        Ok(values)
    }
}
