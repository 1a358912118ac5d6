//! From a new socket to a session: TLS, cancel requests, SCRAM and the first settings.

use std::sync::Arc;

use noetl_core::{Error, Result};
use noetl_net::{
    MAX_MESSAGE_BYTES,
    scram::{MECHANISM, Verifier},
};
use pgwire::messages::startup::{
    Authentication, BackendKeyData, NegotiateProtocolVersion, SecretKey,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::{
    Registration, Sessions,
    wire::{Body, Wire, protocol_violation},
};
use crate::{
    server::ServerState,
    sql,
    variables::{Variables, values_of},
};

const VERSION_3: i32 = 3 << 16;
const CANCEL_REQUEST: i32 = 80_877_102;
const TLS_REQUEST: i32 = 80_877_103;
const GSS_REQUEST: i32 = 80_877_104;

pub(super) struct Authenticator {
    tls: Option<TlsAcceptor>,
    /// The API token's.
    administrator: Option<Verifier>,
    server: Arc<ServerState>,
}

impl Authenticator {
    pub(super) fn new(server: Arc<ServerState>) -> Self {
        let security = server.engine.security();
        let tls = security.server_tls().map(|config| {
            let mut config = (*config).clone();
            config.alpn_protocols = vec![b"postgresql".to_vec()];
            TlsAcceptor::from(Arc::new(config))
        });
        let administrator = security.token().map(|token| Verifier::new(token.expose()));
        Self { tls, administrator, server }
    }

    /// `None` for a connection that only carried a cancel request.
    pub(super) async fn handshake(
        &self,
        socket: TcpStream,
        sessions: &Arc<Sessions>,
    ) -> Result<Option<(Wire, Variables, Registration)>> {
        let mut wire = Wire::new(Box::new(socket));
        let mut awaited_tls = self.tls.as_ref();
        let (version, body) = loop {
            let mut body = wire.read_startup().await?;
            match (body.int()?, awaited_tls) {
                (TLS_REQUEST, Some(tls)) => {
                    wire.output.push(b'S');
                    wire.flush().await?;
                    wire = Wire::new(Box::new(tls.accept(wire.into_socket()?).await?));
                    awaited_tls = None;
                }
                (TLS_REQUEST | GSS_REQUEST, _) => wire.output.push(b'N'),
                (CANCEL_REQUEST, _) => {
                    sessions.cancel(body.int()?, body.int()?);
                    return Ok(None);
                }
                (_, Some(_)) => {
                    let error = Error::denied("this server needs TLS: set sslmode=require");
                    return Err(wire.fatal(error.with_sqlstate("28000")).await);
                }
                (version, None) => break (version, body),
            }
        };
        match self.log_in(&mut wire, version, body, sessions).await {
            Ok((variables, registration)) => Ok(Some((wire, variables, registration))),
            Err(error) => Err(wire.fatal(error).await),
        }
    }

    async fn log_in(
        &self,
        wire: &mut Wire,
        version: i32,
        mut body: Body,
        sessions: &Arc<Sessions>,
    ) -> Result<(Variables, Registration)> {
        if version >> 16 != VERSION_3 >> 16 {
            return Err(protocol_violation("only version 3 of the protocol is spoken"));
        }
        let (mut settings, mut extensions) = (Vec::new(), Vec::new());
        while let Some(name) = Some(body.string()?).filter(|name| !name.is_empty()) {
            let value = body.string()?;
            if name.starts_with("_pq_.") {
                extensions.push(name)
            } else {
                settings.push((name, value))
            }
        }
        if version != VERSION_3 || !extensions.is_empty() {
            wire.send(NegotiateProtocolVersion::new(VERSION_3, extensions))?;
        }
        let user =
            settings.iter().find(|setting| setting.0 == "user").map_or("noetl", |user| &user.1);
        self.server.catch_up().await;
        let role = self.server.engine.committed().catalog.verifier(user).map(Verifier::parse);
        let refusal = match role {
            Some(_) => format!("password authentication failed for user \"{user}\""),
            None => "password authentication failed: the password is NOETL_API_TOKEN".to_owned(),
        };
        let role_name = if role.is_some() { user } else { noetl_catalog::ADMINISTRATOR };
        // A role that cannot log in is asked for a password that nobody knows.
        let unknown = || Verifier::new(&rand::random::<u128>().to_string());
        if let Some(verifier) =
            role.map(|own| own.unwrap_or_else(unknown)).or_else(|| self.administrator.clone())
        {
            scram(wire, verifier)
                .await?
                .ok_or_else(|| Error::denied(refusal).with_sqlstate("28P01"))?;
        }
        let registration = sessions.register()?;
        let variables = variables(&settings, user, role_name, registration.process_id)?;
        wire.max_message_bytes = MAX_MESSAGE_BYTES;
        wire.send(Authentication::Ok)?;
        wire.send(BackendKeyData::new(
            registration.process_id,
            SecretKey::I32(registration.secret),
        ))?;
        Ok((variables, registration))
    }
}

/// `None` if the client does not prove that it knows the password.
async fn scram(wire: &mut Wire, verifier: Verifier) -> Result<Option<()>> {
    wire.send(Authentication::SASL(vec![MECHANISM.into()]))?;
    let (b'p', mut first) = wire.read().await? else { return Ok(None) };
    let (mechanism, first) = (first.string()?, first.value()?.unwrap_or_default());
    let Some(challenge) = verifier.challenge(sql::utf8(&first)?).filter(|_| mechanism == MECHANISM)
    else {
        return Ok(None);
    };
    wire.send(Authentication::SASLContinue(challenge.message.clone().into()))?;
    let (b'p', proof) = wire.read().await? else { return Ok(None) };
    let signature = challenge.finish(sql::utf8(&proof.0)?);
    signature.map(|signature| wire.send(Authentication::SASLFinal(signature.into()))).transpose()
}

fn variables(
    settings: &[(String, String)],
    user: &str,
    role: &str,
    process_id: i32,
) -> Result<Variables> {
    let given = |name: &str| settings.iter().find(|s| s.0 == name).map(|s| s.1.as_str());
    let mut variables = Variables::new(user, role, given("database").unwrap_or(user), process_id);
    // `options` holds words such as `-c name=value` and `--name=value`. A backslash keeps a space.
    let options = given("options").unwrap_or_default().replace("\\ ", "\0");
    let options = Vec::from_iter(options.split_whitespace().map(|word| word.replace('\0', " ")));
    let options = options.iter();
    let options =
        options.filter_map(|o| o.trim_start_matches("--").trim_start_matches("-c").split_once('='));
    let direct = settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in direct.chain(options) {
        let name = name.replace('-', "_");
        if !matches!(name.as_str(), "user" | "database" | "options") {
            variables.set(&name, &values_of(&name, value))?;
        }
    }
    Ok(variables)
}
