//! The source that files and buckets share: a list of inputs, cut into chunks one after another.
//! They are all one split, whose offset covers every input up to the current one.

use std::{collections::VecDeque, sync::Arc};

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{Discovered, Piece, Pieces, Source, Split, Variables, resume};
use noetl_core::{Error, MemoryLimit, Result};
use noetl_format::{Chunker, Format, Input, Place, Reading};
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, task::spawn_blocking};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The most files or objects in one read.
pub(crate) const MAX_INPUTS: usize = 1_000_000;
/// Types are inferred from the first chunk of this many inputs.
const SAMPLED_INPUTS: usize = 4;
const READ_AHEAD_CHUNKS: usize = 2;

pub(crate) trait Versioned: Input {
    /// It changes when the contents do.
    fn version(&self) -> String;

    /// Called after the last chunk, to refuse an input that changed under the reader.
    fn verify(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
pub(crate) trait Listing: Send + Sync {
    /// In the order of their names.
    async fn list(&self, variables: &Variables) -> Result<Vec<Arc<dyn Versioned>>>;
}

pub(crate) struct InputSource<L> {
    pub listing: L,
    pub reading: Reading,
    pub limit: MemoryLimit,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Progress {
    input: usize,
    /// A hash of the names and versions of the inputs up to this one.
    history: u64,
    place: Place,
}

fn extend_history(history: u64, input: &Arc<dyn Versioned>) -> u64 {
    xxh3_64_with_seed(format!("{}\0{}", input.name(), input.version()).as_bytes(), history)
}

fn chunker(
    input: &Arc<dyn Versioned>,
    reading: &Reading,
    place: Place,
    limit: MemoryLimit,
) -> Result<Chunker> {
    let format = reading.format.or_else(|| Format::of_name(input.name())).ok_or_else(|| {
        let name = input.name();
        Error::invalid(format!(
            "the name `{name}` does not tell its format; add `format`, such as `csv`"
        ))
    })?;
    Chunker::open(input.clone(), format, reading, place, limit)
}

#[async_trait]
impl<L: Listing> Source for InputSource<L> {
    async fn discover(&self, variables: &Variables) -> Result<Discovered> {
        let (inputs, reading) = (self.listing.list(variables).await?, self.reading.clone());
        let limit = self.limit;
        spawn_blocking(move || {
            let first = |input| chunker(&input, &reading, Place::default(), limit)?.next_chunk();
            let firsts = inputs.into_iter().filter_map(|input| first(input).transpose());
            noetl_format::infer(&firsts.take(SAMPLED_INPUTS).collect::<Result<Vec<_>>>()?)
                .map(Into::into)
        })
        .await?
    }

    async fn open(
        &self,
        variables: &Variables,
        _: &Split,
        offset: Option<Bytes>,
    ) -> Result<Pieces> {
        let mut inputs = VecDeque::from(self.listing.list(variables).await?);
        let mut progress = Progress::default();
        if let Some(offset) = offset {
            progress = resume::decode(&offset)?;
            let history = inputs.iter().take(progress.input + 1).fold(0, extend_history);
            if history != progress.history {
                let name = inputs.get(progress.input).map_or("an input", |input| input.name());
                let others = if progress.input > 0 { ", or one before it," } else { "" };
                return Err(Error::failed(format!(
                    "{name}{others} has changed since this execution began to read it, so the \
                     execution cannot resume; run again to read it from the start"
                )));
            }
            inputs.drain(..progress.input);
        } else if let Some(first) = inputs.front() {
            progress.history = extend_history(0, first);
        }
        let mut reader = Reader {
            inputs,
            reading: self.reading.clone(),
            limit: self.limit,
            chunker: None,
            progress,
        };
        // One thread reads on while chunks are in use, and ends when they are no longer wanted.
        let (sender, mut pieces) = mpsc::channel(READ_AHEAD_CHUNKS);
        let reading = spawn_blocking(move || {
            while let Some(piece) = reader.next()?
                && sender.blocking_send(piece).is_ok()
            {}
            Ok::<_, Error>(())
        });
        Ok(try_stream! {
            while let Some(piece) = pieces.recv().await {
                yield piece;
            }
            reading.await??;
        }
        .boxed())
    }
}

struct Reader {
    /// The current input, and those after it.
    inputs: VecDeque<Arc<dyn Versioned>>,
    reading: Reading,
    limit: MemoryLimit,
    chunker: Option<Chunker>,
    progress: Progress,
}

impl Reader {
    fn next(&mut self) -> Result<Option<Piece>> {
        let progress = &mut self.progress;
        while let Some(input) = self.inputs.front() {
            let current = match &mut self.chunker {
                Some(current) => current,
                none => none.insert(chunker(input, &self.reading, progress.place, self.limit)?),
            };
            if let Some(chunk) = current.next_chunk()? {
                progress.place = current.place();
                return Ok(Some(Piece::Data {
                    chunk,
                    offset: resume::encode(progress)?,
                    boundary: true,
                }));
            }
            input.verify()?;
            self.inputs.pop_front();
            self.chunker = None;
            progress.input += 1;
            progress.place = progress.place.next_input();
            progress.history = self.inputs.iter().take(1).fold(progress.history, extend_history);
        }
        Ok(None)
    }
}
