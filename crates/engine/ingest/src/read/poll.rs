//! A poll of a source that has only grown reads just what is new. To the nodes downstream that is
//! more of the last read, so a table that mirrors the source keeps its rows.
//!
//! They learn which read rows belong to from a barrier, so the source is asked before the read begins.

use bytes::Bytes;
use futures::{StreamExt, stream};
use noetl_connect::{Split, Variables};
use noetl_core::{Epoch, Result};

use super::Read;
use crate::fetch::Fetch;

pub(super) enum Growth {
    Asking(Fetch<Option<Bytes>>),
    /// The offset after the last read, if all before it is unchanged.
    Known(Option<Bytes>),
}

impl Read {
    /// Begins a read, unless the source has first to be asked whether it has only grown.
    pub(super) async fn begin_when_known(&mut self, read: u64, epoch: Epoch) -> Result<()> {
        let offset = match self.growth.take() {
            None if self.may_continue() => {
                let source = self.source.clone();
                // A full read reports any failure.
                let answer = async move {
                    Ok(source.end_of_last_read(&Variables::default()).await.unwrap_or(None))
                };
                self.growth = Some(Growth::Asking(Fetch::start(
                    stream::once(answer).boxed(),
                    Default::default(),
                )));
                return Ok(());
            }
            asking @ Some(Growth::Asking(_)) => {
                self.growth = asking;
                return Ok(());
            }
            Some(Growth::Known(offset)) => offset,
            None => None,
        };
        let last = self.read_of_rows();
        self.begin(read, epoch).await?;
        if let Some(offset) = offset {
            self.checkpoint.set_offset(Split::default(), offset);
            self.checkpoint.continued_read = last;
        }
        Ok(())
    }

    fn may_continue(&self) -> bool {
        self.capabilities.has_inputs
            && self.has_same_readers
            && self.checkpoint.execution == self.config.execution
            && self.is_complete()
            && self.recorder.is_none()
            && !super::accumulates(&self.config)
    }

    pub(super) fn read_of_rows(&self) -> u64 {
        if self.checkpoint.continued_read == 0 {
            self.checkpoint.read
        } else {
            self.checkpoint.continued_read
        }
    }
}
