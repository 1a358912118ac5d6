//! Gives a sink made over SQL the new columns or key of what it reads.
//!
//! The switch upstream freezes the sink's tap, so its target keeps the old rows. The sink's driver
//! then edits the sink's own pipeline, as a playbook's would: it is planned again, filled from a new
//! tap, and switched to.

use std::{collections::HashSet, sync::Arc};

use noetl_catalog::{
    Edit,
    tap::{feeds, follows, is_frozen},
};
use noetl_core::{Context, Result};
use noetl_pb::{DriverLease, Pipeline, Preparation, Progress, StepKind, node::Op};
use noetl_pipeline::{
    Surroundings,
    prepare::{Planner, Version},
    tap::shown_shape,
};
use noetl_serve::Committed;

use super::{Driver, Link, connector, discover::Columns};
use crate::{
    catalog::{preparation::Pending, reserve_block},
    state::WorkerState,
};

/// Whether a pipeline is such a sink's, and what it reads no longer has the shape that it was planned for.
pub(super) fn is_outdated(sink: &Pipeline, pipelines: &[Pipeline]) -> bool {
    let steps = sink.steps.iter().filter(|step| step.kind() == StepKind::Sink);
    let mut nodes = steps.flat_map(|step| &step.nodes).filter(|_| sink.connector.is_some());
    nodes.any(|node| {
        let Some(Op::Follow(follow)) = &node.op else { return false };
        let Some(upstream) = pipelines.iter().find(|own| own.id == follow.pipeline) else {
            return false;
        };
        let Some(tap) = upstream.steps.iter().find(|tap| feeds(tap, follow)) else { return false };
        let relation = tap.upstream.first().and_then(|name| upstream.step(name)?.stream.as_ref());
        let shown = || node.columns.iter().filter(|column| !column.hidden);
        is_frozen(tap) || relation.is_some_and(|now| !shown().eq(shown_shape(now).0))
    })
}

/// Refuses a preparation if its switch would be refused, or would leave a sink made over SQL with
/// rows that its target cannot take.
pub(crate) async fn check_sql_sinks(
    role: &Arc<WorkerState>,
    view: &Committed,
    pipeline: u64,
    preparation: Preparation,
) -> Result<()> {
    let mut after = Edit::new(&view.catalog, &view.pipelines, 0);
    after.withdraw(pipeline, None);
    after.prepare(pipeline, preparation)?;
    after.switch(pipeline)?;
    let (catalog, pipelines) = (after.catalog(), after.pipelines());
    let reads_it =
        |sink: &&Pipeline| sink.steps.iter().flat_map(follows).any(|f| f.pipeline == pipeline);
    for sink in pipelines.iter().filter(reads_it).filter(|sink| is_outdated(sink, pipelines)) {
        let link = Link { role: role.clone(), lease: DriverLease::default() };
        let driver = connector::driver(link, sink, &[])?;
        let progress = view.progress.get(&sink.id).cloned().unwrap_or_default();
        let check = driver.plan_again(sink, &progress, Surroundings { catalog, pipelines });
        check.await.with_context(|| format!("`{}` reads it", sink.name))?;
    }
    Ok(())
}

impl Driver {
    /// The sink's preparation for what it reads now, which its target has been checked for.
    async fn plan_again(
        &self,
        live: &Pipeline,
        progress: &Progress,
        surroundings: Surroundings<'_>,
    ) -> Result<Preparation> {
        let role = &self.link.role;
        let (block, id) = (reserve_block(role).await?, reserve_block(role).await?);
        let steps =
            connector::compile(&self.playbook, &self.run, &Columns::new(), surroundings, block)?
                .steps;
        let rebuilt: HashSet<_> = steps.iter().map(|step| step.name.clone()).collect();
        let mut planner =
            Planner::new(live, progress, Preparation { id, ..Preparation::default() }, id);
        planner.add_steps(Version { steps, rebuilt: rebuilt.clone() })?;
        self.check_targets(live, &planner.preparation, &rebuilt).await?;
        Ok(planner.preparation)
    }

    /// Switches an outdated sink to what it reads now.
    pub(super) async fn reshape(&self, view: Arc<Committed>) -> Result<()> {
        let (role, Some(live)) = (&self.link.role, self.pipeline(&view)) else { return Ok(()) };
        let progress = view.progress.get(&live.id).cloned().unwrap_or_default();
        let surroundings = Surroundings { catalog: &view.catalog, pipelines: &view.pipelines };
        let preparation = self.plan_again(live, &progress, surroundings).await?;
        let pending = Pending { pipeline: live.id, id: preparation.id, driver: None };
        drop(view);
        let change = async {
            // An earlier driver may have left its own.
            let plan = |edit: &mut Edit<'_>| {
                edit.withdraw(pending.pipeline, None);
                Ok((preparation.clone(), ()))
            };
            pending.begin(role, plan).await?;
            pending.switch_once_filled(role).await
        };
        pending.scope(role, change).await?;
        tracing::info!("a sink has taken on the new columns or key of what it reads");
        Ok(())
    }
}
