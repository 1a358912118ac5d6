//! The sending side of an edge between fragments. Every channel is bounded, so a slow actor holds
//! back the ones before it.

use std::{sync::Arc, time::Instant};

use arrow::array::UInt32Array;
use futures::future::select_all;
use noetl_core::{Error, Result, Vnode};
use noetl_pb::Barrier;
use tokio::sync::mpsc::{Sender, error::TrySendError};

use crate::{Change, Frontier};

/// Few enough that a barrier never queues behind much work.
pub(crate) const CHANNEL_MESSAGES: usize = 4;

#[derive(Clone, Debug)]
pub enum Message {
    Change(Change),
    Barrier(Arc<Barrier>, Frontier),
}

pub(crate) enum Routing {
    /// Every change goes to every channel, of which there may be just one.
    All,
    Hash {
        columns: Vec<u32>,
        slot_of_vnode: Arc<[u32]>,
    },
    Spread,
}

pub(crate) struct Exchange {
    routing: Routing,
    channels: Vec<Sender<Message>>,
    vnodes: Vec<Vnode>,
    blocked_micros: u64,
}

impl Exchange {
    pub(crate) fn new(routing: Routing, channels: Vec<Sender<Message>>) -> Self {
        let routing = if channels.len() == 1 { Routing::All } else { routing };
        Self { routing, channels, vnodes: Vec::new(), blocked_micros: 0 }
    }

    pub(crate) async fn send(&mut self, change: &Change) -> Result<()> {
        match &self.routing {
            Routing::All => self.send_to_all(Message::Change(change.clone())).await,
            Routing::Spread => self.send_to_any(Message::Change(change.clone())).await,
            Routing::Hash { columns, slot_of_vnode } => {
                let vnode_count = slot_of_vnode.len() as u16;
                noetl_codec::vnodes(
                    &change.pick(columns),
                    change.rows,
                    vnode_count,
                    &mut self.vnodes,
                )?;
                let parts = split(change, &self.vnodes, slot_of_vnode, self.channels.len())?;
                for (slot, part) in parts {
                    self.send_to(slot, Message::Change(part)).await?;
                }
                Ok(())
            }
        }
    }

    pub(crate) async fn send_to_all(&mut self, message: Message) -> Result<()> {
        for channel in 0..self.channels.len() {
            self.send_to(channel, message.clone()).await?;
        }
        Ok(())
    }

    /// The time spent waiting for room since the last call.
    pub(crate) fn take_blocked_micros(&mut self) -> u64 {
        std::mem::take(&mut self.blocked_micros)
    }

    async fn send_to(&mut self, channel: usize, message: Message) -> Result<()> {
        match self.channels[channel].try_send(message) {
            Ok(()) => Ok(()),
            Err(TrySendError::Closed(_)) => Err(closed()),
            Err(TrySendError::Full(message)) => {
                let since = Instant::now();
                self.channels[channel].send(message).await.map_err(|_| closed())?;
                self.blocked_micros += since.elapsed().as_micros() as u64;
                Ok(())
            }
        }
    }

    async fn send_to_any(&mut self, message: Message) -> Result<()> {
        // Rotating first makes equally empty channels take turns.
        self.channels.rotate_left(1);
        let emptiest =
            (0..self.channels.len()).max_by_key(|index| self.channels[*index].capacity());
        if let Some(channel) = emptiest.filter(|index| self.channels[*index].capacity() > 0) {
            return self.send_to(channel, message).await;
        }
        let since = Instant::now();
        let waits = self.channels.iter().map(|channel| Box::pin(channel.reserve()));
        select_all(waits).await.0.map_err(|_| closed())?.send(message);
        self.blocked_micros += since.elapsed().as_micros() as u64;
        Ok(())
    }
}

pub(crate) fn closed() -> Error {
    Error::unavailable("an exchange between actors closed")
}

/// Each slot's rows, in their order.
fn split(
    change: &Change,
    vnodes: &[Vnode],
    slot_of_vnode: &[u32],
    slots: usize,
) -> Result<Vec<(usize, Change)>> {
    let expected = change.rows / slots + change.rows / 16 + 1;
    let mut rows: Vec<Vec<u32>> = (0..slots).map(|_| Vec::with_capacity(expected)).collect();
    for (row, vnode) in vnodes.iter().enumerate() {
        rows[slot_of_vnode[usize::from(*vnode)] as usize].push(row as u32);
    }
    let occupied = rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty());
    occupied
        .map(|(slot, rows)| match rows.len() == change.rows {
            true => Ok((slot, change.clone())),
            false => Ok((slot, change.take(&UInt32Array::from(rows))?)),
        })
        .collect()
}
