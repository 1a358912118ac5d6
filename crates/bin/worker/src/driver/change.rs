//! Changes a pipeline that exists: the new version is checked, filled beside the live one, and then
//! switched to. Until the switch, the live version is untouched, and its execution runs on.

use std::collections::HashSet;

use backon::BackoffBuilder;
use noetl_core::{ErrorKind, Result};
use noetl_pb::{DriveRequest, ExecutionRequest, Pipeline, Preparation};
use noetl_pipeline::{
    Compiled, carry_over_credentials, describe_sinks,
    prepare::{Planner, Version},
    refuse_loss,
};
use noetl_playbook::Step;
use noetl_serve::Committed;
use serde::{Deserialize, Serialize};

use super::{
    Driver, SHORT_OUTAGE, back_off, discover::Columns, plan::occupied, reshape::check_sql_sinks,
    sink::SinkRunner, step_failure,
};
use crate::{
    catalog::{
        self,
        preparation::{Pending, free_sources},
    },
    check,
};

/// What a driver remembers of the preparation that it has stored.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Prepared {
    pipeline: u64,
    id: u64,
    /// The source nodes that need no other read after the switch.
    read: Vec<u64>,
    /// False if it leaves out sources whose columns are still unknown.
    is_whole: bool,
}

fn history_notice(step: &noetl_pb::Step) -> Option<String> {
    let (name, feed) = (&step.name, step.sink.as_ref()?);
    let keeps =
        feed.replaces_history || feed.switches.last().is_some_and(|last| last.keeps_lost_rows);
    keeps.then(|| format!("sink `{name}` will leave the rows that no source returns again"))
}

