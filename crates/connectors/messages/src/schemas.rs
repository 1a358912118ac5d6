//! Finds the schemas that messages were written with, in a file or in a Confluent registry.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use bytes::Bytes;
use noetl_connect::{Chunk, Environment, guard};
use noetl_core::{Context, Error, ErrorKind, Result};
use noetl_pb::Column;
use reqwest::{StatusCode, redirect::Policy};
use serde::Deserialize;
use url::Url;

use crate::{
    Batch, Fields, Reading, avro,
    batch::Schema,
    fields::{REGISTRY_PASSWORD, REGISTRY_USER},
    options::Format,
    protobuf,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_KNOWN: usize = 256;
const MAX_IMPORTS: usize = 256;
const MAX_SCHEMA_BYTES: usize = 4 << 20;

/// A schema's id and what follows it, if a key or a value starts as the registry's clients write it.
pub(crate) fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, rest) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), rest))
}

/// For one subscription.
pub struct Schemas {
    format: Format,
    columns: Vec<Column>,
    registry: Option<Registry>,
    known: BTreeMap<u32, Schema>,
}

impl Schemas {
    pub async fn open(
        reading: &Reading,
        environment: &Environment,
        credential: Option<&Fields>,
        columns: &[Column],
    ) -> Result<Self> {
        let (format, scope) = (reading.format, environment.workload_scope());
        let has_names = !matches!(format, Format::Csv | Format::Text);
        let columns = if has_names { Vec::new() } else { columns.to_vec() };
        let mut schemas = Self { format, columns, registry: None, known: BTreeMap::new() };
        if let Some(url) = &reading.registry {
            schemas.registry =
                Some(Registry::new(&scope.text(url)?, environment, credential).await?);
        }
        if let Some(path) = &reading.schema_file {
            let path = scope.text(path)?;
            let definition = from_file(reading, environment, path.as_ref()).context(&path)?;
            schemas.known.insert(0, Schema { definition, problem: String::new() });
        }
        Ok(schemas)
    }

    /// The batch as a chunk that can be decoded with no I/O. `None` if it has no message.
    pub async fn seal(&mut self, mut batch: Batch) -> Result<Option<Chunk>> {
        batch.context.columns = self.columns.clone();
        let Some(registry) = &self.registry else {
            batch.context.schemas = self.known.clone();
            return Ok(batch.into_chunk());
        };
        let parts = batch.context.messages(&batch.values).flat_map(|own| [own.key, own.value]);
        let ids: BTreeSet<u32> = parts.filter_map(|part| Some(unframe(part?)?.0)).collect();
        for id in ids {
            let schema = match self.known.get(&id) {
                Some(known) => known.clone(),
                None => match registry.schema(id, self.format).await {
                    Ok(definition) => Schema { definition, problem: String::new() },
                    // Only the messages that name it are at fault.
                    Err(error)
                        if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) =>
                    {
                        Schema { problem: format!("schema {id}: {error}"), ..Schema::default() }
                    }
                    Err(error) => return Err(error.context("the schema registry")),
                },
            };
            if self.known.len() == MAX_KNOWN {
                self.known.pop_first();
            }
            self.known.insert(id, schema.clone());
            batch.context.schemas.insert(id, schema);
        }
        Ok(batch.into_chunk())
    }
}

fn from_file(reading: &Reading, environment: &Environment, path: &Path) -> Result<Bytes> {
    let read = |path: &Path| -> Result<String> {
        let text = std::fs::read_to_string(guard::file_path(environment, path)?)?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    };
    if reading.format == Format::Avro {
        return avro::compile(&read(path)?);
    }
    let (mut files, mut wanted) =
        (BTreeMap::new(), vec![path.file_name().unwrap_or_default().display().to_string()]);
    let main = wanted[0].clone();
    while let Some(name) = wanted.pop() {
        if !files.contains_key(&name) && files.len() < MAX_IMPORTS {
            let text = read(&path.with_file_name(&name)).context(&name)?;
            wanted.extend(protobuf::imports(&name, &text)?);
            files.insert(name, text);
        }
    }
    let definition = protobuf::compile(&main, files)?;
    protobuf::Reader::new(&definition, reading.message_type.as_deref()).map_err(Error::invalid)?;
    Ok(definition)
}

