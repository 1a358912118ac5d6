//! Turns a reader's place in a log into how long it is behind. The caller supplies the time.

use std::{collections::VecDeque, time::Instant};

const KEPT_MARKS: usize = 256;

#[derive(Default)]
pub struct Lag {
    /// Ends of the log that the reader has not reached, each with when it was first seen.
    marks: VecDeque<(u64, Instant)>,
}

impl Lag {
    /// Notes where the log ends now, and how far it has been read.
    pub fn observe(&mut self, end: u64, read: u64, now: Instant) {
        self.marks.retain(|(mark, _)| *mark > read);
        if end <= self.marks.back().map_or(read, |(last, _)| *last) {
            return;
        }
        if self.marks.len() == KEPT_MARKS {
            // A merged pair has the earlier time, so the lag is never understated.
            let pairs = self.marks.make_contiguous().chunks_exact(2);
            self.marks = pairs.map(|pair| (pair[1].0, pair[0].1)).collect();
        }
        self.marks.push_back((end, now));
    }

    /// When the oldest entry that is still unread was first seen.
    pub fn behind_since(&self) -> Option<Instant> {
        self.marks.front().map(|(_, seen)| *seen)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_lag_is_the_age_of_the_oldest_unread_entry() {
        let (mut lag, start) = (Lag::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        (1..=1000).for_each(|second| lag.observe(second * 10, 0, at(second)));
        assert_eq!(lag.behind_since(), Some(at(1)));
        assert!(lag.marks.len() <= KEPT_MARKS);
        lag.observe(10_000, 9_980, at(1001));
        assert_eq!(lag.behind_since(), Some(at(999)));
        lag.observe(10_000, 10_000, at(1002));
        assert_eq!(lag.behind_since(), None);
    }
}