impl Driver {
    /// Returns the sources' columns if a plan is still to be stored in the ordinary way: there is no
    /// live one, nothing in it is rebuilt, or the new one needs a sample.
    pub(super) async fn change_live_plan(&mut self) -> Result<Option<Columns>> {
        let role = self.link.role.clone();
        let own = role.client.get(ExecutionRequest { id: self.run.execution }).await?;
        if own.pipeline == 0 {
            match self.prepare_and_switch().await {
                Ok(None) => {}
                Ok(columns) => return Ok(columns),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict) =>
                {
                    return Err(error);
                }
                Err(error) => return self.give_up_change().await.and(Err(error)),
            }
        }
        let mut notices = Vec::new();
        if let Some(Prepared { read, is_whole: true, .. }) = self.state.prepared.clone() {
            notices.extend(free_sources(&role, &self.name).await.err().map(|e| e.to_string()));
            let mut start_reads = self.read_nodes(|_| true)?;
            start_reads.retain(|node| !read.contains(node));
            self.state.planned = true;
            self.save(DriveRequest { start_reads, notices, ..DriveRequest::default() }).await?;
            return Ok(None);
        }
        self.ask_sources(&*role.latest().await?).await.map(Some)
    }

    fn has_switched(&self) -> bool {
        let view = self.link.role.committed();
        self.state.prepared.as_ref().is_some_and(|own| self.pending(own).find(&view).is_err())
    }

    /// Whether `--fresh` has yet to take effect.
    pub(super) fn starts_fresh(&self) -> bool {
        self.request.fresh && !self.has_switched()
    }

    /// The plan whose unedited steps are kept.
    pub(super) fn previous_plan(&self, view: &Committed) -> Option<Pipeline> {
        let live = self.live_pipeline(view).filter(|_| !self.starts_fresh() || self.request.replay);
        let mut previous = live?.clone();
        self.update_stored(&mut previous);
        Some(previous)
    }

    pub(super) async fn find_last_playbook(&mut self) -> Result<()> {
        let role = &self.link.role;
        let Some(live) = self.pipeline(&*role.latest().await?).map(|live| live.id) else {
            return Ok(());
        };
        let request = catalog::last_request(role, live).await?;
        let loaded = request
            .map(|run| check::load(&run.playbook, &run.file_name, &run.set, &role.host.connectors));
        self.last_playbook = loaded.transpose()?.map(|(playbook, _)| playbook);
        Ok(())
    }

    /// Makes a copy of the live plan ready to be compared with this version.
    pub(super) fn update_stored(&self, stored: &mut Pipeline) {
        if let Some(last) = &self.last_playbook {
            carry_over_credentials(&self.playbook, last, stored, |playbook, step| {
                super::environment(&self.link.role.host, playbook, &self.run, step)
            });
        }
        describe_sinks(&self.playbook, stored);
        self.mark_refreshed(stored);
    }

    /// Makes a table to be refreshed count as edited, and so too a source whose columns it has.
    fn mark_refreshed(&self, previous: &mut Pipeline) {
        let Some(table) = self.refreshed_table() else { return };
        let upstream = table.upstream().first().and_then(|name| self.playbook.step(name));
        let capture = upstream.filter(|step| step.source().is_some_and(|own| own.has_changes()));
        for step in &mut previous.steps {
            if step.name == table.name || capture.is_some_and(|own| own.name == step.name) {
                step.fingerprint.clear();
            }
        }
    }

    fn refreshed_table(&self) -> Option<&Step> {
        self.playbook.step(self.state.refresh.as_ref().filter(|_| !self.has_switched())?)
    }

    /// The nodes whose rows the change must not lose.
    async fn protected_nodes(
        &self,
        view: &Committed,
        previous: Option<&Pipeline>,
    ) -> Result<HashSet<u64>> {
        let mut nodes = occupied(view, previous).await?;
        // To refresh an incremental table is to ask for its history again.
        let table = self.refreshed_table();
        let source = table.and_then(|table| self.playbook.step(table.upstream().first()?));
        if source.and_then(Step::source).is_some_and(|own| own.incremental.is_some() && !own.drain)
        {
            let steps = table.into_iter().chain(source).filter_map(|own| previous?.step(&own.name));
            steps.flat_map(|step| &step.nodes).for_each(|node| _ = nodes.remove(&node.id));
        }
        Ok(nodes)
    }

    pub(super) async fn compile_change(
        &self,
        view: &Committed,
        columns: &Columns,
        block: u64,
    ) -> Result<Compiled> {
        let previous = self.previous_plan(view);
        let protected = self.protected_nodes(view, previous.as_ref()).await?;
        self.compile(columns, (previous.as_ref(), self.pipeline(view)), &protected, None, block)
    }

    fn pending(&self, prepared: &Prepared) -> Pending {
        Pending { pipeline: prepared.pipeline, id: prepared.id, driver: Some(self.link.lease) }
    }

    /// Returns the sources' columns if there is nothing to prepare.
    async fn prepare_and_switch(&mut self) -> Result<Option<Columns>> {
        let role = self.link.role.clone();
        let is_whole = self.state.prepared.as_ref().is_some_and(|prepared| prepared.is_whole);
        if !is_whole {
            self.state.prepared = None;
            let mut columns = self.ask_sources(&*role.latest().await?).await?;
            loop {
                let Some((pending, undiscovered)) = self.prepare(&columns).await? else {
                    return Ok(Some(columns));
                };
                pending.until_filled(&role).await?;
                if !self.sample(&undiscovered, &mut columns).await? {
                    break;
                }
            }
        }
        let Some(pending) = self.state.prepared.as_ref().map(|own| self.pending(own)) else {
            return Ok(None);
        };
        loop {
            role.until(|_| !self.is_paused()).await;
            let view = pending.until_filled(&role).await?;
            // The live version may have put rows into a table that was empty when this began.
            let (previous, steps) = (self.previous_plan(&view), &pending.find(&view)?.1.steps);
            let protected = self.protected_nodes(&view, previous.as_ref()).await?;
            refuse_loss(previous.as_ref(), &protected, steps)?;
            if pending.try_switch(&role, &view).await? {
                tracing::info!("switched to the new version");
                return Ok(None);
            }
        }
    }

    /// Stores a preparation, and returns it with the sources that it leaves out.
    async fn prepare(&mut self, columns: &Columns) -> Result<Option<(Pending, Vec<String>)>> {
        let role = self.link.role.clone();
        let view = role.latest().await?;
        let live = self.pipeline(&view).filter(|live| live.is_playbook && !self.request.replay);
        let progress = live.and_then(|live| view.progress.get(&live.id));
        // A version that cannot run cannot be compared with either.
        let Some((live, progress)) = live.zip(progress.filter(|now| now.failure.is_none())) else {
            return Ok(None);
        };
        let Compiled { steps, undiscovered, mut notices, rebuilt } =
            self.compile_change(&view, columns, catalog::reserve_block(&role).await?).await?;
        if rebuilt.is_empty() && undiscovered.is_empty() && !self.request.fresh {
            return Ok(None);
        }
        let (mut live, id) = (live.clone(), catalog::reserve_block(&role).await?);
        self.update_stored(&mut live);
        let parallelism = self.playbook.parallelism.unwrap_or(0);
        let empty = Preparation { parallelism, ..Preparation::default() };
        let mut planner = Planner::new(&live, progress, empty, id);
        let read = planner.add_steps(Version { steps, rebuilt: rebuilt.clone() })?;
        planner.add_taps(&view.pipelines)?;
        notices.append(&mut planner.notices);
        let preparation = planner.preparation;
        if self.run.follow {
            // The command may return at the switch, before a sink can say how much it left.
            let sinks = preparation.steps.iter().filter(|step| rebuilt.contains(&step.name));
            notices.extend(sinks.filter_map(history_notice));
        }
        self.check_targets(&live, &preparation, &rebuilt).await?;
        check_sql_sinks(&role, &view, live.id, preparation.clone()).await?;

        let prepared = Prepared { pipeline: live.id, id, read, is_whole: undiscovered.is_empty() };
        let pending = self.pending(&prepared);
        drop(view);
        pending.begin(&role, |_| Ok((preparation.clone(), ()))).await?;
        tracing::info!(steps = preparation.candidates.len(), "preparing a new version");
        self.state.prepared = Some(prepared);
        self.save(DriveRequest { notices, ..DriveRequest::default() }).await?;
        Ok(Some((pending, undiscovered)))
    }

    /// Refuses the change if a rebuilt sink's target could not take its rows.
    pub(super) async fn check_targets(
        &self,
        live: &Pipeline,
        preparation: &Preparation,
        rebuilt: &HashSet<String>,
    ) -> Result<()> {
        for step in preparation.steps.iter().filter(|step| rebuilt.contains(&step.name)) {
            let log = step.sink.as_ref().map(|feed| feed.node);
            let has_log = live.nodes().any(|node| Some(node.id) == log);
            for mut sink in SinkRunner::of_steps(self, live.id, std::slice::from_ref(step))? {
                let mut delays = back_off(SHORT_OUTAGE).build();
                while let Err(error) = sink.check(has_log).await {
                    let Some(delay) = delays.next().filter(|_| error.is_transient()) else {
                        return Err(step_failure(error, sink.name()));
                    };
                    tokio::time::sleep(delay).await;
                }
            }
        }
        Ok(())
    }

    async fn give_up_change(&mut self) -> Result<()> {
        let role = self.link.role.clone();
        let mut notices = Vec::new();
        if let Some(prepared) = &self.state.prepared {
            let withdrawn = self.pending(prepared).withdraw(&role).await;
            notices.extend(withdrawn.err().map(|error| error.to_string()));
        }
        if self.pipeline(&role.committed()).is_some() && !self.request.replay {
            notices.push("the change was not made, and the last version is as it was".to_owned());
        }
        self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await.map(drop)
    }
}
