//! When a sink that rolls gets its next range. Until then, its changes wait in its log.

use noetl_connect::Roll;
use noetl_serve::Committed;
use tokio::time::Instant;

use super::SinkRunner;

pub(super) struct Rolling {
    roll: Roll,
    /// Someone waits for the sink each time that the reads have ended.
    is_awaited: bool,
    /// It has had all that there was when the reads first ended.
    has_caught_up: bool,
    waiting_since: Option<Instant>,
    /// What was waiting when the last range began, and about how much fills a file.
    released_bytes: u64,
    full_bytes: u64,
}

impl Rolling {
    pub(super) fn new(roll: Roll, is_awaited: bool) -> Self {
        let full_bytes = if is_awaited { roll.waiting_bytes() } else { roll.size };
        Self {
            roll,
            is_awaited,
            has_caught_up: false,
            waiting_since: None,
            released_bytes: 0,
            full_bytes,
        }
    }

    /// Learns how well the rows compress from the bytes that a range came to.
    pub(super) fn note_delivery(&mut self, written_bytes: u64) {
        let released = std::mem::take(&mut self.released_bytes);
        if !self.is_awaited && written_bytes > 0 && released >= self.roll.size / 2 {
            let full =
                u128::from(released) * u128::from(self.roll.size) / u128::from(written_bytes);
            self.full_bytes = full.min(self.roll.waiting_bytes().into()) as u64;
        }
        self.waiting_since = None;
    }
}

impl SinkRunner {
    /// If its changes are to wait: for how long at most.
    pub(super) fn held_until(&mut self, view: &Committed) -> Option<Instant> {
        self.rolling.as_ref()?;
        let (log, is_settled, is_edited) =
            (self.log(view), self.is_settled(view), self.has_unread_switch());
        let rolling = self.rolling.as_mut()?;
        let is_wanted = is_settled && (rolling.is_awaited || !rolling.has_caught_up);
        if log.written_epoch <= self.delivered {
            rolling.has_caught_up |= is_settled;
            rolling.waiting_since = None;
            return None;
        }
        let due = *rolling.waiting_since.get_or_insert_with(Instant::now) + rolling.roll.every;
        // Meta's count is of the range before until it has heard of that one's delivery.
        let is_full = log.read_epoch >= self.delivered && log.backlog_bytes >= rolling.full_bytes;
        let is_begun = log.range_end > self.delivered || self.outage.is_some();
        if !(is_wanted || is_edited || is_full || is_begun) && Instant::now() < due {
            return Some(due);
        }
        rolling.has_caught_up |= is_settled && !is_begun;
        rolling.released_bytes = log.backlog_bytes;
        None
    }
}
