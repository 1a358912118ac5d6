//! The requests that have been accepted, until their rows are durable. Rows are numbered as they come.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
    time::Instant,
};

use async_stream::try_stream;
use bytes::Bytes;
use noetl_connect::{
    DecodeOptions, Decoder, Fetched, Fetches, MAX_PUSHED_BYTES, Refusal, Start, Subscription,
    resume,
};
use noetl_core::{Result, now_micros};
use noetl_format::json::Document;
use noetl_messages::{Batch, Message, Reading};
use noetl_options::Rate;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

/// Past either, the pipeline is behind, and requests are refused.
const WAITING_REQUESTS: usize = 1024;
const WAITING_BYTES: usize = MAX_PUSHED_BYTES;

/// Rows that are taken, or dropped as a repeat, together.
pub(crate) struct Delivery {
    pub id: Option<Bytes>,
    pub rows: Vec<Document>,
}

pub(crate) struct Inbox {
    queue: mpsc::Sender<Vec<Fetched>>,
    keeps_headers: bool,
    state: Mutex<State>,
}

struct State {
    next: u64,
    waiting: VecDeque<Waiting>,
    /// Finds bad rows, unless the pipeline is to set them aside.
    checker: Option<Box<dyn Decoder>>,
    allowance: Option<Allowance>,
}

struct Waiting {
    /// The number after its last row.
    end: u64,
    bytes: usize,
    durable: oneshot::Sender<()>,
}

/// A token bucket.
struct Allowance {
    rate: Rate,
    requests: f64,
    as_of: Instant,
}

impl Allowance {
    fn take(&mut self) -> bool {
        let (most, now) = (f64::from(self.rate.requests), Instant::now());
        self.requests =
            most.min(self.requests + most * (now - self.as_of).div_duration_f64(self.rate.per));
        self.as_of = now;
        let is_allowed = self.requests >= 1.0;
        self.requests -= f64::from(is_allowed);
        is_allowed
    }
}

fn fetched(next: u64) -> Result<Fetched> {
    Ok(Fetched {
        offset: resume::encode(&next)?,
        position: next,
        caught_up: true,
        ..Fetched::default()
    })
}

impl Inbox {
    pub(crate) fn open(
        subscription: Subscription,
        rate: Option<Rate>,
    ) -> Result<(Weak<Self>, Fetches)> {
        let Subscription { partitions, columns, is_lenient } = subscription;
        let next = match partitions.first() {
            Some((_, Start::After(offset))) => resume::decode(offset)?,
            _ => 0,
        };
        let checker =
            || noetl_messages::decoder(&Reading::default(), &columns, DecodeOptions::default());
        let allowance = rate.map(|rate| Allowance {
            rate,
            requests: rate.requests.into(),
            as_of: Instant::now(),
        });
        let state = State {
            next,
            waiting: VecDeque::new(),
            checker: (!is_lenient).then(checker).transpose()?,
            allowance,
        };
        let (queue, mut requests) = mpsc::channel(WAITING_REQUESTS);
        let keeps_headers = columns.iter().any(|column| column.name == "_headers");
        let inbox = Arc::new(Self { queue, keeps_headers, state: Mutex::new(state) });
        let handle = Arc::downgrade(&inbox);
        let fetches = try_stream! {
            let _inbox = inbox;
            yield fetched(next)?;
            while let Some(request) = requests.recv().await {
                for part in request {
                    yield part;
                }
            }
        };
        Ok((handle, Box::pin(fetches)))
    }

    /// What it returns resolves once the rows are durable.
    pub(crate) fn add(
        &self,
        deliveries: Vec<Delivery>,
        headers: &BTreeMap<String, String>,
    ) -> Result<oneshot::Receiver<()>, Refusal> {
        let headers = serde_json::to_vec(headers).ok().filter(|_| self.keeps_headers);
        let rows = deliveries.iter().flat_map(|delivery| &delivery.rows);
        let bytes: usize =
            rows.map(|row| row.text().len() + headers.as_ref().map_or(0, Vec::len)).sum();
        if bytes > WAITING_BYTES {
            return Err(Refusal::new(
                413,
                format!("the rows, each with the headers, are over {} MB", WAITING_BYTES >> 20),
            ));
        }
        let state = &mut *self.state.lock();
        let behind = || Refusal::new(429, "the pipeline is behind");
        let waiting_bytes: usize = state.waiting.iter().map(|own| own.bytes).sum();
        if state.waiting.len() >= WAITING_REQUESTS || waiting_bytes + bytes > WAITING_BYTES {
            return Err(behind());
        }
        if state.allowance.as_mut().is_some_and(|allowance| !allowance.take()) {
            return Err(Refusal::new(429, "there are more requests than `rate` allows"));
        }
        let (mut end, mut parts, time_micros) = (state.next, Vec::new(), Some(now_micros()));
        let failed = |error| Refusal::new(500, error);
        for Delivery { id, rows } in deliveries {
            let mut batch = Batch::new("the webhook".to_owned(), 0);
            for row in &rows {
                batch.push(Message {
                    offset: end,
                    time_micros,
                    value: Some(row.text()),
                    headers: headers.as_deref(),
                    ..Message::default()
                });
                end += 1;
            }
            let Some(chunk) = batch.into_chunk() else { continue };
            if let Some(checker) = &mut state.checker
                && let Some((error, _)) = checker.decode(&chunk).map_err(failed)?.rejected.first()
            {
                return Err(Refusal::new(422, error));
            }
            parts.push(Fetched { chunk: Some(chunk), id, ..fetched(end).map_err(failed)? });
        }
        let (durable, answer) = oneshot::channel();
        if parts.is_empty() {
            _ = durable.send(());
            return Ok(answer);
        }
        self.queue.try_send(parts).map_err(|_| behind())?;
        state.next = end;
        state.waiting.push_back(Waiting { end, bytes, durable });
        Ok(answer)
    }

    /// The rows before this number are durable.
    pub(crate) fn confirm(&self, next: u64) {
        let waiting = &mut self.state.lock().waiting;
        while let Some(request) = waiting.pop_front_if(|request| request.end <= next) {
            _ = request.durable.send(());
        }
    }
}
