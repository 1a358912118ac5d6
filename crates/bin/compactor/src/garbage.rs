//! Deletes runs that were replaced or never committed. Meta alone decides which those are, and
//! objects that are not runs are never touched.

use std::{collections::HashMap, future::ready, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::Result;
use noetl_pb::{FindGarbageRequest, RunId, StatusRequest};
use noetl_state::{RUN_FOLDER, parse_run_path, run_path};
use object_store::path::Path;
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::{CompactorState, metrics::METRICS};

/// The time between collections is this after a merge, and doubles from there.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(30);
const OBJECTS_PER_CALL: usize = 10_000;
/// Lets a short-lived process finish the collection that it began at its start.
const STOP_GRACE: Duration = Duration::from_millis(100);

pub(crate) async fn collect(role: Arc<CompactorState>) {
    let mut wait = MIN_INTERVAL;
    while !role.stop.is_cancelled() {
        tokio::select! {
            outcome = collect_once(&role) => if let Err(error) = outcome {
                warn!(%error, "garbage collection failed");
                METRICS.failures.inc();
            },
            () = role.stopped_for(STOP_GRACE) => return,
        }
        let next_wait = async {
            tokio::select! {
                () = sleep(wait) => MAX_INTERVAL.min(wait * 2),
                () = role.merged.notified() => {
                    sleep(MIN_INTERVAL).await;
                    MIN_INTERVAL
                }
            }
        };
        wait = role.stop.run_until_cancelled(next_wait).await.unwrap_or(wait);
    }
}

async fn collect_once(role: &CompactorState) -> Result<()> {
    role.check_store(&role.client.status(StatusRequest {}).await?.cluster_id).await?;
    let listing = role.objects.list(Some(&Path::from(RUN_FOLDER)));
    let runs = listing.try_filter_map(|object| {
        ready(Ok(parse_run_path(&object.location).map(|id| (id, object.size))))
    });
    let mut pages = runs.try_chunks(OBJECTS_PER_CALL);
    let (mut objects, mut bytes) = (0, 0);
    while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
        let mut sizes: HashMap<RunId, u64> = page.into_iter().collect();
        let request = FindGarbageRequest { listed: sizes.keys().copied().collect() };
        let garbage = role.client.find_garbage(request).await?.garbage;
        let freed_bytes: u64 = garbage.iter().filter_map(|id| sizes.remove(id)).sum();
        delete(role, garbage).await?;
        METRICS.deleted_bytes.inc_by(freed_bytes);
        objects += sizes.len();
        bytes += sizes.values().sum::<u64>();
    }
    METRICS.stored_objects.set(objects as i64);
    METRICS.stored_bytes.set(bytes as i64);
    Ok(())
}

async fn delete(role: &CompactorState, garbage: Vec<RunId>) -> Result<()> {
    if garbage.is_empty() {
        return Ok(());
    }
    // An older copy of the catalog may still name these runs, and a newer one may have written them.
    role.fence.renew().await?;
    let paths = stream::iter(garbage).map(|id| Ok(run_path(id.lease, id.sequence)));
    let mut deletes = role.objects.delete_stream(paths.boxed());
    while let Some(deleted) = deletes.next().await {
        match deleted {
            // Another compactor got there first.
            Err(object_store::Error::NotFound { .. }) => {}
            deleted => {
                let path = deleted?;
                debug!(%path, "deleted");
                METRICS.deleted_objects.inc();
            }
        }
    }
    Ok(())
}
