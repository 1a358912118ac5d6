//! The receiving end of another worker's stream: deals its messages out to the actors here.

use std::{collections::HashMap, sync::Arc};

use async_stream::try_stream;
use futures::stream::BoxStream;
use noetl_core::{Error, Result};
use noetl_pb::{Edge, ExchangeCredit, ExchangeMessage, exchange_message};
use noetl_stream::Message;
use tokio::sync::mpsc::{self, Receiver, Sender, error::TrySendError};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use super::{CREDITS, closed_by_peer, exchange_failure};
use crate::state::WorkerState;

/// Credits that wait for the stream. An edge whose credit finds no room waits too.
const QUEUED_CREDITS: usize = 1024;

pub(crate) fn receive_edges(
    role: Arc<WorkerState>,
    wire: Streaming<ExchangeMessage>,
) -> BoxStream<'static, Result<ExchangeCredit, Status>> {
    let (grants, mut credits) = mpsc::channel(QUEUED_CREDITS);
    let dealer = AbortOnDropHandle::new(tokio::spawn(deal(role, wire, grants)));
    Box::pin(try_stream! {
        while let Some(credit) = credits.recv().await {
            yield credit;
        }
        dealer.await.map_err(Error::from)??;
    })
}

/// When it ends, each edge's task still passes on what it has been dealt.
async fn deal(
    role: Arc<WorkerState>,
    mut wire: Streaming<ExchangeMessage>,
    grants: Sender<ExchangeCredit>,
) -> Result<()> {
    let mut edges = HashMap::<u64, Sender<ExchangeMessage>>::new();
    while let Some(message) = wire.message().await? {
        let number = message.edge;
        match &message.message {
            None => drop(edges.remove(&number)),
            Some(exchange_message::Message::Open(edge)) => {
                let (sender, inbox) = mpsc::channel(CREDITS as usize);
                edges.insert(number, sender);
                let receiver = EdgeReceiver { number, inbox, grants: grants.clone() };
                tokio::spawn(receiver.run(role.clone(), *edge));
            }
            Some(_) => {
                let edge = edges.get(&number);
                let edge = edge.ok_or_else(|| Error::invalid("an edge starts by naming itself"))?;
                // One that is closed has been refused, and its sender does not know yet.
                if let Err(TrySendError::Full(_)) = edge.try_send(message) {
                    return Err(Error::invalid("a message was sent with no credit"));
                }
            }
        }
    }
    Ok(())
}

struct EdgeReceiver {
    number: u64,
    inbox: Receiver<ExchangeMessage>,
    grants: Sender<ExchangeCredit>,
}

impl EdgeReceiver {
    async fn run(mut self, role: Arc<WorkerState>, edge: Edge) {
        if let Err(error) = self.pass_on(role, edge).await {
            let refusal = Some(error.message().to_owned());
            _ = self.grants.send(ExchangeCredit { edge: self.number, messages: 0, refusal }).await;
        }
    }

    async fn pass_on(&mut self, role: Arc<WorkerState>, edge: Edge) -> Result<()> {
        let deployment = role.deployments.started(edge.pipeline, edge.generation).await?;
        let (actor, failure_signal) =
            (deployment.take_incoming(&edge)?, deployment.failure_signal().clone());
        drop((deployment, role));
        self.grant(CREDITS).await;
        loop {
            let received = tokio::select! {
                received = self.inbox.recv() => received.ok_or_else(closed_by_peer),
                () = actor.closed() => return Err(closed_by_peer()),
            };
            // Raised while `actor` is still open, or the actor would report only that it closed.
            let message = (received.and_then(Message::from_wire))
                .inspect_err(|error| failure_signal.raise(exchange_failure(error.clone())))?;
            let is_last = matches!(&message, Message::Barrier(barrier, _) if barrier.last);
            actor.send(message).await.map_err(|_| closed_by_peer())?;
            if is_last {
                return Ok(());
            }
            self.grant(1).await;
        }
    }

    async fn grant(&self, messages: u32) {
        _ = self.grants.send(ExchangeCredit { edge: self.number, messages, refusal: None }).await;
    }
}
