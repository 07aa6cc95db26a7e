//! A validated operation.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::config::policy::Policy;
use crate::id::Id;
use crate::local::Debt;
use crate::strategy::Spot;

/// The operations that take a tier and a cost, and give a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// Spends the cost if it fits.
    Check,
    /// Spends nothing.
    Peek,
    /// Spends the cost whether it fits or not.
    Charge,
}

/// Something to do to one identifier. [`Shared`](crate::shared::Shared) makes them.
#[derive(Clone, Debug)]
pub struct Op {
    pub(crate) id: Id,
    pub(crate) tier: TierRef,
    /// Units, or for a block its milliseconds.
    pub(crate) cost: u64,
    pub(crate) action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Ask(Query),
    Block,
    /// Empties the tier's counters, or with `all` every counter.
    Reset {
        all: bool,
    },
    Refund(Box<Refund>),
    /// Writes back what an outage left owing.
    Restore(Box<Debt>),
    /// Removes a probe's key.
    Delete,
}

/// Configured tiers go by index, so that a check touches no shared reference count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum TierRef {
    Named(usize),
    Custom(Arc<Policy>),
}

#[derive(Clone, Debug)]
pub(crate) struct Refund {
    pub marks: Marks,
    /// The check was admitted by this process alone, so only this process can undo it.
    pub local: bool,
}

/// Where a check's usage went in one counter.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    /// Changes when the counter is reset or starts again, which makes older checks unrefundable.
    pub epoch: u32,
    pub spot: Spot,
}

/// One for each rule of the tier, or none if nothing was spent.
pub(crate) type Marks = SmallVec<[Mark; 1]>;

impl Op {
    pub(crate) fn is_check(&self) -> bool {
        matches!(self.action, Action::Ask(Query::Check))
    }

    pub(crate) fn is_query(&self) -> bool {
        matches!(self.action, Action::Ask(_))
    }

    pub(crate) fn is_peek(&self) -> bool {
        matches!(self.action, Action::Ask(Query::Peek))
    }

    /// Whether it gives usage back, and so must not be applied twice.
    pub(crate) fn is_undo(&self) -> bool {
        matches!(self.action, Action::Refund(_) | Action::Reset { .. })
    }

    /// Whether the two differ only in whom they are for, and if they are refunds, in their marks.
    #[inline]
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let is_same_action = match (&self.action, &other.action) {
            (Action::Ask(one), Action::Ask(two)) => one == two,
            (Action::Reset { all: one }, Action::Reset { all: two }) => one == two,
            (Action::Block, Action::Block) | (Action::Refund(_), Action::Refund(_)) => true,
            _ => false,
        };
        is_same_action && self.cost == other.cost && self.tier == other.tier
    }

    /// Whether the two can go to Redis as one step with a count.
    #[inline]
    pub(crate) fn repeats(&self, earlier: &Self) -> bool {
        self.is_check() && self.is_like(earlier)
    }
}
