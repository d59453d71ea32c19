//! A user's value that is saved with the trainer.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use candle_core::Error;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::hooks;
use crate::Result;
use crate::core::forward_context;
use crate::train::trainer::closure_state::SavedValue;

/// A value that a loss, a step or a hook changes, and that checkpoints and `:recover` keep. Clones share it.
///
/// Like the weights, it is the same on every rank. A step after which it differs ends with an error.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let params = Params::new(Precision::F32, 7);
/// let w = params.builder().get(3, "w")?;
/// let trainer = Trainer::builder(&params).data(Fake::new().loader()?).loss(move |_| (&w - 1.0)?.sqr()?.sum_all());
/// let calls = SavedState::new(0_u32);
/// let own = calls.clone();
/// let trainer = trainer.optimizer(Sgd::new(0.1)).state("calls", &calls).every(2, move |_| {
///     own.set(own.get() + 1);
///     Ok(())
/// });
/// trainer.build()?.run(6)?;
/// assert_eq!(calls.get(), 3);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct SavedState<T> {
    value: Rc<RefCell<T>>,
    set_count: Rc<Cell<u64>>,
    /// Whether a trainer's builder has been given this state.
    pub(crate) is_registered: Rc<Cell<bool>>,
}

impl<T: Clone> SavedState<T> {
    /// Makes a state that has this value until it is set or restored.
    pub fn new(value: T) -> Self {
        Self { value: Rc::new(RefCell::new(value)), set_count: Rc::default(), is_registered: Rc::default() }
    }

    /// Returns a copy of the value.
    pub fn get(&self) -> T {
        self.value.borrow().clone()
    }

    /// Replaces the value. In a step or a hook it panics if no trainer saves this state.
    #[track_caller]
    pub fn set(&self, value: T) {
        let is_in_hook = hooks::note_state_saved();
        assert!(
            self.is_registered.get() || !is_in_hook && !forward_context::is_training(),
            "no trainer saves this SavedState\nhelp: give it to the trainer's builder with .state(name, &state)"
        );
        self.value.replace(value);
        self.set_count.update(|count| count + 1);
    }
}

impl<T: PartialEq + Serialize + DeserializeOwned> SavedValue for SavedState<T> {
    fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(&*self.value.borrow()).map_err(Error::wrap)
    }

    fn decode(&self, bytes: &[u8]) -> Option<Box<dyn FnOnce() + '_>> {
        let (value, _) = postcard::take_from_bytes(bytes).ok().filter(|(_, rest)| rest.is_empty())?;
        Some(Box::new(move || drop(self.value.replace(value))))
    }

    fn set_count(&self) -> u64 {
        self.set_count.get()
    }

    fn are_equal(&self, a: &[u8], b: &[u8]) -> bool {
        // A NaN equals itself only as bytes, and equal hash maps are encoded in different orders.
        a == b || postcard::from_bytes::<T>(a).is_ok_and(|a| postcard::from_bytes(b).is_ok_and(|b| a == b))
    }
}
