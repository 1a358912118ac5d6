//! A sink that sets aside the rows which its target refuses, and delivers the rest.
//!
//! The rows are saved between a range's `write` and its `commit`. A range may come again, so each
//! attempt starts from the rows as they were before it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, future, stream};
use noetl_connect::{Committable, EpochRange, Sink, SinkBatches, SinkSetup, is_refusal};
use noetl_core::{Epoch, Result};
use noetl_pb::{DriveRequest, RowError};
use parking_lot::Mutex;

use super::{
    collector::Collector,
    mended::{Codec, LaterChanges, Waiting},
    remove_record,
    reshape::Refused,
    retry_request,
    stored::{Contents, Entry, Stored, shape_of},
};
use crate::{changelog::ChangeLog, state::WorkerState};

/// What goes to `noetl.errors`, for one range.
const HISTORY_ROWS: usize = 1000;
const HISTORY_CHARS: usize = 500;

/// Opens the connector's sink.
pub(crate) type OpenSink = Arc<dyn Fn(SinkSetup) -> Result<Box<dyn Sink>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct SinkPlace {
    pub pipeline: String,
    pub step: String,
    /// The node of its feed, which it keeps when it is renamed or edited.
    pub node: u64,
    /// `on_error: continue`.
    pub goes_on: bool,
}

pub(crate) struct SettingAside {
    role: Arc<WorkerState>,
    place: SinkPlace,
    setup: SinkSetup,
    codec: Arc<Codec>,
    open: OpenSink,
    sink: Box<dyn Sink>,
    /// Absent until it is needed, and after a save that failed.
    stored: Option<Stored>,
    /// The last epoch of the range whose last attempt stopped at a refused row.
    refused_epoch: Option<Epoch>,
    /// Under `on_error: fail`, a row is set aside only if these are about to mend it.
    later: Option<Arc<LaterChanges>>,
}

impl SettingAside {
    pub(crate) fn new(
        role: Arc<WorkerState>,
        place: SinkPlace,
        setup: SinkSetup,
        open: OpenSink,
    ) -> Result<Self> {
        let (codec, sink) = (Arc::new(Codec::new(&setup)?), open(setup.clone())?);
        let (stored, refused_epoch, later) = (None, None, None);
        Ok(Self { role, place, setup, codec, open, sink, stored, refused_epoch, later })
    }

    pub(crate) fn setup(&self) -> &SinkSetup {
        &self.setup
    }

    /// The same sink, for rows of another shape.
    pub(crate) fn reopened_as(&self, setup: &SinkSetup) -> Result<Self> {
        Self::new(self.role.clone(), self.place.clone(), setup.clone(), self.open.clone())
    }

    /// The connector's sink alone, which sets nothing aside.
    pub(crate) fn open_as(&self, setup: &SinkSetup) -> Result<Box<dyn Sink>> {
        (self.open)(setup.clone())
    }

    /// The rows that it had set aside when it had an earlier shape.
    pub(crate) async fn refused_as(&mut self, earlier: &SinkSetup) -> Result<Refused> {
        let entries = self.contents().await?.entries_as(earlier);
        Ok(Refused { entries, codec: Arc::new(Codec::new(earlier)?) })
    }

    /// Those of an earlier shape are left out, since a new shape brings every row again.
    async fn entries(&mut self) -> Result<Vec<Entry>> {
        let setup = self.setup.clone();
        Ok(self.contents().await?.entries_as(&setup))
    }

    async fn contents(&mut self) -> Result<&Contents> {
        let stored = self.take_stored().await?;
        Ok(&self.stored.insert(stored).contents)
    }

    async fn take_stored(&mut self) -> Result<Stored> {
        match self.stored.take() {
            Some(stored) => Ok(stored),
            None => Stored::load(&self.role, self.place.node).await,
        }
    }

