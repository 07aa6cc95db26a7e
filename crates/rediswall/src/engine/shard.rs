//! One primary: its queue, its calls in flight and its health. There are several only in a Cluster.

use std::collections::VecDeque;

use super::batch::{Step, Waiting};
use super::breaker::Breaker;
use super::time::{Awake, RedisClock};
use crate::event::CircuitState;
use crate::id::Id;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Work,
    /// Tests the link with a write, loads the script and learns the clock. No work goes out before one passes.
    Probe,
    /// Writes the witnesses of a keyspace proof.
    Witnesses {
        attempt: u64,
    },
    /// Looks for one of them.
    Visit {
        attempt: u64,
    },
}

/// A call that has not been answered.
pub(super) struct Flight<W> {
    pub id: u64,
    pub purpose: Purpose,
    pub steps: Vec<Step<W>>,
    pub seed: u32,
    /// The batch that it is part of.
    pub round: u64,
    /// The breaker's era when it left.
    pub era: u64,
    pub sent_us: u64,
    /// On Redis's clock.
    pub deadline: u64,
    /// On the awake clock: when its operations began to wait, or when the call ahead of it was answered.
    pub silent_since_us: u64,
}

/// The write-back that follows a failure, which visits the local store a partition at a time.
#[derive(Default)]
pub(super) struct Sweep {
    /// `None` once every partition has been visited.
    pub partition: Option<usize>,
    pub ids: Vec<Id>,
}

pub(super) struct Shard<W> {
    /// In the order of submission.
    pub queue: VecDeque<Waiting<W>>,
    /// On the awake clock: since when the queue has been held back without a word from Redis.
    pub held_since_us: Option<u64>,
    pub flights: VecDeque<Flight<W>>,
    pub breaker: Breaker,
    pub clock: RedisClock,
    /// A probe has passed, and nothing has failed since.
    pub ready: bool,
    pub needs_source: bool,
    /// The generation that its last failure began.
    pub failed_in: u32,
    pub sweep: Sweep,
    /// When to probe even if no check is waiting, and the pause before that.
    pub probe_at_us: Option<u64>,
    pub backoff_us: u64,
    /// The limiter has closed, and owes this shard one more probe.
    pub has_last_try: bool,
    /// The causes reported since it last worked.
    pub causes: Vec<&'static str>,
    /// Hash tags that lead to this shard, for its probes. Empty once it has no slots.
    pub tags: Vec<Id>,
}

impl<W> Flight<W> {
    /// How many operations it carries for callers.
    pub fn operations(&self) -> usize {
        self.steps.iter().map(|step| step.waiters.len()).sum()
    }

    /// It may have run, though no reply says so.
    pub fn in_doubt(mut self) -> Self {
        for step in self.steps.iter_mut().filter(|step| step.op.is_undo()) {
            step.stamp.deadline = self.deadline;
        }
        self
    }

    pub fn is_write_back(&self) -> bool {
        self.purpose == Purpose::Work && self.steps.iter().all(|step| step.waiters.is_empty())
    }

    pub fn is_mixed(&self) -> bool {
        self.steps.iter().any(|step| step.key > 0)
    }
}

impl Sweep {
    pub fn is_running(&self) -> bool {
        self.partition.is_some() || !self.ids.is_empty()
    }
}

impl<W> Shard<W> {
    pub fn new(tags: Vec<Id>) -> Self {
        Self {
            queue: VecDeque::new(),
            held_since_us: None,
            flights: VecDeque::new(),
            breaker: Breaker::default(),
            clock: RedisClock::default(),
            ready: false,
            needs_source: false,
            failed_in: 1,
            sweep: Sweep::default(),
            probe_at_us: None,
            backoff_us: 0,
            has_last_try: false,
            causes: Vec::new(),
            tags,
        }
    }

    pub fn is_probing(&self) -> bool {
        self.flights.iter().any(|flight| flight.purpose == Purpose::Probe && flight.era == self.breaker.era)
    }

    /// When a probe should go out with no check to prompt it, on the steady clock.
    pub fn next_probe_us(&self) -> Option<u64> {
        match self.breaker.state() {
            _ if self.tags.is_empty() => None,
            CircuitState::Open => Some(self.breaker.probe_at_us),
            _ if self.ready || self.is_probing() => None,
            CircuitState::HalfOpen => Some(0),
            CircuitState::Closed => self.probe_at_us,
        }
    }

    /// Removes a call. If Redis `answered` it, those behind it were only queueing, so their time starts again.
    pub fn land(&mut self, id: u64, answered: Option<&Awake>) -> Option<Flight<W>> {
        let index = self.flights.iter().position(|flight| flight.id == id)?;
        let flight = self.flights.remove(index)?;
        self.held_since_us.take_if(|_| answered.is_some());
        if let Some(next) = self.flights.get_mut(index) {
            let heard_us = answered.map_or(flight.silent_since_us, |awake| awake.elapsed_us);
            next.silent_since_us = next.silent_since_us.max(heard_us);
        }
        Some(flight)
    }

    /// How much longer the oldest call may go unanswered.
    pub fn patience_left_us(&self, awake: &Awake) -> Option<u64> {
        Some((self.flights.front()?.silent_since_us + awake.patience_us).saturating_sub(awake.elapsed_us))
    }

    pub fn take_overdue(&mut self, awake: &Awake) -> Option<Flight<W>> {
        self.patience_left_us(awake).filter(|&left| left == 0)?;
        self.land(self.flights.front()?.id, None)
    }

    pub fn take_queue(&mut self) -> VecDeque<Waiting<W>> {
        self.held_since_us = None;
        std::mem::take(&mut self.queue)
    }

    /// Queues an operation again, in the place that it had.
    pub fn requeue(&mut self, waiting: Waiting<W>) {
        let place = self.queue.partition_point(|other| other.stamp.serial <= waiting.stamp.serial);
        self.queue.insert(place, waiting);
    }
}
