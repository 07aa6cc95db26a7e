//! Carries answers from the runtime's thread to Python. That thread never takes the GIL or holds a
//! Python object, so it cannot block on the interpreter or outlive anything that it needs.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rediswall::bindings::{self, Gate, Outcome, Shared, Trail};
use tokio::sync::oneshot;

use crate::answer::Answer;

#[derive(Default)]
struct Contents {
    answers: Vec<(u64, Answer)>,
    has_events: bool,
    /// A byte has been written that no `take` has answered yet.
    is_signalled: bool,
}

pub struct Slot {
    contents: Mutex<Contents>,
    signal: PipeWriter,
}

impl Slot {
    fn signal(&self) {
        if !std::mem::replace(&mut self.contents.lock().is_signalled, true) {
            // This fails only once the event loop has gone, and with it whoever was waiting.
            let _ = (&self.signal).write(&[0]);
        }
    }
}

/// One event loop's answers, with a pipe that becomes readable when there are some.
#[pyclass(frozen, module = "rediswall._native")]
pub struct Mailbox {
    pub slot: Arc<Slot>,
    signal: PipeReader,
}

type Delivery = (Vec<(u64, Py<PyAny>, bool)>, bool);

#[pymethods]
impl Mailbox {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = std::io::pipe()?;
        Ok(Self { slot: Arc::new(Slot { contents: Mutex::default(), signal: writer }), signal: reader })
    }

    fn fileno(&self) -> PyResult<i32> {
        #[cfg(unix)]
        return Ok(std::os::fd::AsRawFd::as_raw_fd(&self.signal));
        #[cfg(not(unix))]
        Err(pyo3::exceptions::PyNotImplementedError::new_err("event loops cannot watch a pipe here"))
    }

    fn signal(&self) {
        self.slot.signal();
    }

    /// Consumes the signal. Unless the pipe is known to be readable, it must be allowed to `block`.
    fn receive(&self, py: Python<'_>, block: bool) -> PyResult<()> {
        let read = || (&self.signal).read_exact(&mut [0]);
        Ok(if block { py.detach(read) } else { read() }?)
    }

    /// Each answer as (ticket, value, whether it is an exception), and whether any limiter has events.
    fn take(&self, py: Python<'_>) -> Delivery {
        let Contents { answers, has_events, .. } = std::mem::take(&mut *self.slot.contents.lock());
        let convert = |(ticket, answer): (u64, Answer)| match answer.into_python(py) {
            Ok(value) => (ticket, value, false),
            Err(error) => (ticket, error.into_value(py).into_any(), true),
        };
        (answers.into_iter().map(convert).collect(), has_events)
    }
}

pub enum Recipient {
    Thread(oneshot::Sender<Answer>),
    Loop(Arc<Slot>, u64),
}

pub struct Waiter {
    pub recipient: Recipient,
    /// Present for an HTTP request.
    pub trail: Option<Trail>,
}

pub struct Courier {
    pub gate: Option<Arc<Gate>>,
    /// The loop that was answered last, which also hears of events while the limiter is idle.
    pub last_loop: Mutex<Option<Arc<Slot>>>,
}

impl bindings::Courier for Courier {
    type Waiter = Waiter;

    fn deliver(&self, shared: &Shared, answers: std::collections::vec_deque::Drain<'_, (Waiter, Outcome)>) {
        let mut last_loop = self.last_loop.lock();
        let mut slots = Vec::<Arc<Slot>>::new();
        for (Waiter { recipient, trail }, outcome) in answers {
            let answer = Answer::new(outcome, trail, self.gate.as_deref(), shared);
            match recipient {
                Recipient::Thread(sender) => drop(sender.send(answer)),
                Recipient::Loop(slot, ticket) => {
                    slot.contents.lock().answers.push((ticket, answer));
                    if !slots.iter().any(|known| Arc::ptr_eq(known, &slot)) {
                        slots.push(slot);
                    }
                }
            }
        }
        *last_loop = slots.last().cloned().or(last_loop.take());
        if let Some(slot) = last_loop.as_ref().filter(|_| shared.has_events()) {
            slot.contents.lock().has_events = true;
            slot.signal();
        }
        slots.iter().for_each(|slot| slot.signal());
    }
}
