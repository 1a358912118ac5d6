//! What becomes of a sink's refused rows when an edit changes its columns, key or mode.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future, stream};
use noetl_connect::SinkBatches;
use noetl_core::Result;

use super::{
    mended::{Codec, Waiting},
    stored::Entry,
};

/// The changes that the target never took, in the old shape.
pub(crate) struct Refused {
    pub(super) entries: Vec<Entry>,
    pub(super) codec: Arc<Codec>,
}

impl Refused {
    /// Turns the deletes of the old rows into those that the target needs: none for a row that it
    /// never got, and also those that it refused earlier.
    pub(crate) fn adjust(&self, removed: SinkBatches) -> Result<SinkBatches> {
        let unsent = self.entries.iter().filter(|entry| entry.mended_epoch == 0).cloned();
        let (deletes, inserts): (Vec<_>, Vec<_>) = unsent.partition(|entry| entry.weight < 0);
        let (mut waiting, codec) = (Waiting::new(&inserts), self.codec.clone());
        let needed =
            removed.try_filter_map(move |batch| future::ready(waiting.pass(batch, &codec)));
        Ok(needed.chain(stream::iter(self.codec.batch_of(&deletes)?.map(Ok))).boxed())
    }
}
