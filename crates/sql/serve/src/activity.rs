//! This worker's open sessions, and the removal of what ended ones have left in the catalog.

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_catalog::{Catalog, TEMPORARY};
use noetl_core::Result;
use parking_lot::Mutex;

use crate::{advisory, sequences, server::ServerState};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// As PostgreSQL's `track_activity_query_size`.
const QUERY_BYTES: usize = 1024;

/// A row of `pg_stat_activity`.
#[derive(Clone, Default)]
pub(crate) struct Activity {
    pub process_id: i32,
    pub user: String,
    pub database: String,
    pub application: String,
    pub state: &'static str,
    pub query: String,
    pub started_micros: i64,
    pub query_micros: Option<i64>,
    pub transaction_micros: Option<i64>,
}

impl Activity {
    pub(crate) fn start(&mut self, query: &str) {
        (self.state, self.query_micros) = ("active", Some(noetl_core::now_micros()));
        query[..query.floor_char_boundary(QUERY_BYTES)].clone_into(&mut self.query);
    }
}

/// By the session's temporary schema.
#[derive(Default)]
pub(crate) struct Activities(Mutex<HashMap<String, Arc<Mutex<Activity>>>>);

impl Activities {
    /// Returns a name for the session's temporary schema, which says which worker it is on.
    pub(crate) fn open(&self, worker: u64, activity: Arc<Mutex<Activity>>) -> String {
        let schema = format!("{TEMPORARY}{worker}_{}", rand::random::<u64>() >> 16);
        self.0.lock().insert(schema.clone(), activity);
        schema
    }

    pub(crate) fn has(&self, schema: &str) -> bool {
        self.0.lock().contains_key(schema)
    }

    pub(crate) fn close(&self, schema: &str) {
        self.0.lock().remove(schema);
    }

    pub(crate) fn all(&self) -> Vec<Activity> {
        self.0.lock().values().map(|activity| activity.lock().clone()).collect()
    }
}

/// Drops the temporary and uncommitted objects of the sessions whose schemas `is_over` picks.
pub(crate) async fn drop_temporary(
    server: &ServerState,
    is_over: impl Fn(&str) -> bool,
) -> Result<()> {
    let catalog: Arc<Catalog> = server.engine.committed().catalog.clone();
    let is_left = |schema: &str| {
        schema.starts_with(TEMPORARY) && catalog.is_sql_schema(schema) && is_over(schema)
    };
    let ids: Vec<u64> = catalog
        .objects()
        .filter(|object| is_left(catalog.name_of(object).0))
        .map(|object| object.id)
        .collect();
    if !ids.is_empty() {
        server.engine.edit(&|edit| edit.drop(&ids, true).map(|()| 0)).await?;
    }
    Ok(())
}

/// Whether the session with this temporary schema is known to have ended.
pub(crate) fn is_over(server: &ServerState, schema: &str) -> bool {
    match schema
        .trim_start_matches(TEMPORARY)
        .split('_')
        .next()
        .and_then(|id| id.parse::<u64>().ok())
    {
        Some(id) if id == server.engine.worker_id() => !server.activities.has(schema),
        Some(id) => server.engine.committed().workers.iter().all(|other| other.id != id),
        None => false,
    }
}

pub(crate) async fn drop_abandoned(server: &ServerState) {
    let mut swept = Vec::new();
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        server.http_sessions.close_expired();
        let dropped = drop_temporary(server, |schema| is_over(server, schema)).await;
        let dropped = dropped.and(advisory::release_unheld(server).await);
        if let Err(error) = dropped.and(sequences::forget_dropped(server, &mut swept).await) {
            tracing::warn!(%error, "what an ended session left behind is not dropped yet");
        }
    }
}
