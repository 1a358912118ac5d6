//! Change capture by logical replication.
//!
//! The table is first read in the snapshot that creating the slot gives, and the stream starts at
//! that same point, so no change is missed or taken twice. A snapshot that is cut short starts again
//! with a new slot and a truncate. The slot is told only of positions that are checkpointed.

mod audit;
mod pgoutput;
mod slot;
mod snapshot;
mod stream;
mod table;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{Backlog, Discovered, Environment, Pieces, Source, Split, Variables};
use noetl_core::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

use self::{audit::Baseline, slot::Slot, table::Table};
use crate::{
    names::TableName,
    wire::{Field, Target},
};

const RESUME_VERSION: u32 = 1;
/// A capture counts as held back after this many barrier intervals with no progress, or this long.
const STALL_BARRIERS: u32 = 3;
const LEAST_STALL: Duration = Duration::from_secs(10);

pub(crate) fn cannot_follow(change: impl std::fmt::Display) -> Error {
    Error::failed(format!(
        "{change}, which a capture cannot follow; run with --fresh to copy the table again"
    ))
}

/// How far a capture has got.
#[derive(Clone, Serialize, Deserialize)]
struct Resume {
    version: u32,
    /// Every transaction that ends at or before this is taken. Absent during the snapshot.
    lsn: Option<u64>,
    table_oid: u32,
    /// The table's columns at the snapshot, and those that its deletes must go on carrying.
    fields: Vec<Field>,
    key: Vec<String>,
    /// False if the table had no key, and `key` is all of its columns.
    #[serde(default)]
    has_key: bool,
    #[serde(default)]
    baseline: Option<Baseline>,
}

impl Resume {
    fn decode(bytes: &[u8]) -> Result<Self> {
        let resume = serde_json::from_slice::<Self>(bytes).ok();
        resume.filter(|resume| resume.version == RESUME_VERSION).ok_or_else(|| {
            Error::corrupt("a capture's checkpoint is damaged, or of an unknown version")
        })
    }

    fn encode(&self) -> Result<Bytes> {
        serde_json::to_vec(self).map(Bytes::from).map_err(Error::internal)
    }
}

pub(crate) struct Capture {
    auth: String,
    table: String,
    environment: Environment,
    durable_lsn: watch::Sender<u64>,
}

impl Capture {
    pub(crate) fn new(auth: &str, table: &str, environment: &Environment) -> Self {
        Self {
            auth: auth.to_owned(),
            table: table.to_owned(),
            environment: environment.clone(),
            durable_lsn: watch::Sender::new(0),
        }
    }

    fn target(&self) -> Result<Target> {
        Target::of(&self.auth, &self.environment)
    }

    fn table_name(&self) -> Result<TableName> {
        TableName::parse(&self.environment.workload_scope().text(&self.table)?)
    }
}

#[async_trait]
impl Source for Capture {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        let mut connection = self.target()?.connect().await?;
        let table = Table::describe(&mut connection, &self.table_name()?).await?;
        let reply = connection.run(&format!("{} LIMIT 0", table.select())).await?;
        let columns: Vec<_> = reply.fields.iter().map(Field::column).collect();
        Ok(Discovered { key: table.key, whole_rows: table.whole_rows, ..columns.into() })
    }

    async fn open(&self, _: &Variables, _: &Split, offset: Option<Bytes>) -> Result<Pieces> {
        let resume = offset.as_deref().map(Resume::decode).transpose()?;
        let target = self.target()?;
        let connection = target.connect_for_replication().await?;
        let (sender, pieces) = mpsc::channel(1);
        let barrier_interval = self.environment.settings.barrier_interval();
        let follower = stream::Follower {
            target,
            table: self.table_name()?,
            slot: Slot::of(&self.environment),
            stall_limit: LEAST_STALL.max(STALL_BARRIERS * barrier_interval),
            durable_lsn: self.durable_lsn.subscribe(),
            slot_start_lsn: 0,
            sender,
        };
        // A task of its own answers the server while nobody takes pieces. It ends with the stream.
        tokio::spawn(follower.run(connection, resume));
        let next =
            async |mut pieces: mpsc::Receiver<_>| pieces.recv().await.map(|piece| (piece, pieces));
        Ok(futures::stream::unfold(pieces, next).boxed())
    }

    async fn acknowledge(&self, _: &Split, offset: Bytes) -> Result<()> {
        let lsn = Resume::decode(&offset)?.lsn.unwrap_or(0);
        self.durable_lsn.send_modify(|durable| *durable = lsn.max(*durable));
        Ok(())
    }

    async fn backlog(&self) -> Result<Option<Backlog>> {
        Slot::of(&self.environment).backlog(&mut self.target()?.connect().await?).await
    }

    async fn release(&self) -> Result<()> {
        let slot = Slot::of(&self.environment);
        let remove = async { slot.remove(&mut self.target()?.connect().await?).await };
        let (step, name) = (&slot.step, &slot.name);
        remove.await.context(format!(
            "step `{step}`: the replication slot and the publication {name} could not be dropped"
        ))
    }
}
