use rankbook_events::Overflow;

/// What a step did.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct StepOutcome {
    /// Its number, from 1.
    pub step: u64,
    /// This rank's loss, unscaled.
    pub loss: f64,
    /// The mean of the ranks' losses.
    pub mean_loss: f64,
    /// The L2 norm of the unscaled gradient, before clipping.
    pub grad_norm: f64,
    /// The first optimizer's learning rate at this step, after the schedule.
    pub lr: f64,
    /// The scale that the step used, or 1 if there is none.
    pub loss_scale: f64,
    /// The scale that the next step will use.
    pub next_loss_scale: f64,
    /// Whether it overflowed, so that no rank changed its weights.
    pub skipped: bool,
    /// The ranks that caused the overflow.
    pub overflow_ranks: Vec<usize>,
    pub(crate) overflow: Option<Overflow>,
    pub(super) stop: bool,
}

impl std::fmt::Debug for StepOutcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StepOutcome")
            .field("step", &self.step)
            .field("loss", &(self.loss as f32))
            .field("grad_norm", &(self.grad_norm as f32))
            .field("loss_scale", &self.loss_scale)
            .field("skipped", &self.skipped)
            .field("overflow_ranks", &self.overflow_ranks)
            .finish_non_exhaustive()
    }
}
