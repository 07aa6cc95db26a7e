//! What goes to Redis, and when.

use std::cell::LazyCell;

use ahash::AHashSet;

use super::Engine;
use super::batch::{self, BATCH_SIZE, Step, Waiting};
use super::shard::{Flight, Purpose, Shard};
use super::time::RedisClock;
use super::topology::REFRESH_US;
use super::wire::{self, Call, Header};
use crate::clock::Now;
use crate::event::CircuitState;
use crate::op::Action;

/// Batches in flight to one shard: enough that Redis and the caller overlap, and few enough that a
/// backlog waits here, where it can still be answered locally.
const MAX_BATCHES: usize = 8;
/// Past this many, only full batches leave, so that batches grow with the load.
const MAX_PARTIAL_BATCHES: usize = 4;
/// Where each identifier needs a call of its own, no batch leaves while this many are in flight.
const MAX_CALLS: usize = 256;
/// How many local keys one flush may look through for debts.
const SCAN_PER_FLUSH: usize = 8192;

impl<W> Engine<W> {
    /// Sends what can be sent.
    pub fn flush(&mut self, now: Now) {
        self.awake.advance(now);
        for index in 0..self.shards.len() {
            self.shards[index].breaker.cool(now);
            if self.shards[index].ready {
                self.send_work(index, now);
            } else {
                self.await_probe(index, now);
            }
        }
    }

    fn await_probe(&mut self, index: usize, now: Now) {
        let shard = &mut self.shards[index];
        let is_last_try = std::mem::take(&mut shard.has_last_try);
        if shard.breaker.state() == CircuitState::Open {
            for waiting in shard.take_queue() {
                self.answer_locally(waiting, now);
            }
            return;
        }
        let is_due = !self.closed && shard.next_probe_us().is_some_and(|at| at <= now.steady_us);
        if is_due || is_last_try || !shard.queue.is_empty() {
            self.probe(index, now);
        }
    }

    /// A write, since a full or read-only server still answers anything less.
    fn probe(&mut self, index: usize, now: Now) {
        if self.shards[index].is_probing() {
            return;
        }
        self.topology.checked_us = now.steady_us;
        for tag in self.shards[index].tags.clone() {
            let steps = [Action::Block, Action::Delete].map(|action| Step::own(tag.clone(), 0, action, 1));
            self.launch(index, Purpose::Probe, steps.into(), now);
        }
    }

    fn has_room(&self, index: usize) -> bool {
        let Shard { queue, flights, .. } = &self.shards[index];
        if queue.is_empty() || flights.len() >= MAX_CALLS {
            return false;
        }
        let changes =
            flights.iter().zip(flights.iter().skip(1)).filter(|(one, next)| one.round != next.round);
        let batches = changes.count() + usize::from(!flights.is_empty());
        batches < if queue.len() < BATCH_SIZE { MAX_PARTIAL_BATCHES } else { MAX_BATCHES }
    }

    /// How many operations may leave now, if any. Calls can overtake each other, by a redirect or a missing
    /// script, and Redis would take an overtaken refund or reset for a resend. So only one call at a time
    /// carries those for a key.
    fn next_batch(&self, index: usize) -> Option<usize> {
        let front = self.has_room(index).then(|| self.shards[index].queue.iter().take(BATCH_SIZE))?;
        let undoing = LazyCell::new(|| {
            let steps = self.shards.iter().flat_map(|shard| &shard.flights).flat_map(|flight| &flight.steps);
            steps.filter(|step| step.op.is_undo()).map(|step| &step.op.id).collect::<AHashSet<_>>()
        });
        let size = front.take_while(|Waiting { op, .. }| !(op.is_undo() && undoing.contains(&op.id))).count();
        (size > 0).then_some(size)
    }

    fn send_work(&mut self, index: usize, now: Now) {
        let freshness = self.freshness(index);
        while let Some(size) = self.next_batch(index) {
            self.company = self.waiting;
            let shard = &mut self.shards[index];
            let (restoring, time) = (shard.sweep.is_running(), shard.clock.read(now, 0));
            let debt_of =
                |id: &_| restoring.then(|| self.shared.ledger.take_debt(id, freshness, time)).flatten();
            let steps = batch::gather(&mut shard.queue, size, &mut self.gathering, debt_of);
            self.dispatch(index, steps, now);
            if self.cluster && now.steady_us > self.topology.checked_us + REFRESH_US {
                self.probe(index, now);
            }
        }
        if self.shards[index].sweep.is_running() {
            self.write_back(index, now);
        }
        let shard = &mut self.shards[index];
        shard.needs_source = false;
        shard.held_since_us =
            (!shard.queue.is_empty()).then(|| shard.held_since_us.unwrap_or(self.awake.elapsed_us));
    }

