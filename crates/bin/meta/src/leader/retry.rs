//! What to do about a deployment that failed. Pure: the caller supplies the time.

use std::time::Duration;

use noetl_pb::Failure;
use tokio::time::Instant;

/// A transient failure that lasts this long with no progress is treated as permanent, unless
/// the execution follows its sources.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The failures since the pipeline last made progress or was changed.
#[derive(Default)]
pub(super) struct FailureHistory {
    since: Option<Instant>,
    failures: u32,
    was_fatal: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct RetryDecision {
    /// Fails the running execution.
    pub fatal: Option<Failure>,
    /// The last failure was fatal too, so deploying again is of no use.
    pub repeated: bool,
    pub pause: Duration,
}

impl FailureHistory {
    pub(super) fn decide(
        &mut self,
        failure: &Failure,
        follows: bool,
        now: Instant,
    ) -> RetryDecision {
        let lasted = now - *self.since.get_or_insert(now);
        let pause = match self.failures {
            0 => Duration::ZERO,
            earlier => MAX_PAUSE.min(FIRST_PAUSE * (1 << earlier.min(10))),
        };
        self.failures = self.failures.saturating_add(1);
        if failure.transient && (follows || lasted < PATIENCE) {
            return RetryDecision { fatal: None, repeated: false, pause };
        }
        let mut fatal = Failure { transient: false, ..failure.clone() };
        if failure.transient {
            fatal.message = format!("{} (tried for {} s)", failure.message, lasted.as_secs());
        }
        self.since = None;
        RetryDecision {
            fatal: Some(fatal),
            repeated: std::mem::replace(&mut self.was_fatal, true),
            pause,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transient_failure_is_retried_with_bounded_pauses_for_a_minute_unless_followed() {
        let failure = Failure { message: "refused".into(), transient: true, ..Failure::default() };
        let (mut failures, start) = (FailureHistory::default(), Instant::now());
        let decisions: Vec<_> = (0..60)
            .map(|s| failures.decide(&failure, false, start + Duration::from_secs(s)))
            .collect();
        assert!(decisions.iter().all(|decision| decision.fatal.is_none()));
        assert_eq!([decisions[0].pause, decisions[59].pause], [Duration::ZERO, MAX_PAUSE]);

        assert_eq!(failures.decide(&failure, true, start + 1000 * PATIENCE).fatal, None);
        let fatal = failures.decide(&failure, false, start + PATIENCE).fatal.unwrap();
        assert_eq!((fatal.message.as_str(), fatal.transient), ("refused (tried for 60 s)", false));
    }
}
