//! What a ForEach does when a parent's read fails: try it again, set the parent aside, or stop.

use noetl_connect::SourceCapabilities;
use noetl_core::{Error, Result};
use noetl_stream::{
    OperatorContext,
    set_aside::{BadRow, SetAside, row_json},
};
use noetl_types::row_text;

use super::ForEach;
use crate::{Health, Ingest, final_unless_followed, may_pass, unless_candidate_gives_up};

#[derive(Clone)]
pub(super) struct Failures {
    context: OperatorContext,
    health: Health,
    set_aside: SetAside,
    follows: bool,
    goes_on: bool,
    source: SourceCapabilities,
}

impl Failures {
    pub(super) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        follows: bool,
        source: SourceCapabilities,
    ) -> Self {
        let (health, set_aside) = (ingest.health(context), SetAside::new(context));
        let goes_on = context.node.continue_on_error;
        Self { context: context.clone(), health, set_aside, follows, goes_on, source }
    }

    /// `None`, after a pause, if the read is to be tried again.
    pub(super) async fn judge<T>(&self, outcome: Result<T>) -> Option<Result<T>> {
        let Err(error) = outcome else {
            self.health.succeeded();
            return Some(outcome);
        };
        // Under `continue`, one parent that always fails must not keep the read from ending.
        let error = final_unless_followed(error, self.follows && !self.goes_on, self.source);
        let is_retried = if self.goes_on { error.is_transient() } else { may_pass(&error) };
        if !self.follows || !is_retried {
            return Some(Err(error));
        }
        match unless_candidate_gives_up(&self.context, &self.health, error) {
            Ok(error) => tokio::time::sleep(self.health.failed(&error)).await,
            Err(error) => return Some(Err(error)),
        }
        None
    }
}

impl ForEach {
    /// Under `on_error: continue` the parent keeps the rows of its last good read.
    pub(super) fn fail(
        &mut self,
        key: &[u8],
        row: &[u8],
        is_retry: bool,
        error: Error,
    ) -> Result<()> {
        let arrays = self.row_codec.decode(&mut [row])?;
        let columns = &self.context.inputs[0];
        let visible: Vec<_> = (0..columns.len()).filter(|at| !columns[*at].hidden).collect();
        let text = &row_text(&visible.iter().map(|at| arrays[*at].clone()).collect::<Vec<_>>(), 0);
        if error.is_transient() || !self.failures.goes_on {
            return Err(error.context(format!("for row {text}")));
        }
        let named = |at: &usize| (columns[*at].name.as_str(), &arrays[*at]);
        let in_key = visible.iter().filter(|at| self.key.contains(&(**at as u32)));
        let bad = BadRow {
            id: key,
            key: row_json(in_key.map(named), 0),
            whole: row_json(visible.iter().map(named), 0),
            text,
            copies: 1,
        };
        self.failures.set_aside.add(bad, error)?;
        self.store.set_failed(key, self.read, is_retry, row);
        Ok(())
    }

    /// The parent has been read after all, or is gone.
    pub(super) async fn clear_failed(&mut self, key: &[u8]) -> Result<()> {
        if self.store.may_have_failed() {
            self.store.clear_failed(key);
            self.failures.set_aside.mend([key].into_iter()).await?;
        }
        Ok(())
    }
}
