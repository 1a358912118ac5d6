//! Advisory locks. Each is a record in meta's registry that names its session, so it holds on every worker.

use std::{collections::HashMap, time::Duration};

use noetl_core::{Error, Result};
use noetl_pb::{LookupRequest, TransactRequest};
use parking_lot::Mutex;

use crate::{activity, server::ServerState};

const PREFIX: &str = "advisory/1/";
const MAX_LOCKS: usize = 10_000;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Why a session holds a lock. With neither reason its record is still to be deleted.
#[derive(Default)]
pub(crate) struct Hold {
    /// How many unlocks it takes.
    pub count: u64,
    pub until_commit: bool,
}

/// The locks of this worker's sessions, by session and key.
#[derive(Default)]
pub(crate) struct AdvisoryLocks {
    holds: Mutex<HashMap<(String, String), Hold>>,
    /// Keeps a record's deletion from overtaking its session's next lock.
    turn: tokio::sync::Mutex<()>,
}

impl AdvisoryLocks {
    /// Changes the session's holds, each given with its key. Call [`release_unheld`] if it has any.
    pub(crate) fn change(&self, session: &str, mut change: impl FnMut(&str, &mut Hold)) -> bool {
        let mut holds = self.holds.lock();
        let own = holds.iter_mut().filter(|((holder, _), _)| holder == session);
        own.map(|((_, key), hold)| change(key, hold)).count() > 0
    }
}

/// The session that a lock's record names, and the record's revision.
async fn holder(server: &ServerState, key: &str) -> Result<Option<(String, u64)>> {
    let request = LookupRequest { key: format!("{PREFIX}{key}"), ..Default::default() };
    let record = server.engine.client().lookup(request).await?.records.pop();
    Ok(record.map(|record| (String::from_utf8_lossy(&record.value).into(), record.revision)))
}

pub(crate) async fn try_lock(
    server: &ServerState,
    session: &str,
    key: &str,
    until_commit: bool,
) -> Result<bool> {
    let (locks, record) = (&server.advisory_locks, format!("{PREFIX}{key}"));
    if !server.activities.has(session) {
        return Err(crate::sql::unsupported("an advisory lock inside a write"));
    }
    if locks.holds.lock().len() >= MAX_LOCKS {
        return Err(Error::exhausted(format!("a worker holds at most {MAX_LOCKS} advisory locks"))
            .with_sqlstate("53200"));
    }
    let _turn = locks.turn.lock().await;
    let old = holder(server, key).await?;
    if old.as_ref().is_some_and(|(other, _)| other != session && !activity::is_over(server, other))
    {
        return Ok(false);
    }
    // Noted first, so that the record is deleted even if meta's answer is lost.
    let own = (session.to_owned(), key.to_owned());
    locks.holds.lock().entry(own.clone()).or_default();
    let expect = [(record.clone(), old.map_or(0, |old| old.1))].into();
    let request = TransactRequest {
        expect,
        put: [(record, session.to_owned().into())].into(),
        delete: Vec::new(),
    };
    let is_taken = server.engine.client().transact(request).await?.applied;
    if let Some(hold) = locks.holds.lock().get_mut(&own).filter(|_| is_taken) {
        hold.count += u64::from(!until_commit);
        hold.until_commit |= until_commit;
    }
    Ok(is_taken)
}

pub(crate) async fn lock(
    server: &ServerState,
    session: &str,
    key: &str,
    until_commit: bool,
) -> Result<()> {
    while !try_lock(server, session, key, until_commit).await? {
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

/// Deletes the records of the locks that their sessions have given up, or ended with.
pub(crate) async fn release_unheld(server: &ServerState) -> Result<()> {
    let (locks, _turn) = (&server.advisory_locks, server.advisory_locks.turn.lock().await);
    let is_unheld = |((session, _), hold): &(&(String, String), &Hold)| {
        hold.count == 0 && !hold.until_commit || !server.activities.has(session)
    };
    let unheld =
        Vec::from_iter(locks.holds.lock().iter().filter(is_unheld).map(|(own, _)| own.clone()));
    for own in unheld {
        if let Some((_, revision)) =
            holder(server, &own.1).await?.filter(|holder| holder.0 == own.0)
        {
            let record = format!("{PREFIX}{}", own.1);
            let request = TransactRequest {
                expect: [(record.clone(), revision)].into(),
                delete: vec![record],
                ..Default::default()
            };
            server.engine.client().transact(request).await?;
        }
        locks.holds.lock().remove(&own);
    }
    Ok(())
}
