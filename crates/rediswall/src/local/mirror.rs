//! An account as this process's copy of what Redis holds: what it learns from replies, and what it
//! owes Redis after an outage.

use std::sync::Arc;

use bytes::Buf;

use super::account::{Account, Counter, Ruling, Turn};
use crate::config::policy::{Policy, Rule};
use crate::op::{Action, Marks};
use crate::strategy::{Meter, read};

const END: u8 = 0;
const COUNTER: u8 = 245;
const BLOCK: u8 = 246;
const RESET: u8 = 247;
const APPLIED: u8 = 248;

/// Each failure of Redis starts a new generation. An account that has not matched Redis since its
/// shard last failed is stale: it may know of usage that Redis lacks.
#[derive(Clone, Copy)]
pub(crate) struct Freshness {
    pub current: u32,
    pub failed_in: u32,
}

/// All that this process knows of one identifier, on its way back to Redis.
#[derive(Clone, Debug)]
pub(crate) struct Debt {
    pub counters: Vec<CounterDebt>,
    pub blocked_until: u64,
    pub owes_block: bool,
    pub owes_reset: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct CounterDebt {
    pub rule: Arc<Rule>,
    pub epoch: u32,
    pub owes_reset: bool,
    pub pending: u64,
    pub usage: Vec<(u64, u64)>,
}

impl<M: Meter> Account<M> {
    /// Reads one step's reply, which holds the block and the counters of `policy`.
    pub fn decode(reply: &mut &[u8], policy: &Policy) -> Option<Self> {
        let mut account = Self::new(0);
        loop {
            match reply.try_get_u8().ok()? {
                END => return Some(account),
                BLOCK => [account.blocked_until, _, _] = read(reply, [6, 6, 6])?,
                RESET | APPLIED => *reply = reply.get(18..)?,
                COUNTER => {
                    let [window, epoch] = read(reply, [5, 4])?;
                    let rule = policy.rules.iter().find(|rule| rule.window == window)?;
                    account.counters.push(Counter::new(M::decode(reply, window)?, rule, epoch as u32));
                }
                _ => return None,
            }
        }
    }

    /// Takes on `seen`, the state that Redis was left in by `turn`.
    pub fn absorb(&mut self, seen: Self, turn: &Turn<'_>) {
        if matches!(turn.op.action, Action::Refund(_) | Action::Reset { .. }) {
            self.apply(turn, &mut Ruling::default());
        }
        self.blocked_until = seen.blocked_until;
        if seen.counters.len() < turn.policy.rules.len() {
            let asked = |window| turn.policy.rules.iter().any(|rule| rule.window == window);
            let found = |window| seen.counters.iter().any(|counter| counter.rule.window == window);
            self.counters.retain(|counter| !asked(counter.rule.window) || found(counter.rule.window));
        }
        for theirs in seen.counters {
            let ours = self.open(&theirs.rule, turn.now, !theirs.epoch);
            if ours.epoch == theirs.epoch {
                ours.meter.absorb(theirs.meter);
            } else {
                *ours = theirs;
            }
        }
    }

    /// Notes what Redis did, without giving up usage that Redis may lack.
    pub fn follow(&mut self, turn: &Turn<'_>, spends: usize) {
        if !turn.op.is_query() {
            self.apply(turn, &mut Ruling::default());
        }
        for _ in 0..spends {
            self.spend(turn, &mut Marks::new());
        }
    }

    /// Hands over what Redis must be told. From here on the account counts as settled.
    pub fn take_debt(&mut self, now: u64) -> Option<Debt> {
        let owed = |counter: &mut Counter<M>| {
            let held = counter.meter.held(&counter.rule, now);
            let pending = std::mem::take(&mut counter.pending).min(held);
            let owes_reset = std::mem::take(&mut counter.owes_reset);
            (held > 0 || owes_reset).then(|| CounterDebt {
                rule: counter.rule.clone(),
                epoch: counter.epoch,
                owes_reset,
                pending,
                usage: counter.meter.usage(&counter.rule, now),
            })
        };
        let debt = Debt {
            counters: self.counters.iter_mut().filter_map(owed).collect(),
            blocked_until: self.blocked_until,
            owes_block: std::mem::take(&mut self.owes_block),
            owes_reset: std::mem::take(&mut self.owes_reset),
        };
        (!debt.counters.is_empty() || debt.blocked_until > now || debt.owes_reset).then_some(debt)
    }

    /// Takes back a debt that Redis did not confirm.
    pub fn return_debt(&mut self, debt: &Debt, now: u64) {
        self.synced = 0;
        self.owes_block |= debt.owes_block;
        self.owes_reset |= debt.owes_reset;
        for owed in &debt.counters {
            let counter = self.open(&owed.rule, now, owed.epoch);
            counter.pending += owed.pending;
            counter.owes_reset |= owed.owes_reset;
        }
    }
}
