//! A whole connector: a source of numbers in several splits, and a sink that stages and commits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arrow::array::RecordBatch;
use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_connect::*;
use noetl_core::{Error, Result};
use noetl_format::json::Document;
use noetl_options::{Options, Report};
use noetl_pb::Column;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) fn register(registry: &mut Registry) {
    registry.sources.add("numbers", |options: Numbers| Arc::new(options));
    registry.sinks.add("numbers", |options: Collector| Arc::new(options));
}

/// The system that the connector talks to.
#[derive(Clone, Default)]
pub(crate) struct Server {
    /// Split `s` holds `100 * s + n`, for each `n` below this.
    pub length: i64,
    /// This split breaks off once, after its second number. If it is endless, that is acknowledged first.
    pub flaky_split: Option<String>,
    pub opened: Vec<(String, i64)>,
    pub acknowledged: BTreeMap<String, i64>,
    pub committed: Vec<String>,
}

pub(crate) fn server<T>(name: &str, access: impl FnOnce(&mut Server) -> T) -> T {
    static SERVERS: Mutex<BTreeMap<String, Server>> = Mutex::new(BTreeMap::new());
    access(SERVERS.lock().entry(name.to_owned()).or_default())
}

#[derive(Clone, Options, Serialize, Deserialize)]
struct Numbers {
    /// The server's name.
    server: String,
    /// How many splits there are.
    #[option(shape = Count(1, 9))]
    splits: i64,
    /// Goes on from the last read.
    #[serde(default)]
    endless: bool,
}

impl SourceConnector for Numbers {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities { endless: self.endless, resumable: true, ..Default::default() }
    }

    fn check(&self, report: &mut Report<'_>) {
        if self.endless && self.splits == 1 {
            report.error("splits", "an endless source needs two splits", "add one");
        }
    }

    fn source(&self, _: &Environment) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Source for Numbers {
    async fn discover(&self, _: &Variables) -> Result<Discovered> {
        Ok(vec![Column::new("n", "bigint")].into())
    }

    async fn splits(&self, _: &Variables) -> Result<Vec<Split>> {
        Ok((1..=self.splits).map(|number| Split { id: number.to_string() }).collect())
    }

    async fn open(&self, _: &Variables, split: &Split, offset: Option<Bytes>) -> Result<Pieces> {
        let from: i64 = offset.map_or(Ok(0), |offset| resume::decode(&offset))?;
        let (Self { server: name, endless, .. }, id) = (self.clone(), split.id.clone());
        let (base, length) = (100 * id.parse::<i64>().unwrap(), server(&name, |s| s.length));
        server(&name, |server| server.opened.push((id.clone(), from)));
        Ok(Box::pin(try_stream! {
            for n in from..length {
                if n == 2 && server(&name, |s| s.flaky_split.take_if(|flaky| *flaky == id).is_some()) {
                    while endless && server(&name, |s| s.acknowledged.get(&id) != Some(&2)) {
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                    Err(Error::unavailable("the connection broke"))?;
                }
                let document = Document::parse(format!(r#"{{"n": {}}}"#, base + n).into())?;
                let (chunk, _) = document.rows(&Default::default(), &name, base + n)?.unwrap_or_default();
                yield Piece { chunk, offset: resume::encode(&(n + 1))? };
            }
        }))
    }

    async fn partitions(&self) -> Result<u32> {
        Ok(self.splits as u32)
    }

    async fn subscribe(&self, subscription: Subscription) -> Result<Fetches> {
        let (mut all, length) = (Vec::new(), server(&self.server, |s| s.length));
        for (partition, start) in subscription.partitions {
            let offset = if let Start::After(offset) = start { Some(offset) } else { None };
            let split = Split { id: (partition + 1).to_string() };
            let fetched = move |chunk, offset, caught_up| Fetched {
                partition,
                chunk,
                offset,
                caught_up,
                ..Fetched::default()
            };
            let pieces = self.open(&Variables::default(), &split, offset).await?;
            let end = stream::iter([Ok(fetched(None, resume::encode(&length)?, true))]);
            let fetches =
                pieces.map_ok(move |Piece { chunk, offset }| fetched(Some(chunk), offset, false));
            all.push(fetches.chain(end).chain(stream::pending()).boxed());
        }
        Ok(stream::select_all(all).boxed())
    }

    async fn acknowledge(&self, partition: u32, offset: Bytes) -> Result<()> {
        let offset = resume::decode(&offset)?;
        server(&self.server, |server| {
            server.acknowledged.insert((partition + 1).to_string(), offset)
        });
        Ok(())
    }
}

#[derive(Clone, Options, Serialize, Deserialize)]
struct Collector {
    /// The server's name.
    server: String,
}

impl SinkConnector for Collector {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities::default()
    }

    fn sink(&self, _: SinkSetup, _: &Environment) -> Result<Box<dyn Sink>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl Sink for Collector {
    async fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, _: &EpochRange, mut batches: SinkBatches) -> Result<Committable> {
        let mut staged = Vec::new();
        while let Some(SinkBatch { rows, weights, .. }) = batches.try_next().await? {
            let line =
                |(row, weight)| format!("{weight:+}{}", noetl_types::row_text(rows.columns(), row));
            staged.extend(weights.into_iter().enumerate().map(line));
        }
        resume::encode(&staged).map(Committable)
    }

    async fn commit(
        &mut self,
        _: &EpochRange,
        written: Vec<Committable>,
        _: Option<&RecordBatch>,
    ) -> Result<()> {
        for Committable(staged) in written {
            let lines: Vec<String> = resume::decode(&staged)?;
            server(&self.server, |server| server.committed.extend(lines));
        }
        Ok(())
    }
}
