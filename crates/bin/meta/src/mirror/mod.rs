//! Copies the history to PostgreSQL and JetStream, in the background, so that no commit waits.
//!
//! How far each copy has got is in the state, so a new leader carries on. Both copies tolerate a
//! repeat. What leaves the bounded history while a target is down is not copied.

mod nats;
mod postgres;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use noetl_core::{Result, Secret};
use tokio::time::sleep;

use crate::{
    leader::Leader,
    state::{History, Mirrored, Op},
};

const BATCH_ENTRIES: usize = 1000;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

trait Target: Sized + Send + 'static {
    const NAME: &str;

    fn is_behind(history: &History) -> bool;

    fn connect(leader: &Leader) -> impl Future<Output = Result<Self>> + Send;

    /// Copies the next batch, and says how far that reached.
    fn copy(&mut self, leader: &Leader) -> impl Future<Output = Result<Mirrored>> + Send;
}

fn is_set(url: &Option<Secret>) -> bool {
    url.as_ref().is_some_and(|url| !url.expose().is_empty())
}

pub(crate) fn start(leader: &Arc<Leader>) {
    let settings = &leader.node.settings;
    if is_set(&settings.postgres_url) {
        leader.spawn(copy_continuously::<postgres::Tables>(leader.clone()));
    }
    if is_set(&settings.nats_url) {
        leader.spawn(copy_continuously::<nats::Events>(leader.clone()));
    }
}

pub(crate) async fn caught_up(leader: &Leader) {
    let settings = &leader.node.settings;
    let behind = |history: &History| {
        is_set(&settings.postgres_url) && postgres::Tables::is_behind(history)
            || is_set(&settings.nats_url) && nats::Events::is_behind(history)
    };
    leader.node.replica.until(|state| (!behind(&state.history)).then_some(())).await;
}

async fn copy_continuously<T: Target>(leader: Arc<Leader>) {
    let mut connection = None;
    let mut backoff = FIRST_BACKOFF;
    loop {
        leader.node.replica.until(|state| T::is_behind(&state.history).then_some(())).await;
        let copied = async {
            let mut target = match connection.take() {
                Some(target) => target,
                None => T::connect(&leader).await?,
            };
            let reached = target.copy(&leader).await?;
            leader.propose(Op::Mirrored(reached)).await.map(|_| target)
        };
        match copied.await {
            Ok(target) => (connection, backoff) = (Some(target), FIRST_BACKOFF),
            // The connection is dropped, and connecting again creates a missing stream or table.
            Err(error) => {
                tracing::warn!("cannot copy the history to {}: {error}", T::NAME);
                sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
            }
        }
    }
}

/// The next batch of entries after an id.
fn after<T>(entries: &BTreeMap<u64, T>, id: u64) -> impl Iterator<Item = (&u64, &T)> + Clone {
    entries.range(id + 1..).take(BATCH_ENTRIES)
}

fn payload(json: &str) -> serde_json::Value {
    serde_json::from_str(json).unwrap_or_else(|_| serde_json::json!({}))
}

fn timestamp(micros: i64) -> Option<chrono::DateTime<chrono::Utc>> {
    chrono::DateTime::from_timestamp_micros(micros)
}
