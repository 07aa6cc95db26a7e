//! Gathers waiting operations into the steps of one script call.

use std::collections::VecDeque;

use smallvec::{SmallVec, smallvec};

use crate::config::policy::Policy;
use crate::id::Id;
use crate::local::Debt;
use crate::op::{Action, Op, TierRef};

/// A call takes at most this many operations. Larger batches save little more, hold Redis for
/// longer, and leave it idle while the caller prepares the next.
pub(super) const BATCH_SIZE: usize = 128;

pub(super) struct Waiting<W> {
    pub op: Op,
    pub waiter: W,
    pub stamp: Stamp,
}

/// What an operation keeps from one attempt to the next.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    /// Its place in the order of submission. Redis notes that of each key's latest refund or reset, and
    /// skips any that is no later, so a resend does nothing.
    pub serial: u64,
    /// On Redis's clock: the last moment at which it may run. If it may have run already, that is while
    /// the note lasts.
    pub deadline: u64,
    /// How often it has been handed back.
    pub attempts: u8,
}

impl Stamp {
    pub fn new(serial: u64) -> Self {
        Self { serial, deadline: u64::MAX, attempts: 0 }
    }
}

/// One operation, or several equal checks, on one key.
pub(super) struct Step<W> {
    pub op: Op,
    /// The key's position in the call, from zero.
    pub key: u8,
    /// Empty for the engine's own steps.
    pub waiters: SmallVec<[W; 1]>,
    pub stamp: Stamp,
}

impl<W> Step<W> {
    pub fn own(id: Id, key: u8, action: Action, cost: u64) -> Self {
        let op = Op { id, tier: TierRef::Named(0), cost, action };
        Self { op, key, waiters: SmallVec::new(), stamp: Stamp::new(0) }
    }

    pub fn restore(id: Id, key: u8, debt: Debt) -> Self {
        let rules = debt.counters.iter().map(|counter| counter.rule.clone()).collect();
        let mut step = Self::own(id, key, Action::Restore(debt.into()), 0);
        step.op.tier = TierRef::Custom(Policy { label: "".into(), row: 0, rules, paid: 0 }.into());
        step
    }

    pub fn count(&self) -> usize {
        self.waiters.len().max(1)
    }

    /// The operations that went into this step, after one more attempt.
    pub fn scatter(self) -> impl Iterator<Item = Waiting<W>> {
        let Self { op, waiters, mut stamp, .. } = self;
        stamp.attempts += 1;
        waiters.into_iter().map(move |waiter| Waiting { op: op.clone(), waiter, stamp })
    }
}

/// Finds the latest step for each identifier in a batch.
#[derive(Default)]
pub(super) struct Gathering {
    latest: hashbrown::HashTable<usize>,
    hasher: ahash::RandomState,
}

/// Takes `size` operations from the front of `queue`. Those on one key keep their order, and follow the
/// write-back of any debt that `debt_of` finds for it.
pub(super) fn gather<W>(
    queue: &mut VecDeque<Waiting<W>>,
    size: usize,
    Gathering { latest, hasher }: &mut Gathering,
    mut debt_of: impl FnMut(&Id) -> Option<Debt>,
) -> Vec<Step<W>> {
    let mut steps = Vec::<Step<W>>::with_capacity(size);
    latest.clear();
    for Waiting { op, waiter, stamp } in queue.drain(..size) {
        let hash = hasher.hash_one(&op.id);
        let key = match latest.find_mut(hash, |&index| steps[index].op.id == op.id) {
            Some(index) if op.repeats(&steps[*index].op) => {
                steps[*index].waiters.push(waiter);
                continue;
            }
            Some(index) => steps[std::mem::replace(index, steps.len())].key,
            None => {
                let key = latest.len() as u8;
                steps.extend(debt_of(&op.id).map(|debt| Step::restore(op.id.clone(), key, debt)));
                latest.insert_unique(hash, steps.len(), |&index| hasher.hash_one(&steps[index].op.id));
                key
            }
        };
        steps.push(Step { op, key, waiters: smallvec![waiter], stamp });
    }
    steps
}

/// One batch for each key, for an endpoint that may keep keys on different servers.
pub(super) fn split<W>(steps: Vec<Step<W>>) -> Vec<Vec<Step<W>>> {
    let mut batches = Vec::<Vec<Step<W>>>::new();
    for mut step in steps {
        match batches.get_mut(usize::from(std::mem::take(&mut step.key))) {
            Some(batch) => batch.push(step),
            None => batches.push(vec![step]),
        }
    }
    batches
}
