//! The blocking limiter for one process.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::builder::Hooks;
use crate::clock::{Clock, RealClock};
use crate::event::Circuit;
use crate::op::{Op, Query};
use crate::shared::Shared;
use crate::stats::Counts;
use crate::{Ask, Builder, Decision, Error, Stats};

/// A limiter whose counters live in this process. It needs no runtime, and clones share the counters.
///
/// Every method fails only with [`Error::Input`], unless it says otherwise.
///
/// ```
/// use rediswall::{MemoryLimiter, Strategy, Tier};
/// use std::time::Duration;
///
/// let limiter = MemoryLimiter::builder()
///     .strategy(Strategy::TokenBucket)
///     .tier("api", Tier::new(1, Duration::from_secs(60)))
///     .default_tier("api")
///     .build_memory()?;
/// assert!(limiter.check("user-7")?.allowed());
/// assert!(!limiter.check("user-7")?.allowed());
/// # Ok::<(), rediswall::Error>(())
/// ```
#[derive(Clone)]
pub struct MemoryLimiter(Arc<(Shared, Hooks)>);

impl MemoryLimiter {
    /// Starts a configuration, to be finished with [`Builder::build_memory`].
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) fn new(shared: Shared, hooks: Hooks) -> Self {
        Self(Arc::new((shared, hooks)))
    }

    #[inline]
    fn shared(&self) -> &Shared {
        &self.0.0
    }

    #[inline(always)]
    fn run<T>(&self, op: Op, finish: impl FnOnce(Option<Decision>) -> T) -> T {
        let (shared, hooks) = &*self.0;
        let answer = shared.decide(op, RealClock.local_ms(), finish);
        hooks.announce(shared);
        answer
    }

    #[inline(always)]
    fn query(&self, query: Query, ask: Ask<'_>) -> Result<Decision, Error> {
        self.run(ask.query(query, self.shared())?, |decision| decision.ok_or(Error::Closed))
    }

    /// Spends the cost if it fits.
    #[inline]
    pub fn check<'a>(&self, ask: impl Into<Ask<'a>>) -> Result<Decision, Error> {
        self.query(Query::Check, ask.into())
    }

    /// Says what a check would find, and spends nothing.
    pub fn peek<'a>(&self, ask: impl Into<Ask<'a>>) -> Result<Decision, Error> {
        self.query(Query::Peek, ask.into())
    }

    /// Records the cost whether it fits or not.
    pub fn charge<'a>(&self, ask: impl Into<Ask<'a>>) -> Result<Decision, Error> {
        self.query(Query::Charge, ask.into())
    }

    /// Sleeps until the cost has been spent and the caller may go. Fails with [`Error::NeverFits`]
    /// if that cannot happen.
    pub fn wait<'a>(&self, ask: impl Into<Ask<'a>>) -> Result<Decision, Error> {
        let ask = ask.into();
        loop {
            let decision = self.check(ask)?;
            std::thread::sleep(Duration::from_millis(decision.verdict().pause()?));
            if decision.allowed() {
                return Ok(decision);
            }
        }
    }

    /// Gives back what a check or charge spent: once, and only as far as it still counts.
    pub fn refund(&self, decision: &Decision) -> Result<(), Error> {
        self.shared().refund(decision)?.into_iter().for_each(|op| self.run(op, drop));
        Ok(())
    }

    /// Denies every check for `id` for at least `duration`.
    pub fn block(&self, id: &(impl AsRef<[u8]> + ?Sized), duration: Duration) -> Result<(), Error> {
        self.run(Ask::new(id).block(duration, self.shared())?, drop);
        Ok(())
    }

    /// Lifts any block and forgets usage: in the tier asked for, or else in all of them.
    pub fn reset<'a>(&self, ask: impl Into<Ask<'a>>) -> Result<(), Error> {
        self.run(ask.into().reset(self.shared())?, drop);
        Ok(())
    }

    /// What the limiter has done so far.
    pub fn stats(&self) -> Stats {
        Stats::collect(self.shared(), &Counts::new(self.shared()), Circuit::default(), 0)
    }
}

impl fmt::Debug for MemoryLimiter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("MemoryLimiter")
            .field("name", &self.shared().settings.name)
            .finish_non_exhaustive()
    }
}
