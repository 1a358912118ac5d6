//! The end of an edge whose receiver is on another worker.
//!
//! A hash exchange splits each batch among all slots, so with many slots each part has a few rows.
//! Every message costs a schema, a credit and a wake-up, so such parts are joined before they leave.

use std::time::Duration;

use noetl_core::{KB, Result};
use noetl_pb::Edge;
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, timeout_at},
};

use crate::{BATCH_ROWS, Change, Message};

/// A change that has reached either size goes as it is.
const ENOUGH_ROWS: usize = BATCH_ROWS / 8;
const ENOUGH_BYTES: usize = 64 * KB as usize;
/// The longest that rows wait for more. A barrier ends the wait, so no commit is later for it.
const LINGER: Duration = Duration::from_millis(10);

pub struct OutgoingEdge {
    pub edge: Edge,
    messages: Receiver<Message>,
    /// Other edges carry chunks, which their receivers take one at a time.
    is_hashed: bool,
    /// It was received, but could not join the change before it.
    ahead: Option<Message>,
}

impl OutgoingEdge {
    pub(crate) fn new(edge: Edge, messages: Receiver<Message>, is_hashed: bool) -> Self {
        Self { edge, messages, is_hashed, ahead: None }
    }

    /// `None` once the sending actor has ended.
    pub async fn next(&mut self) -> Result<Option<Message>> {
        let first = match self.ahead.take() {
            None => self.messages.recv().await,
            ahead => ahead,
        };
        let first = match first {
            Some(Message::Change(change)) if self.is_hashed => change,
            other => return Ok(other),
        };
        let (mut rows, mut bytes) = (first.rows, first.memory_bytes());
        let (mut parts, deadline) = (vec![first], Instant::now() + LINGER);
        while rows < ENOUGH_ROWS && bytes < ENOUGH_BYTES && self.ahead.is_none() {
            match timeout_at(deadline, self.messages.recv()).await {
                Ok(Some(Message::Change(change))) if can_join(&parts[0], &change) => {
                    (rows, bytes) = (rows + change.rows, bytes + change.memory_bytes());
                    parts.push(change);
                }
                Ok(Some(other)) => self.ahead = Some(other),
                Ok(None) | Err(_) => break,
            }
        }
        Ok(Some(Message::Change(Change::concat(parts)?)))
    }
}

fn can_join(first: &Change, next: &Change) -> bool {
    let [first_types, next_types] = [first, next].map(|c| c.columns.iter().map(|c| c.data_type()));
    next.memory_bytes() < ENOUGH_BYTES && first_types.eq(next_types)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::{
        array::{AsArray, Int64Array},
        datatypes::Int64Type,
    };

    use super::*;
    use crate::Frontier;

    /// Each message's values times their weights, with a barrier as none.
    async fn sent(is_hashed: bool, batches: &[&[i64]]) -> Vec<Vec<i64>> {
        let (sender, receiver) = tokio::sync::mpsc::channel(batches.len());
        for batch in batches {
            let values = Arc::new(Int64Array::from_iter_values(batch.iter().map(|n| n.abs())));
            let change = Change::weighted(vec![values], batch.iter().map(|n| n.signum()).collect());
            let barrier = Message::Barrier(Arc::default(), Frontier::COMPLETE);
            sender
                .try_send(if batch.is_empty() { barrier } else { Message::Change(change) })
                .unwrap();
        }
        drop(sender);
        let (mut edge, mut sent) =
            (OutgoingEdge::new(Edge::default(), receiver, is_hashed), vec![]);
        while let Some(message) = edge.next().await.unwrap() {
            let mut values = Vec::new();
            if let Message::Change(change) = message {
                let column = change.columns[0].as_primitive::<Int64Type>().values().iter();
                values.extend(column.enumerate().map(|(row, value)| value * change.weight(row)));
            }
            sent.push(values);
        }
        sent
    }

    #[tokio::test]
    async fn small_changes_are_joined_in_order_but_never_across_a_barrier() {
        let batches: [&[i64]; 6] = [&[1], &[-1, 2], &[], &[3], &[4; ENOUGH_ROWS], &[5]];
        let joined = [vec![1, -1, 2], vec![], [&[3], batches[4]].concat(), vec![5]];
        assert_eq!(sent(true, &batches).await, joined);
        assert_eq!(sent(false, &batches).await, batches);
    }
}
