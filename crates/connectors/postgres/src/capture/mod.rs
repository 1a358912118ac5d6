//! Change capture by logical replication.
//!
//! The table is first read in the snapshot that creating the slot gives, and the stream starts at
//! that same point, so no change is missed or taken twice. A snapshot that is cut short starts again
//! with a new slot and a truncate. The slot is told only of positions that are checkpointed.

mod pgoutput;
mod slot;
mod stream;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{Backlog, Discovered, Environment, Pieces, Source, Split, Variables};
use noetl_core::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

use self::slot::{Slot, Table};
use crate::{
    names::TableName,
    wire::{Field, Target},
};

const RESUME_VERSION: u32 = 1;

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
        let table = Table::describe(&mut connection, self.table_name()?).await?;
        let reply = connection.run(&format!("{} LIMIT 0", table.select())).await?;
        let columns: Vec<_> = reply.fields.iter().map(Field::column).collect();
        Ok(Discovered { key: table.key, whole_rows: table.whole_rows, ..columns.into() })
    }

    async fn open(&self, _: &Variables, _: &Split, offset: Option<Bytes>) -> Result<Pieces> {
        let resume = offset.as_deref().map(Resume::decode).transpose()?;
        let target = self.target()?;
        let mut connection = target.connect_for_replication().await?;
        let table = Table::describe(&mut connection, self.table_name()?).await?;
        let (sender, pieces) = mpsc::channel(1);
        let follower = stream::Follower {
            connection,
            slot: Slot::of(&self.environment),
            // While it decodes a large transaction, a server answers only every 30 s.
            read_timeout: 2 * target.silence_limit(),
            durable_lsn: self.durable_lsn.subscribe(),
            sender,
        };
        // A task of its own answers the server while nobody takes pieces. It ends with the stream.
        tokio::spawn(follower.run(table, resume));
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
