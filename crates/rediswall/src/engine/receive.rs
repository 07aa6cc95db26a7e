//! What comes back from Redis, or fails to.

use super::Engine;
use super::batch::{Step, Waiting};
use super::flood;
use super::keyspace::Keyspace;
use super::shard::{Flight, Purpose};
use super::time::RedisClock;
use super::wire::{self, Status};
use crate::clock::Now;
use crate::decision::Source;
use crate::event::{CircuitState, Event, Problem};
use crate::local::Turn;
use crate::op::Action;

/// How often Redis may hand an operation back undone before it is answered locally.
const MAX_ATTEMPTS: u8 = 4;
/// The first pause before an idle limiter tries a failed link again. It doubles up to the cooldown.
const FIRST_BACKOFF_US: u64 = 100_000;

/// Why a call has no reply.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The message of an error from Redis or from the client.
    Error(String),
    /// A connection that had been working turned out to be closed, and a new one may well work.
    Stale,
}

impl<W> Engine<W> {
    /// Takes the result of a call, then flushes. A call that has been given up on is ignored.
    pub fn reply(&mut self, id: u64, result: Result<&[u8], Failure>, now: Now) {
        self.awake.advance(now);
        let index = (id & 0xffff) as usize;
        let Some(shard) = self.shards.get_mut(index) else { return };
        let Some(flight) = shard.land(id, result.is_ok().then_some(&self.awake)) else { return };
        match result {
            Ok(reply) => self.receive(index, flight, reply, now),
            Err(Failure::Stale) => {
                shard.ready = false;
                self.hand_back(index, flight.in_doubt(), now);
            }
            Err(Failure::Error(error)) if flight.purpose == Purpose::Work && error.contains("NOSCRIPT") => {
                shard.needs_source = true;
                self.hand_back(index, flight, now);
            }
            Err(Failure::Error(error)) if flight.is_mixed() && error.contains("CROSSSLOT") => {
                self.keyspace.disprove(now.steady_us);
                self.hand_back(index, flight, now);
            }
            Err(Failure::Error(error)) => self.fail(index, flight, Problem::from_redis(&error), now),
        }
        self.flush(now);
    }

    /// The driver has lost its connection along with every call in flight.
    pub fn abandon_calls(&mut self, now: Now) {
        for index in 0..self.shards.len() {
            self.shards[index].ready = false;
            while let Some(flight) = self.shards[index].flights.pop_front() {
                self.hand_back(index, flight.in_doubt(), now);
            }
        }
    }

    fn receive(&mut self, index: usize, flight: Flight<W>, mut reply: &[u8], now: Now) {
        let Some((status, time)) = wire::read_status(&mut reply) else {
            return self.fail(index, flight, malformed(), now);
        };
        let shard = &mut self.shards[index];
        if status == Status::CallersClock {
            if !matches!(std::mem::replace(&mut shard.clock, RedisClock::Refused), RedisClock::Refused) {
                let message =
                    "Redis refuses TIME, so limits follow each caller's clock; allow the command to fix that";
                self.shared.outbox.report(Problem::new("NO_TIME", message), now.unix_ms);
            }
        } else {
            shard.clock.learn(time, flight.sent_us, now);
        }
        match flight.purpose {
            _ if status == Status::Late => self.hand_back(index, flight, now),
            Purpose::Work => self.settle(index, flight, reply, time, now),
            Purpose::Probe => {
                let passed = wire::read_probe(&mut reply).and(wire::read_probe(&mut reply));
                match passed {
                    Some(_) => self.probe_passed(index, &flight, reply),
                    None => self.fail(index, flight, malformed(), now),
                }
            }
            Purpose::Witnesses { attempt } => {
                for witness in &flight.steps {
                    self.launch(index, Purpose::Visit { attempt }, Keyspace::visit(&witness.op.id), now);
                }
            }
            Purpose::Visit { attempt } if attempt != self.keyspace.attempt => {}
            Purpose::Visit { .. } if wire::read_probe(&mut reply) == Some(true) => {
                self.keyspace.found_witness()
            }
            Purpose::Visit { .. } => self.keyspace.disprove(now.steady_us),
        }
    }

