//! What the SQL fronts ask of the worker.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use futures::future::BoxFuture;
use noetl_catalog::{Edit, describe};
use noetl_core::{Epoch, Error, Result};
use noetl_meta_client::Client;
use noetl_net::Security;
use noetl_pb::{ConnectorObject, ObjectKind, ObjectState, Pipeline, Placement};
use noetl_pipeline::ddl::{self, ViewDefinition, WrittenTable};
use noetl_serve::{
    CatalogEdit, Committed, Engine, NewTable, NewView, Owner, SetAsideRows, WrittenRows,
};

use crate::{catalog, driver::connector, nodes, service::Service, set_aside};

#[async_trait]
impl Engine for Service {
    fn committed(&self) -> Arc<Committed> {
        self.0.committed()
    }

    async fn reach(&self, revision: u64) -> Result<Arc<Committed>> {
        self.0.reach(revision).await
    }

    async fn latest(&self) -> Result<Arc<Committed>> {
        self.0.latest().await
    }

    async fn places(&self, pipeline: &Pipeline) -> Result<BTreeMap<String, String>> {
        let connectors = &self.0.host.connectors;
        if let Some(object) = &pipeline.connector {
            return Ok(noetl_playbook::of_connector(&pipeline.name, object, connectors)?.places());
        }
        let Some(last) = catalog::last_request(&self.0, pipeline.id).await? else {
            return Ok(BTreeMap::new());
        };
        Ok(crate::check::load(&last.playbook, &last.file_name, &last.set, connectors)?.0.places())
    }

    fn client(&self) -> &Client {
        &self.0.client
    }

    fn security(&self) -> &Security {
        self.0.client.security()
    }

    async fn set_aside(&self, view: &Committed, most_rows: usize) -> Result<Vec<SetAsideRows>> {
        set_aside::list(&self.0, view, most_rows).await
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

    fn worker_id(&self) -> u64 {
        *self.0.id.borrow()
    }

    async fn write(
        &self,
        pipeline: u64,
        generation: u64,
        tables: Vec<WrittenRows>,
    ) -> Result<BoxFuture<'static, Result<Epoch>>> {
        nodes::write(&self.0, pipeline, generation, tables).await
    }

    async fn edit(&self, change: &CatalogEdit<'_>) -> Result<u64> {
        catalog::edit(&self.0, change).await
    }

    async fn create_table(&self, table: NewTable, owner: &str) -> Result<u64> {
        let table = written(table);
        let create =
            |edit: &mut Edit<'_>| edit.create(ddl::plan_table(edit.block(), table.clone()), owner);
        catalog::edit(&self.0, create).await
    }

    async fn create_view(&self, view: NewView<'_>, owner: &str) -> Result<u64> {
        catalog::edit(&self.0, |edit| {
            let step = ddl::plan_view(edit, definition(view))?;
            edit.create(step, owner)
        })
        .await
    }

    async fn create_index(
        &self,
        name: &str,
        table: u64,
        columns: &[u32],
        uniqueness: noetl_pb::Uniqueness,
        owner: &str,
    ) -> Result<u64> {
        catalog::edit(&self.0, |edit| {
            edit.create(ddl::plan_index(edit, name, table, columns, uniqueness)?, owner)
        })
        .await
    }

    async fn alter_table(
        &self,
        table: NewTable,
        change: noetl_serve::TableChange,
    ) -> Result<Vec<String>> {
        catalog::alter_table(&self.0, written(table), &change).await
    }

    async fn replace_view(&self, view: NewView<'_>) -> Result<Vec<String>> {
        catalog::replace_view(&self.0, definition(view)).await
    }

    async fn plan_connector(&self, object: ConnectorObject) -> Result<(Pipeline, Vec<String>)> {
        connector::plan(&self.0, object).await
    }

    async fn create_connector(&self, plan: Pipeline, owner: &str) -> Result<u64> {
        catalog::edit(&self.0, |edit| edit.create_connector(plan.clone(), owner)).await
    }

    async fn until_filled(&self, id: u64) -> Result<()> {
        let outcome = |view: &Committed| {
            let Some(object) = view.catalog.get(id) else {
                return Some(Err(Error::failed("it was dropped before it was filled")));
            };
            if object.state() == ObjectState::Live {
                return Some(Ok(()));
            }
            let unfilled = |cause: &str| match object.kind() {
                ObjectKind::Index => {
                    Error::failed(format!("the index could not be filled: {cause}"))
                }
                ObjectKind::MaterializedView => {
                    Error::failed(format!("the view could not be filled: {cause}"))
                }
                _ => Error::failed(format!("the {} could not start: {cause}", describe(object))),
            };
            if !object.last_error.is_empty() {
                return Some(Err(unfilled(&object.last_error)));
            }
            if let Some(failure) = &object.failure {
                return Some(Err(unfilled(&failure.message).with_sqlstate(&failure.sqlstate)));
            }
            // A playbook that it reads may have stopped for good.
            let mut inputs = object.depends_on.iter().filter_map(|input| view.catalog.get(*input));
            let stop =
                inputs.find_map(|input| view.progress.get(&input.pipeline)?.failure.as_ref());
            stop.map(|failure| Err(unfilled(&failure.message)))
        };
        tokio::select! {
            view = self.0.until(|view| outcome(view).is_some()) => outcome(&view).unwrap_or(Ok(())),
            error = connector::first_failure(&self.0, id) => Err(error),
        }
    }

    fn explain_view(&self, view: NewView<'_>) -> Result<String> {
        let committed = self.0.committed();
        let edit = Edit::new(&committed.catalog, &committed.pipelines, 0);
        let step = ddl::plan_view(&edit, definition(view))?;
        let around = committed.pipelines.iter().find(|own| own.name == noetl_catalog::PUBLIC);
        Ok(noetl_plan::explain(&[step], around.map_or(&[], |own| &own.steps), &BTreeMap::new()))
    }
}

/// The pipeline's placement, once it runs the definition that the catalog has.
fn ready_placement(view: &Committed, pipeline: u64) -> Option<&Placement> {
    let defined = view.pipelines.iter().find(|defined| defined.id == pipeline)?;
    let progress =
        view.progress.get(&pipeline).filter(|now| now.pipeline_revision >= defined.revision)?;
    progress.placement.as_ref().filter(|placement| !placement.slots.is_empty())
}

fn written(table: NewTable) -> WrittenTable {
    let NewTable { name, columns, key, not_null, defaults, append_only, rules } = table;
    WrittenTable { name, columns, key, not_null, defaults, append_only, rules: Some(rules) }
}

fn definition(view: NewView<'_>) -> ViewDefinition<'_> {
    let NewView { name, query, bindings, locale } = view;
    ViewDefinition { name, query, bindings, locale }
}
