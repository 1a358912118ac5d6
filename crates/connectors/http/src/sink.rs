//! The HTTP sink. It sends a range's changes as JSON lists, in order. A list's `Idempotency-Key` and
//! its body are the same on every repeat, so a server that remembers keys applies it exactly once.

use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, Environment, EpochRange, Mode, Sink, SinkBatch, SinkBatches, SinkCapabilities,
    SinkConnector, SinkSetup, Variables,
};
use noetl_core::Result;
use noetl_format::JsonRows;
use noetl_options::Report;
use noetl_types::row_text;
use reqwest::Method;

use crate::{client::Client, options::HttpSink, request::Request};

const DEFAULT_BATCH_SIZE: u32 = 1000;

impl SinkConnector for HttpSink {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities { exactly_once: Mode::ALL, ..Default::default() }
    }

    fn check(&self, report: &mut Report<'_>) {
        self.request.check_url(report);
        if self.request.body.is_some() {
            let hint = "its body is the rows; shape them in an `mv`";
            report.error("body", "an http sink has no `body`", hint);
        }
    }

    fn target_keys(&self) -> &'static [&'static str] {
        &["url", "params"]
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>> {
        Ok(Box::new(HttpTarget {
            tool: self.clone(),
            environment: environment.clone(),
            client: Client::new(&self.request, environment),
            mode: setup.mode,
            accepted: Default::default(),
        }))
    }
}

struct HttpTarget {
    tool: HttpSink,
    environment: Environment,
    client: Client,
    mode: Mode,
    /// The name of the last range, and how many of its lists were accepted.
    accepted: (String, usize),
}

impl HttpTarget {
    fn request(&self) -> Result<Request> {
        let mut request =
            Request::render(&self.tool.request, &self.environment, &Variables::default())?;
        if self.tool.request.method.is_none() {
            request.method = Method::POST;
        }
        Ok(request)
    }

    /// Sends the range's list of this number, unless an earlier attempt did.
    async fn send_list(
        &mut self,
        request: &mut Request,
        range: &EpochRange,
        number: usize,
        slices: Vec<SinkBatch>,
    ) -> Result<()> {
        let Some(list) = SinkBatch::concat(slices)?.filter(|_| number >= self.accepted.1) else {
            return Ok(());
        };
        let (rows, count) = (list.labelled(self.mode, range.last())?, list.weights.len());
        request.set_json(JsonRows::new(&rows)?.list(0..count).into());
        request.set_header("Idempotency-Key", &format!("{}-{number}", range.name))?;
        self.client.send(request).await.map_err(|error| {
            let row = row_text(list.rows.columns(), 0);
            match count {
                _ if error.is_transient() => error,
                1 => error.context(format!("row {row}")),
                count => error.context(format!("{count} rows from {row} on")),
            }
        })?;
        self.accepted.1 = number + 1;
        Ok(())
    }
}

#[async_trait]
impl Sink for HttpTarget {
    async fn prepare(&mut self) -> Result<()> {
        self.request().map(drop)
    }

    /// Every list but the last is full, so the lists do not depend on where batches end.
    async fn write(&mut self, range: &EpochRange, mut batches: SinkBatches) -> Result<Committable> {
        if self.accepted.0 != range.name {
            self.accepted = (range.name.clone(), 0);
        }
        let size = self.tool.batch_size.unwrap_or(DEFAULT_BATCH_SIZE) as usize;
        let (mut request, mut slices, mut taken) = (self.request()?, Vec::new(), 0);
        while let Some(SinkBatch { rows, weights }) = batches.try_next().await? {
            let mut first = 0;
            while first < weights.len() {
                let count = (size - taken % size).min(weights.len() - first);
                let weights = weights[first..first + count].to_vec();
                slices.push(SinkBatch { rows: rows.slice(first, count), weights });
                (first, taken) = (first + count, taken + count);
                if taken % size == 0 {
                    let full = std::mem::take(&mut slices);
                    self.send_list(&mut request, range, taken / size - 1, full).await?;
                }
            }
        }
        self.send_list(&mut request, range, taken / size, slices).await?;
        Ok(Committable::default())
    }
}
