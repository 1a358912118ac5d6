//! Delivers one sink's committed change log, an epoch at a time.
//!
//! A batch is one epoch of the log, so it is fixed before it is sent and the same whichever worker
//! sends it. Progress is recorded in meta after the target has the batch, and that trims the log.

use std::time::Duration;

use arrow::array::RecordBatch;
use backon::BackoffBuilder;
use noetl_connect::{Delivery, Mode, Sink, SinkBatch, SinkSetup};
use noetl_core::{Epoch, Error, Result, Secret, Settings};
use noetl_pipeline::{db_mirror_name, sink_mode};
use noetl_playbook::{SinkTool, StepKind};
use noetl_proto::{self as proto, Column, DriveRequest, LogProgress, Relation, SinkFeed};
use noetl_serve::Committed;
use noetl_stream::Change;
use noetl_tables::RelationReader;
use noetl_types::schema;
use tokio::sync::watch;

use super::{Driver, Link, back_off, given_up, net};
use crate::{changelog, state::snapshot_of};

/// How long a target may be down before the execution fails. The log is kept for the next one.
const PATIENCE: Duration = Duration::from_secs(30);
const FOLLOW_PATIENCE: Duration = Duration::from_secs(24 * 3600);

pub(super) struct SinkRunner {
    link: Link,
    pipeline: u64,
    name: String,
    feed: SinkFeed,
    setup: SinkSetup,
    sink: Box<dyn Sink>,
    pops: bool,
    patience: Duration,
    prepared: bool,
    delivered: Epoch,
}

