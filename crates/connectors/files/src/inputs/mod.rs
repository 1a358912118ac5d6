//! The source that files and buckets share: a list of inputs, cut into chunks one after another.
//! They are all one split, whose offset covers every input up to the current one. So is each share.

mod opener;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{
    Chunk, Discovered, Environment, Piece, Pieces, Source, Split, Variables, resume,
};
use noetl_core::{Error, Result};
use noetl_format::{Chunker, Input, Place, Reading};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{sync::mpsc, task::spawn_blocking};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::opener::Opener;

/// The most files or objects in one read.
pub(crate) const MAX_INPUTS: usize = 1_000_000;
const READ_AHEAD_CHUNKS: usize = 2;
/// A read's inputs are dealt out in at most this many shares.
const MAX_SHARES: usize = 256;
/// Where inputs are not read in turn, a position has its input's number in the bits above these.
const POSITION_BITS: u32 = 40;

pub(crate) trait Versioned: Input {
    /// It changes when the contents do.
    fn version(&self) -> String;

    /// As `version`, but it need not last through a restart, so it may change with no cause.
    fn stamp(&self) -> String {
        self.version()
    }

    /// How long to wait before it is read, so that any later change gives it another stamp.
    fn until_settled(&self) -> Duration {
        Duration::ZERO
    }

    /// What [`Listing::find`] takes.
    fn address(&self) -> Value;

    /// The same input, which holds nothing open once it is dropped.
    fn reopened(&self) -> Arc<dyn Versioned>;

