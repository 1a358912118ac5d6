//! Changes to the catalog: read it, edit it, and apply the edit unless someone else was first.

use noetl_core::{Error, ErrorKind, Result};
use noetl_ingest::SourceConfig;
use noetl_pipeline::ddl::Edit;
use noetl_proto::{AllocateIdsRequest, ApplyRequest, ListExecutionsRequest, Node, Pipeline};

use crate::state::WorkerState;

const ATTEMPTS: usize = 20;

pub(crate) async fn allocate_block(role: &WorkerState) -> Result<u64> {
    Ok(role.client.allocate_ids(AllocateIdsRequest { count: 1 }).await?.first)
}

/// Returns once this worker's view shows the change. `change` is also given the edit's block.
pub(crate) async fn edit<T>(
    role: &WorkerState,
    change: impl Fn(&mut Edit, u64) -> Result<T>,
) -> Result<T> {
    let _turn = role.catalog_turn.lock().await;
    let block = allocate_block(role).await?;
    for _ in 0..ATTEMPTS {
        let mut edit = Edit::new(&role.latest().await?.pipelines, block);
        let outcome = change(&mut edit, block)?;
        let (put, dropped) = edit.finish();
        let drop = dropped.iter().map(|pipeline| pipeline.id).collect();
        match role.client.apply(ApplyRequest { put, drop, driver: None }).await {
            Err(error) if error.kind() == ErrorKind::Conflict => continue,
            applied => role.reach(applied?.revision).await?,
        };
        for pipeline in &dropped {
            clean_up_after(role, pipeline).await?;
        }
        return Ok(outcome);
    }
    Err(Error::conflict("the catalog kept changing; try again").with_sqlstate("40001"))
}

async fn clean_up_after(role: &WorkerState, dropped: &Pipeline) -> Result<()> {
    release_sources(role, &dropped.nodes().collect::<Vec<_>>())
        .await
        .map_err(|error| error.context("the pipeline was dropped, but"))?;
    let executions = role.client.list(ListExecutionsRequest {}).await?.executions;
    let own = executions.iter().filter(|execution| execution.playbook == dropped.name);
    role.results.end_workflow(&own.map(|execution| execution.id).collect::<Vec<_>>()).await?;
    Ok(())
}

/// Frees what servers keep for these nodes' sources: a replication slot would hold WAL for ever.
pub(crate) async fn release_sources(role: &WorkerState, nodes: &[&Node]) -> Result<()> {
    for node in nodes {
        if let Some(config) = SourceConfig::of(node)? {
            config.source(&role.host, node.id)?.release().await?;
        }
    }
    Ok(())
}
