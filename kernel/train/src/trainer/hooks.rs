//! A user's code that runs between two steps.

use std::cell::RefCell;

use super::Trainer;
use crate::ambient::Scope;
use crate::{Result, refuse};

pub(super) struct Hook {
    pub(super) every: u64,
    pub(super) call: RefCell<Call>,
}

type Call = Box<dyn FnMut(&Trainer) -> Result<()>>;

impl Trainer {
    pub(super) fn call_hooks(&self, step: u64) -> Result<()> {
        let due = (0..).zip(&self.0.settings.hooks).filter(|(_, hook)| step.is_multiple_of(hook.every));
        for (index, hook) in due {
            let Ok(mut call) = hook.call.try_borrow_mut() else {
                refuse!("a hook cannot take steps of its own trainer")
            };
            let _alike_on_every_rank = Scope::enter(false, self.0.params.seed(), vec![step, index]);
            call(self)?;
        }
        Ok(())
    }
}
