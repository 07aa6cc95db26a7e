//! Repeats Redis's denial of a client that keeps asking.

use std::collections::HashMap;

use crate::decision::Verdict;
use crate::id::Id;
use crate::op::Op;

/// Denials in a row before any is repeated, which keeps the cache away from ordinary traffic.
pub(super) const THRESHOLD: u16 = 256;
const LIFETIME_MS: u64 = 250;
const CAPACITY: usize = 16_384;

struct Denial {
    op: Op,
    verdict: Verdict,
    /// On the steady clock.
    answered_us: u64,
    until_us: u64,
}

#[derive(Default)]
pub(super) struct FloodCache {
    denials: HashMap<Id, Denial, ahash::RandomState>,
    cleared_us: u64,
}

impl FloodCache {
    /// Only an equal check is answered: a dearer one would be denied too, but for longer.
    #[inline]
    pub fn recall(&mut self, op: &Op, steady_us: impl FnOnce() -> u64) -> Option<Verdict> {
        if self.denials.is_empty() {
            return None;
        }
        if !op.is_check() {
            if !op.is_peek() {
                self.forget(&op.id);
            }
            return None;
        }
        let denial = self.denials.get(&op.id).filter(|denial| op.repeats(&denial.op))?;
        let now = steady_us();
        if now >= denial.until_us {
            self.forget(&op.id);
            return None;
        }
        Some(denial.verdict_at(now))
    }

    /// Redis decided at some point between `asked_us` and `answered_us`. The entry's life counts from
    /// the first and its waits from the second, so neither is ever too generous.
    pub fn remember(&mut self, op: &Op, verdict: Verdict, asked_us: u64, answered_us: u64) {
        if answered_us >= self.cleared_us + LIFETIME_MS * 1000 {
            self.cleared_us = answered_us;
            self.denials.retain(|_, denial| denial.until_us > answered_us);
        }
        if self.denials.len() < CAPACITY {
            let lifetime_ms =
                verdict.retry_after_ms().map_or(LIFETIME_MS, |wait| (wait - 1).min(LIFETIME_MS));
            let denial =
                Denial { op: op.clone(), verdict, answered_us, until_us: asked_us + lifetime_ms * 1000 };
            self.denials.insert(op.id.clone(), denial);
        }
    }

    #[inline]
    pub fn forget(&mut self, id: &Id) {
        if !self.denials.is_empty() {
            self.denials.remove(id);
        }
    }
}

impl Denial {
    fn verdict_at(&self, steady_us: u64) -> Verdict {
        let at = self.verdict.at + steady_us.saturating_sub(self.answered_us) / 1000;
        Verdict { at, reset_at: self.verdict.reset_at.max(at), ..self.verdict }
    }
}