enum Work<'a> {
    Prepare,
    Write(&'a SinkBatch),
    Replace(&'a Relation),
}

/// The database that keeps the tables with `storage: db`.
pub(super) fn mirror_url(settings: &Settings) -> Result<&Secret> {
    let url = settings.postgres_url.as_ref();
    url.ok_or_else(|| Error::failed("`storage: db` needs NOETL_POSTGRES_URL"))
}

impl SinkRunner {
    pub(super) fn all_of(driver: &Driver) -> Result<Vec<Self>> {
        let view = driver.link.role.committed();
        let mut runners = Vec::new();
        let Some(pipeline) = driver.pipeline(&view) else { return Ok(runners) };
        for step in &driver.playbook.steps {
            let name = match &step.kind {
                StepKind::Sink(sink) if sink.tool != SinkTool::Blackhole => step.name.clone(),
                StepKind::Table(_) => db_mirror_name(&step.name),
                _ => continue,
            };
            if let Some(feed) = pipeline.step(&name).and_then(|planned| planned.sink.clone()) {
                let mut runner = Self::new(driver, pipeline.id, step, feed)
                    .map_err(|error| given_up(error, &step.name))?;
                runner.delivered = runner.log(&view).read_epoch;
                runners.push(runner);
            }
        }
        Ok(runners)
    }

    fn new(
        driver: &Driver,
        pipeline: u64,
        step: &noetl_playbook::Step,
        feed: SinkFeed,
    ) -> Result<Self> {
        let host = &driver.link.role.host;
        let environment = driver.environment(&step.name);
        let mut setup = SinkSetup {
            columns: feed
                .columns
                .iter()
                .map(|column| Column::new(&column.name, &column.r#type))
                .collect(),
            key: feed.key.clone().map(|key| key.columns),
            mode: Mode::Upsert,
            delivery: Delivery::ExactlyOnce,
            incarnation: format!("{}-{}", host.cluster_id, feed.node),
        };
        let (sink, pops) = if let StepKind::Sink(spec) = &step.kind {
            (setup.mode, setup.delivery) = (sink_mode(spec, &feed), spec.delivery);
            let sink = match &spec.tool {
                SinkTool::Postgres(tool) => noetl_postgres::sink(tool, setup.clone(), &environment),
                tool => noetl_connect::sink(tool, setup.clone(), &environment),
            };
            (sink?, spec.tool.pop().is_some())
        } else {
            let url = mirror_url(&host.settings)?;
            (noetl_postgres::mirror_sink(url, &driver.name, &step.name, setup.clone())?, false)
        };
        Ok(Self {
            link: driver.link.clone(),
            pipeline,
            name: step.name.clone(),
            feed,
            setup,
            sink,
            pops,
            patience: if driver.run.follow { FOLLOW_PATIENCE } else { PATIENCE },
            prepared: false,
            delivered: 0,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn pops(&self) -> bool {
        self.pops
    }

    pub(super) fn committed_epoch(&self, view: &Committed) -> Epoch {
        view.progress.get(&self.pipeline).map_or(0, |progress| progress.epoch)
    }

    fn log(&self, view: &Committed) -> LogProgress {
        let progress = view.progress.get(&self.pipeline);
        progress
            .and_then(|progress| progress.logs.get(&self.feed.node))
            .copied()
            .unwrap_or_default()
    }

    /// Keeps up with the pipeline, and ends only by failing.
    pub(super) async fn run(mut self, through: watch::Sender<Epoch>) -> Result<()> {
        let mut views = self.link.role.view.subscribe();
        self.attempt(Work::Prepare).await?;
        loop {
            let view = views.borrow_and_update().clone();
            let (epoch, written) = (self.committed_epoch(&view), self.log(&view).written_epoch);
            let is_settled = view
                .progress
                .get(&self.pipeline)
                .is_some_and(|progress| progress.settled_epoch != 0);
            drop(view);
            match self.feed.snapshot.clone() {
                None => self.deliver_through(epoch).await?,
                // A rewrite costs the whole relation, so it waits for the reads to end. Each
                // execution makes one, in case the target was moved or removed.
                Some(relation)
                    if is_settled && (written > self.delivered || *through.borrow() == 0) =>
                {
                    let rows = self.attempt(Work::Replace(&relation)).await?;
                    self.record(epoch, rows).await?;
                }
                Some(_) => {}
            }
            if is_settled {
                through.send_replace(epoch);
            }
            _ = views.changed().await;
        }
    }

    pub(super) async fn deliver_through(&mut self, last: Epoch) -> Result<()> {
        while let Some((epoch, changes)) = self.next_epoch(last).await? {
            let batch = self.batch(epoch, changes, None)?;
            let rows = if batch.weights.is_empty() {
                0
            } else {
                self.attempt(Work::Write(&batch)).await?
            };
            self.record(epoch, rows).await?;
        }
        Ok(())
    }

    /// Delivers a pass's last epoch with its `pop`, and leaves recording that to the caller.
    pub(super) async fn deliver_last(
        &mut self,
        settled: Epoch,
        pop: Option<RecordBatch>,
    ) -> Result<Option<proto::Delivery>> {
        let changes = self.next_epoch(settled).await?.map(|(_, changes)| changes);
        if changes.is_none() && pop.is_none() {
            return self.attempt(Work::Prepare).await.map(|_| None);
        }
        let batch = self.batch(settled, changes.unwrap_or_default(), pop)?;
        let rows = self.attempt(Work::Write(&batch)).await?;
        self.delivered = settled;
        Ok(Some(proto::Delivery { node: self.feed.node, epoch: settled, rows }))
    }

    /// The view is let go before the batch is sent, so a target that is down pins no old state.
    async fn next_epoch(&mut self, last: Epoch) -> Result<Option<(Epoch, Vec<Change>)>> {
        let view = self.link.role.committed();
        if self.log(&view).written_epoch.min(last) <= self.delivered {
            return Ok(None);
        }
        let next = changelog::next_epoch(
            &snapshot_of(&view, self.pipeline)?,
            self.feed.node,
            self.delivered,
        )
        .await?;
        Ok(next.filter(|(epoch, _)| *epoch <= last))
    }

    fn batch(
        &self,
        epoch: Epoch,
        changes: Vec<Change>,
        pop: Option<RecordBatch>,
    ) -> Result<SinkBatch> {
        let SinkSetup { columns, key, mode, incarnation, .. } = &self.setup;
        let netted = net::netted(changes, columns)?;
        let change = match (mode, key) {
            (Mode::Upsert, Some(key)) => net::upserts(&netted, columns, key)?,
            _ => net::single_copies(&netted)?,
        };
        Ok(SinkBatch {
            name: format!("{incarnation}-{epoch:020}"),
            epoch,
            rows: change.to_batch(&schema(columns)?)?,
            weights: (0..change.rows).map(|row| change.weight(row)).collect(),
            pop,
        })
    }

    async fn record(&mut self, epoch: Epoch, rows: u64) -> Result<()> {
        let delivered = vec![proto::Delivery { node: self.feed.node, epoch, rows }];
        self.link.send(DriveRequest { delivered, ..DriveRequest::default() }).await?;
        self.delivered = epoch;
        Ok(())
    }

    /// Retries while the target is down. Returns the rows sent.
    async fn attempt(&mut self, work: Work<'_>) -> Result<u64> {
        let mut delays = back_off(self.patience).build();
        let mut told = false;
        loop {
            let error = match self.try_once(&work).await {
                Ok(rows) => return Ok(rows),
                Err(error) => error,
            };
            let Some(delay) = delays.next().filter(|_| error.is_transient()) else {
                return Err(given_up(error, &self.name));
            };
            if !std::mem::replace(&mut told, true) {
                let notices =
                    vec![format!("sink `{}` is waiting for its target: {error}", self.name)];
                self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await?;
            }
            tokio::time::sleep(delay).await;
        }
    }

    async fn try_once(&mut self, work: &Work<'_>) -> Result<u64> {
        if !self.prepared {
            self.sink.prepare().await?;
            self.prepared = true;
        }
        match work {
            Work::Prepare => Ok(0),
            Work::Write(batch) => self.sink.write(batch).await.map(|()| batch.weights.len() as u64),
            Work::Replace(relation) => {
                let view = self.link.role.committed();
                let reader = RelationReader::new(
                    snapshot_of(&view, self.pipeline)?,
                    relation,
                    view.vnode_count,
                )?;
                let rows = super::ordered::rows(reader, relation);
                self.sink.replace(rows, Box::pin(self.link.confirm())).await
            }
        }
    }
}