    fn probe_passed(&mut self, index: usize, flight: &Flight<W>, slots: &[u8]) {
        let shard = &mut self.shards[index];
        if flight.era != shard.breaker.era {
            return;
        }
        if !shard.ready {
            self.keyspace.doubt();
        }
        (shard.ready, shard.probe_at_us) = (true, None);
        // Probes under other tags may be on their way to a dead primary, and have nothing to add.
        shard.flights.retain(|other| other.purpose != Purpose::Probe);
        if shard.breaker.probe_succeeded() {
            self.shared.outbox.push(Event::CircuitClose(shard.breaker.circuit));
        }
        self.relayout(wire::read_slots(slots));
    }

    /// Answers a call's steps from its reply.
    fn settle(&mut self, index: usize, flight: Flight<W>, mut reply: &[u8], time: u64, now: Now) {
        let freshness = self.freshness(index);
        let operations = flight.operations();
        self.counts.answered(operations, now.steady_us - flight.sent_us);
        let shard = &mut self.shards[index];
        if flight.era == shard.breaker.era && operations > 0 {
            shard.breaker.checks_succeeded();
            shard.backoff_us = 0;
            shard.causes.drain(..).for_each(|cause| self.shared.outbox.forget(cause));
        }
        let mut rulings = std::mem::take(&mut self.rulings);
        for (step, epoch) in flight.steps.into_iter().zip(flight.seed + 1..) {
            if let Some(rest) = reply.strip_prefix(wire::FOREIGN) {
                reply = rest;
                let key = format!("{}{{{:?}}}", self.shared.settings.keys.counters, step.op.id);
                let message = format!("the key {key} holds a value that rediswall did not write; delete it");
                self.fail_step(step, Problem::new("FOREIGN_VALUE", message), now);
                continue;
            }
            let policy = self.shared.policy(&step.op.tier);
            let turn = Turn { op: &step.op, policy, now: time, epoch, owed: false };
            let Some(seen) =
                self.shared.ledger.replay(&turn, step.count(), &mut reply, freshness, &mut rulings)
            else {
                reply = &[];
                self.fail_step(step, malformed(), now);
                continue;
            };
            let shard = &mut self.shards[index];
            if seen.stale && shard.ready {
                shard.sweep.ids.push(step.op.id.clone());
            }
            match rulings.last() {
                Some(last) if step.op.is_check() && seen.denials >= flood::THRESHOLD => {
                    self.flood.remember(&step.op, last.verdict, flight.sent_us, now.steady_us);
                }
                _ => self.flood.forget(&step.op.id),
            }
            let row = step.op.is_check().then_some(policy.row);
            let ops = std::iter::repeat_n(step.op, step.waiters.len());
            for ((waiter, ruling), op) in step.waiters.into_iter().zip(rulings.drain(..)).zip(ops) {
                if let Some(row) = row {
                    self.counts.decided(row, Source::Redis, ruling.verdict.allowed);
                }
                self.waiting -= 1;
                let decision = op.is_query().then(|| self.shared.decision(op, ruling, Source::Redis));
                self.answers.push_back((waiter, Ok(decision)));
            }
        }
        self.rulings = rulings;
        self.shared.notice_evictions(now.unix_ms);
    }

    /// Fails one identifier, which says nothing about the health of Redis. Its debt is offered again
    /// only when it is next used.
    fn fail_step(&mut self, step: Step<W>, problem: Problem, now: Now) {
        self.counts.redis.errors += 1;
        self.shared.outbox.report(problem, now.unix_ms);
        self.return_debt(&step, now);
        step.scatter().for_each(|waiting| self.answer_locally(waiting, now));
    }

