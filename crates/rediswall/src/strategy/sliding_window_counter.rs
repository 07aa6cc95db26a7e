//! The sliding window, estimated from two counts.

use super::{MAX_USED, Meter, Shaping, Spot, div_ceil, product, read};
use crate::config::policy::Rule;

/// Counts for the window that holds `time` and the one before, which weighs as much as it still overlaps.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    time: u64,
    current: u64,
    previous: u64,
}

impl Pair {
    #[inline(always)]
    fn start(&self, window: u64) -> u64 {
        self.time - self.time % window
    }

    #[inline(always)]
    fn at(self, window: u64, now: u64) -> Self {
        let time = now.max(self.time);
        match time - self.start(window) {
            age if age < window => Self { time, ..self },
            age if age < 2 * window => Self { time, current: 0, previous: self.current },
            _ => Self::empty(time),
        }
    }
}

impl Meter for Pair {
    const SHAPING: Shaping = Shaping::Window;

    fn empty(now: u64) -> Self {
        Self { time: now, current: 0, previous: 0 }
    }

    fn decode(reply: &mut &[u8], _window: u64) -> Option<Self> {
        read(reply, [6, 6, 6]).map(|[time, current, previous]| Self { time, current, previous })
    }

    #[inline(always)]
    fn expires_at(&self, window: u64) -> u64 {
        self.start(window) + 2 * window
    }

    #[inline(always)]
    fn room(&self, rule: &Rule, _cost: u64, now: u64) -> i64 {
        let Self { time, current, previous } = self.at(rule.window, now);
        let weighted = div_ceil(product(previous, rule.window - time % rule.window), rule.window);
        rule.limit as i64 - (current + weighted) as i64
    }

    #[inline(always)]
    fn held(&self, rule: &Rule, now: u64) -> u64 {
        let state = self.at(rule.window, now);
        state.current + state.previous
    }

    fn fits_at(&self, rule: &Rule, cost: u64, now: u64) -> u64 {
        let state = self.at(rule.window, now);
        let end = state.start(rule.window) + rule.window;
        // The count that has to fade, how much of it may be left, and when all of it is gone.
        let (fading, allowance, gone) = match (rule.limit - cost).checked_sub(state.current) {
            Some(allowance) => (state.previous, allowance, end),
            None => (state.current, rule.limit - cost, end + rule.window),
        };
        gone - (product(allowance, rule.window) / u128::from(fading)) as u64
    }

    #[inline(always)]
    fn reset_at(&self, rule: &Rule, now: u64) -> u64 {
        self.at(rule.window, now).start(rule.window) + rule.window
    }

    #[inline(always)]
    fn spend(&mut self, rule: &Rule, units: u64, now: u64) -> Spot {
        *self = self.at(rule.window, now);
        self.current = (self.current + units).min(MAX_USED);
        (self.start(rule.window), 0)
    }

    fn refund(&mut self, rule: &Rule, units: u64, (spent_in, _): Spot, now: u64) {
        *self = self.at(rule.window, now);
        if spent_in == self.start(rule.window) {
            self.current = self.current.saturating_sub(units);
        } else if spent_in + rule.window == self.start(rule.window) {
            self.previous = self.previous.saturating_sub(units);
        }
    }

    fn usage(&self, rule: &Rule, now: u64) -> Vec<(u64, u64)> {
        let state = self.at(rule.window, now);
        let expires = state.expires_at(rule.window);
        vec![(expires - rule.window, state.previous), (expires, state.current)]
    }
}
