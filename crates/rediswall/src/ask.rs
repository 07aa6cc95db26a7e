//! The arguments of a check, as Rust callers write them.

use crate::config::input::Input;
use crate::config::input::Literal;
use crate::config::policy::MAX_UNITS;
use crate::op::{Action, Op, Query, TierRef};
use crate::shared::Shared;
use crate::{Error, Tier};

/// Who is asking, in which tier and for how much. Plain text converts into one for the default tier
/// at cost 1.
///
/// ```
/// use rediswall::Ask;
///
/// let ask = Ask::new("user-7").tier("pro").cost(3);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Ask<'a> {
    id: &'a [u8],
    tier: Option<TierChoice<'a>>,
    cost: u64,
}

/// A configured tier's name, or a tier of the caller's own. Both convert into this.
#[derive(Clone, Copy, Debug)]
pub enum TierChoice<'a> {
    /// A configured tier.
    Named(&'a str),
    /// A tier for this caller alone.
    Custom(&'a Tier),
}

impl<'a> From<&'a str> for TierChoice<'a> {
    fn from(name: &'a str) -> Self {
        Self::Named(name)
    }
}

impl<'a> From<&'a String> for TierChoice<'a> {
    fn from(name: &'a String) -> Self {
        Self::Named(name)
    }
}

impl<'a> From<&'a Tier> for TierChoice<'a> {
    fn from(tier: &'a Tier) -> Self {
        Self::Custom(tier)
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Ask<'a> {
    #[inline]
    fn from(id: &'a T) -> Self {
        Self::new(id)
    }
}

impl<'a> Ask<'a> {
    /// For the identifier `id`, which may be any non-empty text or bytes.
    #[inline]
    pub fn new(id: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { id: id.as_ref(), tier: None, cost: 1 }
    }

    /// In this tier instead of the default one.
    pub fn tier(self, tier: impl Into<TierChoice<'a>>) -> Self {
        Self { tier: Some(tier.into()), ..self }
    }

    /// For this many units, up to 10^12.
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    #[inline(always)]
    fn resolve_tier(&self, shared: &Shared) -> Result<Option<TierRef>, Error> {
        match self.tier {
            None | Some(TierChoice::Named("")) => Ok(None),
            Some(TierChoice::Named(name)) => shared.named_tier(name.as_bytes()).map(Some),
            Some(TierChoice::Custom(tier)) => shared.tier(Some(&&tier.0)),
        }
    }

    #[inline(always)]
    pub(crate) fn query(&self, query: Query, shared: &Shared) -> Result<Op, Error> {
        if self.cost > MAX_UNITS {
            Shared::cost(&(&Literal::from(self.cost)).shape())?;
        }
        Ok(shared.op(Action::Ask(query), Shared::text_id(self.id)?, self.resolve_tier(shared)?, self.cost))
    }

    pub(crate) fn reset(&self, shared: &Shared) -> Result<Op, Error> {
        Ok(shared.reset_tier(Shared::text_id(self.id)?, self.resolve_tier(shared)?))
    }

    pub(crate) fn block(&self, duration: std::time::Duration, shared: &Shared) -> Result<Op, Error> {
        shared.block(Shared::text_id(self.id)?, &&Literal::from(duration))
    }
}
