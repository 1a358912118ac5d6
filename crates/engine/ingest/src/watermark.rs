//! Reports how far event time has got, and keeps out rows that are behind it. Meta takes the
//! highest report and sends it round with the next barrier, so an idle actor keeps up.

use arrow::{
    array::{AsArray, BooleanArray},
    compute::{max, min},
    datatypes::TimestampMicrosecondType,
};
use async_trait::async_trait;
use noetl_core::{Error, Result};
use noetl_proto::Barrier;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};
use noetl_types::row_text;

pub(crate) struct Watermark {
    context: OperatorContext,
    column: usize,
    delay_micros: i64,
    watermark: i64,
    highest: Option<i64>,
}

impl Watermark {
    pub(crate) fn new(context: &OperatorContext, spec: &noetl_proto::Watermark) -> Self {
        Self {
            context: context.clone(),
            column: spec.column as usize,
            delay_micros: spec.delay_micros,
            watermark: i64::MIN,
            highest: None,
        }
    }

    fn reject(&self, change: &Change, row: usize) -> Result<()> {
        let node = &self.context.node;
        let text = row_text(&change.columns, row);
        let error = Error::failed(format!(
            "`{}` is behind the watermark in row {text}; raise `watermark.delay`, or set late rows \
             aside with `on_error: continue`",
            node.columns[self.column].name
        ));
        if !node.continue_on_error {
            return Err(error);
        }
        self.context.signals.row_error(node, &error, &text);
        Ok(())
    }
}

#[async_trait]
impl Operator for Watermark {
    async fn change(&mut self, _input: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let times = change.columns[self.column]
            .as_primitive_opt::<TimestampMicrosecondType>()
            .ok_or_else(|| Error::internal("a watermark's column is not a timestamp"))?;
        self.highest = self.highest.max(max(times));
        if min(times).is_none_or(|earliest| earliest >= self.watermark) {
            return out.emit(change).await;
        }
        let on_time: Vec<bool> =
            times.iter().map(|at| at.is_none_or(|at| at >= self.watermark)).collect();
        for row in (0..change.rows).filter(|row| !on_time[*row]) {
            self.reject(&change, row)?;
        }
        out.emit(change.filter(&BooleanArray::from(on_time))?).await
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        let node = self.context.node.id;
        let reached = self.highest.take().map(|at| at.saturating_sub(self.delay_micros));
        let agreed = barrier.watermarks.get(&node).copied();
        self.watermark = self.watermark.max(agreed.max(reached).unwrap_or(i64::MIN));
        frontier.watermark = self.watermark;
        self.context
            .signals
            .report(|report| report.watermarks.extend(reached.map(|at| (node, at))));
        Ok(())
    }
}
