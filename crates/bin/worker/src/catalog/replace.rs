//! `CREATE OR REPLACE MATERIALIZED VIEW` and `ALTER TABLE`: each is a preparation in `public`, which
//! lasts as long as its statement.

use std::sync::Arc;

use noetl_catalog::{Edit, PUBLIC, describe};
use noetl_core::{Error, Result};
use noetl_pb::{CatalogObject, ObjectKind, Preparation};
use noetl_pipeline::{
    ddl::{self, Filling, WrittenTable},
    prepare::{Planner, Version},
};
use noetl_serve::TableChange;

use super::{preparation::Pending, reserve_block};
use crate::{driver::reshape::check_sql_sinks, state::WorkerState};

/// Returns notices for the user.
pub(crate) async fn replace_view(
    role: &Arc<WorkerState>,
    new: ddl::ViewDefinition<'_>,
) -> Result<Vec<String>> {
    let plan = |edit: &Edit<'_>, view: &CatalogObject, planner: &mut Planner<'_>| {
        if view.kind() != ObjectKind::MaterializedView {
            let message = format!("the {} is not a materialized view", describe(view));
            return Err(Error::invalid(message).with_sqlstate("42809"));
        }
        let steps = ddl::plan_replacement(edit, view, new)?;
        let rebuilt = steps.iter().map(|step| step.name.clone()).collect();
        planner.add_steps(Version { steps, rebuilt }).map(drop)
    };
    replace(role, new.name, plan).await
}

/// Returns notices for the user.
pub(crate) async fn alter_table(
    role: &Arc<WorkerState>,
    table: WrittenTable,
    change: &TableChange,
) -> Result<Vec<String>> {
    let plan = |edit: &Edit<'_>, object: &CatalogObject, planner: &mut Planner<'_>| {
        if object.node != change.node {
            return Err(
                Error::failed("the table was changed meanwhile; try again").with_sqlstate("40001")
            );
        }
        let filling = |(place, value): &(Option<u32>, Option<String>)| {
            place.map_or_else(|| Filling::Value(value.clone()), Filling::Column)
        };
        let fillings = change.fillings.iter().map(filling).collect();
        ddl::plan_alteration(edit, object, table.clone(), fillings, change.locale)
            .map(|altered| planner.add_altered(altered))
    };
    replace(role, &table.name, plan).await
}

async fn replace(
    role: &Arc<WorkerState>,
    name: &str,
    add: impl Fn(&Edit<'_>, &CatalogObject, &mut Planner<'_>) -> Result<()>,
) -> Result<Vec<String>> {
    let (block, id) = (reserve_block(role).await?, reserve_block(role).await?);
    let public = role.latest().await?.catalog.schema(PUBLIC).map_or(0, |schema| schema.pipeline);
    let plan = |edit: &mut Edit<'_>| {
        let object = edit.catalog().in_schema(PUBLIC, name);
        let object = object.ok_or_else(|| Error::not_found(format!("\"{name}\" was dropped")))?;
        let progress = role.committed().progress.get(&public).cloned().unwrap_or_default();
        let mut planner =
            Planner::new(edit.pipeline(public)?, &progress, Preparation::default(), id);
        add(&Edit::new(edit.catalog(), edit.pipelines(), block), object, &mut planner)?;
        planner.add_taps(edit.pipelines())?;
        Ok((planner.preparation, planner.notices))
    };
    let pending = Pending { pipeline: public, id, driver: None };
    let replace = async {
        let view = role.latest().await?;
        let (preparation, _) = plan(&mut Edit::new(&view.catalog, &view.pipelines, id))?;
        check_sql_sinks(role, &view, public, preparation).await?;
        drop(view);
        let notices = pending.begin(role, plan).await?;
        pending.switch_once_filled(role).await.map(|()| notices)
    };
    pending.scope(role, replace).await
}
