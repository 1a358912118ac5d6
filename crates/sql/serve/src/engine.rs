//! What serving needs from the worker that hosts it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::future::BoxFuture;
use noetl_client::Client;
use noetl_core::{Epoch, Result};
use noetl_net::Security;
use noetl_proto::{Column, Pipeline, Progress, WorkerInfo};
use noetl_state::Snapshot;

/// One version of everything that is committed. A query reads exactly one.
pub struct Committed {
    pub revision: u64,
    /// The same `Arc` until the catalog changes.
    pub pipelines: Arc<Vec<Pipeline>>,
    pub progress: BTreeMap<u64, Progress>,
    /// By pipeline. One that has committed nothing may be absent.
    pub snapshots: HashMap<u64, Snapshot>,
    pub workers: Vec<WorkerInfo>,
    pub vnode_count: u16,
}

/// The worker that takes a pipeline's SQL writes.
pub enum Owner {
    Here {
        generation: u64,
    },
    /// Another worker's gRPC address.
    At(String),
}

/// A table to be written by SQL.
#[derive(Debug, PartialEq)]
pub struct NewTable {
    pub name: String,
    pub columns: Vec<Column>,
    /// Empty for a table with no primary key.
    pub key: Vec<u32>,
    pub not_null: Vec<u32>,
    /// SQL expressions, by column index.
    pub defaults: BTreeMap<u32, String>,
    pub append_only: bool,
}

/// The worker, as SQL sees it. Each change to the catalog returns once `committed` shows it.
#[async_trait]
pub trait Engine: Send + Sync {
    fn committed(&self) -> Arc<Committed>;

    /// Waits until this worker has seen a revision of meta's state.
    async fn reach(&self, revision: u64) -> Result<Arc<Committed>>;

    fn client(&self) -> &Client;

    fn security(&self) -> &Security;

    /// Waits until the pipeline is deployed.
    async fn owner(&self, pipeline: u64) -> Result<Owner>;

    /// Resolves once the cluster has no worker at this address.
    async fn until_gone(&self, address: &str);

    /// Hands one statement's rows (the layout's columns, then `_op`) to a Writes node. They land in
    /// one epoch, after those of earlier calls. `Conflict` means that the generation is over and
    /// nothing was applied.
    ///
    /// The future ends with the epoch once `committed` shows it, or with an error that says whether
    /// the outcome is unknown. Uncommitted writes die with their generation.
    async fn write(
        &self,
        pipeline: u64,
        generation: u64,
        writes_node: u64,
        rows: Vec<RecordBatch>,
    ) -> Result<BoxFuture<'static, Result<Epoch>>>;

    async fn create_table(&self, table: NewTable) -> Result<()>;

    /// Returns when the view is backfilled.
    async fn create_view(&self, name: &str, query: &str) -> Result<()>;

    async fn drop_relation(&self, schema: &str, name: &str, cascade: bool) -> Result<()>;

    /// Drops a playbook's pipeline, with its state.
    async fn drop_pipeline(&self, name: &str, cascade: bool) -> Result<()>;

    /// The stream plan that a view of this query would get.
    async fn explain_view(&self, query: &str) -> Result<String>;
}
