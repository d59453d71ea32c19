//! Requests that must reach a cell while it runs.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use signal_hook::consts::{SIGTERM, SIGUSR1};

#[derive(Default)]
pub(crate) struct Signals {
    interrupts: AtomicU32,
    shutdown: AtomicBool,
    preemption: AtomicBool,
}

impl Signals {
    pub(crate) fn interrupt(&self) {
        self.interrupts.fetch_add(1, SeqCst);
    }

    pub(crate) fn shut_down(&self) {
        self.shutdown.store(true, SeqCst);
    }

    /// A shutdown that waits for the step, and then saves it. A later interrupt ends that wait.
    pub(crate) fn preempt(&self) {
        if !self.preemption.swap(true, SeqCst) {
            self.interrupts.store(0, SeqCst);
        }
        self.shut_down();
    }

    pub(crate) fn is_preempted(&self) -> bool {
        self.preemption.load(SeqCst)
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

/// A scheduler signals every process of a job. Those that the kernel has started must last until it has saved the model.
pub(crate) fn outlast_preemption() -> std::io::Result<()> {
    // A handler, since a signal that is ignored would be so in the programs that cells start too.
    [SIGTERM, SIGUSR1]
        .into_iter()
        .try_for_each(|signal| signal_hook::flag::register(signal, Default::default()).map(drop))
}
