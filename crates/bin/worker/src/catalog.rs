//! Changes to the catalog: read it, edit it, and apply the edit unless someone else was first.

use noetl_core::{Error, ErrorKind, Result};
use noetl_ingest::SourceConfig;
use noetl_pipeline::ddl::Edit;
use noetl_proto::{AllocateIdsRequest, ApplyRequest, ListExecutionsRequest, Node, Pipeline};

use crate::shared::Shared;

const ATTEMPTS: usize = 20;

pub(crate) async fn allocate_block(shared: &Shared) -> Result<u64> {
    Ok(shared.client.allocate_ids(AllocateIdsRequest { count: 1 }).await?.first)
}

/// Returns once this worker's view shows the change. `change` is also given the edit's block.
pub(crate) async fn edit<T>(
    shared: &Shared,
    change: impl Fn(&mut Edit, u64) -> Result<T>,
) -> Result<T> {
    let _turn = shared.catalog_turn.lock().await;
    let block = allocate_block(shared).await?;
    for _ in 0..ATTEMPTS {
        let mut edit = Edit::new(&shared.latest().await?.pipelines, block);
        let outcome = change(&mut edit, block)?;
        let (put, dropped) = edit.finish();
        let drop = dropped.iter().map(|pipeline| pipeline.id).collect();
        match shared.client.apply(ApplyRequest { put, drop, driver: None }).await {
            Err(error) if error.kind() == ErrorKind::Conflict => continue,
            applied => shared.reach(applied?.revision).await?,
        };
        for pipeline in &dropped {
            clean_up_after(shared, pipeline).await?;
        }
        return Ok(outcome);
    }
    Err(Error::conflict("the catalog kept changing; try again").with_sqlstate("40001"))
}

async fn clean_up_after(shared: &Shared, dropped: &Pipeline) -> Result<()> {
    release_sources(shared, &dropped.nodes().collect::<Vec<_>>())
        .await
        .map_err(|error| error.context("the pipeline was dropped, but"))?;
    let executions = shared.client.list(ListExecutionsRequest {}).await?.executions;
    let own = executions.iter().filter(|execution| execution.playbook == dropped.name);
    shared.results.end_workflow(&own.map(|execution| execution.id).collect::<Vec<_>>()).await?;
    Ok(())
}

/// Frees what servers keep for these nodes' sources: a replication slot would hold WAL for ever.
pub(crate) async fn release_sources(shared: &Shared, nodes: &[&Node]) -> Result<()> {
    for node in nodes {
        if let Some(config) = SourceConfig::of(node)?.filter(|config| config.step.tool.is_cdc()) {
            let release = async { config.source(&shared.host, node.id)?.release().await };
            let place = format!("the replication slot of `{}` could not be dropped", config.name);
            release.await.map_err(|error| error.context(place))?;
        }
    }
    Ok(())
}
