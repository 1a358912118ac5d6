//! Tells a dead connection from a slow statement.
//!
//! Either is silent, and a proxy or a frozen server still answers TCP's keepalives. So after a time
//! of silence, a second connection asks the server what the first one's session is doing.

use std::time::Duration;

use futures::future::BoxFuture;
use noetl_core::Error;
use tokio::time::{sleep, timeout};

use super::Target;

/// An answer that was sent just before the check gets this long to arrive.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Watchdog {
    pub(super) target: Target,
    /// The session's process. Absent behind a pooler, where it has none of its own.
    pub(super) process: Option<i32>,
}

impl Watchdog {
    /// Runs beside a wait for the server, and resolves if that wait will not end.
    pub(super) async fn until_dead(&self) -> Error {
        let patience = self.target.silence_limit();
        loop {
            sleep(patience).await;
            if !timeout(patience, self.may_be_working()).await.unwrap_or(false) {
                sleep(GRACE).await;
                let (place, seconds) = (self.target.place(), patience.as_secs());
                return Error::unavailable(format!(
                    "the connection to {place} is dead: it has been silent for over {seconds} s"
                ));
            }
        }
    }

    /// Boxed, since connecting waits for the server too.
    fn may_be_working(&self) -> BoxFuture<'_, bool> {
        Box::pin(async move {
            let ask = async {
                let mut connection = self.target.connect().await?;
                let Some(process) = self.process else { return Ok(true) };
                // A session that waits for its client, while the client waits for it, is cut off.
                let sql = format!(
                    "SELECT 1 FROM pg_stat_activity WHERE pid = {process} \
                     AND wait_event_type IS DISTINCT FROM 'Client'"
                );
                Ok::<_, Error>(!connection.run(&sql).await?.rows.is_empty())
            };
            // A refusal, as of one connection too many, shows that the server is there.
            ask.await.unwrap_or_else(|error| error.sqlstate().is_some() || !error.is_transient())
        })
    }
}
