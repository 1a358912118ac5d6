//! The connections to other workers, and the sending end of each one's stream.

use std::{collections::HashMap, sync::Arc};

use noetl_core::{Error, KB, MB, Result};
use noetl_net::{Channel, MAX_BATCH_BYTES, Security};
use noetl_pb::{
    ExchangeCredit, ExchangeMessage, WorkerInfo, exchange_message, worker_client::WorkerClient,
};
use noetl_stream::{FailureSignal, Message, OutgoingEdge};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use super::{closed_by_peer, exchange_failure};

/// Larger changes are split, unless they are a single row.
const MESSAGE_BYTES: usize = 8 * MB as usize;
/// A message that the receiver refused would break every edge, so this leaves room for its header.
const ROW_BYTES: usize = MAX_BATCH_BYTES - KB as usize;

/// By the other worker's address.
pub(crate) struct Peers {
    security: Security,
    peers: Mutex<HashMap<String, Peer>>,
}

struct Peer {
    channel: Channel,
    link: Option<Arc<Link>>,
}

impl Peers {
    pub(crate) fn new(security: Security) -> Self {
        Self { security, peers: Mutex::default() }
    }

    /// Drops the connections to workers that have left, or have joined again: one that comes back
    /// at another IP address leaves the old connection open and silent.
    pub(crate) fn forget_departed(&self, before: &[WorkerInfo], now: &[WorkerInfo]) {
        let stayed = |address: &String| {
            let found = now.iter().find(|worker| worker.address == *address);
            found.is_some_and(|worker| before.contains(worker))
        };
        self.peers.lock().retain(|address, _| stayed(address));
    }

    fn with_peer<T>(&self, address: &str, with: impl FnOnce(&mut Peer) -> T) -> Result<T> {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get_mut(address) {
            return Ok(with(peer));
        }
        let peer = Peer { channel: self.security.channel(address)?, link: None };
        Ok(with(peers.entry(address.to_owned()).or_insert(peer)))
    }

    pub(crate) fn channel(&self, address: &str) -> Result<Channel> {
        self.with_peer(address, |peer| peer.channel.clone())
    }

    /// The task that sends an edge's messages until its actor ends.
    pub(crate) fn send_edge(
        &self,
        address: &str,
        edge: OutgoingEdge,
        failure_signal: FailureSignal,
    ) -> Result<impl Future<Output = ()> + use<>> {
        let link = self.with_peer(address, |Peer { channel, link }| {
            link.take_if(|link| link.edges.lock().broken.is_some());
            link.get_or_insert_with(|| Arc::new(Link::open(channel.clone()))).clone()
        })?;
        Ok(async move {
            if let Err(error) = EdgeSender::new(link).send_all(edge).await {
                failure_signal.raise(exchange_failure(error));
            }
        })
    }
}

/// One stream to another worker.
struct Link {
    /// The edges' credits bound it.
    wire: UnboundedSender<ExchangeMessage>,
    edges: Arc<Mutex<Edges>>,
    _stream: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Edges {
    last_number: u64,
    /// Where each open edge's credits go. It has at most `CREDITS` unspent.
    grants: HashMap<u64, UnboundedSender<ExchangeCredit>>,
    /// Why the stream has ended.
    broken: Option<Error>,
}

impl Link {
    #[expect(clippy::disallowed_methods, reason = "each message spends a credit of its edge")]
    fn open(channel: Channel) -> Self {
        let ((wire, outgoing), edges) = (mpsc::unbounded_channel(), Arc::<Mutex<Edges>>::default());
        let shared = edges.clone();
        let stream = tokio::spawn(async move {
            let ended = pass_on_credits(channel, outgoing, &shared).await;
            let mut edges = shared.lock();
            edges.broken = Some(ended.err().unwrap_or_else(closed_by_peer));
            edges.grants.clear();
        });
        Self { wire, edges, _stream: AbortOnDropHandle::new(stream) }
    }
}

async fn pass_on_credits(
    channel: Channel,
    outgoing: UnboundedReceiver<ExchangeMessage>,
    edges: &Mutex<Edges>,
) -> Result<()> {
    let mut client = WorkerClient::new(channel);
    let mut credits = client.exchange(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    while let Some(credit) = credits.message().await? {
        edges.lock().grants.get(&credit.edge).map(|grants| grants.send(credit));
    }
    Ok(())
}

/// One edge's share of a link. Dropping it ends the edge.
struct EdgeSender {
    link: Arc<Link>,
    number: u64,
    grants: UnboundedReceiver<ExchangeCredit>,
}

impl EdgeSender {
    #[expect(clippy::disallowed_methods, reason = "an edge has at most `CREDITS` unspent")]
    fn new(link: Arc<Link>) -> Self {
        let (sender, grants) = mpsc::unbounded_channel();
        let mut edges = link.edges.lock();
        edges.last_number += 1;
        let number = edges.last_number;
        if edges.broken.is_none() {
            edges.grants.insert(number, sender);
        }
        drop(edges);
        Self { link, number, grants }
    }

    async fn send_all(mut self, mut edge: OutgoingEdge) -> Result<()> {
        self.put(Some(exchange_message::Message::Open(edge.edge)));
        let mut credits = self.next_grant().await?;
        while let Some(message) = edge.next().await? {
            for part in within_limit(message) {
                // A refusal or a broken link shows among the grants, so those come first.
                while credits == 0 || !self.grants.is_empty() || self.grants.is_closed() {
                    credits += self.next_grant().await?;
                }
                credits -= 1;
                self.put(encode(&part)?);
            }
        }
        Ok(())
    }

    fn put(&self, message: Option<exchange_message::Message>) {
        _ = self.link.wire.send(ExchangeMessage { message, edge: self.number });
    }

    async fn next_grant(&mut self) -> Result<u32> {
        match self.grants.recv().await {
            Some(ExchangeCredit { refusal: Some(why), .. }) => Err(Error::unavailable(why)),
            Some(credit) => Ok(credit.messages),
            None => Err(self.link.edges.lock().broken.clone().unwrap_or_else(closed_by_peer)),
        }
    }
}

impl Drop for EdgeSender {
    fn drop(&mut self) {
        self.link.edges.lock().grants.remove(&self.number);
        self.put(None);
    }
}

fn encode(message: &Message) -> Result<Option<exchange_message::Message>> {
    match message.to_wire()?.message {
        Some(exchange_message::Message::Change(row)) if row.len() > ROW_BYTES => {
            let bytes = row.len();
            Err(Error::exhausted(format!("a row has {bytes} bytes, and the limit is {ROW_BYTES}")))
        }
        encoded => Ok(encoded),
    }
}

fn within_limit(message: Message) -> Vec<Message> {
    match message {
        Message::Change(change) if change.rows > 1 && change.memory_bytes() > MESSAGE_BYTES => {
            let half = change.rows / 2;
            let halves = [change.slice(0, half), change.slice(half, change.rows - half)];
            halves.into_iter().flat_map(|half| within_limit(Message::Change(half))).collect()
        }
        small => vec![small],
    }
}