struct Registry {
    client: reqwest::Client,
    url: Url,
    login: Option<(noetl_core::Secret, noetl_core::Secret)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    schema_type: Option<String>,
    #[serde(default)]
    references: Vec<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: u32,
}

impl Registry {
    async fn new(
        url: &str,
        environment: &Environment,
        credential: Option<&Fields>,
    ) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Error::invalid("`registry` is not an http or https URL"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(Error::invalid(format!(
                "`registry` must hold no secret; put `{REGISTRY_USER}` and `{REGISTRY_PASSWORD}` in the credential"
            )));
        }
        let (host, mut login) = (url.host_str().unwrap_or_default(), None);
        if let Some(credential) = credential
            && let Some(user) = credential.get(REGISTRY_USER)
        {
            credential.check_host(host)?;
            login = Some((user, credential.require(REGISTRY_PASSWORD)?));
        }
        let port = url.port_or_known_default().unwrap_or_default();
        let addresses = guard::resolve(&environment.settings, host, port).await?;
        let client = reqwest::Client::builder().resolve_to_addrs(host, &addresses);
        let client =
            client.redirect(Policy::none()).timeout(TIMEOUT).build().map_err(Error::internal)?;
        Ok(Self { client, url, login })
    }

    async fn get(&self, path: &[&str]) -> Result<Registered> {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .into_iter()
            .for_each(|mut parts| _ = parts.pop_if_empty().extend(path));
        let mut request = self.client.get(url);
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user.expose(), Some(password.expose()));
        }
        let unavailable =
            |error: reqwest::Error| Error::with_causes(ErrorKind::Unavailable, &error);
        let mut response = request.send().await.map_err(unavailable)?;
        let (status, mut body) = (response.status(), Vec::new());
        while let Some(part) = response.chunk().await.map_err(unavailable)? {
            body.extend_from_slice(&part);
            if body.len() > MAX_SCHEMA_BYTES {
                return Err(Error::invalid(format!("it is over {} MB", MAX_SCHEMA_BYTES >> 20)));
            }
        }
        let answered = format!("{} answered {status}", self.url);
        match status {
            StatusCode::OK => serde_json::from_slice(&body)
                .map_err(|_| Error::failed(format!("{answered}, with no schema"))),
            // A wrong URL gives 404 too, but not the registry's own codes.
            StatusCode::NOT_FOUND if String::from_utf8_lossy(&body).contains("4040") => {
                Err(Error::not_found("the registry does not have it"))
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::denied(answered)),
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(Error::unavailable(answered))
            }
            _ => Err(Error::failed(answered)),
        }
    }

    async fn schema(&self, id: u32, format: Format) -> Result<Bytes> {
        let Registered { schema, schema_type, mut references } =
            self.get(&["schemas", "ids", &id.to_string()]).await?;
        match (format, schema_type.as_deref().unwrap_or("AVRO")) {
            (Format::Avro, "AVRO") if references.is_empty() => return avro::compile(&schema),
            (Format::Avro, "AVRO") => {
                return Err(Error::invalid("Avro schemas that refer to others are not supported"));
            }
            (Format::Protobuf, "PROTOBUF") => {}
            (_, other) => {
                return Err(Error::invalid(format!("it is {other}, which `format` does not say")));
            }
        }
        let main = format!("schema-{id}.proto");
        let mut files = BTreeMap::from([(main.clone(), schema)]);
        while let Some(Reference { name, subject, version }) = references.pop() {
            if !files.contains_key(&name) && files.len() < MAX_IMPORTS {
                let found =
                    self.get(&["subjects", &subject, "versions", &version.to_string()]).await?;
                references.extend(found.references);
                files.insert(name, found.schema);
            }
        }
        protobuf::compile(&main, files)
    }
}
