//! What the SQL fronts ask of the worker.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::future::BoxFuture;
use noetl_client::Client;
use noetl_core::{Epoch, Error, Result};
use noetl_net::Security;
use noetl_pipeline::ddl::{Edit, PUBLIC, WrittenTable};
use noetl_proto::{FlushRequest, Placement, Progress};
use noetl_serve::{Committed, Engine, NewTable, Owner};

use crate::{catalog, nodes, service::Service};

#[async_trait]
impl Engine for Service {
    fn committed(&self) -> Arc<Committed> {
        self.0.committed()
    }

    async fn reach(&self, revision: u64) -> Result<Arc<Committed>> {
        self.0.reach(revision).await
    }

    fn client(&self) -> &Client {
        &self.0.client
    }

    fn security(&self) -> &Security {
        self.0.client.security()
    }

    async fn owner(&self, pipeline: u64) -> Result<Owner> {
        loop {
            let is_decided = |view: &Committed| {
                view.progress.get(&pipeline).is_none_or(|now| {
                    now.failure.is_some() || ready_placement(view, pipeline).is_some()
                })
            };
            let view = self
                .0
                .wait_for(is_decided)
                .await
                .map_err(|error| error.context("the pipeline is not running"))?;
            let Some(placement) = ready_placement(&view, pipeline) else {
                return Err(
                    match view.progress.get(&pipeline).and_then(|now| now.failure.as_ref()) {
                        Some(failure) => {
                            Error::failed(format!("the pipeline has stopped: {}", failure.message))
                        }
                        None => Error::not_found("the pipeline has been dropped"),
                    },
                );
            };
            let (owner, generation) = (&placement.slots[0], placement.generation);
            if owner.worker != *self.0.id.borrow() {
                return Ok(Owner::At(owner.address.clone()));
            }
            let is_replaced = |view: &Committed| {
                ready_placement(view, pipeline).is_none_or(|now| now.generation != generation)
            };
            tokio::select! {
                Ok(_) = self.0.deployments.started(pipeline, generation) => return Ok(Owner::Here { generation }),
                replaced = self.0.wait_for(is_replaced) => replaced?,
            };
        }
    }

    async fn until_gone(&self, address: &str) {
        self.0.until(|view| view.workers.iter().all(|worker| worker.address != address)).await;
    }

    async fn write(
        &self,
        pipeline: u64,
        generation: u64,
        writes_node: u64,
        rows: Vec<RecordBatch>,
    ) -> Result<BoxFuture<'static, Result<Epoch>>> {
        nodes::write(&self.0, pipeline, generation, writes_node, rows).await
    }

    async fn create_table(&self, table: NewTable) -> Result<()> {
        let NewTable { name, columns, key, not_null, defaults, append_only } = table;
        let table = WrittenTable { name, columns, key, not_null, defaults, append_only };
        catalog::edit(&self.0, |edit, _| edit.create_table(table.clone())).await
    }

    async fn create_view(&self, name: &str, query: &str) -> Result<()> {
        let view = catalog::edit(&self.0, |edit, _| edit.create_view(name, query)).await?;
        let committed = self.0.committed();
        let pipelines = committed.pipelines.iter().filter(|pipeline| {
            pipeline.name == PUBLIC
                || view.upstream.iter().any(|name| name.starts_with(&format!("{}.", pipeline.name)))
        });
        // The view's own nodes, and those of its taps, which took their ids from the same block.
        let block = noetl_pipeline::block_of(view.nodes[0].id);
        let is_filling = |progress: &Progress| {
            progress.busy_nodes.iter().any(|node| noetl_pipeline::block_of(*node) == block)
        };
        let waits: Vec<(u64, u64)> =
            pipelines.map(|pipeline| (pipeline.id, pipeline.revision)).collect();
        drop(committed);
        let is_filled = |view: &Committed| {
            waits.iter().all(|(pipeline, revision)| {
                let progress = view.progress.get(pipeline);
                progress.is_none_or(|now| {
                    now.failure.is_some()
                        || (now.pipeline_revision >= *revision && !is_filling(now))
                })
            })
        };
        let filled = self.0.until(is_filled).await;
        if let Some(failure) =
            waits.iter().find_map(|(pipeline, _)| filled.progress.get(pipeline)?.failure.clone())
        {
            self.drop_relation(PUBLIC, name, true).await?;
            return Err(Error::failed(format!(
                "the view could not be filled: {}",
                failure.message
            )));
        }
        if waits.len() > 1 {
            self.0.reach(self.0.client.flush(FlushRequest {}).await?.revision).await?;
        }
        Ok(())
    }

    async fn drop_relation(&self, schema: &str, name: &str, cascade: bool) -> Result<()> {
        catalog::edit(&self.0, |edit, _| edit.drop_relation(schema, name, cascade)).await
    }

    async fn drop_pipeline(&self, name: &str, cascade: bool) -> Result<()> {
        catalog::edit(&self.0, |edit, _| edit.drop_pipeline(name, cascade)).await
    }

    async fn explain_view(&self, query: &str) -> Result<String> {
        let view = Edit::new(&self.0.committed().pipelines, 0).create_view("", query)?;
        Ok(noetl_plan::explain(&view.nodes))
    }
}

/// The pipeline's placement, once it runs the definition that the catalog has.
fn ready_placement(view: &Committed, pipeline: u64) -> Option<&Placement> {
    let defined = view.pipelines.iter().find(|defined| defined.id == pipeline)?;
    let progress =
        view.progress.get(&pipeline).filter(|now| now.pipeline_revision >= defined.revision)?;
    progress.placement.as_ref().filter(|placement| !placement.slots.is_empty())
}
