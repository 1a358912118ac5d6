//! The typed gRPC client for meta. It finds the leader from any member's address.
//!
//! Every call is safe to repeat: it carries a request id, and meta applies each id once. So a call
//! is retried until it gets an answer or times out; see [`Client::with_patience`].

mod calls;
mod watch;

use std::{collections::VecDeque, future::pending, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use noetl_core::{Error, Result};
use noetl_net::{Channel, LEADER_METADATA, REQUEST_METADATA, Security};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Request, Response, Status};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(20);
/// A member that takes longer than this over a short call may be frozen, so the others are asked.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_millis(100);
/// The most members that are remembered: those given to `new`, and those that others named as
/// leader.
const MAX_MEMBERS: usize = 16;

/// A connection to the meta cluster. Each call goes to the current leader. Clones share channels.
#[derive(Clone)]
pub struct Client {
    connections: Arc<Connections>,
    patience: Duration,
}

struct Connections {
    security: Security,
    /// Each member's address, with its channel once that has been used.
    members: Mutex<Vec<(String, Option<Channel>)>>,
    /// The last member that answered as leader.
    leader: tokio::sync::watch::Sender<String>,
}

/// Whether a healthy leader answers a call promptly, or may hold it until something happens.
#[derive(Clone, Copy, PartialEq)]
enum CallKind {
    Quick,
    LongPoll,
}

type Attempt<T> = BoxFuture<'static, Result<Response<T>, Status>>;

impl Client {
    pub fn new(addresses: &[String], security: Security) -> Self {
        let members: Vec<_> = addresses.iter().map(|at| (at.trim().to_owned(), None)).collect();
        let first = members.first().map(|(address, _)| address.clone()).unwrap_or_default();
        let leader = tokio::sync::watch::Sender::new(first);
        let connections = Connections { security, members: Mutex::new(members), leader };
        Self { connections: Arc::new(connections), patience: DEFAULT_PATIENCE }
    }

    /// A client on the same connections that looks for a leader this long before it gives up.
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { connections: self.connections.clone(), patience }
    }

    pub fn security(&self) -> &Security {
        &self.connections.security
    }

    async fn call<M: Clone, T>(
        &self,
        kind: CallKind,
        message: M,
        send: fn(Channel, Request<M>) -> Attempt<T>,
    ) -> Result<T> {
        let id = rand::random::<u64>().max(1);
        let mut search = LeaderSearch::new(self);
        loop {
            let address = search.next().await?;
            let mut request = Request::new(message.clone());
            request.metadata_mut().insert(REQUEST_METADATA, id.into());
            let attempt = send(self.channel(&address)?, request);
            let limit = search.attempt_timeout(kind);
            let status = tokio::select! {
                answer = timeout(limit, attempt) => match answer {
                    Ok(Ok(response)) => {
                        self.found_leader(address);
                        return Ok(response.into_inner());
                    }
                    Ok(Err(status)) => status,
                    Err(_) => Status::deadline_exceeded("no answer"),
                },
                leader = self.leader_other_than(&address) => {
                    search.queue.push_front(leader);
                    continue;
                }
            };
            search.failed(address, status)?;
        }
    }

    fn channel(&self, address: &str) -> Result<Channel> {
        let mut members = self.connections.members.lock();
        let known = members.iter().position(|(known, _)| known == address);
        if let Some(channel) = known.and_then(|index| members[index].1.clone()) {
            return Ok(channel);
        }
        let channel = self.connections.security.channel(address)?;
        match known {
            Some(index) => members[index].1 = Some(channel.clone()),
            None => {
                members.truncate(MAX_MEMBERS - 1);
                members.push((address.to_owned(), Some(channel.clone())));
            }
        }
        Ok(channel)
    }

    fn found_leader(&self, address: String) {
        if *self.connections.leader.borrow() != address {
            self.connections.leader.send_replace(address);
        }
    }

    /// Resolves when a concurrent call finds that the leader is not at `address`.
    async fn leader_other_than(&self, address: &str) -> String {
        let mut leader = self.connections.leader.subscribe();
        while leader.changed().await.is_ok() {
            let now = leader.borrow_and_update().clone();
            if now != address {
                return now;
            }
        }
        pending().await
    }
}

/// One call's search for the leader. Each round tries every member once.
struct LeaderSearch<'a> {
    client: &'a Client,
    queue: VecDeque<String>,
    /// The members that have failed in this round.
    tried: Vec<String>,
    rounds: u32,
    failing_since: Option<Instant>,
    /// The most informative error so far, which is returned if the search times out.
    cause: Option<Error>,
}

impl<'a> LeaderSearch<'a> {
    fn new(client: &'a Client) -> Self {
        let queue = VecDeque::from([client.connections.leader.borrow().clone()]);
        Self { client, queue, tried: Vec::new(), rounds: 0, failing_since: None, cause: None }
    }

    async fn next(&mut self) -> Result<String> {
        loop {
            if self.failing_since.is_some_and(|since| since.elapsed() >= self.client.patience) {
                return Err(self.cause.take().unwrap_or_else(|| Error::unavailable("no answer")));
            }
            let untried = self.queue.pop_front().or_else(|| {
                let members = self.client.connections.members.lock();
                members.iter().map(|(at, _)| at).find(|at| !self.tried.contains(at)).cloned()
            });
            match untried {
                Some(address) if address.is_empty() => {
                    return Err(Error::invalid("meta's address is empty"));
                }
                Some(address) => return Ok(address),
                None => {
                    self.rounds += 1;
                    // A member that has just failed to answer goes last.
                    self.queue.extend(self.tried.drain(..).rev());
                    sleep(MAX_BACKOFF.min(Duration::from_millis(10) * self.rounds)).await;
                }
            }
        }
    }

    fn attempt_timeout(&self, kind: CallKind) -> Duration {
        match kind {
            CallKind::LongPoll => Duration::MAX,
            CallKind::Quick if self.client.connections.members.lock().len() == 1 => {
                self.client.patience
            }
            CallKind::Quick => {
                let waited = self.failing_since.map_or(Duration::ZERO, |since| since.elapsed());
                FIRST_ATTEMPT_TIMEOUT.max(waited / 3)
            }
        }
    }

    /// Notes a failure, or returns it if another attempt would get the same answer.
    fn failed(&mut self, address: String, status: Status) -> Result<()> {
        let hint = status.metadata().get(LEADER_METADATA).and_then(|at| at.to_str().ok());
        let hint = hint.map(str::to_owned);
        let timed_out = status.code() == Code::DeadlineExceeded;
        let error = Error::from(status);
        if !error.is_transient() {
            return Err(error);
        }
        if self.failing_since.is_none() {
            let waited =
                if timed_out { self.attempt_timeout(CallKind::Quick) } else { Duration::ZERO };
            self.failing_since = Some(Instant::now() - waited);
        }
        // A member's own reason for refusing is more useful than another's failure to connect.
        if hint.is_some() {
            self.cause = Some(error);
        } else if self.cause.is_none() {
            self.cause = Some(error.context(format!("cannot reach meta at {address}")));
        }
        self.queue.retain(|queued| *queued != address);
        if !self.tried.contains(&address) {
            self.tried.push(address);
        }
        if let Some(leader) = hint.filter(|at| !at.is_empty() && !self.tried.contains(at)) {
            self.queue.push_front(leader);
        }
        Ok(())
    }
}
