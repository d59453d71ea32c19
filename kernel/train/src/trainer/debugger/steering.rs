//! What the rank's loop calls for the cell commands that act on training.

use rankbook_events::{Action, Order};

use super::{attend, breaks};
use crate::Result;
use crate::context::Context;
use crate::trainer::{StepOutcome, Trainer};

/// A break holds only until the end of the task in which it was met.
pub fn begin_task() {
    attend::HALTED.take();
}

/// Carries out an order while nothing trains. The reply goes to the recorder.
pub fn obey(order: Order) -> Result<()> {
    if let Action::Breaks(all) = order.action {
        breaks::set(all);
        return Ok(());
    }
    Trainer::latest()?.0.obey(&order).map(drop)
}

/// Trains the newest trainer until that step, a break, or an order to yield. The bar begins at `from`.
pub fn train(from: u64, until: u64) -> Result<()> {
    attend::PAUSE_AFTER_STEP.set(false);
    let trainer = Trainer::latest()?;
    trainer.take_steps(from, until)?;
    if trainer.steps() == until && Context::current().device.is_cpu() {
        trainer.0.record_checksums();
    }
    Ok(())
}

/// Takes steps of the newest trainer, up to a break.
pub fn step(count: u64, mut report: impl FnMut(StepOutcome)) -> Result<()> {
    attend::PAUSE_AFTER_STEP.set(false);
    let trainer = Trainer::latest()?;
    (0..count).take_while(|_| attend::HALTED.get().is_none()).try_for_each(|_| trainer.step().map(&mut report))
}

/// Checkpoints the newest trainer, and gives a line that says what is kept.
pub fn save_for_later() -> Result<String> {
    Trainer::latest()?.0.save_for_later()
}
