//! Opens a connection and signs in.

use std::time::Duration;

use noetl_connect::guard;
use noetl_core::{Context, Error, Result};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
    },
    message::frontend,
};
use tokio::net::{self, TcpSocket, UnixStream};

use super::{Connection, Reader, Target, connection::Stream, tls, watchdog::Watchdog};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// For NoETL's own database, which is opened without the settings.
const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Makes values print as `noetl-types` reads them, whatever the server's defaults. These are sent as
/// statements because poolers refuse start-up parameters that they do not know. A pooler keeps these
/// two apart for each client.
const SESSION: &str = "SET DateStyle = ISO; SET standard_conforming_strings = on; \
    SELECT pg_backend_pid(), current_setting('server_version_num')";

/// The rest of those settings. Behind a pooler they are made only for a transaction, as `local` ones.
pub(crate) fn output_settings(local: bool) -> String {
    format!(
        "SELECT set_config('IntervalStyle', 'postgres', {local}), set_config('extra_float_digits', '3', {local})"
    )
}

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
        let mut failure = Error::failed("the credential has no host");
        for server in &self.servers {
            match (Self { servers: vec![server.clone()], ..self.clone() })
                .start_one(replication)
                .await
            {
                Err(error) if error.is_transient() => failure = error,
                started => return started,
            }
        }
        Err(failure)
    }

    async fn check_role(&self, connection: &mut Connection) -> Result<()> {
        let wanted = self.get("target_session_attrs").unwrap_or_default();
        let test = match wanted {
            "read-write" => "current_setting('transaction_read_only') = 'off'",
            "read-only" => "current_setting('transaction_read_only') = 'on'",
            "primary" => "NOT pg_is_in_recovery()",
            "standby" => "pg_is_in_recovery()",
            _ => return Ok(()),
        };
        match connection.run(&format!("SELECT {test}")).await?.value(0) {
            Some("t") => Ok(()),
            _ => Err(Error::unavailable(format!("it is not {wanted}"))),
        }
    }

    /// For a target with one server.
    async fn start_one(&self, replication: Option<&str>) -> Result<Connection> {
        let start = async {
            let (stream, binding) = self.open().await?;
            let mut connection = Connection::new(stream);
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
            self.authenticate(&mut connection, binding).await?;
            let announced = until_ready(&mut connection).await?;
            let session = connection.run(SESSION).await?;
            let process = announced.filter(|id| session.value(0) == Some(&id.to_string()));
            connection.server_version =
                session.value(1).and_then(|text| text.parse().ok()).unwrap_or(0);
            if process.is_some() {
                connection.run(&output_settings(false)).await?;
            }
            self.check_role(&mut connection).await?;
            connection.watchdog = Some(Box::new(Watchdog { target: self.clone(), process }));
            Ok(connection)
        };
        let limit = CONNECT_TIMEOUT.min(self.silence_limit());
        let late = |_| Err(Error::unavailable(format!("no answer in {} s", limit.as_secs())));
        let started = tokio::time::timeout(limit, start).await.unwrap_or_else(late);
        started.with_context(|| format!("cannot connect to {}", self.place()))
    }

    /// With the digest of the server's certificate, if there is one.
    async fn open(&self) -> Result<(Box<dyn Stream>, Option<Vec<u8>>)> {
        let (host, port) = (self.servers[0].0.as_str(), self.servers[0].1);
        if host.starts_with('/') {
            let socket = UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await;
            return Ok((Box::new(socket.map_err(Error::unavailable)?), None));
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
                Ok(socket) => return tls::negotiate(socket, host, self).await,
                Err(error) => failure = Error::unavailable(error),
            }
        }
        Err(failure)
    }

    async fn authenticate(
        &self,
        connection: &mut Connection,
        binding: Option<Vec<u8>>,
    ) -> Result<()> {
        let password = || {
            let missing =
                || Error::denied("the server wants a password, and the credential has none");
            self.get("password").map(str::as_bytes).ok_or_else(missing)
        };
        let (mut scram, mode) = (None, self.get("channel_binding"));
        // A proxy that ends TLS would break it, so it is used only when it is asked for.
        let binding = binding.filter(|_| matches!(mode, Some("prefer" | "require")));
        let mut must_bind = mode == Some("require");
        loop {
            let message = connection.receive().await?;
            let (mut body, out) = (Reader(&message.body), &mut connection.output);
            let request = body.i32()?;
            let offers_binding =
                body.0.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
            let binding = binding.clone().filter(|_| request == 10 && offers_binding);
            if must_bind && scram.is_none() && binding.is_none() {
                return Err(Error::denied(
                    "channel_binding is require, but the server does not offer SCRAM over TLS",
                ));
            }
            match (message.tag, request, &mut scram) {
                (b'R', 0, None) => return Ok(()),
                (b'R', 3, None) => frontend::password_message(password()?, out)?,
                (b'R', 5, None) => {
                    let hash = md5_hash(self.user().as_bytes(), password()?, body.array()?);
                    frontend::password_message(hash.as_bytes(), out)?;
                }
                (b'R', 10, None) => {
                    let (mechanism, binding) = match binding {
                        Some(digest) => {
                            (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(digest))
                        }
                        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                    };
                    let exchange = scram.insert(ScramSha256::new(password()?, binding));
                    frontend::sasl_initial_response(mechanism, exchange.message(), out)?;
                }
                (b'R', 11, Some(exchange)) => {
                    exchange.update(body.0)?;
                    frontend::sasl_response(exchange.message(), out)?;
                }
                (b'R', 12, Some(exchange)) => {
                    exchange.finish(body.0).map_err(Error::denied)?;
                    (scram, must_bind) = (None, false);
                }
                _ => return Err(Error::denied("the server's way to sign in is not supported")),
            }
        }
    }
}
