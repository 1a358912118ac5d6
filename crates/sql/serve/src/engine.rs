//! What serving needs from the worker that hosts it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::future::BoxFuture;
use noetl_catalog::{Catalog, Edit};
use noetl_core::{Epoch, Result};
use noetl_meta_client::Client;
use noetl_net::Security;
use noetl_pb::{
    Binding, Column, ConnectorObject, Pipeline, Progress, SetAsideRow, TableRules, Uniqueness,
    WorkerInfo,
};
use noetl_state::Snapshot;
use noetl_types::Locale;

/// One version of everything that is committed. A query reads exactly one.
#[derive(Clone)]
pub struct Committed {
    pub revision: u64,
    /// Pipelines that this worker has no part in may be shown as they were at this revision.
    pub complete_revision: u64,
    /// Whether meta leaves their commits out until it is asked. SQL asks before it reads.
    pub partial: bool,
    /// This and `pipelines` are the same `Arc`s until the catalog changes.
    pub catalog: Arc<Catalog>,
    pub pipelines: Arc<Vec<Pipeline>>,
    pub progress: BTreeMap<u64, Progress>,
    /// By pipeline. One that has committed nothing may be absent.
    pub snapshots: HashMap<u64, Snapshot>,
    pub workers: Vec<WorkerInfo>,
    pub vnode_count: u16,
}

impl Committed {
    /// Whether a pipeline's captured tables show no one state of their database. That is so from the
    /// switch to a new copy of some of them until the others have caught up with it.
    pub fn is_catching_up(&self, pipeline: u64) -> bool {
        let ahead = self.progress.get(&pipeline).map_or(&[][..], |progress| &progress.ahead_nodes);
        if ahead.is_empty() {
            return false;
        }
        let steps =
            self.pipelines.iter().filter(|own| own.id == pipeline).flat_map(|own| &own.steps);
        let captured = steps
            .flat_map(|step| &step.nodes)
            .filter_map(|node| Some((node.as_captured()?.source_node, ahead.contains(&node.id))));
        let readers: BTreeSet<_> = captured.collect();
        readers.iter().any(|(reader, is_ahead)| readers.contains(&(*reader, !is_ahead)))
    }
}

/// A change to the catalog, which may be tried several times. It returns any id that it gave out.
pub type CatalogEdit<'a> = dyn Fn(&mut Edit<'_>) -> Result<u64> + Send + Sync + 'a;

/// What is written to one table: the layout's columns, then `_op`. The rows may be on disk, and are
/// then read as they are taken.
pub struct WrittenRows {
    pub writes_node: u64,
    pub batches: Box<dyn Iterator<Item = Result<RecordBatch>> + Send>,
    pub count: usize,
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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NewTable {
    pub name: String,
    pub columns: Vec<Column>,
    /// Empty for a table with no primary key.
    pub key: Vec<u32>,
    pub not_null: Vec<u32>,
    /// SQL expressions, by column index.
    pub defaults: BTreeMap<u32, String>,
    pub append_only: bool,
    pub rules: TableRules,
}

/// How a table's rows get the columns that `ALTER TABLE` has left it with.
pub struct TableChange {
    /// The node that stored it when the statement began.
    pub node: u64,
    /// For each column: the place that it had, or else the text that it has in every row.
    pub fillings: Vec<(Option<u32>, Option<String>)>,
    pub locale: Locale,
}

/// A materialized view to be made in `public`.
#[derive(Clone, Copy)]
pub struct NewView<'a> {
    pub name: &'a str,
    pub query: &'a str,
    pub bindings: &'a [Binding],
    pub locale: Locale,
}

/// The rows that one step has set aside.
#[derive(Default)]
pub struct SetAsideRows {
    pub pipeline: String,
    pub step: String,
    /// Of all of them, listed or not.
    pub count: u64,
    pub rows: Vec<SetAsideRow>,
}

/// The worker, as SQL sees it. Each change to the catalog returns once `committed` shows it.
#[async_trait]
pub trait Engine: Send + Sync {
    fn committed(&self) -> Arc<Committed>;

    /// Waits until this worker has seen a revision of meta's state.
    async fn reach(&self, revision: u64) -> Result<Arc<Committed>>;

    /// Waits until this worker shows everything that was committed before the call.
    async fn latest(&self) -> Result<Arc<Committed>>;

    /// Where each source reads and each sink writes, by step.
    async fn places(&self, pipeline: &Pipeline) -> Result<BTreeMap<String, String>>;

    fn client(&self) -> &Client;

    fn security(&self) -> &Security;

    /// Every step that has rows set aside, with at most `most_rows` of them.
    async fn set_aside(&self, view: &Committed, most_rows: usize) -> Result<Vec<SetAsideRows>>;

    /// Waits until the pipeline is deployed.
    async fn owner(&self, pipeline: u64) -> Result<Owner>;

    /// Resolves once the cluster has no worker at this address.
    async fn until_gone(&self, address: &str);

    /// It changes if the worker has to join the cluster again.
    fn worker_id(&self) -> u64;

    /// Hands rows to the Writes nodes of some tables, in the order of those nodes. They all land in
    /// one epoch, after those of earlier calls. `Conflict` means that the generation is over and
    /// nothing was applied.
    ///
    /// The future ends with the epoch once `committed` shows it, or with an error that says whether
    /// the outcome is unknown. Its `Conflict` too means that nothing was applied. Uncommitted writes die with their generation.
    async fn write(
        &self,
        pipeline: u64,
        generation: u64,
        tables: Vec<WrittenRows>,
    ) -> Result<BoxFuture<'static, Result<Epoch>>>;

    async fn edit(&self, change: &CatalogEdit<'_>) -> Result<u64>;

    /// Returns its id.
    async fn create_table(&self, table: NewTable, owner: &str) -> Result<u64>;

    /// Returns the view's id as soon as it is in the catalog, where it is `creating`.
    async fn create_view(&self, view: NewView<'_>, owner: &str) -> Result<u64>;

    /// Like `create_view`. The table is given by its id, and the columns by their place in it.
    async fn create_index(
        &self,
        name: &str,
        table: u64,
        columns: &[u32],
        uniqueness: Uniqueness,
        owner: &str,
    ) -> Result<u64>;

    /// Fills a table's new version beside the live one, and switches to it. Returns notices.
    async fn alter_table(&self, table: NewTable, change: TableChange) -> Result<Vec<String>>;

    /// Fills a view's new version beside the live one, and switches to it. Returns notices.
    async fn replace_view(&self, view: NewView<'_>) -> Result<Vec<String>>;

    /// Checks a new source or target by connecting to it, and plans the object's pipeline. It
    /// changes nothing in the catalog. Notices for the user come with the plan.
    async fn plan_connector(&self, object: ConnectorObject) -> Result<(Pipeline, Vec<String>)>;

    /// Returns the object's id as soon as it is in the catalog, where it is `creating`.
    async fn create_connector(&self, plan: Pipeline, owner: &str) -> Result<u64>;

    /// Waits until an object is live. It is an error if it fails or is dropped first.
    async fn until_filled(&self, id: u64) -> Result<()>;

    /// The stream plan that this view would get.
    fn explain_view(&self, view: NewView<'_>) -> Result<String>;
}