    /// Says whether that changed anything.
    async fn save(&mut self, entries: Vec<Entry>, epoch: Epoch) -> Result<bool> {
        let stored = self.take_stored().await?;
        // An earlier epoch comes only from a worker that has been replaced.
        if stored.contents.entries == entries || epoch < stored.contents.epoch {
            self.stored = Some(stored);
            return Ok(false);
        }
        let contents = Contents { shape: shape_of(&self.setup), entries, epoch };
        self.stored = Some(stored.save(&self.role, contents).await?);
        Ok(true)
    }

    fn collector(&self, epoch: Epoch, kept: &[Entry]) -> Collector {
        Collector {
            step: self.place.step.clone(),
            key: self.setup.key.clone(),
            codec: self.codec.clone(),
            epoch,
            only_if_undone_by: None,
            rows: kept.len(),
            bytes: kept.iter().map(|entry| entry.row.len()).sum(),
            refused: Vec::new(),
            delivered_before: false,
        }
    }

    async fn write_range(&mut self, range: &EpochRange, rows: SinkBatches) -> Result<Committable> {
        let (first, last) = (*range.epochs.start(), range.last());
        let mut entries = self.entries().await?;
        entries
            .retain(|entry| entry.shown.epoch < first && !(1..first).contains(&entry.mended_epoch));
        entries.iter_mut().for_each(|entry| entry.mended_epoch = 0);

        let waiting = Arc::new(Mutex::new(Waiting::new(&entries)));
        let (passing, codec) = (waiting.clone(), self.codec.clone());
        let rows =
            rows.try_filter_map(move |batch| future::ready(passing.lock().pass(batch, &codec)));
        let mut found = self.collector(last, &entries);
        found.only_if_undone_by =
            (!self.place.goes_on).then(|| self.later.clone().unwrap_or_default());
        // If this range has set rows aside before, the sink must say whether that was committed.
        let is_repeat = self.contents().await?.epoch >= first;
        let written = match self.place.goes_on || self.later.is_some() || is_repeat {
            true => self.sink.write_accepted(range, rows.boxed(), &mut found).await?,
            false => self.sink.write(range, rows.boxed()).await?,
        };
        if !found.delivered_before {
            waiting.lock().mended.iter().for_each(|place| entries[*place].mended_epoch = last);
            entries.extend_from_slice(&found.refused);
            if self.save(entries, last).await? && self.place.goes_on {
                self.report(&found.refused).await?;
            }
        }
        Ok(written)
    }

    async fn report(&mut self, refused: &[Entry]) -> Result<()> {
        let Some(first) = refused.first() else { return Ok(()) };
        let SinkPlace { pipeline, step, .. } = &self.place;
        let (rows, error) = (refused.len(), &first.shown.message);
        tracing::warn!(pipeline, step, rows, %error, "a sink has set rows aside");
        let short = |text: &str| text.chars().take(HISTORY_CHARS).collect();
        let errors = refused.iter().take(HISTORY_ROWS).map(|Entry { shown, .. }| RowError {
            pipeline: pipeline.clone(),
            step: step.clone(),
            message: short(&shown.message),
            row: short(&shown.row),
            epoch: shown.epoch,
            ..RowError::default()
        });
        let request = DriveRequest { errors: errors.collect(), ..DriveRequest::default() };
        self.role.client.drive(request).await.map(drop)
    }

    /// Whether the last attempt stopped at a row that the target refused.
    pub(crate) fn was_refused(&self) -> bool {
        self.refused_epoch.is_some() && !self.place.goes_on
    }

    /// Looks in the log for changes that may mend the refused row, and says whether there are any.
    /// The next attempt passes over the rows that they do mend.
    pub(crate) async fn look_ahead(&mut self, pipeline: u64) -> Result<bool> {
        let Some(after) = self.refused_epoch else { return Ok(false) };
        let log = ChangeLog::open(&self.role.committed(), pipeline, self.place.node)?;
        let later = LaterChanges::read(&log, after, &self.codec).await?;
        self.later = later.has_retractions().then(|| Arc::new(later));
        Ok(self.later.is_some())
    }

    pub(crate) async fn is_retry_requested(&mut self) -> Result<bool> {
        let own = shape_of(&self.setup);
        let Contents { shape, entries, .. } = self.contents().await?;
        if *shape != own || entries.iter().all(|entry| entry.mended_epoch != 0) {
            return Ok(false);
        }
        Ok(retry_request(&self.role, &self.place.pipeline, &self.place.step).await?.is_some())
    }

