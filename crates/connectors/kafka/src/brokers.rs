//! Which brokers a step uses, how it signs in, and what their errors mean.

use std::{sync::Arc, time::Duration};

use noetl_connect::{Environment, guard};
use noetl_core::{Error, ErrorKind, Result};
use noetl_messages::Fields;
use noetl_options::{Options, Report};
use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext,
    client::Client,
    config::RDKafkaLogLevel,
    consumer::ConsumerContext,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use serde::{Deserialize, Serialize};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_PORT: u16 = 9092;
const FIELDS: &[&str] =
    &["brokers", "username", "password", "mechanism", "tls", "ca_file", "cert_file", "key_file"];
const FILES: [(&str, &str); 3] = [
    ("ca_file", "ssl.ca.location"),
    ("cert_file", "ssl.certificate.location"),
    ("key_file", "ssl.key.location"),
];
const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct Brokers {
    /// The name of a credential, with the brokers and their secrets.
    #[option(shape = Template, retune)]
    auth: Option<String>,
    /// Each host:port, if they need no secret.
    #[option(shape = Texts, retune)]
    brokers: Option<Vec<String>>,
}

impl Brokers {
    pub(crate) fn check(&self, report: &mut Report<'_>) {
        if self.auth.is_some() == self.brokers.is_some() {
            let hint = "give `brokers`, or `auth` with a credential that has them";
            report.error("brokers", "a Kafka tool needs either `brokers` or `auth`", hint);
        }
    }

    pub(crate) fn credential(&self, environment: &Environment) -> Result<Option<Fields>> {
        self.auth.as_ref().map(|auth| Fields::read(environment, auth, FIELDS)).transpose()
    }

    /// Each host with its port.
    fn addresses(&self, environment: &Environment) -> Result<Vec<(String, u16)>> {
        let list = match self.credential(environment)? {
            Some(credential) => credential.require("brokers")?.expose().to_owned(),
            None => environment
                .workload_scope()
                .text(&self.brokers.clone().unwrap_or_default().join(","))?,
        };
        let address = |text: &str| {
            let (host, port) = text
                .rsplit_once(':')
                .map_or((text, Ok(DEFAULT_PORT)), |(host, port)| (host, port.parse()));
            let is_host = !host.is_empty() && !host.contains(['/', '@', ' ']);
            let wrong = || {
                Error::invalid(
                    "`brokers` is not a list of host:port; TLS and SASL are fields of the credential",
                )
            };
            port.ok().filter(|_| is_host).map(|port| (host.to_owned(), port)).ok_or_else(wrong)
        };
        list.split(',').map(str::trim).map(address).collect()
    }

    pub(crate) fn name(&self, environment: &Environment) -> Result<String> {
        let each =
            self.addresses(environment)?.into_iter().map(|(host, port)| format!("{host}:{port}"));
        Ok(each.collect::<Vec<_>>().join(","))
    }

    pub(crate) async fn config(&self, environment: &Environment) -> Result<ClientConfig> {
        let credential = self.credential(environment)?;
        for (host, port) in self.addresses(environment)? {
            credential.iter().try_for_each(|credential| credential.check_host(&host))?;
            // One broker of several may be down, and its name gone.
            if let Err(error) = guard::resolve(&environment.settings, &host, port).await
                && !error.is_transient()
            {
                return Err(error);
            }
        }
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.name(environment)?).set("client.id", "noetl");
        config.set("allow.auto.create.topics", "false").set("enable.metrics.push", "false");
        credential.iter().try_for_each(|credential| sign_in(&mut config, credential))?;
        Ok(config)
    }
}

