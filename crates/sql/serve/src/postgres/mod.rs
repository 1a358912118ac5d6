//! The Postgres protocol, version 3.0. pgwire encodes the replies.

mod connection;
mod extended;
mod output;
mod startup;
mod wire;

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_core::{Error, Result};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use subtle::ConstantTimeEq;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::CancellationToken;

pub(crate) use self::output::type_size;
use self::{connection::Connection, startup::Authenticator};
use crate::{
    server::{self, ServerState},
    session::Session,
};

/// Connections that have not logged in yet, and the time that each has for it.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const KEEPALIVE: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn serve(
    server: Arc<ServerState>,
    listener: TcpListener,
    stop: CancellationToken,
) -> Result<()> {
    let authenticator = Arc::new(Authenticator::new(server.clone()));
    let sessions =
        Arc::new(Sessions { max_connections: server.max_connections, open: Mutex::default() });
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    let accept = async {
        while let Ok(handshake) = handshakes.clone().acquire_owned().await {
            let socket = match listener.accept().await.and_then(|(socket, _)| socket.into_std()) {
                Ok(socket) => socket,
                Err(error) => {
                    tracing::warn!("cannot accept a SQL connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let served =
                connect(server.clone(), authenticator.clone(), sessions.clone(), socket, handshake);
            let served = stop.clone().run_until_cancelled_owned(served);
            server::spawn(async move {
                if let Some(Err(error)) = served.await {
                    tracing::debug!("a SQL connection ended: {error}");
                }
            });
        }
    };
    stop.run_until_cancelled(accept).await;
    Ok(())
}

async fn connect(
    server: Arc<ServerState>,
    authenticator: Arc<Authenticator>,
    sessions: Arc<Sessions>,
    socket: std::net::TcpStream,
    handshake: OwnedSemaphorePermit,
) -> Result<()> {
    let socket = TcpStream::from_std(socket)?;
    socket.set_nodelay(true)?;
    // A client that vanishes would otherwise keep its place, and its transaction's snapshot.
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    let logged_in =
        tokio::time::timeout(HANDSHAKE_TIMEOUT, authenticator.handshake(socket, &sessions)).await;
    let logged_in = logged_in.map_err(|_| Error::unavailable("the client did not log in"))??;
    drop(handshake);
    let Some((mut wire, variables, registration)) = logged_in else { return Ok(()) };
    wire.write_timeout = server.time_limit;
    Connection::new(wire, Session::new(server, variables), registration).run().await
}

/// The open sessions by process id, each with its secret and its running statement's token.
struct Sessions {
    max_connections: usize,
    open: Mutex<HashMap<i32, (i32, CancellationToken)>>,
}

impl Sessions {
    fn register(self: &Arc<Self>) -> Result<Registration> {
        let mut open = self.open.lock();
        if open.len() >= self.max_connections {
            let message =
                format!("too many connections: NOETL_MAX_CONNECTIONS is {}", self.max_connections);
            return Err(Error::exhausted(message).with_sqlstate("53300"));
        }
        let mut ids = std::iter::repeat_with(|| rand::random_range(1..i32::MAX));
        let process_id = ids.find(|id| !open.contains_key(id)).unwrap_or_default();
        let secret = rand::random();
        open.insert(process_id, (secret, CancellationToken::new()));
        Ok(Registration { sessions: self.clone(), process_id, secret })
    }

    fn cancel(&self, process_id: i32, secret: i32) {
        if let Some((own, token)) = self.open.lock().get(&process_id)
            && bool::from(own.ct_eq(&secret))
        {
            token.cancel();
        }
    }
}

/// A session's place among the open ones.
struct Registration {
    sessions: Arc<Sessions>,
    process_id: i32,
    secret: i32,
}

impl Registration {
    /// Makes a token the one that a cancel request for this session cancels.
    fn set_cancel_token(&self, token: CancellationToken) {
        self.sessions.open.lock().insert(self.process_id, (self.secret, token));
    }

    fn cancel(&self) {
        self.sessions.cancel(self.process_id, self.secret);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.sessions.open.lock().remove(&self.process_id);
    }
}
