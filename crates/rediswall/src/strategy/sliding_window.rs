//! The sliding window, as an exact log.

use super::entries::{Entries, Entry};
use super::{MAX_USED, Meter, Shaping, Spot, read};
use crate::config::policy::Rule;

/// A write-back describes a log in at most this many pieces.
const PIECES: usize = 64;

/// One entry for each millisecond that admitted anything. Entries hold running totals, so every
/// question is a search and none depends on a check's cost.
pub(crate) struct Log {
    entries: Entries,
    /// The running total before the first entry.
    gone: u64,
    /// The time of the last write.
    newest: u64,
}

impl Log {
    #[inline(always)]
    fn top(&self) -> u64 {
        self.entries.last().map_or(self.gone, |last| last.total)
    }

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        index.checked_sub(1).and_then(|index| self.entries.get(index)).map_or(self.gone, |entry| entry.total)
    }

    #[inline(always)]
    fn expired(&self, window: u64, now: u64) -> usize {
        self.entries.leading(|entry| entry.time + window <= now.max(self.newest))
    }

    /// When the oldest `units` that still count will have left.
    #[inline(always)]
    fn leaves_at(&self, units: u64, window: u64, now: u64) -> u64 {
        let target = self.total_before(self.expired(window, now)) + units;
        let entry = self.entries.get(self.entries.leading(|entry| entry.total < target));
        entry.map_or(now, |entry| entry.time + window)
    }

    #[inline(always)]
    fn advance(&mut self, window: u64, now: u64) {
        let expired = self.expired(window, now);
        if expired > 0 {
            self.gone = self.total_before(expired);
            self.entries.drop_first(expired);
        }
        self.newest = self.newest.max(now);
    }

    /// Raises the running total, as of `time`.
    #[inline(always)]
    fn reach(&mut self, total: u64, time: u64) {
        if total <= self.top() {
            return;
        }
        match self.entries.last_mut() {
            Some(last) if last.time >= time => last.total = total,
            _ => self.entries.push(Entry { time, total }),
        }
    }
}

impl Meter for Log {
    const SHAPING: Shaping = Shaping::Window;

    fn empty(now: u64) -> Self {
        Self { entries: Entries::default(), gone: 0, newest: now }
    }

    /// The script sends a summary, which becomes a log of three entries that gives the same answers.
    fn decode(reply: &mut &[u8], _window: u64) -> Option<Self> {
        let [gone, used, oldest, newest, is_short] = read(reply, [6, 6, 6, 6, 1])?;
        let [short, frees] = if is_short == 1 { read(reply, [6, 6])? } else { [1, oldest] };
        let mut log = Self { entries: Entries::default(), gone, newest };
        for (units, time) in [(1, oldest), (short, frees), (used, newest)] {
            log.reach(gone + units.min(used), time);
        }
        Some(log)
    }

    #[inline(always)]
    fn expires_at(&self, window: u64) -> u64 {
        self.newest + window
    }

    #[inline(always)]
    fn room(&self, rule: &Rule, _cost: u64, now: u64) -> i64 {
        rule.limit as i64 - self.held(rule, now) as i64
    }

    #[inline(always)]
    fn held(&self, rule: &Rule, now: u64) -> u64 {
        self.top() - self.total_before(self.expired(rule.window, now))
    }

    fn fits_at(&self, rule: &Rule, cost: u64, now: u64) -> u64 {
        self.leaves_at(self.held(rule, now) + cost - rule.limit, rule.window, now)
    }

    #[inline(always)]
    fn reset_at(&self, rule: &Rule, now: u64) -> u64 {
        self.leaves_at(1, rule.window, now)
    }

    #[inline(always)]
    fn spend(&mut self, rule: &Rule, units: u64, now: u64) -> Spot {
        self.advance(rule.window, now);
        if self.gone > 1 << 62 {
            let gone = std::mem::take(&mut self.gone);
            self.entries.edit(|entries| entries.iter_mut().for_each(|entry| entry.total -= gone));
        }
        self.reach((self.top() + units).min(self.gone + MAX_USED), self.newest);
        (self.newest, 0)
    }

    fn refund(&mut self, rule: &Rule, units: u64, (spent_at, _): Spot, now: u64) {
        self.advance(rule.window, now);
        let index = self.entries.leading(|entry| entry.time < spent_at);
        let Some(entry) = self.entries.get(index).filter(|entry| entry.time == spent_at) else { return };
        let amount = entry.total - self.total_before(index);
        self.entries.edit(|entries| {
            entries.range_mut(index..).for_each(|entry| entry.total -= units.min(amount));
            if units >= amount {
                entries.remove(index);
            }
        });
    }

    /// Each piece takes the time of its newest entry, so no usage leaves early.
    fn usage(&self, rule: &Rule, now: u64) -> Vec<(u64, u64)> {
        let (first, end) = (self.expired(rule.window, now), self.entries.len());
        let stride = (end - first).div_ceil(PIECES).max(1);
        let piece = |from: usize| {
            let last = self.entries.get((from + stride).min(end) - 1)?;
            Some((last.time + rule.window, last.total - self.total_before(from)))
        };
        (first..end).step_by(stride).filter_map(piece).collect()
    }

    /// Keeps the times already known, and dates what other processes have added at the latest it can be.
    fn absorb(&mut self, seen: Self) {
        if seen.gone < self.gone || seen.gone >= self.top() {
            *self = seen;
            return;
        }
        let expired = self.entries.leading(|entry| entry.total <= seen.gone);
        if expired > 0 {
            self.entries.drop_first(expired);
        }
        if self.top() > seen.top() {
            let kept = self.entries.leading(|entry| entry.total <= seen.top());
            self.entries.edit(|entries| entries.truncate(kept));
        }
        (self.gone, self.newest) = (seen.gone, seen.newest.max(self.newest));
        self.reach(seen.top(), seen.newest);
    }
}
