//! A wait that a server asks of one request holds for all that have its credential, in every step and
//! on every worker. They learn of it from a shared record.

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_connect::{Environment, Records, resume};
use noetl_core::{Result, now_micros};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use crate::{limits::MAX_WAIT, request::Request};

/// The record is read at most this often, and only while there are requests to send.
const READ_EVERY: Duration = Duration::from_millis(50);
/// Requests go on without the record if it takes longer than this.
const RECORD_TIMEOUT: Duration = Duration::from_secs(1);
const WARN_OF_WAIT: Duration = Duration::from_secs(10);
const MAX_SERVERS: usize = 1024;

pub(crate) struct Pauses {
    step: String,
    records: Arc<dyn Records>,
    servers: Mutex<HashMap<String, Server>>,
}

#[derive(Default)]
struct Server {
    until_micros: i64,
    read_at: Option<Instant>,
    warned_until_micros: i64,
}

fn key(request: &Request) -> String {
    let server = format!("{} {}", request.url.origin().ascii_serialization(), request.credential);
    format!("http-pause/{:016x}", xxh3_64(server.as_bytes()))
}

impl Pauses {
    pub(crate) fn new(environment: &Environment) -> Self {
        let (step, records) = (environment.step.clone(), environment.records.clone());
        Self { step, records, servers: Mutex::default() }
    }

    fn with<T>(&self, key: &str, change: impl FnOnce(&mut Server) -> T) -> T {
        let mut servers = self.servers.lock();
        if servers.len() > MAX_SERVERS {
            servers.clear();
        }
        change(servers.entry(key.to_owned()).or_default())
    }

    pub(crate) async fn begin(&self, request: &Request, wait: Duration) {
        let (key, until) = (key(request), now_micros() + wait.as_micros() as i64);
        self.with(&key, |server| server.until_micros = server.until_micros.max(until));
        _ = timeout(RECORD_TIMEOUT, self.exchange(&key, until)).await;
    }

    /// Returns once there is no pause, and says whether there was one.
    pub(crate) async fn wait(&self, request: &Request) -> bool {
        let (key, mut has_waited) = (key(request), false);
        loop {
            let is_due = self.with(&key, |server| {
                let is_due = server.read_at.is_none_or(|at| at.elapsed() > READ_EVERY);
                server.read_at = if is_due { Some(Instant::now()) } else { server.read_at };
                is_due
            });
            if is_due {
                _ = timeout(RECORD_TIMEOUT, self.exchange(&key, 0)).await;
            }
            let (until, is_news) = self.with(&key, |server| {
                let last = std::mem::replace(&mut server.warned_until_micros, server.until_micros);
                (server.until_micros, last != server.until_micros)
            });
            let Ok(left @ 1..) = u64::try_from(until - now_micros()) else { return has_waited };
            let left = Duration::from_micros(left).min(MAX_WAIT);
            if is_news && left > WARN_OF_WAIT {
                let (step, request, seconds) = (&self.step, request.label(), left.as_secs());
                tracing::warn!(step, request, seconds, "waiting, as the server has asked");
            }
            sleep(left).await;
            has_waited = true;
        }
    }

    /// Learns the record's time, and raises it to `own`. A record whose time has passed is deleted.
    async fn exchange(&self, key: &str, own: i64) -> Result<()> {
        loop {
            let record = self.records.get(key).await?;
            let shared: i64 = if record.revision == 0 { 0 } else { resume::decode(&record.value)? };
            self.with(key, |server| server.until_micros = server.until_micros.max(shared));
            let value = match own > shared {
                true => Some(resume::encode(&own)?),
                false if record.revision == 0 || shared > now_micros() => return Ok(()),
                false => None,
            };
            if self.records.swap(key, record.revision, value).await?.is_some() {
                return Ok(());
            }
        }
    }
}
