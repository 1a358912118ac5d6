//! Sessions that last over several HTTP requests, as the console's SQL box needs.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use noetl_core::{Error, Result};
use noetl_net::Caller;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::{server::ServerState, session::Session};

/// HTTP does not say when a client has gone.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

type Shared = Arc<tokio::sync::Mutex<KeptSession>>;

/// By id, each with the role that opened it.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<String, (String, Shared)>>);

pub(super) struct KeptSession {
    pub session: Session,
    pub last_used: Instant,
    last_number: u64,
}

impl KeptSession {
    fn has_expired(&self) -> bool {
        let in_transaction =
            self.session.transaction.as_ref().and(self.session.variables.idle_timeout);
        self.last_used.elapsed() > in_transaction.unwrap_or(IDLE_LIMIT).min(IDLE_LIMIT)
    }

    /// A browser sends a request again if its connection closes with no answer.
    pub(super) fn refuse_repeat(&mut self, number: Option<u64>) -> Result<()> {
        let Some(number) = number else { return Ok(()) };
        if number <= self.last_number {
            let message = "the connection was lost after this request was received, so its outcome \
                           is unknown; it was not run again";
            return Err(Error::conflict(message).with_sqlstate("08007"));
        }
        self.last_number = number;
        Ok(())
    }
}

impl Sessions {
    /// Returns its id.
    pub(super) fn open(&self, server: &Arc<ServerState>, caller: &Caller) -> Result<String> {
        let mut sessions = self.0.lock();
        if sessions.len() >= server.max_connections {
            let idle = sessions.iter().filter_map(|(id, (role, kept))| {
                let kept =
                    kept.try_lock().ok().filter(|kept| kept.session.transaction.is_none())?;
                (*role == caller.0).then(|| (kept.last_used, id.clone()))
            });
            let full =
                || Error::exhausted("there are NOETL_MAX_CONNECTIONS sessions over HTTP already");
            let (_, oldest) = idle.min().ok_or_else(|| full().with_sqlstate("53300"))?;
            sessions.remove(&oldest);
        }
        let session = Session::for_request(server.clone(), caller.clone());
        let kept = KeptSession { session, last_used: Instant::now(), last_number: 0 };
        let id = format!("{:032x}", rand::random::<u128>());
        sessions.insert(id.clone(), (caller.0.clone(), Arc::new(kept.into())));
        Ok(id)
    }

    /// Waits for the session's last request to end.
    pub(super) async fn enter(
        &self,
        id: &str,
        caller: &Caller,
    ) -> Result<OwnedMutexGuard<KeptSession>> {
        let found = self.0.lock().get(id).filter(|(role, _)| *role == caller.0).cloned();
        let (_, kept) = found.ok_or_else(|| {
            let message = "the session has ended, or is on another worker, so nothing was run; its \
                           transaction and its settings are gone";
            Error::not_found(message).with_sqlstate("08003")
        })?;
        Ok(kept.lock_owned().await)
    }

    pub(super) fn close(&self, id: &str) {
        self.0.lock().remove(id);
    }

    pub(crate) fn close_expired(&self) {
        self.0.lock().retain(|_, (_, kept)| !kept.try_lock().is_ok_and(|kept| kept.has_expired()));
    }
}