    /// Sends the rows again, if that is asked for. They go through a sink of their own, since the
    /// target has the epochs up to `delivered` from this one already.
    pub(crate) async fn retry(&mut self, delivered: Epoch) -> Result<()> {
        let request = retry_request(&self.role, &self.place.pipeline, &self.place.step).await?;
        let Some(request) = request else { return Ok(()) };
        let (entries, epoch) = (self.entries().await?, self.contents().await?.epoch);
        if epoch > delivered {
            // A range is half done, and comes again first.
            return Ok(());
        }
        let mut entries: Vec<_> = entries.into_iter().filter(|e| e.mended_epoch == 0).collect();
        entries.sort_by_key(|entry| entry.weight);

        let incarnation = format!("{}-retry-{}", self.setup.incarnation, request.revision);
        let range = EpochRange::new(&incarnation, epoch..=epoch);
        let mut sink = (self.open)(SinkSetup { incarnation, ..self.setup.clone() })?;
        sink.prepare().await?;
        while let Err(error) = self.send_again(&mut *sink, &range, &mut entries).await {
            if !sink.wants_another_try().await {
                return Err(error);
            }
        }
        entries.retain(|entry| !entry.accepted);
        self.save(entries, epoch).await?;
        remove_record(&self.role, &request).await?;
        // That only tidies the target.
        _ = sink.release().await;
        Ok(())
    }

    async fn send_again(
        &mut self,
        sink: &mut dyn Sink,
        range: &EpochRange,
        entries: &mut [Entry],
    ) -> Result<()> {
        let (epoch, batch) = (range.last(), self.codec.batch_of(entries)?);
        let mut found = self.collector(epoch, &[]);
        let batches = stream::iter(batch.map(Ok)).boxed();
        let written = sink.write_accepted(range, batches, &mut found).await?;
        if !found.delivered_before {
            let mut refused = Waiting::new(entries);
            entries.iter_mut().for_each(|entry| entry.accepted = true);
            for again in found.refused {
                let Some(place) = refused.take(&again.id, again.weight) else { continue };
                (entries[place].accepted, entries[place].shown.message) =
                    (false, again.shown.message);
            }
            self.save(entries.to_vec(), epoch).await?;
        }
        sink.commit(range, vec![written], None).await
    }

    fn note_outcome<T>(&mut self, range: &EpochRange, outcome: Result<T>) -> Result<T> {
        self.refused_epoch = outcome.as_ref().err().filter(|e| is_refusal(e)).map(|_| range.last());
        outcome
    }
}

#[async_trait]
impl Sink for SettingAside {
    async fn prepare(&mut self) -> Result<()> {
        self.sink.prepare().await
    }

    async fn check(&mut self, previous: Option<&SinkSetup>) -> Result<()> {
        self.sink.check(previous).await
    }

    async fn migrate(
        &mut self,
        range: &EpochRange,
        previous: &SinkSetup,
        removed: SinkBatches,
    ) -> Result<bool> {
        self.sink.migrate(range, previous, removed).await
    }

    async fn keep_copy(&mut self, label: &str) -> Result<Option<String>> {
        self.sink.keep_copy(label).await
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        let written = self.write_range(range, batches).await;
        self.note_outcome(range, written)
    }

    async fn commit(
        &mut self,
        range: &EpochRange,
        written: Vec<Committable>,
        pop: Option<&RecordBatch>,
    ) -> Result<()> {
        let committed = self.sink.commit(range, written, pop).await;
        self.later.take_if(|_| committed.is_ok());
        self.note_outcome(range, committed)
    }

    fn bytes_written(&self) -> u64 {
        self.sink.bytes_written()
    }

    async fn wants_another_try(&mut self) -> bool {
        self.sink.wants_another_try().await
    }

    async fn abort(&mut self, written: Vec<Committable>) -> Result<()> {
        self.sink.abort(written).await
    }
}
