//! The clocks that the engine keeps apart from the process's: time spent awake, and Redis's.

use crate::clock::Now;

/// Measures Redis's silence. While anything is outstanding the engine asks to be woken every
/// `tick_us`, so a much longer gap means that this process was stalled, and is not held against Redis.
pub(super) struct Awake {
    pub elapsed_us: u64,
    pub tick_us: u64,
    /// How long Redis may be silent: a little under the timeout, since timers fire late, and thousands of
    /// checks may then have to be answered.
    pub patience_us: u64,
    last_us: u64,
}

impl Awake {
    pub fn new(timeout_ms: u64) -> Self {
        let timeout = timeout_ms * 1000;
        let tick_us = (timeout / 8).clamp(1_000, 50_000);
        Self { elapsed_us: 0, tick_us, patience_us: timeout - (timeout / 28).min(18_000), last_us: 0 }
    }

    pub fn advance(&mut self, now: Now) {
        self.elapsed_us += now.steady_us.saturating_sub(self.last_us).min(2 * self.tick_us);
        self.last_us = self.last_us.max(now.steady_us);
    }
}

/// What is known of one server's clock.
#[derive(Clone, Copy, Default)]
pub(super) enum RedisClock {
    #[default]
    Unknown,
    /// The server refuses TIME, so scripts run on the caller's clock.
    Refused,
    /// Redis's time less the steady clock's. It errs low, so that a deadline errs early.
    Offset(i64),
}

impl RedisClock {
    /// Redis read `redis_ms` at some point between `sent_us` and `now`.
    pub fn learn(&mut self, redis_ms: u64, sent_us: u64, now: Now) {
        let redis_us = redis_ms as i64 * 1000;
        let (lowest, highest) = (redis_us - now.steady_us as i64, redis_us + 1000 - sent_us as i64);
        *self = Self::Offset(match *self {
            Self::Offset(known) if (lowest..=highest).contains(&known) => known,
            _ => lowest,
        });
    }

    /// Redis's time in unix ms, `later_us` from now.
    pub fn read(self, now: Now, later_us: u64) -> u64 {
        match self {
            Self::Offset(offset) => (now.steady_us + later_us).saturating_add_signed(offset) / 1000,
            _ => now.unix_ms + later_us / 1000,
        }
    }
}
