//! Changes to the catalog: read it, edit it, and store the edit unless someone else was first.

mod cleanup;
mod drop_playbook;
mod dropped_sinks;
mod dropped_sources;
mod leftovers;
pub(crate) mod preparation;
mod replace;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use noetl_catalog::{Edit, connector_pipeline, delta};
use noetl_core::{Error, ErrorKind, Result};
use noetl_pb::{
    CANDIDATE_SUFFIX, DriverLease, Execution, ExecutionRequest, ListExecutionsRequest, Node,
    Pipeline, ReserveBlockRequest, SubmitRequest,
};
use noetl_serve::Committed;
use noetl_state::PipelineState;
use noetl_stream::{MemoryBudget, OperatorContext, Signals};

pub(crate) use self::{
    drop_playbook::drop_playbook,
    leftovers::release_leftovers,
    replace::{alter_table, replace_view},
};
use crate::state::WorkerState;

const ATTEMPTS: u32 = 20;
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// A block of ids for the nodes of one change.
pub(crate) async fn reserve_block(role: &WorkerState) -> Result<u64> {
    Ok(role.client.reserve_block(ReserveBlockRequest {}).await?.block)
}

/// What the last execution that stored a pipeline's plan was submitted with.
pub(crate) async fn last_request(
    role: &WorkerState,
    pipeline: u64,
) -> Result<Option<SubmitRequest>> {
    let newest_first = role.client.list(ListExecutionsRequest {}).await?.executions;
    let Some(last) = newest_first.iter().find(|execution| execution.pipeline == pipeline) else {
        return Ok(None);
    };
    Ok(role.client.get(ExecutionRequest { id: last.id }).await?.request)
}

/// Makes a change for a statement or a subscriber, and returns once this worker's view shows it.
pub(crate) async fn edit<T>(
    role: &WorkerState,
    change: impl Fn(&mut Edit<'_>) -> Result<T>,
) -> Result<T> {
    let (outcome, dropped) = store(role, reserve_block(role).await?, None, change).await?;
    let mut problems = Vec::new();
    for (id, name) in dropped {
        let left = drop_playbook::clean_up(role, &name, false).await?.left_behind;
        role.results.end_workflow(&[Execution::id_for_connector(id)]).await?;
        if left.is_empty() {
            continue;
        }
        let retry = match name.starts_with(&connector_pipeline("")) {
            true => "the workers keep trying".to_owned(),
            false => format!("`noetl drop {name}` tries again"),
        };
        problems.push(format!("{}; {retry}", left.join("; ")));
    }
    if problems.is_empty() {
        return Ok(outcome);
    }
    Err(Error::failed(format!("the pipeline was dropped, but {}", problems.join("; "))))
}

/// Stores an execution's plan, whose nodes are from `block`. With `from_nothing`, the playbook's
/// last pipeline is dropped in the same change. Returns a notice if something was left behind.
pub(crate) async fn put_playbook(
    role: &WorkerState,
    lease: DriverLease,
    block: u64,
    pipeline: &Pipeline,
    from_nothing: bool,
) -> Result<Option<String>> {
    let change = |edit: &mut Edit<'_>| {
        if let Some(schema) = edit.catalog().schema(&pipeline.name).filter(|_| from_nothing) {
            edit.drop(&[schema.id], false).map_err(|error| Error::failed(error.message()))?;
        }
        edit.put_playbook(pipeline.clone())
    };
    store(role, block, Some(lease), change).await?;
    let left = cleanup::release(role, &pipeline.name, false).await?.left_behind;
    Ok((!left.is_empty()).then(|| left.join("; ")))
}

/// Returns what `change` did, and the ids and names of the pipelines that it dropped.
async fn store<T>(
    role: &WorkerState,
    block: u64,
    driver: Option<DriverLease>,
    change: impl Fn(&mut Edit<'_>) -> Result<T>,
) -> Result<(T, Vec<(u64, String)>)> {
    let _turn = role.catalog_turn.lock().await;
    for attempt in 0..ATTEMPTS {
        let view = role.latest().await?;
        let mut edit = Edit::new(&view.catalog, &view.pipelines, block);
        let outcome = change(&mut edit)?;
        let mut change = edit.finish();
        let plans = change.plans.get_or_insert_default();
        plans.driver = driver;
        plans.put.iter().try_for_each(|pipeline| check_operators(&view, pipeline))?;
        cleanup::remember(role, &view.pipelines, plans).await?;
        let dropped = view.pipelines.iter().filter(|pipeline| plans.drop.contains(&pipeline.id));
        let dropped = dropped.map(|pipeline| (pipeline.id, pipeline.name.clone())).collect();
        delta::compress(&mut change, &view.pipelines);
        match role.client.change_catalog(change).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                tokio::time::sleep(RETRY_PAUSE * attempt).await;
            }
            stored => return role.reach(stored?.revision).await.map(|_| (outcome, dropped)),
        }
    }
    Err(Error::conflict("the catalog kept changing; try again").with_sqlstate("40001"))
}

/// Builds each new relational operator once. Some mistakes in a query show only then, and a plan
/// that cannot be deployed must not replace one that can.
fn check_operators(view: &Committed, pipeline: &Pipeline) -> Result<()> {
    let stored = view.pipelines.iter().filter(|stored| stored.id == pipeline.id);
    let old: HashSet<u64> = stored.flat_map(Pipeline::nodes).map(|node| node.id).collect();
    let nodes: HashMap<u64, &Node> = pipeline.nodes().map(|node| (node.id, node)).collect();
    let state = PipelineState::in_memory();
    for node in pipeline.nodes().filter(|node| !old.contains(&node.id)) {
        let inputs = node.inputs.iter().filter_map(|input| nodes.get(&input.node));
        let context = OperatorContext {
            node: Arc::new(node.clone()),
            inputs: inputs.map(|input| input.columns.clone()).collect(),
            vnodes: Arc::new([0]),
            vnode_count: view.vnode_count,
            state: state.clone(),
            signals: Signals::default(),
            memory: MemoryBudget::default(),
        };
        noetl_operators::build(&context).map_err(|error| match pipeline.is_playbook {
            true => {
                error.context(format!("step `{}`", node.step.trim_end_matches(CANDIDATE_SUFFIX)))
            }
            false => error,
        })?;
    }
    Ok(())
}
