//! Who drives a limiter's engine.
//!
//! For an event loop, a background thread does. A blocking caller does it itself while it waits, since
//! waking another thread and being woken in turn takes half as long as the trip to Redis.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rediswall::bindings::{Driver, Gate, Shared};
use tokio::runtime::{Builder, Runtime};

use crate::mailbox::Courier;
use crate::process;

pub struct Running {
    pub driver: Arc<Driver<Courier>>,
    /// For blocking callers. Any number may wait on it, and one of them at a time drives it for all.
    runtime: OnceLock<Runtime>,
    is_tended: AtomicBool,
}

impl Running {
    pub fn new(shared: Shared, gate: Option<Arc<Gate>>) -> Arc<Self> {
        let driver = Driver::new(shared, Courier { gate, last_loop: Mutex::default() });
        Arc::new(Self { driver, runtime: OnceLock::new(), is_tended: AtomicBool::new(false) })
    }

    /// Sends what an event loop has queued. Needs the GIL.
    pub fn flush(&self) -> io::Result<()> {
        let runtime = if self.driver.is_running() { None } else { Some(process::background()?) };
        self.driver.flush(|| runtime);
        Ok(())
    }

    /// Sends what is queued, and drives the engine until `done`.
    pub fn block_on<T>(self: &Arc<Self>, done: impl Future<Output = T>) -> io::Result<T> {
        let runtime = match self.runtime.get() {
            Some(runtime) => runtime,
            None => {
                let made = Builder::new_current_thread().enable_all().build()?;
                self.runtime.get_or_init(|| made)
            }
        };
        let value = runtime.block_on(async {
            self.driver.flush(|| Some(runtime.handle().clone()));
            done.await
        });
        // Probes and write-backs must go on although no caller is waiting.
        if self.driver.has_chores() && !self.is_tended.swap(true, Ordering::AcqRel) {
            let running = self.clone();
            let thread = std::thread::Builder::new().name("rediswall".into()).spawn(move || running.tend());
            self.is_tended.fetch_and(thread.is_ok(), Ordering::AcqRel);
        }
        Ok(value)
    }

    fn tend(&self) {
        let Some(runtime) = self.runtime.get() else { return };
        loop {
            runtime.block_on(async { tokio::time::sleep(Duration::from_millis(100)).await });
            self.is_tended.store(false, Ordering::Release);
            if !self.driver.has_chores() || self.is_tended.swap(true, Ordering::AcqRel) {
                return;
            }
        }
    }
}

impl Drop for Running {
    /// Without waiting for a name lookup that may be under way.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
