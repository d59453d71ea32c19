//! Learning rate schedules.

use crate::{Result, refuse};

/// A factor on the learning rate. It counts an optimizer's updates, so a skipped step does not move it.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let params = Params::new(Precision::F32, 7);
/// let w = params.builder().get(3, "w")?;
/// let trainer = Trainer::builder(&params).data(Fake::new().loader()?).loss(move |_| (&w - 1.0)?.sqr()?.sum_all());
/// let trainer = trainer.optimizer(Sgd::new(0.1)).schedule(Schedule::cosine(1000).warm_up(100)).build()?;
/// assert!(trainer.step()?.lr < 0.01);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule {
    decay: Decay,
    warm_up: u64,
    floor: f64,
}

#[derive(Clone, Copy, Debug)]
enum Decay {
    None,
    Cosine { until: u64 },
    Polynomial { until: u64, power: f64 },
    Step { every: u64, gamma: f64 },
}

impl Schedule {
    /// Keeps the factor at 1, after any warm-up.
    pub fn constant() -> Self {
        Self { decay: Decay::None, warm_up: 0, floor: 0.0 }
    }

    /// Decays along half a cosine, from the end of the warm-up until this many updates in all.
    pub fn cosine(updates: u64) -> Self {
        Self { decay: Decay::Cosine { until: updates }, ..Self::constant() }
    }

    /// Decays as the remaining fraction of the updates, raised to `power`. A power of 1 is a straight line.
    pub fn polynomial(updates: u64, power: f64) -> Self {
        Self { decay: Decay::Polynomial { until: updates, power }, ..Self::constant() }
    }

    /// Multiplies the factor by `gamma` each time that this many updates have followed the warm-up, like PyTorch's `StepLR`.
    pub fn step(every: u64, gamma: f64) -> Self {
        Self { decay: Decay::Step { every, gamma }, ..Self::constant() }
    }

    /// First rises in a straight line from 0, over this many updates.
    pub fn warm_up(self, updates: u64) -> Self {
        Self { warm_up: updates, ..self }
    }

    /// Sets the factor at which the decay ends and stays. The default is 0.
    pub fn floor(self, floor: f64) -> Self {
        Self { floor, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.decay {
            _ if !(0.0..=1.0).contains(&self.floor) => {
                refuse!("Schedule: floor is {}, but it must be from 0 to 1", self.floor)
            }
            Decay::Cosine { until } | Decay::Polynomial { until, .. } if until <= self.warm_up => {
                refuse!("Schedule: updates is {until}, but it must be above the warm-up, {}", self.warm_up)
            }
            Decay::Step { every, gamma } if every == 0 || !(gamma > 0.0 && gamma <= 1.0) => {
                refuse!("Schedule: step({every}, {gamma}) needs 1 update or more, and a gamma above 0 and at most 1")
            }
            Decay::Polynomial { power, .. } if !(power > 0.0 && power.is_finite()) => {
                refuse!("Schedule: power is {power}, but it must be finite and above 0")
            }
            _ => Ok(()),
        }
    }

    /// Fails if the factor stays 0 forever after this many updates.
    pub(crate) fn check_not_ended(&self, updates: u64) -> Result<()> {
        match self.decay {
            Decay::Cosine { until } | Decay::Polynomial { until, .. } if updates >= until && self.floor == 0.0 => {
                refuse!(
                    "the schedule has ended after its {until} updates, so the learning rate would be 0 from here on\n\
                     help: build a new trainer on the same params, which keep their weights, with a schedule for the \
                     steps to come\n\
                     help: a schedule with .floor(0.1) goes on at a tenth of the rate"
                )
            }
            _ => Ok(()),
        }
    }

    /// Returns the factor for the update that follows this many.
    pub(crate) fn factor(&self, updates: u64) -> f64 {
        if updates < self.warm_up {
            return updates as f64 / self.warm_up as f64;
        }
        let done = |until: u64| (updates.min(until) - self.warm_up) as f64 / (until - self.warm_up) as f64;
        let height = match self.decay {
            Decay::None => return 1.0,
            Decay::Cosine { until } => (1.0 + (std::f64::consts::PI * done(until)).cos()) / 2.0,
            Decay::Polynomial { until, power } => (1.0 - done(until)).powf(power),
            Decay::Step { every, gamma } => gamma.powf(((updates - self.warm_up) / every) as f64),
        };
        self.floor + (1.0 - self.floor) * height
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_schedule_halves_after_each_interval() {
        let schedule = Schedule::step(3, 0.5).warm_up(2);
        assert_eq!([1, 2, 4, 5, 8].map(|updates| schedule.factor(updates)), [0.5, 1.0, 1.0, 0.5, 0.25]);
        assert!(Schedule::step(0, 0.5).check().is_err() && Schedule::step(3, 2.0).check().is_err());
    }
}