    /// Sends one batch of debts at a time, so that checks never queue behind much of it.
    fn write_back(&mut self, index: usize, now: Now) {
        let freshness = self.freshness(index);
        let shard = &mut self.shards[index];
        if shard.flights.iter().any(Flight::is_write_back) {
            return;
        }
        let (ledger, sweep) = (&self.shared.ledger, &mut shard.sweep);
        let mut visited = 0;
        while let Some(partition) =
            sweep.partition.filter(|_| sweep.ids.len() < BATCH_SIZE && visited < SCAN_PER_FLUSH)
        {
            let found = ledger.stale_ids(partition, freshness);
            sweep.partition = found.is_some().then_some(partition + 1);
            let (ids, scanned) = found.unwrap_or_default();
            sweep.ids.extend(ids.into_iter().filter(|id| self.topology.shard_of(id) == index));
            visited += scanned;
        }
        let mut steps = Vec::new();
        while let Some(id) = if steps.len() < BATCH_SIZE { sweep.ids.pop() } else { None } {
            if let Some(debt) = ledger.take_debt(&id, freshness, shard.clock.read(now, 0)) {
                steps.push(Step::restore(id, steps.len() as u8, debt));
            }
        }
        if !steps.is_empty() {
            self.dispatch(index, steps, now);
        }
    }

    fn dispatch(&mut self, index: usize, steps: Vec<Step<W>>, now: Now) {
        self.round += 1;
        if self.keyspace.is_one() || steps.iter().all(|step| step.key == 0) {
            return self.launch(index, Purpose::Work, steps, now);
        }
        if let Some(witnesses) = self.keyspace.begin(now.steady_us, &mut self.rng) {
            self.launch(index, Purpose::Witnesses { attempt: self.keyspace.attempt }, witnesses, now);
        }
        for steps in batch::split(steps) {
            self.launch(index, Purpose::Work, steps, now);
        }
    }

    pub(super) fn launch(&mut self, index: usize, purpose: Purpose, steps: Vec<Step<W>>, now: Now) {
        let shard = &mut self.shards[index];
        let (is_work, is_probe) = (purpose == Purpose::Work, purpose == Purpose::Probe);
        // Time spent in the queue behind unanswered calls comes off this one's.
        let silent_since_us = shard.held_since_us.filter(|_| is_work).unwrap_or(self.awake.elapsed_us);
        let waited_us = self.awake.elapsed_us - silent_since_us;
        // Redis's clock is read in whole milliseconds, so the last one is left out.
        let allowed_us = self.awake.patience_us.max(2000).saturating_sub(1000 + waited_us);
        let deadline = if is_work { shard.clock.read(now, allowed_us) } else { 1 << 47 };
        let header = Header {
            asks_time: is_probe || !matches!(shard.clock, RedisClock::Refused),
            asks_slots: is_probe && self.cluster,
            seed: self.rng.u32(..1 << 31),
            sender: self.sender,
            callers_time: now.unix_ms,
            deadline: steps.iter().map(|step| step.stamp.deadline).fold(deadline, u64::min),
        };
        self.sequence += 1;
        let id = (self.sequence % (1 << 37)) << 16 | index as u64;
        let keys = &self.shared.settings.keys;
        self.calls.push_back(Call {
            id,
            needs_source: match purpose {
                Purpose::Work => shard.needs_source || steps.iter().any(|step| step.stamp.attempts > 0),
                Purpose::Visit { .. } => false,
                Purpose::Probe | Purpose::Witnesses { .. } => true,
            },
            is_probe: is_probe && !shard.ready,
            keys: wire::keys(if is_work { &keys.counters } else { &keys.probes }, &steps),
            argument: wire::argument(&header, &steps, &self.shared),
        });
        self.counts.redis.calls += 1;
        shard.flights.push_back(Flight {
            id,
            purpose,
            steps,
            seed: header.seed,
            round: self.round,
            era: shard.breaker.era,
            sent_us: now.steady_us,
            deadline: header.deadline,
            silent_since_us,
        });
    }
}
