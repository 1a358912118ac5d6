//! Evaluates expressions over changes, and decides what a failing row does to the pipeline.

use std::sync::Arc;

use arrow::array::ArrayRef;
use noetl_core::{Error, Result};
use noetl_expr::Evaluator;
use noetl_proto::{Expr, Node};
use noetl_stream::{Change, OperatorContext, Signals};
use noetl_types::row_text;

const ROW_TEXT_CHARS: usize = 500;

/// A node's `on_error` rule.
#[derive(Clone)]
pub(crate) struct OnError {
    node: Arc<Node>,
    signals: Signals,
}

impl OnError {
    pub(crate) fn new(context: &OperatorContext) -> Self {
        Self { node: context.node.clone(), signals: context.signals.clone() }
    }

    /// Records the failure of one row, or returns it with the row named.
    pub(crate) fn row_failed(&self, error: Error, columns: &[ArrayRef], row: usize) -> Result<()> {
        let text = row_text(columns, row);
        if self.node.continue_on_error {
            self.signals.row_error(&self.node, &error, &text);
            return Ok(());
        }
        if columns.is_empty() {
            return Err(error);
        }
        let text: String = text.chars().take(ROW_TEXT_CHARS).collect();
        Err(error.context(format_args!("row {text}")))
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

    pub(crate) fn evaluate(&self, change: &Change) -> Result<ArrayRef> {
        if let Ok(values) = self.evaluator.evaluate(&change.columns, change.rows) {
            return Ok(values);
        }
        let mut failures = Vec::new();
        let mut collect = |row, error| failures.push((row, error));
        let values = self.evaluator.evaluate_lenient(&change.columns, change.rows, &mut collect);
        for (row, error) in failures {
            // A retracted row was recorded when it was inserted.
            if change.weight(row) > 0 || !self.on_error.node.continue_on_error {
                self.on_error.row_failed(error, &change.columns, row)?;
            }
        }
        Ok(values)
    }
}
