//! The connectors that a program has, by role and kind.

use std::{fmt, ops::Deref, sync::Arc};

use async_trait::async_trait;
use futures::future::BoxFuture;
use noetl_core::{Credential, Error, Result, Settings};
use noetl_options::{Key, Options, Report, Shape};
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Environment, Sink, SinkConnector, SinkSetup, SourceConnector};

/// The options of a plain step, which runs once, outside the pipeline.
#[async_trait]
pub trait PlainConnector: Send + Sync {
    /// Reports what is wrong across keys. Each key has been checked by itself.
    fn check(&self, _report: &mut Report<'_>) {}

    /// Returns the step's result. The engine does not retry it.
    async fn run(&self, environment: &Environment) -> Result<Value>;
}

/// For `noetl doctor`: signs in with the named credential, and describes the server. It gives
/// `None`, and tries nothing, for a credential that is not plainly for its connector.
pub type CredentialProbe =
    for<'a> fn(&'a str, &'a Credential, &'a Settings) -> BoxFuture<'a, Result<Option<String>>>;

/// For `noetl init`: as a [`CredentialProbe`], but lists the database's tables.
pub type TableLister =
    for<'a> fn(&'a str, &'a Credential, &'a Settings) -> BoxFuture<'a, Result<Option<Listing>>>;

pub struct Listing {
    /// Of the connector that can capture them.
    pub kind: &'static str,
    /// As [`SourceConnector::server`].
    pub server: String,
    pub tables: Vec<ListedTable>,
}

pub struct ListedTable {
    pub schema: String,
    pub name: String,
    /// As the connector's `table` option takes it.
    pub written: String,
    /// Its schema is the credential's own, so that its copy needs none either.
    pub is_in_default_schema: bool,
}

/// Opens the sink that keeps a table with `storage: db`, given the names of its playbook and step.
pub type DbStorage = fn(&Settings, &str, &str, SinkSetup) -> Result<Box<dyn Sink>>;

#[derive(Default)]
pub struct Registry {
    pub sources: Kinds<dyn SourceConnector>,
    pub sinks: Kinds<dyn SinkConnector>,
    pub plain_steps: Kinds<dyn PlainConnector>,
    pub credential_probes: Vec<CredentialProbe>,
    pub table_listers: Vec<TableLister>,
    pub db_storage: Option<DbStorage>,
}

/// The connectors of one role.
pub struct Kinds<C: ?Sized>(Vec<Kind<C>>);

struct Kind<C: ?Sized> {
    name: &'static str,
    keys: Vec<Key>,
    build: Build<C>,
}

/// From checked options to their stored form, and the connector.
type Build<C> = Box<dyn Fn(Value) -> serde_json::Result<(Value, Arc<C>)> + Send + Sync>;

impl<C: ?Sized> Default for Kinds<C> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<C: ?Sized + 'static> Kinds<C> {
    /// Adds a kind whose options are `O`. It panics if the name is taken.
    pub fn add<O>(&mut self, name: &'static str, connector: fn(O) -> Arc<C>)
    where
        O: Options + Serialize + DeserializeOwned + 'static,
    {
        assert!(self.0.iter().all(|kind| kind.name != name), "two connectors are named `{name}`");
        let build = move |checked| {
            let options: O = serde_json::from_value(checked)?;
            Ok((serde_json::to_value(&options)?, connector(options)))
        };
        self.0.push(Kind { name, keys: O::keys(), build: Box::new(build) });
    }

    /// Each kind with its keys.
    pub fn keys(&self) -> Vec<(&'static str, Vec<Key>)> {
        self.0.iter().map(|kind| (kind.name, kind.keys.clone())).collect()
    }

    /// The shape of a step's `tool`.
    pub fn shape(&self) -> Shape {
        Shape::Tagged(self.keys())
    }

    /// The connector for options that were checked against [`Kinds::shape`], or were stored.
    pub fn tool(&self, spec: &ToolSpec) -> Result<Tool<C>> {
        let name = &spec.kind;
        let kind = self.0.iter().find(|kind| kind.name == name);
        let kind =
            kind.ok_or_else(|| Error::corrupt(format!("this version has no `{name}` tool")))?;
        let unreadable = |error| Error::corrupt(error).context(format!("the options of `{name}`"));
        let (stored, connector) = (kind.build)(spec.options.clone().into()).map_err(unreadable)?;
        let options = serde_json::from_value(stored).map_err(unreadable)?;
        Ok(Tool {
            spec: ToolSpec { kind: name.clone(), options },
            retune_keys: kind.keys.iter().filter(|key| key.retune).map(|key| key.name).collect(),
            connector,
        })
    }
}

/// A step's `tool`, as plans store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolSpec {
    pub kind: String,
    #[serde(flatten)]
    pub options: Map<String, Value>,
}

/// A step's `tool` with its connector, whose methods it has. It is serialized as its [`ToolSpec`].
pub struct Tool<C: ?Sized> {
    spec: ToolSpec,
    retune_keys: Vec<&'static str>,
    connector: Arc<C>,
}

impl<C: ?Sized> Tool<C> {
    /// With every default filled in.
    pub fn spec(&self) -> &ToolSpec {
        &self.spec
    }

    /// The options whose change keeps the step's state.
    pub fn retune_keys(&self) -> &[&'static str] {
        &self.retune_keys
    }
}

impl<C: ?Sized> Deref for Tool<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.connector
    }
}

impl<C: ?Sized> Clone for Tool<C> {
    fn clone(&self) -> Self {
        Self {
            spec: self.spec.clone(),
            retune_keys: self.retune_keys.clone(),
            connector: self.connector.clone(),
        }
    }
}

impl<C: ?Sized> PartialEq for Tool<C> {
    fn eq(&self, other: &Self) -> bool {
        self.spec == other.spec
    }
}

impl<C: ?Sized> fmt::Debug for Tool<C> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(formatter)
    }
}

impl<C: ?Sized> Serialize for Tool<C> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.spec.serialize(serializer)
    }
}
