//! What the store needs from the rest of the cluster: a consistent map, and a way to other workers.

use std::{collections::BTreeMap, ops::Bound, time::Duration};

use async_trait::async_trait;
use futures::future::{BoxFuture, pending};
use noetl_core::{Error, Result};
use noetl_meta_client::Client;
use noetl_net::{Channel, Security};
use noetl_pb::{
    LookupRequest, LookupResponse, Record, StatusRequest, TransactRequest, TransactResponse,
    WorkerInfo,
};
use parking_lot::Mutex;

const PAGE_RECORDS: usize = 1000;
const MEMBERSHIP_POLL: Duration = Duration::from_secs(1);

/// A connection to another worker.
pub struct Peer {
    pub channel: Channel,
    /// Resolves once meta no longer lists the worker. A frozen worker keeps its connections open,
    /// so the channel would not tell.
    pub gone: BoxFuture<'static, ()>,
}

/// The transactional key-value map that holds the store's records, and the list of workers. In a
/// cluster this is meta; `lookup` and `transact` are the calls of its `Registry` service.
#[async_trait]
pub trait Registry: Send + Sync {
    async fn lookup(&self, request: LookupRequest) -> Result<LookupResponse>;
    async fn transact(&self, request: TransactRequest) -> Result<TransactResponse>;
    /// Reaches a worker by name, since its address may change when it restarts.
    async fn worker(&self, name: &str) -> Result<Peer>;
}

#[async_trait]
impl Registry for Client {
    async fn lookup(&self, request: LookupRequest) -> Result<LookupResponse> {
        Client::lookup(self, request).await
    }

    async fn transact(&self, request: TransactRequest) -> Result<TransactResponse> {
        Client::transact(self, request).await
    }

    async fn worker(&self, name: &str) -> Result<Peer> {
        let found = list_workers(self).await?.find(|worker| worker.name == name);
        let (WorkerInfo { id, address, .. }, client) =
            (found.ok_or_else(|| absent(name))?, self.clone());
        let gone = async move {
            // While meta does not answer, nobody is known to have gone.
            while !list_workers(&client)
                .await
                .is_ok_and(|mut all| all.all(|worker| worker.id != id))
            {
                tokio::time::sleep(MEMBERSHIP_POLL).await;
            }
        };
        Ok(Peer { channel: self.security().channel(&address)?, gone: Box::pin(gone) })
    }
}

async fn list_workers(client: &Client) -> Result<impl Iterator<Item = WorkerInfo> + use<>> {
    let workers = client.status(StatusRequest {}).await?.workers;
    Ok(workers.into_iter().filter_map(|status| status.worker))
}

fn absent(worker: &str) -> Error {
    Error::unavailable(format!("worker `{worker}` is not in the cluster"))
}

/// A registry in this process's memory, for using the store with no meta.
#[derive(Default)]
pub struct LocalRegistry {
    records: Mutex<(u64, BTreeMap<String, Record>)>,
    workers: Mutex<BTreeMap<String, (String, Security)>>,
}

impl LocalRegistry {
    pub fn add_worker(&self, name: &str, address: &str, security: Security) {
        self.workers.lock().insert(name.to_owned(), (address.to_owned(), security));
    }
}

#[async_trait]
impl Registry for LocalRegistry {
    async fn lookup(&self, request: LookupRequest) -> Result<LookupResponse> {
        let (_, records) = &*self.records.lock();
        if !request.prefix {
            let records = records.get(&request.key).cloned().into_iter().collect();
            return Ok(LookupResponse { records, more: false });
        }
        let from = match request.after >= request.key {
            true => Bound::Excluded(request.after),
            false => Bound::Included(request.key.clone()),
        };
        let mut found = (records.range((from, Bound::Unbounded)).map(|(_, record)| record))
            .take_while(|record| record.key.starts_with(&request.key));
        let records = found.by_ref().take(PAGE_RECORDS).cloned().collect();
        Ok(LookupResponse { records, more: found.next().is_some() })
    }

    async fn transact(&self, request: TransactRequest) -> Result<TransactResponse> {
        let (revision, records) = &mut *self.records.lock();
        let applied = (request.expect.iter())
            .all(|(key, expected)| records.get(key).map_or(0, |found| found.revision) == *expected);
        if applied {
            *revision += 1;
            for (key, value) in request.put {
                records.insert(key.clone(), Record { key, value, revision: *revision });
            }
            for key in &request.delete {
                records.remove(key);
            }
        }
        Ok(TransactResponse { applied, revision: *revision })
    }

    async fn worker(&self, name: &str) -> Result<Peer> {
        let workers = self.workers.lock();
        let (address, security) = workers.get(name).ok_or_else(|| absent(name))?;
        Ok(Peer { channel: security.channel(address)?, gone: Box::pin(pending()) })
    }
}
