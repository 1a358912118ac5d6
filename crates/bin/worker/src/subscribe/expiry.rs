//! Ends the subscriptions that nobody reads. Meta keeps when each last had a client.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use noetl_core::{Error, MB, Result, now_micros};
use noetl_pb::{LookupRequest, Record, TransactRequest};
use noetl_pipeline::tap;

use super::{RENEWAL, Tap, taps};
use crate::{catalog, state::WorkerState};

/// A subscription is dropped when no client has had it for this long, or it is this far behind.
const ABANDONED: Duration = Duration::from_secs(600);
const MAX_BACKLOG_BYTES: u64 = 256 * MB;
/// A client that has not renewed for this long counts as gone, though its worker did not say so.
const SILENT: Duration = Duration::from_secs(60);
const MAX_SUBSCRIPTIONS: usize = 64;
/// Starts the key of each subscription's [`Seen`].
const SEEN: &str = "subscription/";

/// When a subscription last had a client. It is stored as that time, and one more byte if the
/// client has left.
#[derive(Clone, Copy)]
struct Seen {
    at_micros: i64,
    has_left: bool,
}

impl Seen {
    fn encode(self) -> Bytes {
        self.at_micros.to_be_bytes().into_iter().chain(self.has_left.then_some(1)).collect()
    }

    fn decode(value: &[u8]) -> Option<Self> {
        let (at, left) = value.split_first_chunk()?;
        Some(Self { at_micros: i64::from_be_bytes(*at), has_left: !left.is_empty() })
    }

    fn is_older(self, than: Duration, now_micros: i64) -> bool {
        now_micros.saturating_sub(self.at_micros) > than.as_micros() as i64
    }

    fn has_client(self, now_micros: i64) -> bool {
        !self.has_left && !self.is_older(SILENT, now_micros)
    }

    fn has_expired(self, backlog_bytes: u64, now_micros: i64) -> bool {
        self.is_older(ABANDONED, now_micros) || backlog_bytes > MAX_BACKLOG_BYTES
    }
}

fn seen_key(id: u64) -> String {
    format!("{SEEN}{id}")
}

async fn all_seen(role: &WorkerState) -> Result<Vec<Record>> {
    let all = LookupRequest { key: SEEN.to_owned(), prefix: true, ..LookupRequest::default() };
    Ok(role.client.lookup(all).await?.records)
}

pub(super) async fn mark_seen(role: &WorkerState, id: u64, has_left: bool) -> Result<()> {
    let put = [(seen_key(id), Seen { at_micros: now_micros(), has_left }.encode())].into();
    role.client.transact(TransactRequest { put, ..TransactRequest::default() }).await?;
    Ok(())
}

/// At the limit, the subscription that must make way: the one longest without a client.
pub(super) async fn to_evict(role: &WorkerState) -> Result<Option<u64>> {
    let ids: Vec<_> = taps(&*role.latest().await?).map(|(id, _)| id).collect();
    if ids.len() < MAX_SUBSCRIPTIONS {
        return Ok(None);
    }
    let unconnected = all_seen(role).await?.into_iter().filter_map(|record| {
        let id = record.key.strip_prefix(SEEN)?.parse().ok().filter(|id| ids.contains(id))?;
        let seen = Seen::decode(&record.value)?;
        (!seen.has_client(now_micros())).then_some((seen.at_micros, id))
    });
    let (_, id) = unconnected.min().ok_or_else(|| {
        Error::exhausted(format!(
            "there are {MAX_SUBSCRIPTIONS} subscriptions already, and each has a client"
        ))
    })?;
    Ok(Some(id))
}

/// Runs on every worker; the first in the view does the work.
pub(crate) async fn expire_abandoned(role: Arc<WorkerState>) {
    loop {
        tokio::time::sleep(RENEWAL).await;
        let view = role.committed();
        let is_first = view.workers.first().is_some_and(|worker| worker.id == *role.id.borrow());
        if !is_first {
            continue;
        }
        let subscriptions: Vec<_> = taps(&view).collect();
        drop(view);
        for (id, tap) in &subscriptions {
            if let Err(error) = expire_if_abandoned(&role, *id, tap).await {
                tracing::warn!(%error, subscription = id, "a subscription could not be checked");
            }
        }
        if let Err(error) = forget_ended(&role, &subscriptions).await {
            tracing::debug!(%error, "ended subscriptions could not be forgotten");
        }
    }
}

async fn expire_if_abandoned(role: &WorkerState, id: u64, tap: &Tap) -> Result<()> {
    let request = LookupRequest { key: seen_key(id), ..LookupRequest::default() };
    let found = role.client.lookup(request).await?;
    let Some(seen) = found.records.first().and_then(|record| Seen::decode(&record.value)) else {
        return mark_seen(role, id, false).await;
    };
    if seen.has_expired(tap.log.backlog_bytes, now_micros()) {
        catalog::edit(role, |edit| {
            edit.remove_taps(|step| tap::subscription(step) == Some(id));
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Deletes the keys of taps that have gone, by expiry or with their relations. A recent key stays,
/// since its tap may be newer than `live`.
async fn forget_ended(role: &WorkerState, live: &[(u64, Tap)]) -> Result<()> {
    let mut records = all_seen(role).await?;
    records.retain(|record| {
        Seen::decode(&record.value).is_some_and(|seen| seen.is_older(ABANDONED, now_micros()))
            && live.iter().all(|(id, _)| record.key != seen_key(*id))
    });
    if !records.is_empty() {
        let delete = records.into_iter().map(|record| record.key).collect();
        role.client.transact(TransactRequest { delete, ..TransactRequest::default() }).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_expires_after_ten_idle_minutes_or_when_far_behind() {
        // Idle seconds, whether the client left, the backlog in MB: has a client, has expired.
        for (idle, has_left, backlog, expected) in [
            (0, false, 0, (true, false)),
            (60, false, 256, (true, false)),
            (61, false, 0, (false, false)),
            (0, true, 0, (false, false)),
            (600, true, 0, (false, false)),
            (601, true, 0, (false, true)),
            (601, false, 0, (false, true)),
            (0, false, 257, (true, true)),
            // Another worker's clock is ahead.
            (-900, false, 0, (true, false)),
        ] {
            let at_micros = 1_700_000_000_000_000;
            let seen = Seen::decode(&Seen { at_micros, has_left }.encode()).unwrap();
            let now = at_micros + idle * 1_000_000;
            let found = (seen.has_client(now), seen.has_expired(backlog * MB, now));
            assert_eq!(found, expected, "{idle} s, left: {has_left}, {backlog} MB");
        }
    }
}
