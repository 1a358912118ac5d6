//! What a sink does when its target is down.

use std::time::Duration;

use backon::BackoffBuilder;
use noetl_core::Result;
use noetl_proto::DriveRequest;
use tokio::time::Instant;

use super::{SinkRunner, Work};
use crate::driver::{back_off, step_failure};

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

impl SinkRunner {
    /// Retries while the target is down. Returns the rows sent.
    pub(super) async fn attempt(&mut self, work: Work<'_>) -> Result<u64> {
        let mut delays = back_off(self.retry_limit).build();
        let (mut retries, mut last_warning) = (0, Instant::now());
        loop {
            let error = match self.try_once(&work).await {
                Ok(rows) => {
                    if retries > 0 {
                        tracing::info!(step = self.name, retries, "a sink has recovered");
                    }
                    return Ok(rows);
                }
                Err(error) => error,
            };
            let Some(delay) = delays.next().filter(|_| error.is_transient()) else {
                return Err(step_failure(error, &self.name));
            };
            retries += 1;
            if last_warning.elapsed() > WARNING_INTERVAL {
                last_warning = Instant::now();
                tracing::warn!(step = self.name, retries, %error, "a sink is still retrying");
            }
            if retries == 1 {
                tracing::info!(step = self.name, %error, "a sink is retrying");
                let notices =
                    vec![format!("sink `{}` is waiting for its target: {error}", self.name)];
                self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await?;
            }
            tokio::time::sleep(delay).await;
        }
    }
}
