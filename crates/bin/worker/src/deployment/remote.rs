//! Carries an edge between two workers over gRPC. The receiver grants a credit for each message
//! that its actor's channel has taken, so a slow actor holds back only its own edge.

use async_stream::try_stream;
use futures::stream::BoxStream;
use noetl_core::{Error, MB, Result};
use noetl_net::Channel;
use noetl_proto::{
    Edge, ExchangeCredit, ExchangeMessage, exchange_message, worker_client::WorkerClient,
};
use noetl_stream::{Alarm, Message};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::state::WorkerState;

const FIRST_CREDITS: u32 = 4;
/// Well under gRPC's limit, since rows differ in size.
const MESSAGE_BYTES: usize = 8 * MB as usize;

pub(super) async fn send_edge(
    channel: Channel,
    edge: Edge,
    mut messages: mpsc::Receiver<Message>,
    alarm: Alarm,
) {
    let send = async {
        let closed = || Error::unavailable("the other worker closed it");
        let (wire, outgoing) = mpsc::channel(FIRST_CREDITS as usize);
        let open = ExchangeMessage { message: Some(exchange_message::Message::Open(edge)) };
        wire.send(open).await.map_err(|_| closed())?;
        let mut grants =
            WorkerClient::new(channel).exchange(ReceiverStream::new(outgoing)).await?.into_inner();
        let mut credits = 0;
        while let Some(message) = messages.recv().await {
            for part in within_limit(message) {
                while credits == 0 {
                    credits += grants.message().await?.ok_or_else(closed)?.messages;
                }
                credits -= 1;
                wire.send(part.to_wire()?).await.map_err(|_| closed())?;
            }
        }
        Ok::<(), Error>(())
    };
    if let Err(error) = send.await {
        alarm.raise(Error::unavailable(error).context("an exchange between workers broke"));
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
    // If the stream breaks, dropping `actor` closes its channel, and that fails the deployment.
    Ok(Box::pin(try_stream! {
        yield ExchangeCredit { messages: FIRST_CREDITS };
        loop {
            let next = tokio::select! {
                next = wire.message() => next,
                () = actor.closed() => break,
            };
            let Some(message) = next? else { break };
            if actor.send(Message::from_wire(message)?).await.is_err() {
                break;
            }
            yield ExchangeCredit { messages: 1 };
        }
    }))
}
