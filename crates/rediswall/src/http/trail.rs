//! What earlier limiters did to one HTTP request.

use std::sync::LazyLock;

use smallvec::SmallVec;

use crate::config::policy::Policy;
use crate::decision::Decision;
use crate::key::Id;
use crate::op::{Op, TierRef};
use crate::shared::Shared;

/// Travels with a request, so that it spends from each counter once and its headers describe the
/// limit that is closest to denying.
#[derive(Clone, Debug, Default)]
pub struct Trail {
    /// One more than the least `remaining` shown so far, or zero.
    closest: u64,
    /// Keyed hashes of the counters that it has paid.
    paid: SmallVec<[u64; 2]>,
}

fn fingerprint(shared: &Shared, id: &Id, window: u64) -> u64 {
    static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);
    // Limiters on memory:// each have counters of their own.
    let store = shared.is_memory().then_some(shared.issuer);
    // 53 bits, so that a JavaScript number holds it.
    HASHER.hash_one((store, &shared.settings.keys.counters, id, window)) >> 11
}

impl Trail {
    pub fn from_numbers(mut numbers: impl Iterator<Item = u64>) -> Self {
        Self { closest: numbers.next().unwrap_or(0), paid: numbers.collect() }
    }

    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        std::iter::once(self.closest).chain(self.paid.iter().copied())
    }

    /// Makes `op` free for the counters that the request has already paid. Its limits still apply.
    pub fn discount(&self, shared: &Shared, op: &mut Op) {
        if self.paid.is_empty() {
            return;
        }
        let policy = shared.policy(&op.tier);
        let is_paid =
            policy.rules.iter().map(|rule| self.paid.contains(&fingerprint(shared, &op.id, rule.window)));
        let paid = is_paid.rev().fold(0, |bits, is_paid| bits << 1 | u16::from(is_paid));
        if paid != 0 {
            op.tier = TierRef::Custom(Policy { paid, ..policy.clone() }.into());
        }
    }

    pub(super) fn record(&mut self, shared: &Shared, decision: &Decision) {
        if !decision.ruling.marks.is_empty() {
            let rules = shared.policy(&decision.op.tier).rules.iter();
            self.paid.extend(rules.map(|rule| fingerprint(shared, &decision.op.id, rule.window)));
        }
    }

    /// Whether `remaining` is the least so far, in which case it is remembered.
    pub(super) fn is_closest(&mut self, remaining: u64) -> bool {
        let is_closest = self.closest == 0 || remaining < self.closest;
        if is_closest {
            self.closest = remaining + 1;
        }
        is_closest
    }
}
