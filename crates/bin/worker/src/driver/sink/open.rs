//! Makes a runner for each sink of a planned pipeline.

use std::sync::Arc;

use noetl_connect::{Delivery, Environment, Host, Mode, Shared, SinkSetup};
use noetl_core::{Error, Result};
use noetl_pb::{Column, SinkFeed, Step};
use noetl_pipeline::{db_mirror_name, sink_mode};
use noetl_playbook::{OnError, StepKind};

use super::{Group, SinkRunner, roll::Rolling};
use crate::{
    driver::{Driver, step_failure, with_retries},
    set_aside::{OpenSink, SettingAside, SinkPlace},
};

impl Group {
    pub(in crate::driver) fn all_of(driver: &Driver) -> Result<Vec<Self>> {
        let view = driver.link.role.committed();
        let Some(pipeline) = driver.pipeline(&view) else { return Ok(Vec::new()) };
        let mut groups: Vec<(Option<String>, Shared, Vec<SinkRunner>)> = Vec::new();
        for (step, feed) in planned_sinks(driver, &pipeline.steps) {
            let transaction = transaction_of(driver, step);
            let known = groups.iter().position(|group| group.0.is_some() && group.0 == transaction);
            let place = known.unwrap_or(groups.len());
            groups.extend(known.is_none().then(|| (transaction, Shared::default(), Vec::new())));
            let (_, shared, runners) = &mut groups[place];
            let mut runner = SinkRunner::new(driver, pipeline.id, step, feed, shared.clone())
                .map_err(|error| step_failure(error, &step.name))?;
            runner.delivered = runner.log(&view).read_epoch;
            runners.push(runner);
        }
        Ok(groups.into_iter().map(|(_, _, runners)| Self::new(runners)).collect())
    }
}

/// The same for the sinks that commit together. One that pops has to wait for its pass, so it
/// commits alone, as does one whose credential cannot be read yet.
fn transaction_of(driver: &Driver, step: &noetl_playbook::Step) -> Option<String> {
    let StepKind::Sink(sink) = &step.kind else { return None };
    let transaction = sink.tool.transaction(&driver.environment(&step.name)).ok()??;
    (!sink.tool.capabilities().pops).then(|| format!("{} {transaction}", sink.tool.spec().kind))
}

/// Each of the playbook's sinks that is among these steps, with its feed.
fn planned_sinks<'a>(
    driver: &'a Driver,
    steps: &'a [Step],
) -> impl Iterator<Item = (&'a noetl_playbook::Step, SinkFeed)> {
    driver.playbook.steps.iter().filter_map(|step| {
        let name = match &step.kind {
            StepKind::Sink(sink) if !sink.tool.capabilities().discards => step.name.clone(),
            StepKind::Table(_) => db_mirror_name(&step.name),
            _ => return None,
        };
        Some((step, steps.iter().find(|planned| planned.name == name)?.sink.clone()?))
    })
}

impl SinkRunner {
    pub(in crate::driver) fn of_steps(
        driver: &Driver,
        pipeline: u64,
        steps: &[Step],
    ) -> Result<Vec<Self>> {
        let runner = |(step, feed): (&noetl_playbook::Step, _)| {
            Self::new(driver, pipeline, step, feed, Shared::default())
                .map_err(|error| step_failure(error, &step.name))
        };
        planned_sinks(driver, steps).map(runner).collect()
    }

    fn new(
        driver: &Driver,
        pipeline: u64,
        step: &noetl_playbook::Step,
        feed: SinkFeed,
        shared: Shared,
    ) -> Result<Self> {
        let host = &driver.link.role.host;
        let environment = Environment { shared, ..driver.environment(&step.name) };
        let setup = setup_of(host, step, &feed);
        let (open, pops): (OpenSink, _) = if let StepKind::Sink(spec) = &step.kind {
            let tool = spec.tool.clone();
            (Arc::new(move |setup| tool.sink(setup, &environment)), spec.tool.capabilities().pops)
        } else {
            let open = host.connectors.db_storage;
            let open = open.ok_or_else(|| Error::failed("no connector provides `storage: db`"))?;
            let (settings, playbook, step) =
                (host.settings.clone(), driver.name.clone(), step.name.clone());
            (Arc::new(move |setup| open(&settings, &playbook, &step, setup)), false)
        };
        let role = &driver.link.role;
        let goes_on = step.on_error == OnError::Continue && matches!(step.kind, StepKind::Sink(_));
        let (name, node) = (step.name.clone(), feed.node);
        let place = SinkPlace { pipeline: driver.name.clone(), step: name.clone(), node, goes_on };
        let health = role.monitor.step(node, noetl_pb::StepKind::Sink, &driver.name, &name);
        let roll = if let StepKind::Sink(spec) = &step.kind { spec.tool.roll() } else { None };
        Ok(Self {
            rolling: roll.map(|roll| Rolling::new(roll, driver.has_passes())),
            link: driver.link.clone(),
            pipeline,
            name,
            health,
            sink: SettingAside::new(role.clone(), place, setup.clone(), open)?,
            feed,
            may_merge: false,
            setup,
            pops,
            follows: driver.run.follow,
            prepared: false,
            delivered: 0,
            outage: None,
        })
    }
}

/// `step` is a sink, or a table with `storage: db`.
fn setup_of(host: &Host, step: &noetl_playbook::Step, feed: &SinkFeed) -> SinkSetup {
    let (mode, delivery) = match &step.kind {
        StepKind::Sink(spec) => (sink_mode(spec, feed), spec.delivery),
        _ => (Mode::Upsert, Delivery::ExactlyOnce),
    };
    SinkSetup {
        columns: feed.columns.iter().map(|c| Column::new(&c.name, &c.r#type)).collect(),
        key: feed.key.clone().map(|key| key.columns),
        mode,
        delivery,
        incarnation: format!("{}-{}", host.cluster_id, feed.node),
    }
}

/// If the step is a sink, connects to its target, and makes that if it is missing.
pub(in crate::driver) async fn check_target(
    host: &Host,
    step: &noetl_playbook::Step,
    planned: &Step,
    environment: &Environment,
) -> Result<()> {
    let (StepKind::Sink(spec), Some(feed)) = (&step.kind, &planned.sink) else { return Ok(()) };
    if spec.tool.capabilities().discards {
        return Ok(());
    }
    let prepare = || async {
        let mut sink = spec.tool.sink(setup_of(host, step, feed), environment)?;
        sink.check(None).await?;
        sink.prepare().await
    };
    with_retries(&step.name, prepare).await
}
