//! The script's argument and reply. `lua/plain.lua` and `lua/general.lua` are the other side.

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use super::batch::Step;
use crate::config::policy::Policy;
use crate::local::Debt;
use crate::op::{Action, Op, Query};
use crate::shared::Shared;

/// The reply for a step whose key holds something that we did not write.
pub(super) const FOREIGN: &[u8] = b"\xff\0";

/// One script call for a driver to send: `EVALSHA sha n key... argument`, or `EVAL` with the source.
#[derive(Debug)]
pub struct Call {
    /// What to hand back with the reply. It is below 2^53.
    pub id: u64,
    /// The server may not have the script.
    pub needs_source: bool,
    /// It tests a link that is new or has failed. A driver that owns the connection should not send
    /// it down one that has left calls unanswered.
    pub is_probe: bool,
    /// The keys, one to a line.
    pub keys: String,
    pub argument: Vec<u8>,
}

pub(super) struct Header {
    pub asks_time: bool,
    pub asks_slots: bool,
    /// A counter that step `n` starts (counting from 1) gets the epoch `seed + n`.
    pub seed: u32,
    pub sender: u64,
    pub callers_time: u64,
    /// On Redis's clock.
    pub deadline: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    OnTime,
    CallersClock,
    Late,
}

pub(super) fn keys<W>(stem: &str, steps: &[Step<W>]) -> String {
    let mut keys = String::with_capacity(steps.len() * (stem.len() + 24));
    let mut next = 0;
    for step in steps {
        if step.key == next {
            keys.extend([if next == 0 { "" } else { "\n" }, stem, "{", step.op.id.as_str(), "}"]);
            next += 1;
        }
    }
    keys
}

pub(super) fn argument<W>(header: &Header, steps: &[Step<W>], shared: &Shared) -> Vec<u8> {
    let every_counter = Policy { label: "".into(), row: 0, rules: SmallVec::new(), paid: 0 };
    let mut tiers = SmallVec::<[&Policy; 4]>::new();
    let mut tier_of_step = SmallVec::<[u8; 128]>::new();
    for Step { op, .. } in steps {
        let policy = match op.action {
            Action::Reset { all: true } => &every_counter,
            _ => shared.policy(&op.tier),
        };
        let same = |known: &&Policy| {
            std::ptr::eq(*known, policy) || (known.paid, &known.rules) == (policy.paid, &policy.rules)
        };
        tier_of_step.push(tiers.iter().position(same).unwrap_or_else(|| {
            tiers.push(policy);
            tiers.len() - 1
        }) as u8);
    }

    let mut out = Vec::with_capacity(32 + 64 * tiers.len() + 17 * steps.len());
    out.put_slice(&[header.asks_time.into(), header.asks_slots.into()]);
    out.put_u32_le(header.seed);
    out.put_uint_le(header.sender, 6);
    put_numbers(&mut out, [header.callers_time, header.deadline]);
    out.put_u16_le(tiers.len() as u16);
    out.put_u16_le(steps.len() as u16);
    for policy in &tiers {
        out.put_u32_le(policy.rules.len() as u32);
        for (rule, weight) in policy.costs(1) {
            put_numbers(
                &mut out,
                [rule.window, rule.limit, rule.burst, rule.max_delay, rule.block, rule.slowest],
            );
            out.put_u8(weight as u8);
        }
    }
    let mut extra = Vec::new();
    for (step, tier) in steps.iter().zip(tier_of_step) {
        extra.clear();
        let kind = describe(&step.op, step.serial, tiers[usize::from(tier)], &mut extra);
        out.put_slice(&[kind, step.key + 1, tier]);
        out.put_u16_le(step.count() as u16);
        out.put_u32_le(extra.len() as u32);
        put_numbers(&mut out, [step.op.cost]);
        out.put_slice(&extra);
    }
    out
}

/// Lua's numbers are doubles, and those are the cheapest for it to unpack.
#[inline]
fn put_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    for number in numbers {
        out.put_f64_le(number as f64);
    }
}

/// Returns the script's number for the operation, and writes whatever else it needs.
fn describe(op: &Op, serial: u64, policy: &Policy, extra: &mut Vec<u8>) -> u8 {
    match &op.action {
        // A check that can never fit has only to read, which spares the script that case.
        Action::Ask(Query::Check) => u8::from(!policy.can_fit(op.cost)),
        Action::Ask(Query::Peek) => 1,
        Action::Ask(Query::Charge) => 2,
        Action::Refund(refund) => {
            put_numbers(extra, [serial]);
            for mark in &refund.marks {
                extra.put_u32_le(mark.epoch);
                put_numbers(extra, [mark.spot.0, mark.spot.1]);
            }
            3
        }
        Action::Block => 4,
        Action::Reset { .. } => {
            put_numbers(extra, [serial]);
            5
        }
        Action::Restore(debt) => {
            put_debt(extra, debt);
            6
        }
        Action::Delete => 7,
    }
}

fn put_debt(out: &mut Vec<u8>, debt: &Debt) {
    out.put_slice(&[debt.owes_reset.into(), debt.owes_block.into()]);
    put_numbers(out, [debt.blocked_until]);
    for counter in &debt.counters {
        out.put_u32_le(counter.epoch);
        out.put_u8(counter.owes_reset.into());
        put_numbers(out, [counter.pending]);
        out.put_u8(counter.usage.len() as u8);
        for &(expires, units) in &counter.usage {
            put_numbers(out, [expires, units]);
        }
    }
}

/// Reads the start of a reply: how the call fared, and the time that it ran at.
pub(super) fn read_header(reply: &mut &[u8]) -> Option<(Status, u64)> {
    let status =
        *[Status::OnTime, Status::CallersClock, Status::Late].get(usize::from(reply.try_get_u8().ok()?))?;
    let time = reply.try_get_f64_le().ok().filter(|time| (0.0..1e14).contains(time))? as u64;
    if status != Status::Late {
        *reply = reply.strip_prefix(b"\0")?;
    }
    Some((status, time))
}

/// Reads the reply to a probe's step: whether its key was blocked.
pub(super) fn read_probe(reply: &mut &[u8]) -> Option<bool> {
    let blocked = *reply.first()? != 0;
    *reply = reply.get(if blocked { 20 } else { 1 }..)?;
    Some(blocked)
}

/// Reads the end of a reply: ranges of slots, each with a number for its primary.
pub(super) fn read_slots(reply: &[u8]) -> impl Iterator<Item = [usize; 3]> {
    reply.chunks_exact(6).map(|mut range| [(); 3].map(|()| usize::from(range.get_u16_le())))
}
