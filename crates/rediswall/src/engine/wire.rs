//! The script's argument and reply. The files in `lua/` are the other side.

use bytes::Buf;
use smallvec::SmallVec;

use super::batch::{BATCH_SIZE, Step};
use crate::config::policy::Policy;
use crate::local::CounterDebt;
use crate::op::{Action, Op, Query};
use crate::shared::Shared;

/// The reply for a step whose key holds something that we did not write.
pub(super) const FOREIGN: &[u8] = b"\xff\0";

const NUMBER_SIZE: usize = 12;
const HEADER_SIZE: usize = 3 + 5 * NUMBER_SIZE;
const RULE_SIZE: usize = 6 * NUMBER_SIZE + 1;
const _: () = assert!(BATCH_SIZE <= 128, "a key's position and a step's count are each one ASCII byte");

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
    /// ASCII, though not printable.
    pub argument: String,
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
    let (mut keys, mut next) = (Vec::with_capacity(steps.len() * (stem.len() + 26)), 0);
    for step in steps {
        if step.key == next {
            keys.extend_from_slice(stem.as_bytes());
            keys.push(b'{');
            step.op.id.with_bytes(|id| keys.extend_from_slice(id));
            keys.extend_from_slice(b"}\n");
            next += 1;
        }
    }
    keys.pop();
    String::from_utf8(keys).unwrap_or_default()
}

/// A header, the rules of each tier, and then the steps. Like operations on consecutive keys are written once.
pub(super) fn argument<W>(header: &Header, steps: &[Step<W>], shared: &Shared) -> String {
    let mut out = Vec::with_capacity(256);
    let runs = steps.chunk_by(|step, next| {
        next.key == step.key + 1 && next.count() == step.count() && next.op.is_like(&step.op)
    });
    // Each policy, and where its rules start.
    let (mut tiers, mut steps_at) = (SmallVec::<[(&Policy, usize); 4]>::new(), HEADER_SIZE + 1);
    for run in runs {
        let (Step { op, key, .. }, policy) = (&run[0], shared.policy(&run[0].op.tier));
        let rules = match op.action {
            Action::Reset { all: true } => [1, 0],
            _ => {
                let known = tiers.iter().find(|it| (it.0.paid, &it.0.rules) == (policy.paid, &policy.rules));
                let (from, size) = (known.map_or(steps_at, |it| it.1), policy.rules.len() * RULE_SIZE);
                if known.is_none() {
                    tiers.push((policy, from));
                    steps_at += size;
                }
                [from, (from + size).saturating_sub(RULE_SIZE)]
            }
        };
        out.extend([kind(op, policy), *key, key + (run.len() - 1) as u8, (run[0].count() - 1) as u8]);
        put_numbers(&mut out, [rules[0] as u64, rules[1] as u64, op.cost]);
        if !op.is_query() {
            let details: Vec<_> = run.iter().flat_map(|step| details(&step.op, step.stamp.serial)).collect();
            put_numbers(&mut out, [(details.len() / run.len() * NUMBER_SIZE) as u64]);
            put_numbers(&mut out, details);
        }
    }

    // Only now are the tiers known, so what goes first is written last.
    let steps_size = out.len();
    let revisits = steps.iter().enumerate().any(|(index, step)| usize::from(step.key) != index);
    out.extend([header.asks_time, header.asks_slots, revisits].map(u8::from));
    let Header { seed, sender, callers_time, deadline, .. } = *header;
    put_numbers(&mut out, [seed.into(), sender, callers_time, deadline, steps_at as u64]);
    for (rule, weight) in tiers.iter().flat_map(|(policy, _)| policy.costs(1)) {
        put_numbers(
            &mut out,
            [rule.window, rule.limit, rule.burst, rule.max_delay, rule.block, rule.slowest],
        );
        out.push(weight as u8);
    }
    out.rotate_left(steps_size);
    String::from_utf8(out).unwrap_or_default()
}

/// Writes each number as two of six bytes, `a + 2 * b`, in neither of which any byte has its top bit set.
/// Clients send text much faster than bytes, and Lua reads this faster than digits.
#[inline]
fn put_numbers(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    const TOP_BITS: u64 = 0x8080_8080_8080;
    for number in numbers {
        // Only usage far past any limit is larger, and writing that back is capped anyway.
        let number = number.min((1 << 48) - 1);
        let pair = u128::from(number & !TOP_BITS) | u128::from((number & TOP_BITS) >> 1) << 48;
        out.extend_from_slice(&pair.to_le_bytes()[..NUMBER_SIZE]);
    }
}

/// The script's number for an operation.
fn kind(op: &Op, policy: &Policy) -> u8 {
    match op.action {
        // A check that can never fit has only to read, which spares the script that case.
        Action::Ask(Query::Check) => u8::from(!policy.can_fit(op.cost)),
        Action::Ask(Query::Peek) => 1,
        Action::Ask(Query::Charge) => 2,
        Action::Refund(_) => 3,
        Action::Block => 4,
        Action::Reset { .. } => 5,
        Action::Restore(_) => 6,
        Action::Delete => 7,
    }
}

/// What an operation needs besides its rules and its cost.
fn details(op: &Op, serial: u64) -> SmallVec<[u64; 4]> {
    let mut numbers = SmallVec::new();
    match &op.action {
        Action::Refund(refund) => {
            numbers.push(serial);
            numbers
                .extend(refund.marks.iter().flat_map(|mark| [mark.epoch.into(), mark.spot.0, mark.spot.1]));
        }
        Action::Reset { .. } => numbers.push(serial),
        Action::Restore(debt) => {
            numbers.extend([debt.owes_reset.into(), debt.owes_block.into(), debt.blocked_until]);
            for counter in &debt.counters {
                let CounterDebt { epoch, owes_reset, pending, usage, .. } = counter;
                numbers.extend([u64::from(*epoch), u64::from(*owes_reset), *pending, usage.len() as u64]);
                numbers.extend(usage.iter().flat_map(|&(expires, units)| [expires, units]));
            }
        }
        Action::Ask(_) | Action::Block | Action::Delete => {}
    }
    numbers
}

/// Takes the end off a reply: how the call fared, and the time that it ran at. Before that are the steps'
/// replies, each followed by a zero, and then any slots.
pub(super) fn read_status(reply: &mut &[u8]) -> Option<(Status, u64)> {
    let (rest, [status, time @ ..]) = reply.split_last_chunk::<9>()?;
    let status = *[Status::OnTime, Status::CallersClock, Status::Late].get(usize::from(*status))?;
    *reply = rest;
    Some(f64::from_le_bytes(*time))
        .filter(|time| (0.0..1e14).contains(time))
        .map(|time| (status, time as u64))
}

/// Reads the reply to a probe's step: whether its key was blocked.
pub(super) fn read_probe(reply: &mut &[u8]) -> Option<bool> {
    let blocked = *reply.first()? != 0;
    *reply = reply.get(if blocked { 20 } else { 1 }..)?;
    Some(blocked)
}

/// Reads ranges of slots, each with a number for its primary.
pub(super) fn read_slots(reply: &[u8]) -> impl Iterator<Item = [usize; 3]> {
    reply.chunks_exact(6).map(|mut range| [(); 3].map(|()| usize::from(range.get_u16_le())))
}
