//! This process's clocks.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// One moment, as a driver passes it in.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Microseconds on a clock that never steps.
    pub steady_us: u64,
    pub unix_ms: u64,
}

/// The time, for where it is seldom needed and then often only in one form.
pub trait Clock {
    fn now(&self) -> Now;

    fn steady_us(&self) -> u64 {
        self.now().steady_us
    }

    /// For a limiter that has no Redis, and so reads it for every check.
    fn local_ms(&self) -> u64 {
        self.now().unix_ms
    }
}

impl Clock for Now {
    fn now(&self) -> Now {
        *self
    }
}

pub struct RealClock;

/// The processor's counter, and a little under how often it ticks in a millisecond.
static COUNTER: LazyLock<(quanta::Clock, u64)> = LazyLock::new(|| {
    let counter = quanta::Clock::new();
    let ticks_per_ms = 990_000 * (1 << 30) / counter.delta_as_nanos(0, 1 << 30).max(1);
    (counter, ticks_per_ms)
});

thread_local! {
    /// The counter just before the wall clock was last read, the ticks until that could change, and its value.
    static LAST_READING: Cell<[u64; 3]> = const { Cell::new([0; 3]) };
}

fn since_epoch() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl RealClock {
    /// Times the counter, which takes about a millisecond that the first check should not have to wait.
    pub(crate) fn prepare() {
        LazyLock::force(&COUNTER);
    }

    #[inline(never)]
    fn read_wall(ticks: u64) -> u64 {
        let time = since_epoch();
        let (ms, nanos_left) =
            (time.as_millis() as u64, u64::from(1_000_000 - time.subsec_nanos() % 1_000_000));
        LAST_READING.set([ticks, nanos_left * COUNTER.1 / 1_000_000, ms]);
        ms
    }
}

impl Clock for RealClock {
    fn now(&self) -> Now {
        Now { steady_us: self.steady_us(), unix_ms: since_epoch().as_millis() as u64 }
    }

    #[inline]
    fn steady_us(&self) -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_micros() as u64
    }

    /// The wall clock takes three times as long to read as the counter. So it is read only when the counter
    /// shows that its millisecond may be over, which gives the same answer.
    #[inline(always)]
    fn local_ms(&self) -> u64 {
        let (ticks, [read_at, lasts, ms]) = (COUNTER.0.raw(), LAST_READING.get());
        if ticks.wrapping_sub(read_at) < lasts { ms } else { Self::read_wall(ticks) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_time_is_the_wall_clocks_to_the_millisecond() {
        for _ in 0..200_000 {
            let (before, local, after) = (RealClock.now(), RealClock.local_ms(), RealClock.now());
            assert!((before.unix_ms..=after.unix_ms).contains(&local));
        }
    }
}