    /// Called after the last chunk, to refuse an input that changed under the reader.
    fn verify(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
pub(crate) trait Listing: Send + Sync {
    /// In the order of their names.
    async fn list(&self, variables: &Variables) -> Result<Vec<Arc<dyn Versioned>>>;

    /// Inputs that another worker has listed.
    async fn find(
        &self,
        variables: &Variables,
        addresses: Vec<Value>,
    ) -> Result<Vec<Arc<dyn Versioned>>>;
}

pub(crate) struct InputSource<L> {
    listing: L,
    opener: Arc<Opener>,
    last_end: Arc<Mutex<Option<End>>>,
}

/// The end of a read.
#[derive(Clone)]
struct End {
    inputs: usize,
    /// A hash of their names and stamps.
    stamps: u64,
    offset: Bytes,
}

impl End {
    /// Whether the inputs that it follows are the first of these, and unchanged.
    fn starts(&self, inputs: &[Arc<dyn Versioned>]) -> bool {
        inputs.get(..self.inputs).map(stamp_of) == Some(self.stamps)
    }
}

fn stamp_of(inputs: &[Arc<dyn Versioned>]) -> u64 {
    inputs.iter().fold(0, |seed, own| extend_hash(seed, own.name(), &own.stamp()))
}

fn extend_hash(seed: u64, name: &str, state: &str) -> u64 {
    xxh3_64_with_seed(format!("{name}\0{state}").as_bytes(), seed)
}

fn first_position(input: usize) -> i64 {
    (input as i64) << POSITION_BITS
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Progress {
    input: usize,
    /// A hash of the names and versions of the inputs up to this one.
    history: u64,
    place: Place,
    /// Nothing of this input is left.
    #[serde(default)]
    is_finished: bool,
}

impl Progress {
    fn resume(inputs: &[Arc<dyn Versioned>], offset: Option<Bytes>) -> Result<Self> {
        let history = |last: usize| inputs.iter().take(last + 1).fold(0, extend_history);
        let Some(offset) = offset else {
            return Ok(Self { history: history(0), ..Self::default() });
        };
        let progress: Self = resume::decode(&offset)?;
        if history(progress.input) == progress.history {
            return Ok(progress);
        }
        let name = inputs.get(progress.input).map_or("an input", |input| input.name());
        let others = if progress.input > 0 { ", or one before it," } else { "" };
        Err(Error::failed(format!(
            "{name}{others} has changed since this execution began to read it, so the execution \
             cannot resume; run again to read it from the start"
        )))
    }

    fn first_unfinished(self) -> usize {
        self.input + usize::from(self.is_finished)
    }

    /// Once every input through `last` has been read.
    fn after(self, inputs: &[Arc<dyn Versioned>], last: usize) -> Self {
        let history =
            inputs[..=last].iter().skip(self.input + 1).fold(self.history, extend_history);
        let place = Place { position: first_position(last + 1), ..Place::default() };
        Self { input: last, history, place, is_finished: true }
    }
}

fn extend_history(history: u64, input: &Arc<dyn Versioned>) -> u64 {
    extend_hash(history, input.name(), &input.version())
}

#[async_trait]
impl<L: Listing> Source for InputSource<L> {
    async fn discover(&self, variables: &Variables) -> Result<Discovered> {
        let (inputs, opener) = (self.listing.list(variables).await?, self.opener.clone());
        spawn_blocking(move || opener.infer(&inputs).map(Into::into)).await?
    }

    async fn open(
        &self,
        variables: &Variables,
        _: &Split,
        offset: Option<Bytes>,
    ) -> Result<Pieces> {
        let (inputs, end) = self.list_to_read(variables, &offset).await?;
        let pieces = self.read(inputs, offset, 0)?;
        Ok(self.note_end(pieces, end))
    }

    async fn end_of_last_read(&self, variables: &Variables) -> Result<Option<Bytes>> {
        let Some(end) = self.last_end.lock().clone() else { return Ok(None) };
        Ok(end.starts(&self.listing.list(variables).await?).then_some(end.offset))
    }

    async fn share_inputs(&self, variables: &Variables, offset: Option<Bytes>) -> Result<Pieces> {
        let (inputs, end) = self.list_to_read(variables, &offset).await?;
        let mut progress = Progress::resume(&inputs, offset)?;
        let (first, mut pieces) = (progress.first_unfinished(), Vec::new());
        let size = (inputs.len() - first).div_ceil(MAX_SHARES).max(1);
        let whole = inputs.len().checked_sub(1).map(|last| progress.after(&inputs, last));
        let context = resume::encode(&whole)?;
        for (start, share) in (first..).step_by(size).zip(inputs[first..].chunks(size)) {
            let addresses: Vec<_> = share.iter().map(|input| input.address()).collect();
            progress = progress.after(&inputs, start + share.len() - 1);
            let chunk = Chunk {
                data: resume::encode(&addresses)?,
                position: first_position(start),
                context: context.clone(),
            };
            pieces.push(Ok(Piece { chunk, offset: resume::encode(&progress)? }));
        }
        Ok(self.note_end(futures::stream::iter(pieces).boxed(), end))
    }

    async fn check_shares(&self, variables: &Variables, context: Bytes) -> Result<()> {
        Progress::resume(&self.listing.list(variables).await?, Some(context)).map(drop)
    }

    async fn open_share(
        &self,
        variables: &Variables,
        share: Chunk,
        offset: Option<Bytes>,
    ) -> Result<Pieces> {
        let inputs = self.listing.find(variables, resume::decode(&share.data)?).await?;
        self.read(inputs, offset, share.position)
    }
}

impl<L: Listing> InputSource<L> {
    pub(crate) fn new(listing: L, reading: &Reading, environment: &Environment) -> Self {
        Self {
            listing,
            opener: Arc::new(Opener::new(reading, environment)),
            last_end: Arc::default(),
        }
    }

    /// The inputs, and what a read of them all ends at, if it is known what those before the offset were.
    async fn list_to_read(
        &self,
        variables: &Variables,
        offset: &Option<Bytes>,
    ) -> Result<(Vec<Arc<dyn Versioned>>, Option<End>)> {
        let before = self.last_end.lock().take().filter(|end| Some(&end.offset) == offset.as_ref());
        let inputs = self.listing.list(variables).await?;
        let opener = self.opener.clone();
        let inputs =
            spawn_blocking(move || opener.check_columns(&inputs).map(|()| inputs)).await??;
        let is_known = offset.is_none() || before.is_some_and(|end| end.starts(&inputs));
        tokio::time::sleep(
            inputs.iter().map(|input| input.until_settled()).max().unwrap_or_default(),
        )
        .await;
        let Some(last) = inputs.len().checked_sub(1).filter(|_| is_known) else {
            return Ok((inputs, None));
        };
        let offset = resume::encode(&Progress::resume(&inputs, None)?.after(&inputs, last))?;
        let end = End { inputs: inputs.len(), stamps: stamp_of(&inputs), offset };
        Ok((inputs, Some(end)))
    }

    fn note_end(&self, mut pieces: Pieces, end: Option<End>) -> Pieces {
        let last_end = self.last_end.clone();
        Box::pin(try_stream! {
            while let Some(piece) = pieces.next().await {
                yield piece?;
            }
            *last_end.lock() = end;
        })
    }

    /// `position` is that of the first record, if there is no offset.
    fn read(
        &self,
        inputs: Vec<Arc<dyn Versioned>>,
        offset: Option<Bytes>,
        position: i64,
    ) -> Result<Pieces> {
        let mut progress = Progress::resume(&inputs, offset)?;
        progress.place.position = progress.place.position.max(position);
        let mut inputs = VecDeque::from(inputs);
        inputs.drain(..progress.input);
        let mut reader = Reader { inputs, opener: self.opener.clone(), chunker: None, progress };
        if progress.is_finished {
            reader.next_input();
        }
        // One thread reads on while chunks are in use, and ends when they are no longer wanted.
        let (sender, mut pieces) = mpsc::channel(READ_AHEAD_CHUNKS);
        let reading = spawn_blocking(move || {
            while let Some(piece) = reader.next()?
                && sender.blocking_send(piece).is_ok()
            {}
            Ok::<_, Error>(())
        });
        Ok(Box::pin(try_stream! {
            while let Some(piece) = pieces.recv().await {
                yield piece;
            }
            reading.await??;
        }))
    }
}

struct Reader {
    /// The current input, and those after it.
    inputs: VecDeque<Arc<dyn Versioned>>,
    opener: Arc<Opener>,
    chunker: Option<Chunker>,
    progress: Progress,
}

impl Reader {
    fn next(&mut self) -> Result<Option<Piece>> {
        while let Some(input) = self.inputs.front() {
            let current = match &mut self.chunker {
                Some(current) => current,
                none => none.insert(self.opener.open(input, self.progress.place)?),
            };
            if let Some(chunk) = current.next_chunk()? {
                self.progress.place = current.place();
                return Ok(Some(Piece { chunk, offset: resume::encode(&self.progress)? }));
            }
            input.verify()?;
            self.next_input();
        }
        Ok(None)
    }

    fn next_input(&mut self) {
        self.inputs.pop_front();
        self.chunker = None;
        let Progress { input, history, place, .. } = self.progress;
        let history = self.inputs.iter().take(1).fold(history, extend_history);
        self.progress =
            Progress { input: input + 1, history, place: place.next_input(), is_finished: false };
    }
}
