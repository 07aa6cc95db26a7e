//! What a fork does not copy: the runtime's thread, and the engine that it was driving.
//!
//! The locks here are taken only with the GIL, so none is held at the moment of a fork.

use std::process;
use std::sync::Arc;

use parking_lot::Mutex;
use rediswall::bindings::{Driver, Gate, Shared, start_runtime};
use tokio::runtime::Handle;

use crate::mailbox::Courier;

pub fn runtime() -> std::io::Result<Handle> {
    static RUNTIME: Mutex<Option<(u32, Handle)>> = Mutex::new(None);
    let mut runtime = RUNTIME.lock();
    match &*runtime {
        Some((pid, handle)) if *pid == process::id() => Ok(handle.clone()),
        _ => {
            let handle = start_runtime()?;
            std::mem::forget(runtime.replace((process::id(), handle.clone())));
            Ok(handle)
        }
    }
}

/// A driver for each process that uses the limiter.
pub struct PerProcess {
    /// The first one. Without Redis it has no thread, and serves a child as it is.
    pub original: Arc<Driver<Courier>>,
    current: Mutex<(u32, Arc<Driver<Courier>>)>,
}

fn new_driver(shared: Shared, gate: Option<Arc<Gate>>) -> Arc<Driver<Courier>> {
    Driver::new(shared, Courier { gate, last_loop: Mutex::default() })
}

impl PerProcess {
    pub fn new(shared: Shared, gate: Option<Gate>) -> Self {
        let original = new_driver(shared, gate.map(Arc::new));
        Self { current: Mutex::new((process::id(), original.clone())), original }
    }

    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&Arc<Driver<Courier>>) -> T) -> T {
        if self.original.shared.is_memory() {
            return action(&self.original);
        }
        let (mut current, pid) = (self.current.lock(), process::id());
        if current.0 != pid {
            let fresh = new_driver(self.original.shared.afresh(), self.original.courier.gate.clone());
            // The parent's may have been locked by a thread that does not exist here, and its debts are
            // the parent's to pay.
            std::mem::forget(std::mem::replace(&mut *current, (pid, fresh)));
        }
        let driver = current.1.clone();
        drop(current);
        action(&driver)
    }
}

impl Drop for PerProcess {
    fn drop(&mut self) {
        self.with(|driver| driver.close());
    }
}
