//! The limiter as a state machine with no socket and no clock.
//!
//! A driver [`submit`](Engine::submit)s operations, calls [`flush`](Engine::flush) when a burst of
//! them is in, sends the [`Call`]s that it finds in [`calls`](Engine::calls), hands each result to
//! [`reply`](Engine::reply), and calls [`tick`](Engine::tick) when the [`alarm`](Engine::alarm)
//! rings. After any of these, [`answers`](Engine::answers) holds what is to be passed on.

mod batch;
mod breaker;
mod flood;
mod keyspace;
mod receive;
mod send;
mod shard;
mod time;
mod topology;
mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::batch::{BATCH_SIZE, Gathering, Stamp, Waiting};
use self::flood::FloodCache;
use self::keyspace::Keyspace;
pub use self::receive::Failure;
use self::shard::Shard;
use self::time::Awake;
use self::topology::Topology;
pub use self::wire::Call;
use crate::Error;
use crate::clock::{Clock, Now};
use crate::config::settings::Backend;
use crate::decision::{Outcome, Source};
use crate::event::{Circuit, CircuitState};
use crate::local::{Freshness, Ruling};
use crate::op::{Action, Op};
use crate::shared::{Shared, entropy};
use crate::stats::{Counts, Stats};

const SMALLEST_HALF: usize = 32;
const MAX_WAITING: usize = 1_000_000;

/// What became of a submitted operation.
#[expect(
    clippy::large_enum_variant,
    reason = "it is matched at once, and boxing would cost each local check"
)]
pub enum Submitted {
    Done(Outcome),
    /// It waits for [`Engine::flush`], which should come at once if `batch_ready`.
    Queued {
        batch_ready: bool,
        /// The batch is this operation alone.
        is_lone: bool,
    },
}

/// When the driver must next call [`Engine::tick`].
#[derive(Clone, Copy, Debug)]
pub struct Alarm {
    pub after: Duration,
    /// Someone is waiting, so the timer should keep the process alive.
    pub urgent: bool,
}

/// `W` is whatever the driver needs to pass an answer on.
pub struct Engine<W> {
    /// Calls for the driver to take and send, in order.
    pub calls: VecDeque<Call>,
    /// Answers for the driver to take.
    pub answers: VecDeque<(W, Outcome)>,
    shared: Arc<Shared>,
    cluster: bool,
    shards: Vec<Shard<W>>,
    topology: Topology,
    keyspace: Keyspace,
    flood: FloodCache,
    awake: Awake,
    /// The steady time that the driver's timer is set for, and whether it is urgent.
    armed: Option<(u64, bool)>,
    waiting: usize,
    /// How many operations were waiting when the last batch left.
    company: usize,
    /// Counts batches, each of which may take many calls.
    round: u64,
    closed: bool,
    generation: u32,
    /// Numbers calls and operations.
    sequence: u64,
    sender: u64,
    rng: fastrand::Rng,
    gathering: Gathering,
    counts: Counts,
    /// Kept for its allocation.
    rulings: Vec<Ruling>,
}

impl<W> Engine<W> {
    pub fn new(shared: Arc<Shared>) -> Self {
        let cluster = match shared.backend() {
            Backend::Memory => false,
            Backend::Client { cluster } => *cluster,
            #[cfg(feature = "redis")]
            Backend::Url(target) => target.is_cluster(),
        };
        let mut rng = fastrand::Rng::with_seed(entropy());
        Self {
            calls: VecDeque::new(),
            answers: VecDeque::new(),
            cluster,
            shards: vec![Shard::new(Topology::first_tags(cluster))],
            topology: Topology::default(),
            keyspace: Keyspace::new(cluster),
            flood: FloodCache::default(),
            awake: Awake::new(shared.settings.timeout_ms),
            armed: None,
            waiting: 0,
            company: 0,
            round: 0,
            closed: false,
            generation: 1,
            sequence: 0,
            sender: rng.u64(..1 << 48),
            rng,
            gathering: Gathering::default(),
            counts: Counts::new(&shared),
            rulings: Vec::new(),
            shared,
        }
    }

    /// `waiter` is called only if the operation has to wait.
    #[inline(always)]
    pub fn submit(&mut self, op: Op, waiter: impl FnOnce() -> W, clock: &impl Clock) -> Submitted {
        if self.closed {
            return Submitted::Done(Err(Error::Closed));
        }
        if self.shared.is_memory() {
            return self.shared.decide(op, clock.local_ms(), |decision| Submitted::Done(Ok(decision)));
        }
        if let Some(verdict) = self.flood.recall(&op, || clock.steady_us()) {
            self.counts.decided(self.shared.policy(&op.tier).row, Source::Cache, false);
            let ruling = Ruling { verdict, ..Ruling::default() };
            return Submitted::Done(Ok(Some(self.shared.decision(op, ruling, Source::Cache))));
        }
        if self.waiting >= MAX_WAITING {
            self.counts.refused += 1;
            return Submitted::Done(Err(Error::Overloaded));
        }
        let index = self.topology.shard_of(&op.id);
        let shard = &mut self.shards[index];
        let is_local = matches!(&op.action, Action::Refund(refund) if refund.local);
        if is_local || shard.breaker.state() != CircuitState::Closed {
            let now = clock.now();
            if is_local || !shard.breaker.take_seat(now) {
                return Submitted::Done(self.fall_back(op, index, now));
            }
        }
        self.sequence += 1;
        self.waiting += 1;
        shard.queue.push_back(Waiting { op, waiter: waiter(), stamp: Stamp::new(self.sequence) });
        let queued = shard.queue.len();
        Submitted::Queued { batch_ready: queued == self.enough(), is_lone: queued == 1 }
    }

