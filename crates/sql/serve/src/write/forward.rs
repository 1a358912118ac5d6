//! Passes a write, or a transaction's rows, to the worker that owns its table.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};
use noetl_core::{Error, Result};
use noetl_net::{Channel, MAX_BATCH_BYTES, MAX_MESSAGE_BYTES, Security};
use noetl_pb::{
    CommitPart, ExecuteRequest, ForwardRequest, execute_response::Part,
    forwarding_client::ForwardingClient,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Write, commit::TableWrites};
use crate::{
    query::{Output, RowBuffer, Rows},
    server::ServerState,
    session::{Outcome, Session},
    sql::Parameter,
};

const MAX_PEERS: usize = 64;
/// An owner that leaves in good order may answer just after it has left.
const LEAVE_GRACE: Duration = Duration::from_millis(200);

/// Connections to other workers, by address.
#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<String, Channel>>);

impl Peers {
    fn client(&self, security: &Security, address: &str) -> Result<ForwardingClient<Channel>> {
        let mut channels = self.0.lock();
        if !channels.contains_key(address) {
            if channels.len() == MAX_PEERS {
                channels.clear();
            }
            channels.insert(address.to_owned(), security.channel(address)?);
        }
        Ok(ForwardingClient::new(channels[address].clone())
            .max_decoding_message_size(MAX_BATCH_BYTES))
    }
}

pub(super) async fn forward(
    session: &Session,
    owner: &str,
    text: &str,
    write: Write<'_>,
    parameters: &[Parameter],
) -> Result<Outcome> {
    let check_size = |copy_bytes: usize| match text.len() + copy_bytes < MAX_MESSAGE_BYTES {
        true => Ok(()),
        false => Err(Error::exhausted(format!(
            "a write of more than {} MB cannot be passed to the table's owner, {owner}: \
             connect to that worker, or split it",
            MAX_MESSAGE_BYTES >> 20
        ))),
    };
    // Also before it is encoded, since its rows may be on disk.
    if let Write::Copy(copied) = write {
        check_size(copied.rows.bytes())?;
    }
    let statement = statement(text, write, parameters)?;
    check_size(statement.copy_data.len())?;
    let request = ForwardRequest {
        statement: Some(statement),
        session: Some(session.variables.to_context()),
    };
    let server = &session.server;
    let client = server.peers.client(server.engine.security(), owner)?;
    // The values that it takes from sequences are not reported back.
    session.variables.effects.lock().last_values.clear();
    answer(server, owner, call(server, client, owner, request, session.cancel.child_token())).await
}

/// The parts are read as the owner takes them, so a transaction may be of any size.
pub(super) async fn commit(
    server: &ServerState,
    owner: &str,
    tables: &[TableWrites],
    cancel: &CancellationToken,
) -> Result<()> {
    let mut client = server.peers.client(server.engine.security(), owner)?;
    let (sender, parts) = tokio::sync::mpsc::channel(2);
    let send = async move {
        for TableWrites { table, node, statements } in tables {
            let sides = statements.iter().flat_map(|changes| {
                [
                    (true, &changes.deleted, &changes.digests[0]),
                    (false, &changes.written, &changes.digests[1]),
                ]
            });
            for (deletes, rows, digests) in Vec::from_iter(sides) {
                for (number, batch) in rows.batches().enumerate() {
                    let (arrow, digest) =
                        (batch?.to_ipc()?, digests.get(number).copied().flatten());
                    // Without its last part the owner applies nothing, and says so.
                    if cancel.is_cancelled()
                        || sender
                            .send(CommitPart { table: *table, node: *node, deletes, arrow, digest })
                            .await
                            .is_err()
                    {
                        return Ok(());
                    }
                }
            }
        }
        _ = sender.send(CommitPart::default()).await;
        Ok::<_, Error>(())
    };
    let call = async {
        let (sent, answered) =
            tokio::join!(send, client.commit(tokio_stream::wrappers::ReceiverStream::new(parts)));
        sent.and(
            answered
                .map(drop)
                .map_err(|status| failure(owner, &status).unwrap_or_else(|| status.into())),
        )
    };
    answer(server, owner, call).await
}

