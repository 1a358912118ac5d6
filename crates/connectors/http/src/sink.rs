//! The HTTP sink. It sends a range's changes as JSON lists, in order. A list's `Idempotency-Key` and
//! its body are the same on every repeat, so a server that remembers keys applies it exactly once.
//!
//! To find the rows of a list that the server refuses, its halves are sent, each with a key of its own.

use std::mem::take;

use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, Environment, EpochRange, Mode, NoRefusals, Refusals, Sink, SinkBatch, SinkBatches,
    SinkCapabilities, SinkConnector, SinkSetup, Variables, is_refusal,
};
use noetl_core::{Error, Result};
use noetl_format::{JsonRows, json::Document};
use noetl_options::Report;
use noetl_types::row_text;
use reqwest::{
    Method, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderValue},
};

use crate::{
    client::Client,
    options::HttpSink,
    refusal,
    request::{IDEMPOTENCY_KEY, Request},
    transport::Response,
};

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
            sent: Sent::default(),
        }))
    }
}

struct HttpTarget {
    tool: HttpSink,
    environment: Environment,
    client: Client,
    mode: Mode,
    sent: Sent,
}

/// How far the last range has got, so that another attempt sends no row twice.
#[derive(Default)]
struct Sent {
    range: String,
    /// This many rows from its start have been accepted or refused.
    rows: usize,
    refused: Vec<(SinkBatch, Error)>,
}

impl HttpTarget {
    fn request(&self) -> Result<Request> {
        let mut request =
            Request::render(&self.tool.request, &self.environment, &Variables::default())?;
        if self.tool.request.method.is_none() {
            request.method = Method::POST;
        }
        // Gateways send a client that takes HTML to their login page, in place of refusing it.
        request
            .headers
            .entry(ACCEPT)
            .or_insert(HeaderValue::from_static("application/json, */*;q=0.1"));
        Ok(request)
    }

    /// Refuses a 2xx that does not show that the target took every row.
    fn check_taken(&self, request: &Request, response: &Response) -> Result<()> {
        let document = Document::parse(response.body.clone());
        let is_html =
            response.header(CONTENT_TYPE.as_str()).is_some_and(|own| own.contains("html"));
        let is_receipt = request.is_original_server(&response.url)
            && (document.is_ok() || response.body.is_empty());
        if let Some(status) =
            response.redirect.filter(|own| is_html || *own == StatusCode::SEE_OTHER && !is_receipt)
        {
            let place = request.redact(format!(
                "{}{}",
                response.url.origin().ascii_serialization(),
                response.url.path()
            ));
            return Err(Error::failed(format!(
                "the server answered {status}, and {place} does not show that it took the rows; is that a login page?"
            )));
        }
        match (&self.tool.request.error, document) {
            (Some(_), Err(_)) if response.body.is_empty() => Ok(()),
            (Some(path), document) => refusal::check_path(request, &document?, path),
            (None, _)
                if matches!(
                    response.status,
                    StatusCode::MULTI_STATUS | StatusCode::PARTIAL_CONTENT
                ) =>
            {
                Err(Error::failed(format!(
                    "the server answered {}, so it may have refused some rows; set `error` to where it says so",
                    response.status
                )))
            }
            (None, Ok(document)) => refusal::check_envelope(request, &document, &[]),
            (None, Err(_)) => Ok(()),
        }
    }

    fn list_size(&self) -> usize {
        self.tool.batch_size.unwrap_or(DEFAULT_BATCH_SIZE) as usize
    }

    /// Every list but the last is full, so the lists do not depend on where batches end.
    async fn send_range(
        &mut self,
        range: &EpochRange,
        mut batches: SinkBatches,
        refusals: &mut dyn Refusals,
        splits: bool,
    ) -> Result<Committable> {
        if self.sent.range != range.name {
            self.sent = Sent { range: range.name.clone(), ..Sent::default() };
        }
        for (row, error) in &self.sent.refused {
            refusals.refuse(row, 0, error.clone())?;
        }
        let size = self.list_size();
        let mut call = Call { request: self.request()?, range, refusals, splits };
        let (mut slices, mut taken) = (Vec::new(), 0);
        while let Some(batch) = batches.try_next().await? {
            let mut first = 0;
            while first < batch.weights.len() {
                let count = (size - taken % size).min(batch.weights.len() - first);
                slices.push(batch.slice(first, count));
                (first, taken) = (first + count, taken + count);
                if taken % size == 0 {
                    self.send_list(&mut call, taken / size - 1, take(&mut slices)).await?;
                }
            }
        }
        self.send_list(&mut call, taken / size, slices).await?;
        Ok(Committable::default())
    }

    /// Sends what earlier attempts have left of the range's list of this number.
    async fn send_list(
        &mut self,
        call: &mut Call<'_>,
        number: usize,
        slices: Vec<SinkBatch>,
    ) -> Result<()> {
        let Some(list) = SinkBatch::concat(slices)? else { return Ok(()) };
        let (start, length) = (number * self.list_size(), list.weights.len());
        let mut parts = vec![(0, length)];
        while let Some((first, count)) = parts.pop() {
            let halves = [(first + count / 2, count - count / 2), (first, count / 2)];
            if start + first + count <= self.sent.rows {
                continue;
            } else if start + first < self.sent.rows {
                parts.extend(halves);
                continue;
            }
            let key = match count == length {
                true => format!("{}-{number}", call.range.name),
                false => format!("{}-{number}-{first}-{count}", call.range.name),
            };
            let part = list.slice(first, count);
            match self.post(call, &key, &part).await {
                Ok(()) => {}
                Err(error) if !call.splits || !is_refusal(&error) => return Err(error),
                Err(_) if count > 1 => {
                    parts.extend(halves);
                    continue;
                }
                Err(error) => {
                    call.refusals.refuse(&part, 0, error.clone())?;
                    self.sent.refused.push((part, error));
                }
            }
            self.sent.rows = start + first + count;
        }
        Ok(())
    }

    async fn post(&self, call: &mut Call<'_>, key: &str, list: &SinkBatch) -> Result<()> {
        let (rows, count) = (list.labelled(self.mode, call.range.last())?, list.weights.len());
        call.request.set_json(JsonRows::new(&rows)?.list(0..count).into());
        call.request.set_header(IDEMPOTENCY_KEY, key)?;
        let request = &call.request;
        self.client.send(request, |response| self.check_taken(request, &response)).await.map_err(
            |error| {
                let row = row_text(list.rows.columns(), 0);
                match count {
                    _ if error.is_transient() => error,
                    1 => error.context(format!("row {row}")),
                    count => error.context(format!("{count} rows from {row} on")),
                }
            },
        )
    }
}

/// One attempt at a range.
struct Call<'a> {
    request: Request,
    range: &'a EpochRange,
    refusals: &'a mut dyn Refusals,
    /// Whether a refused list is sent again in halves.
    splits: bool,
}

#[async_trait]
impl Sink for HttpTarget {
    async fn prepare(&mut self) -> Result<()> {
        self.request().map(drop)
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        self.send_range(range, batches, &mut NoRefusals, false).await
    }

    async fn write_accepted(
        &mut self,
        range: &EpochRange,
        batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<Committable> {
        self.send_range(range, batches, refusals, true).await
    }
}
