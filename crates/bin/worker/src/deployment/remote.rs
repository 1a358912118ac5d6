//! Carries an edge between two workers over gRPC. The receiver grants a credit for each message
//! that its actor's channel has taken, so a slow actor holds back only its own edge.

use async_stream::try_stream;
use futures::stream::BoxStream;
use noetl_core::{Error, ErrorKind, MB, Result};
use noetl_net::{Channel, MAX_BATCH_BYTES};
use noetl_proto::{
    Edge, ExchangeCredit, ExchangeMessage, exchange_message, worker_client::WorkerClient,
};
use noetl_stream::{FailureSignal, Message};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::state::WorkerState;

const FIRST_CREDITS: u32 = 4;
/// Larger changes are split, unless they are a single row.
const MESSAGE_BYTES: usize = 8 * MB as usize;

pub(super) async fn send_edge(
    channel: Channel,
    edge: Edge,
    mut messages: mpsc::Receiver<Message>,
    failure_signal: FailureSignal,
) {
    let send = async {
        let (wire, outgoing) = mpsc::channel(FIRST_CREDITS as usize);
        let open = ExchangeMessage { message: Some(exchange_message::Message::Open(edge)) };
        wire.send(open).await.map_err(|_| closed_by_peer())?;
        let mut grants =
            WorkerClient::new(channel).exchange(ReceiverStream::new(outgoing)).await?.into_inner();
        let mut credits = 0;
        while let Some(message) = messages.recv().await {
            for part in within_limit(message) {
                while credits == 0 {
                    credits += grants.message().await?.ok_or_else(closed_by_peer)?.messages;
                }
                credits -= 1;
                if wire.send(encode(&part)?).await.is_err() {
                    // The receiver's status, which follows its last grants, says why.
                    while grants.message().await?.is_some() {}
                    return Err(closed_by_peer());
                }
            }
        }
        Ok::<(), Error>(())
    };
    if let Err(error) = send.await {
        failure_signal.raise(exchange_failure(error));
    }
}

fn encode(message: &Message) -> Result<ExchangeMessage> {
    let encoded = message.to_wire()?;
    match &encoded.message {
        Some(exchange_message::Message::Change(row)) if row.len() > MAX_BATCH_BYTES => {
            let bytes = row.len();
            Err(Error::exhausted(format!(
                "a row has {bytes} bytes, and the limit is {MAX_BATCH_BYTES}"
            )))
        }
        _ => Ok(encoded),
    }
}

fn closed_by_peer() -> Error {
    Error::unavailable("the other worker closed it")
}

/// A message that is too large would be so again. Anything else may pass with a new deployment.
fn exchange_failure(error: Error) -> Error {
    let kind = match error.kind() {
        ErrorKind::Exhausted => ErrorKind::Exhausted,
        _ => ErrorKind::Unavailable,
    };
    error.with_kind(kind).context("an exchange between workers broke")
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

pub(crate) async fn receive_edge(
    role: &WorkerState,
    mut wire: Streaming<ExchangeMessage>,
) -> Result<BoxStream<'static, Result<ExchangeCredit, Status>>> {
    let Some(ExchangeMessage { message: Some(exchange_message::Message::Open(edge)) }) =
        wire.message().await?
    else {
        return Err(Error::invalid("an exchange starts by naming its edge"));
    };
    let deployment = role.deployments.started(edge.pipeline, edge.generation).await?;
    let actor = deployment.incoming.lock().remove(&edge);
    let actor =
        actor.ok_or_else(|| Error::unavailable("that edge is open already, or ends elsewhere"))?;
    let failure_signal = deployment.failure_signal().clone();
    Ok(Box::pin(try_stream! {
        yield ExchangeCredit { messages: FIRST_CREDITS };
        let mut is_finished = false;
        loop {
            let received = tokio::select! {
                received = receive(&mut wire) => received,
                () = actor.closed() => break,
            };
            // Raised while `actor` is still open, or the actor would report only that it closed.
            let message = received.inspect_err(|error| {
                if !is_finished {
                    failure_signal.raise(exchange_failure(error.clone()));
                }
            })?;
            is_finished = matches!(&message, Message::Barrier(barrier, _) if barrier.last);
            if actor.send(message).await.is_err() {
                break;
            }
            yield ExchangeCredit { messages: 1 };
        }
    }))
}

async fn receive(wire: &mut Streaming<ExchangeMessage>) -> Result<Message> {
    Message::from_wire(wire.message().await?.ok_or_else(closed_by_peer)?)
}
