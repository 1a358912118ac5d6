//! Limits a pool's insert rate. Each write reserves the next free slot of time, in proportion to
//! its size.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How much idle time may be used later, so that a late wake-up does not lower the rate.
const MAX_BURST: Duration = Duration::from_millis(50);

pub(crate) struct Throttle {
    /// 0 for no limit.
    bytes_per_second: u64,
    free_from: Mutex<Instant>,
}

impl Throttle {
    pub(crate) fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, free_from: Mutex::new(Instant::now()) }
    }

    /// Reserves time for a write, and returns its start, or `None` if that is more than `max_delay`
    /// away.
    pub(crate) fn reserve(&self, bytes: u64, now: Instant, max_delay: Duration) -> Option<Instant> {
        if self.bytes_per_second == 0 {
            return Some(now);
        }
        let mut free_from = self.free_from.lock();
        let start = now.checked_sub(MAX_BURST).unwrap_or(now).max(*free_from);
        if start.saturating_duration_since(now) > max_delay {
            return None;
        }
        *free_from = start + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        Some(start)
    }

    /// Waits until the write may start.
    pub(crate) async fn acquire(&self, bytes: u64) {
        let now = Instant::now();
        if let Some(start) = self.reserve(bytes, now, Duration::MAX).filter(|start| *start > now) {
            tokio::time::sleep(start - now).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_spaced_by_their_size_and_idle_time_is_not_saved_up() {
        let throttle = Throttle::new(1000);
        let now = Instant::now() + Duration::from_secs(60);
        let reserve = |bytes| throttle.reserve(bytes, now, Duration::from_secs(2));
        let first = reserve(500).unwrap();
        assert_eq!(first, now - MAX_BURST);
        assert_eq!(reserve(2000), Some(first + Duration::from_millis(500)));
        assert_eq!(reserve(1), None);
    }
}