    /// How many operations are worth sending without waiting for more.
    #[inline]
    fn enough(&self) -> usize {
        match (self.waiting, self.company) {
            // A caller that has been asking one at a time would gain nothing by waiting for company.
            (1, 1) => 1,
            // Sending half of the usual crowd early lets Redis work while the rest are still asking.
            (_, company) => company.div_ceil(2).clamp(SMALLEST_HALF, BATCH_SIZE),
        }
    }

    /// How many operations are queued, unless that is enough to send.
    pub fn unready(&self) -> Option<usize> {
        Some(self.shards.iter().map(|shard| shard.queue.len()).sum()).filter(|&queued| queued < self.enough())
    }

    fn fall_back(&mut self, op: Op, index: usize, now: Now) -> Outcome {
        let shard = &mut self.shards[index];
        if !self.shared.settings.fail_open {
            self.counts.refused += 1;
            let wait_us = shard.breaker.probe_at_us.saturating_sub(now.steady_us);
            return Err(Error::Unavailable {
                retry_after: Duration::from_secs(wait_us.div_ceil(1_000_000).max(1)),
            });
        }
        // While the shard is down, the sweep that its recovery starts will find this.
        if shard.ready && !op.is_peek() {
            shard.sweep.ids.push(op.id.clone());
        }
        self.shared.decide(op, shard.clock.read(now, 0), Ok)
    }

    fn answer_locally(&mut self, Waiting { op, waiter, .. }: Waiting<W>, now: Now) {
        let index = self.topology.shard_of(&op.id);
        let outcome = self.fall_back(op, index, now);
        self.waiting -= 1;
        self.answers.push_back((waiter, outcome));
    }

    fn requeue(&mut self, waiting: Waiting<W>) {
        self.shards[self.topology.shard_of(&waiting.op.id)].requeue(waiting);
    }

    fn freshness(&self, index: usize) -> Freshness {
        Freshness { current: self.generation, failed_in: self.shards[index].failed_in }
    }

    /// The client has made a new connection, which may lead to other servers.
    pub fn reconnected(&mut self) {
        self.keyspace.doubt();
    }

    /// Gives up on calls that Redis has left unanswered, then flushes. A driver reads whatever replies
    /// have arrived before it calls this.
    pub fn tick(&mut self, now: Now) {
        self.armed = None;
        self.awake.advance(now);
        for index in 0..self.shards.len() {
            while let Some(flight) = self.shards[index].take_overdue(&self.awake) {
                self.time_out(index, flight, now);
            }
        }
        self.flush(now);
    }

    /// `None` if the timer, set or not, can stay as it is.
    pub fn alarm(&mut self, now: Now) -> Option<Alarm> {
        let due = |shard: &Shard<W>| match shard.patience_left_us(&self.awake) {
            Some(left) => Some(now.steady_us + left.min(self.awake.tick_us)),
            None if shard.ready => shard.sweep.is_running().then_some(now.steady_us),
            None => shard.next_probe_us().filter(|_| !self.closed),
        };
        let at = self.shards.iter().filter_map(due).min()?;
        let urgent = self.waiting > 0 || self.closed;
        if self.armed.is_some_and(|(armed_at, was_urgent)| armed_at <= at && was_urgent >= urgent) {
            return None;
        }
        self.armed = Some((at, urgent));
        Some(Alarm { after: Duration::from_micros(at.saturating_sub(now.steady_us)), urgent })
    }

    /// Whether there is work that no caller is waiting for: a probe, a proof or a write-back.
    pub fn has_chores(&self) -> bool {
        let is_due = |shard: &Shard<W>| {
            if shard.ready { shard.sweep.is_running() } else { shard.next_probe_us().is_some() }
        };
        self.shards
            .iter()
            .any(|shard| is_due(shard) || shard.flights.iter().any(|flight| flight.operations() == 0))
            && !self.closed
    }

    /// Refuses new operations. Those already in still finish, and unless the circuit is open, so does
    /// a last attempt at any write-back.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.closed, true) {
            for shard in &mut self.shards {
                shard.has_last_try =
                    shard.sweep.is_running() && shard.breaker.state() == CircuitState::Closed;
            }
        }
    }

    /// Whether it is closed and has nothing left to do.
    pub fn is_finished(&self) -> bool {
        let settled = |shard: &Shard<W>| match shard.ready {
            true => shard.flights.is_empty() && !shard.sweep.is_running(),
            false => !shard.has_last_try && !shard.is_probing(),
        };
        self.closed && self.waiting == 0 && self.shards.iter().all(settled)
    }

    pub fn stats(&self) -> Stats {
        let circuits =
            self.shards.iter().filter(|shard| !shard.tags.is_empty()).map(|shard| shard.breaker.circuit);
        let worst: Option<Circuit> = circuits.max_by_key(|circuit| (circuit.state, circuit.failure_count));
        Stats::collect(&self.shared, &self.counts, worst.unwrap_or_default(), self.waiting)
    }
}
