//! `CREATE OR REPLACE MATERIALIZED VIEW`: a preparation in `public`, which lasts as long as its statement.

use std::sync::Arc;

use noetl_catalog::{Edit, PUBLIC, describe};
use noetl_core::{Error, Result};
use noetl_pipeline::{
    ddl,
    prepare::{Planner, Version},
};
use noetl_proto::{ObjectKind, Preparation};
use noetl_serve::NewView;

use super::{preparation::Pending, reserve_block};
use crate::{driver::reshape::check_sql_sinks, state::WorkerState};

/// Returns notices for the user.
pub(crate) async fn replace_view(role: &Arc<WorkerState>, new: NewView<'_>) -> Result<Vec<String>> {
    let (block, id) = (reserve_block(role).await?, reserve_block(role).await?);
    let public = role.latest().await?.catalog.schema(PUBLIC).map_or(0, |schema| schema.pipeline);
    let plan = |edit: &mut Edit<'_>| {
        let view = edit.catalog().in_schema(PUBLIC, new.name);
        let view = view.ok_or_else(|| Error::not_found(format!("\"{}\" was dropped", new.name)))?;
        if view.kind() != ObjectKind::MaterializedView {
            let message = format!("the {} is not a materialized view", describe(view));
            return Err(Error::invalid(message).with_sqlstate("42809"));
        }
        let planning = Edit::new(edit.catalog(), edit.pipelines(), block);
        let steps = ddl::plan_replacement(&planning, view, new.query, new.search_path)?;
        let progress = role.committed().progress.get(&public).cloned().unwrap_or_default();
        let mut planner =
            Planner::new(edit.pipeline(public)?, &progress, Preparation::default(), id);
        let rebuilt = steps.iter().map(|step| step.name.clone()).collect();
        planner.add_steps(Version { steps, rebuilt })?;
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
