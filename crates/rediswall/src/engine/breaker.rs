//! The circuit breaker.

use crate::clock::Now;
use crate::config::settings::Settings;
use crate::event::{Circuit, CircuitState};

#[derive(Clone, Default)]
pub(super) struct Breaker {
    pub circuit: Circuit,
    /// Counts changes of state, so that a reply to a call from an earlier one can be ignored.
    pub era: u64,
    /// When the cooldown ends, on the steady clock.
    pub probe_at_us: u64,
    /// One check may wait for the probe, and go to Redis if it succeeds.
    seat_free: bool,
}

impl Breaker {
    pub fn state(&self) -> CircuitState {
        self.circuit.state
    }

    fn enter(&mut self, state: CircuitState) {
        (self.circuit.state, self.circuit.next_probe_at) = (state, None);
        self.era += 1;
        self.seat_free = state == CircuitState::HalfOpen;
    }

    /// Becomes half-open if the cooldown is over.
    pub fn cool(&mut self, now: Now) {
        if self.state() == CircuitState::Open && now.steady_us >= self.probe_at_us {
            self.enter(CircuitState::HalfOpen);
        }
    }

    /// Whether a check may wait for Redis although the circuit is not closed.
    pub fn take_seat(&mut self, now: Now) -> bool {
        self.cool(now);
        std::mem::take(&mut self.seat_free)
    }

    /// Counts failed checks. True if that opens the circuit.
    pub fn fail(&mut self, checks: u64, settings: &Settings, now: Now) -> bool {
        let probing = self.state() == CircuitState::HalfOpen;
        self.circuit.failure_count += if probing { 1 } else { checks };
        self.circuit.last_failure_at = Some(now.unix_ms);
        let opens = probing || self.circuit.failure_count >= settings.failure_threshold;
        if opens {
            self.enter(CircuitState::Open);
            self.probe_at_us = now.steady_us + settings.cooldown_ms * 1000;
            self.circuit.next_probe_at = Some(now.unix_ms + settings.cooldown_ms);
        }
        opens
    }

    pub fn checks_succeeded(&mut self) {
        self.circuit.failure_count = 0;
    }

    /// True if that closes the circuit.
    pub fn probe_succeeded(&mut self) -> bool {
        let closes = self.state() == CircuitState::HalfOpen;
        if closes {
            self.enter(CircuitState::Closed);
            self.circuit.failure_count = 0;
        }
        closes
    }
}