fn sign_in(config: &mut ClientConfig, credential: &Fields) -> Result<()> {
    let invalid = |why: String| Error::invalid(format!("credential `{}`: {why}", credential.name));
    let mut has_file = false;
    for (field, property) in FILES {
        if let Some(path) = credential.get(field) {
            config.set(property, path.expose());
            has_file = true;
        }
    }
    let has_sasl =
        ["username", "password", "mechanism"].iter().any(|field| credential.get(field).is_some());
    // A password goes out in the clear only where the credential says so.
    let has_tls = credential.flag("tls")?.unwrap_or(has_file || has_sasl);
    if has_file && !has_tls {
        return Err(invalid("it has a certificate, but `tls` is false".to_owned()));
    }
    if has_sasl {
        let mechanism = credential
            .get("mechanism")
            .map_or(MECHANISMS[0].to_owned(), |own| own.expose().to_uppercase());
        if !MECHANISMS.contains(&mechanism.as_str()) {
            return Err(invalid(format!("`mechanism` must be one of {}", MECHANISMS.join(", "))));
        }
        config.set("sasl.mechanism", mechanism);
        config.set("sasl.username", credential.require("username")?.expose());
        config.set("sasl.password", credential.require("password")?.expose());
    }
    let protocol = match (has_sasl, has_tls) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    config.set("security.protocol", protocol);
    Ok(())
}

/// Keeps the library's last word on a failure, since its calls themselves only time out.
#[derive(Clone, Default)]
pub(crate) struct Reasons(Arc<Mutex<(Option<Code>, String)>>);

impl ClientContext for Reasons {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        if !matches!(code, Some(Code::AllBrokersDown | Code::PartitionEOF)) {
            *self.0.lock() = (code, reason.to_owned());
        }
    }
}

impl ConsumerContext for Reasons {}

fn kind_of(code: Option<Code>) -> ErrorKind {
    match code {
        Some(
            Code::Authentication
            | Code::SaslAuthenticationFailed
            | Code::SSL
            | Code::TopicAuthorizationFailed
            | Code::GroupAuthorizationFailed
            | Code::ClusterAuthorizationFailed,
        ) => ErrorKind::Denied,
        Some(Code::BadCompression | Code::NotImplemented | Code::UnsupportedFeature) => {
            ErrorKind::Failed
        }
        _ => ErrorKind::Unavailable,
    }
}

impl Reasons {
    pub(crate) fn explain(&self, error: KafkaError) -> Error {
        // It would quote the value, which may be a password.
        if let KafkaError::ClientConfig(_, _, key, _) = &error {
            return Error::invalid(format!("Kafka's client refuses the value for `{key}`"));
        }
        if let KafkaError::ClientCreation(why) = &error {
            return Error::invalid(format!("Kafka: {why}"));
        }
        let (code, reason) = std::mem::take(&mut *self.0.lock());
        let kinds = [kind_of(error.rdkafka_error_code()), kind_of(code)];
        let kind = kinds.into_iter().find(|kind| *kind != ErrorKind::Unavailable);
        let separator = if reason.is_empty() { "" } else { ": " };
        Error::new(
            kind.unwrap_or(ErrorKind::Unavailable),
            format!("Kafka: {error}{separator}{reason}"),
        )
    }
}

/// `None` if there is no such topic. It blocks.
pub(crate) fn count_partitions<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
) -> Result<Option<u32>, KafkaError> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    let Some(found) = metadata.topics().first() else { return Ok(None) };
    match found.error().map(Code::from) {
        None => Ok(Some(found.partitions().len() as u32)),
        Some(Code::UnknownTopicOrPartition | Code::InvalidTopic) => Ok(None),
        Some(code) => Err(KafkaError::MetadataFetch(code)),
    }
}

pub(crate) fn no_topic(topic: &str) -> Error {
    Error::not_found(format!("Kafka has no topic `{topic}`"))
}

/// Closing a client blocks, so this does it on a thread of its own.
pub(crate) struct Closing<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Closing<T> {
    pub(crate) fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send + 'static> std::ops::Deref for Closing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl<T: Send + 'static> Drop for Closing<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        std::thread::spawn(move || drop(client));
    }
}

/// Runs a call that blocks. Unlike Tokio's own threads, this one does not keep the process from ending.
pub(crate) async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || _ = sender.send(call()));
    outcome.await.map_err(|_| Error::internal("a call to Kafka panicked"))?
}
