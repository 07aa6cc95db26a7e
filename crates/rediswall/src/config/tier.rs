//! Tiers as Rust callers write them.

use std::time::Duration;

use super::input::Literal;

/// The name, limit and window of each ready-made tier.
pub const DEFAULT_TIERS: [(&str, u64, Duration); 3] = [
    ("free", 100, Duration::from_secs(60)),
    ("pro", 1_000, Duration::from_secs(60)),
    ("enterprise", 10_000, Duration::from_secs(60)),
];

/// How much a class of callers may do. It is validated when it is used.
///
/// ```
/// use rediswall::Tier;
/// use std::time::Duration;
///
/// let login = Tier::new(5, Duration::from_secs(60)).block_for(Duration::from_secs(900));
/// let plan = Tier::all([
///     Tier::new(10, Duration::from_secs(1)),
///     Tier::new(1_000, Duration::from_secs(3_600)),
/// ]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Tier(pub(crate) Literal);

impl Tier {
    /// `limit` units for each `window`, which must be a whole number of milliseconds.
    pub fn new(limit: u64, window: Duration) -> Self {
        Self(Literal::EMPTY.with("limit", limit).with("window_ms", window))
    }

    /// Several limits, each with its own window, that a check passes together or not at all.
    pub fn all(limits: impl IntoIterator<Item = Tier>) -> Self {
        Self(Literal::EMPTY.with("limits", Literal::List(limits.into_iter().map(|tier| tier.0).collect())))
    }

    /// What decisions call this tier when it is passed with a check rather than configured.
    pub fn name(self, name: &str) -> Self {
        Self(self.0.with("name", name))
    }

    /// How much a bucket holds. The default is the limit.
    pub fn burst(self, burst: u64) -> Self {
        Self(self.0.with("burst", burst))
    }

    /// The longest wait that a leaky bucket hands out. The default is a minute.
    pub fn max_delay(self, delay: Duration) -> Self {
        Self(self.0.with("max_delay_ms", delay))
    }

    /// Locks a caller out for this long once it is denied.
    pub fn block_for(self, duration: Duration) -> Self {
        Self(self.0.with("block_ms", duration))
    }
}
