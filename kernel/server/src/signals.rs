//! Requests that must reach a cell while it runs.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

#[derive(Default)]
pub(crate) struct Signals {
    interrupts: AtomicU32,
    shutdown: AtomicBool,
}

impl Signals {
    pub(crate) fn interrupt(&self) {
        self.interrupts.fetch_add(1, SeqCst);
    }

    pub(crate) fn shut_down(&self) {
        self.shutdown.store(true, SeqCst);
    }

    /// An interrupt that came between two cells is for neither.
    pub(crate) fn begin_cell(&self) {
        self.interrupts.store(0, SeqCst);
    }

    /// Forgets all but the first interrupt so far.
    pub(crate) fn count_as_one_interrupt(&self) {
        self.interrupts.fetch_min(1, SeqCst);
    }

    pub(crate) fn interrupts(&self) -> u32 {
        self.interrupts.load(SeqCst)
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.load(SeqCst)
    }

    pub(crate) fn wants_stop(&self) -> bool {
        self.interrupts() > 0 || self.is_shutting_down()
    }
}