    fn return_debt(&mut self, step: &Step<W>, now: Now) -> bool {
        let Action::Restore(debt) = &step.op.action else { return false };
        let time = self.shards[self.topology.shard_of(&step.op.id)].clock.read(now, 0);
        self.shared.ledger.return_debt(&step.op.id, debt, time);
        true
    }

    /// Queues a call's operations again, since another try may well work.
    fn hand_back(&mut self, index: usize, mut flight: Flight<W>, now: Now) {
        let time = self.shards[index].clock.read(now, 0);
        for step in flight.steps.extract_if(.., |step| step.stamp.deadline < time) {
            self.fail_step(step, self.silence(), now);
        }
        if flight.steps.iter().any(|step| step.stamp.attempts >= MAX_ATTEMPTS) {
            return self.time_out(index, flight, now);
        }
        for waiting in self.unpack(index, flight, now) {
            self.requeue(waiting);
        }
    }

    /// Takes back the debts in a call that Redis did not confirm, and returns its operations.
    fn unpack(&mut self, index: usize, flight: Flight<W>, now: Now) -> Vec<Waiting<W>> {
        for step in &flight.steps {
            if self.return_debt(step, now) {
                self.shards[index].sweep.ids.push(step.op.id.clone());
            }
        }
        flight.steps.into_iter().flat_map(Step::scatter).collect()
    }

    pub(super) fn time_out(&mut self, index: usize, flight: Flight<W>, now: Now) {
        self.fail(index, flight, self.silence(), now);
    }

    fn silence(&self) -> Problem {
        Problem::new("TIMEOUT", format!("Redis did not answer within {} ms", self.shared.settings.timeout_ms))
    }

    fn fail(&mut self, index: usize, flight: Flight<W>, problem: Problem, now: Now) {
        let shard = &mut self.shards[index];
        match flight.purpose {
            Purpose::Witnesses { attempt } | Purpose::Visit { attempt } => {
                if attempt == self.keyspace.attempt {
                    self.keyspace.disprove(now.steady_us);
                }
                // Checks may be queueing behind it, and if Redis is silent their time is up too.
                if problem.code != "TIMEOUT" {
                    return;
                }
            }
            Purpose::Probe if shard.is_probing() => return,
            Purpose::Probe | Purpose::Work => {}
        }
        self.counts.redis.errors += 1;
        let mut queued = Default::default();
        if flight.era == shard.breaker.era {
            queued = shard.take_queue();
            self.mark_down(index, flight.operations() + queued.len(), problem, now);
        }
        for waiting in self.unpack(index, flight, now).into_iter().chain(queued) {
            self.answer_locally(waiting, now);
        }
    }

    /// From here on Redis may have lost anything, so all local usage is offered to it when it returns.
    fn mark_down(&mut self, index: usize, failed_checks: usize, problem: Problem, now: Now) {
        let (shard, settings) = (&mut self.shards[index], &self.shared.settings);
        self.generation += 1;
        (shard.ready, shard.failed_in, shard.sweep.partition) = (false, self.generation, Some(0));
        shard.sweep.ids.clear();
        shard.backoff_us = (shard.backoff_us * 2).min(settings.cooldown_ms * 1000).max(FIRST_BACKOFF_US);
        shard.probe_at_us = Some(now.steady_us + shard.backoff_us);
        if !shard.causes.contains(&problem.code) {
            shard.causes.push(problem.code);
        }
        self.shared.outbox.report(problem, now.unix_ms);
        if shard.breaker.state() != CircuitState::Open
            && shard.breaker.fail(failed_checks as u64, settings, now)
        {
            self.shared.outbox.push(Event::CircuitOpen(shard.breaker.circuit));
        }
    }
}

fn malformed() -> Problem {
    Problem::new("REDIS_ERROR", "Redis failed: its reply is not one that the script gives")
}