/// Waits for the owner's answer, and then until this worker shows what it committed.
async fn answer<T>(
    server: &ServerState,
    owner: &str,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    // A frozen owner keeps its connection open, long after meta has moved its tables elsewhere.
    let given_up = async {
        server.engine.until_gone(owner).await;
        tokio::time::sleep(LEAVE_GRACE).await;
    };
    let outcome = tokio::select! {
        outcome = call => outcome?,
        () = given_up => return Err(unknown(owner, "it has left the cluster")),
    };
    let shown = server.reach_latest().await;
    shown.map_err(|error| {
        Error::failed(format!(
            "the write is committed, but this worker does not show it yet: {error}"
        ))
    })?;
    Ok(outcome)
}

/// Only the owner knows whether a cancel request came in time, so its answer is still awaited.
async fn call(
    server: &ServerState,
    mut client: ForwardingClient<Channel>,
    owner: &str,
    request: ForwardRequest,
    cancel: CancellationToken,
) -> Result<Outcome> {
    let failed = |status| failure(owner, &status).unwrap_or_else(|| status.into());
    let _end_requests = cancel.clone().drop_guard();
    let until_cancelled = stream::pending().take_until(cancel.cancelled_owned());
    let requests = stream::iter([request]).chain(until_cancelled);
    let mut responses = client.forward(requests).await.map_err(failed)?.into_inner();

    let (mut columns, mut batches, mut tag) = (None, RowBuffer::default(), String::new());
    while let Some(response) = responses.message().await.map_err(failed)? {
        match response.part {
            Some(Part::Columns(given)) => {
                let output = |column: noetl_pb::Column| {
                    Ok(Output {
                        sql_type: column.r#type.parse()?,
                        name: column.name,
                        origin: Default::default(),
                    })
                };
                columns = Some(given.columns.into_iter().map(output).collect::<Result<_>>()?);
            }
            Some(Part::Arrow(batch)) => {
                batches.push(server, noetl_types::ipc::decode(batch)?.into())?
            }
            Some(Part::Tag(last)) => tag = last,
            Some(Part::Rows(_)) | None => {}
        }
    }
    Ok(match columns {
        Some(columns) => Outcome::Rows(Rows::buffered(columns, batches).tagged(tag)),
        None => Outcome::Done(tag),
    })
}

fn statement(text: &str, write: Write<'_>, parameters: &[Parameter]) -> Result<ExecuteRequest> {
    let parameters = parameters.iter().map(|parameter| noetl_pb::Parameter {
        r#type: parameter.sql_type.as_ref().map(ToString::to_string).unwrap_or_default(),
        text: parameter.text.clone(),
    });
    Ok(ExecuteRequest {
        sql: text.to_owned(),
        parameters: parameters.collect(),
        arrow: true,
        forwarded: true,
        copy_data: if let Write::Copy(copied) = write {
            copied.encode()?
        } else {
            Default::default()
        },
    })
}

/// Tells a broken connection from the owner's own answer, which has a SQLSTATE.
fn failure(owner: &str, status: &tonic::Status) -> Option<Error> {
    let error = Error::from(status.clone());
    if error.sqlstate().is_some() {
        return None;
    }
    if status.code() == tonic::Code::Unimplemented {
        return Some(Error::unavailable(format!(
            "the table's owner, {owner}, runs an older release; nothing was written"
        )));
    }
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    let refused = (causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>()))
        .any(|cause| cause.kind() == std::io::ErrorKind::ConnectionRefused);
    Some(if refused {
        Error::conflict(format!("the table's owner, {owner}, is down; nothing was written"))
    } else {
        unknown(owner, error)
    })
}

fn unknown(owner: &str, cause: impl std::fmt::Display) -> Error {
    let message = format!("the outcome of the write is unknown: its owner, {owner}: {cause}");
    Error::unavailable(message).with_sqlstate("40003")
}
