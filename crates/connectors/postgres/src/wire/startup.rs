//! Opens a connection and signs in.

use std::time::Duration;

use noetl_connect::guard;
use noetl_core::{Context, Error, Result};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::frontend,
};
use tokio::net::{self, TcpSocket, UnixStream};

use super::{Connection, Reader, Target, connection::Stream, tls, watchdog::Watchdog};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// For NoETL's own database, which is opened without the settings.
const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Makes values print as `noetl-types` reads them, whatever the server's defaults. These are sent as
/// statements because poolers refuse start-up parameters that they do not know.
const SESSION: &str = "SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3; \
    SET standard_conforming_strings = on; SET client_min_messages = error; SELECT pg_backend_pid()";

/// Returns the id of the process that the server says will serve the session.
async fn until_ready(connection: &mut Connection) -> Result<Option<i32>> {
    let mut process = None;
    loop {
        let message = connection.receive().await?;
        match message.tag {
            b'K' => process = Some(Reader(&message.body).i32()?),
            b'Z' => return Ok(process),
            _ => {}
        }
    }
}

impl Target {
    pub(crate) async fn connect(&self) -> Result<Connection> {
        self.start(None).await
    }

    /// Such a connection also takes plain SQL, as simple queries.
    pub(crate) async fn connect_for_replication(&self) -> Result<Connection> {
        self.start(Some("database")).await
    }

    /// How long the server may be silent before the connection is in doubt.
    pub(crate) fn silence_limit(&self) -> Duration {
        let seconds = self.guarded_by.as_ref().map(|settings| settings.connection_timeout_s.into());
        seconds.map_or(DEFAULT_SILENCE_LIMIT, Duration::from_secs)
    }

    async fn start(&self, replication: Option<&str>) -> Result<Connection> {
        let start = async {
            let mut connection = Connection::new(self.open().await?);
            let parameters = [
                ("user", Some(self.user())),
                ("database", self.get("dbname")),
                ("options", self.get("options")),
                ("application_name", self.get("application_name").or(Some("noetl"))),
                ("client_encoding", Some("UTF8")),
                ("replication", replication),
            ];
            let parameters = parameters.into_iter().filter_map(|(key, value)| Some((key, value?)));
            frontend::startup_message(parameters, &mut connection.output)?;
            self.authenticate(&mut connection).await?;
            let announced = until_ready(&mut connection).await?;
            let actual = connection.run(SESSION).await?.value(0).and_then(|id| id.parse().ok());
            let process = announced.filter(|_| announced == actual);
            connection.watchdog = Some(Box::new(Watchdog { target: self.clone(), process }));
            Ok(connection)
        };
        let limit = CONNECT_TIMEOUT.min(self.silence_limit());
        let late = |_| Err(Error::unavailable(format!("no answer in {} s", limit.as_secs())));
        let started = tokio::time::timeout(limit, start).await.unwrap_or_else(late);
        started.with_context(|| format!("cannot connect to {}", self.place()))
    }

    async fn open(&self) -> Result<Box<dyn Stream>> {
        let (host, port) = (self.host(), self.port);
        if host.starts_with('/') {
            let socket = UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await;
            return Ok(Box::new(socket.map_err(Error::unavailable)?));
        }
        let addresses = match &self.guarded_by {
            Some(settings) => guard::resolve(settings, host, port).await?,
            None => net::lookup_host((host, port)).await.map_err(Error::unavailable)?.collect(),
        };
        let mut failure = Error::unavailable("the name has no address");
        for address in addresses {
            let connect = async {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_keepalive(true)?;
                socket.set_nodelay(true)?;
                socket.connect(address).await
            };
            match connect.await {
                Ok(socket) => return tls::negotiate(socket, self).await,
                Err(error) => failure = Error::unavailable(error),
            }
        }
        Err(failure)
    }

    async fn authenticate(&self, connection: &mut Connection) -> Result<()> {
        let password = || {
            let missing =
                || Error::denied("the server wants a password, and the credential has none");
            self.get("password").map(str::as_bytes).ok_or_else(missing)
        };
        let mut scram = None;
        loop {
            let message = connection.receive().await?;
            let (mut body, out) = (Reader(&message.body), &mut connection.output);
            match (message.tag, body.i32()?, &mut scram) {
                (b'R', 0, None) => return Ok(()),
                (b'R', 3, None) => frontend::password_message(password()?, out)?,
                (b'R', 5, None) => {
                    let hash = md5_hash(self.user().as_bytes(), password()?, body.array()?);
                    frontend::password_message(hash.as_bytes(), out)?;
                }
                (b'R', 10, None) => {
                    let exchange =
                        scram.insert(ScramSha256::new(password()?, ChannelBinding::unsupported()));
                    frontend::sasl_initial_response(SCRAM_SHA_256, exchange.message(), out)?;
                }
                (b'R', 11, Some(exchange)) => {
                    exchange.update(body.0)?;
                    frontend::sasl_response(exchange.message(), out)?;
                }
                (b'R', 12, Some(exchange)) => {
                    exchange.finish(body.0).map_err(Error::denied)?;
                    scram = None;
                }
                _ => return Err(Error::denied("the server's way to sign in is not supported")),
            }
        }
    }
}
