//! From a new socket to a session: TLS, cancel requests, SCRAM and the first settings.

use std::sync::Arc;

use noetl_core::{Error, Result};
use noetl_net::{MAX_MESSAGE_BYTES, Security};
use pgwire::{
    api::auth::{
        Password,
        sasl::{
            SCRAM_SHA_256_METHOD,
            scram::{SCRAM_ITERATIONS, ScramServerAuth, gen_salted_password},
        },
    },
    messages::startup::{
        Authentication, BackendKeyData, NegotiateProtocolVersion, ParameterStatus, SecretKey,
    },
};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::{
    Registration, Sessions,
    wire::{Body, Wire, protocol_violation},
};
use crate::variables::{REPORTED, Variables};

const VERSION_3: i32 = 3 << 16;
const CANCEL_REQUEST: i32 = 80_877_102;
const TLS_REQUEST: i32 = 80_877_103;
const GSS_REQUEST: i32 = 80_877_104;

pub(super) struct Authenticator {
    tls: Option<TlsAcceptor>,
    password: Option<Password>,
}

impl Authenticator {
    pub(super) fn new(security: &Security) -> Self {
        let tls = security.server_tls().map(|config| {
            let mut config = (*config).clone();
            config.alpn_protocols = vec![b"postgresql".to_vec()];
            TlsAcceptor::from(Arc::new(config))
        });
        let password = security.token().map(|token| {
            let salt = rand::random::<[u8; 16]>().to_vec();
            let salted = gen_salted_password(token.expose(), &salt, SCRAM_ITERATIONS);
            Password::new(Some(salt), salted)
        });
        Self { tls, password }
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
        if let Some(password) = &self.password {
            scram(wire, password.clone()).await?;
        }
        let registration = sessions.register()?;
        let variables = variables(&settings, registration.process_id)?;
        wire.max_message_bytes = MAX_MESSAGE_BYTES;
        wire.send(Authentication::Ok)?;
        for (name, value) in REPORTED {
            wire.send(ParameterStatus::new(name.into(), value.into()))?;
        }
        wire.send(BackendKeyData::new(
            registration.process_id,
            SecretKey::I32(registration.secret),
        ))?;
        Ok((variables, registration))
    }
}

async fn scram(wire: &mut Wire, password: Password) -> Result<()> {
    let refused = || {
        Error::denied("password authentication failed: the password is NOETL_API_TOKEN")
            .with_sqlstate("28P01")
    };
    wire.send(Authentication::SASL(vec![SCRAM_SHA_256_METHOD.into()]))?;
    let (b'p', mut first) = wire.read().await? else { return Err(refused()) };
    if first.string()? != SCRAM_SHA_256_METHOD {
        return Err(refused());
    }
    let first = first.value()?.unwrap_or_default();
    let started = ScramServerAuth::new().on_client_first_message(&first, password);
    let (challenge, waiting) = started.map_err(|_| refused())?;
    wire.send(Authentication::SASLContinue(challenge.into()))?;
    let (b'p', proof) = wire.read().await? else { return Err(refused()) };
    let signature = waiting.on_client_final_message(&proof.0).map_err(|_| refused())?;
    wire.send(Authentication::SASLFinal(signature.into()))
}

fn variables(settings: &[(String, String)], process_id: i32) -> Result<Variables> {
    let given = |name: &str| settings.iter().find(|s| s.0 == name).map(|s| s.1.as_str());
    let user = given("user").unwrap_or("noetl");
    let mut variables = Variables::new(user, given("database").unwrap_or(user), process_id);
    // `options` holds words such as `-c name=value` and `--name=value`.
    let options = given("options").unwrap_or_default().split_whitespace();
    let options =
        options.filter_map(|o| o.trim_start_matches("--").trim_start_matches("-c").split_once('='));
    let direct = settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in direct.chain(options) {
        let name = name.replace('-', "_");
        let values: Vec<String> = match name.as_str() {
            "user" | "database" | "options" => continue,
            "search_path" => value.split(',').map(|s| s.trim().trim_matches('"').into()).collect(),
            _ => vec![value.into()],
        };
        variables.set(&name, &values)?;
    }
    Ok(variables)
}
