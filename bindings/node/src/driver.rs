//! Turns the engine's output into rows.

use std::collections::VecDeque;
use std::sync::Arc;

use rediswall::Error;
use rediswall::bindings::{Call, Engine, Gate, Now, Op, Outcome, Shared, Submitted, Trail};

use crate::connection::Connection;
use crate::rows::Rows;

pub struct Waiter {
    /// JavaScript's number for the promise.
    pub ticket: u32,
    /// Present for an HTTP request.
    pub trail: Option<Trail>,
}

/// What [`Driver::submit`] tells JavaScript to do next.
#[derive(Clone, Copy)]
pub enum Next {
    ReadRows,
    FlushSoon,
    FlushNow,
}

pub struct Driver {
    pub shared: Arc<Shared>,
    pub gate: Option<Arc<Gate>>,
    pub engine: Engine<Waiter>,
    pub rows: Rows,
    pub connection: Option<Connection>,
    /// What has not fitted into the rows yet.
    pub calls: VecDeque<Call>,
    pub answers: VecDeque<(Waiter, Outcome)>,
}

impl Driver {
    #[inline]
    pub fn submit(&mut self, op: Result<Op, Error>, ticket: u32, mut trail: Option<Trail>) -> Next {
        let outcome =
            match op.map(|op| self.engine.submit(op, || Waiter { ticket, trail: trail.take() }, Now::real)) {
                Ok(Submitted::Queued { batch_ready }) => {
                    return if batch_ready { Next::FlushNow } else { Next::FlushSoon };
                }
                Ok(Submitted::Done(outcome)) => outcome,
                Err(error) => Err(error),
            };
        self.answer(Waiter { ticket, trail }, &outcome);
        self.rows.end(&self.shared, false);
        Next::ReadRows
    }

    #[inline]
    fn answer(&mut self, Waiter { ticket, trail }: Waiter, outcome: &Outcome) {
        match (outcome.as_ref().map(Option::as_ref).transpose(), trail.zip(self.gate.as_ref())) {
            (None, _) => self.rows.done(ticket),
            (Some(Ok(decision)), None) => self.rows.decision(ticket, decision),
            (Some(Err(error)), None) => self.rows.error(ticket, error),
            (Some(result), Some((mut trail, gate))) => match gate.reply(&self.shared, result, &mut trail) {
                Ok(reply) => self.rows.reply(ticket, &reply, &trail, result.ok()),
                Err(error) => self.rows.error(ticket, &error),
            },
        }
    }

    /// Gives the engine whatever has come in on the limiter's own connection.
    pub fn receive(&mut self, now: Now) {
        for (id, result) in self.connection.iter().flat_map(|connection| connection.arrivals.try_iter()) {
            self.engine.reply(id, result.as_deref().map_err(Clone::clone), now);
        }
    }

    /// Calls go first, so that Redis works while JavaScript handles the answers.
    pub fn write_rows(&mut self, now: Now) {
        match &self.connection {
            Some(connection) => self.engine.calls.drain(..).for_each(|call| connection.send(call)),
            None => self.calls.extend(self.engine.calls.drain(..)),
        }
        self.answers.extend(self.engine.answers.drain(..));
        if let Some(alarm) = self.engine.alarm(now) {
            self.rows.alarm(alarm);
        }
        while self.rows.has_room() {
            if let Some(call) = self.calls.pop_front() {
                self.rows.call(&call);
            } else if let Some((waiter, outcome)) = self.answers.pop_front() {
                self.answer(waiter, &outcome);
            } else {
                if self.engine.is_finished() {
                    self.connection = None;
                    self.rows.finished();
                }
                return self.rows.end(&self.shared, false);
            }
        }
        self.rows.end(&self.shared, true);
    }
}
