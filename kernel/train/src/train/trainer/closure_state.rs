//! Tracks the state in a user's closures: what is saved with the trainer, and what a resume would reset.
//!
//! A closure's captured variables cannot be saved. But their bytes show whether it has changed them, and so whether a
//! recreated closure would continue with other values.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use rankbook_events::RankSet;

use crate::core::Group;
use crate::train::TrainerMetadata;
use crate::{Result, refuse};

const LOSS: &str = "the loss";
const HELP: &str = "help: keep such a value in a SavedState, and give that to the builder with .state(name, &state)";

pub(crate) trait SavedValue {
    fn encode(&self) -> Result<Vec<u8>>;
    /// Returns a function that sets the decoded value, so that all values can be checked before any is changed.
    fn decode(&self, bytes: &[u8]) -> Option<Box<dyn FnOnce() + '_>>;
    /// How often the user has set the value.
    fn set_count(&self) -> u64;
    fn are_equal(&self, a: &[u8], b: &[u8]) -> bool;
}

/// The memory in which a boxed closure keeps its captured variables. The box must outlive this.
pub(crate) struct Captures {
    name: String,
    address: u64,
    size: usize,
    first_bytes: Option<Vec<u8>>,
}

impl Captures {
    pub(crate) fn of_hook<F: ?Sized>(name: String, closure: &F) -> Self {
        let captures = Self::after_first_call(name, closure);
        Self { first_bytes: captures.bytes(), ..captures }
    }

    pub(crate) fn of_loss<F: ?Sized>(closure: &F) -> Self {
        Self::after_first_call(LOSS.to_owned(), closure)
    }

    /// Watches for changes only after the first call, in which a model may fill a cache that it would fill again.
    pub(crate) fn after_first_call<F: ?Sized>(name: String, closure: &F) -> Self {
        Self { name, address: std::ptr::from_ref(closure).addr() as u64, size: size_of_val(closure), first_bytes: None }
    }

    /// Reads the bytes through `/proc`, since Rust code may not read the padding between variables.
    fn bytes(&self) -> Option<Vec<u8>> {
        let mut bytes = vec![0; self.size];
        File::open("/proc/self/mem").and_then(|memory| memory.read_exact_at(&mut bytes, self.address)).ok()?;
        Some(bytes)
    }

    fn has_changed(&self) -> bool {
        self.first_bytes.is_some() && self.first_bytes != self.bytes()
    }
}

#[derive(Default)]
pub(crate) struct ClosureState {
    pub(crate) saved: BTreeMap<String, Box<dyn SavedValue>>,
    /// The sum of their set counts when the saved values were last found equal on all ranks.
    compared_at: Option<u64>,
    watched: Vec<Captures>,
    /// Whether a closure has yet to be called for the first time.
    has_new: bool,
    /// The names of the closures whose variables a resume has reset to their initial values.
    reset: Vec<String>,
    pub(crate) is_reset_allowed: bool,
    is_continued: bool,
    has_warned: bool,
}

impl ClosureState {
    /// Starts watching a closure, which replaces any other of the same name.
    pub(crate) fn watch(&mut self, captures: Captures) {
        self.watched.retain(|known| known.name != captures.name);
        self.reset.retain(|name| *name != captures.name);
        self.watched.push(captures);
        self.has_new = true;
    }

    pub(crate) fn note_first_call(&mut self) {
        if std::mem::take(&mut self.has_new) {
            self.watched.iter_mut().filter(|it| it.first_bytes.is_none()).for_each(|it| it.first_bytes = it.bytes());
        }
    }

    pub(crate) fn changed(&self) -> Vec<String> {
        let changed = self.watched.iter().filter(|it| it.has_changed() || self.reset.contains(&it.name));
        changed.map(|it| it.name.clone()).collect()
    }

    pub(crate) fn encode(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        self.saved.iter().map(|(name, state)| Ok((name.clone(), state.encode()?))).collect()
    }

    /// Fails if a saved value differs between the ranks, since a checkpoint or a survivor has only one rank's.
    #[track_caller]
    pub(crate) fn check_replicated(&mut self, world: &Group, step: u64) -> Result<()> {
        let set_count = Some(self.saved.values().map(|state| state.set_count()).sum());
        if !world.any(set_count != self.compared_at)? {
            return Ok(());
        }
        for (name, state) in &self.saved {
            let all = world.gather_objects(&state.encode()?)?;
            let groups = RankSet::group(all.iter().map(|bytes| state.are_equal(&all[0], bytes)).enumerate());
            if let [(some, _), (others, _)] = &groups[..] {
                refuse!(
                    "after step {step} the SavedState {name:?} differs between {some} and {others}, but only one value \
                     can be saved\n\
                     help: set it on every rank, outside any `if rank() == 0`, and combine a value that comes from \
                     this rank's batch with world().all_reduce first"
                );
            }
        }
        self.compared_at = set_count;
        Ok(())
    }

    pub(crate) fn check_compatible(&self, metadata: &TrainerMetadata) -> Result<()> {
        for (name, bytes) in &metadata.user_state {
            if self.saved.get(name).is_some_and(|state| state.decode(bytes).is_none()) {
                refuse!("its state {name:?} has another type than this trainer's");
            }
        }
        Ok(())
    }

    pub(crate) fn decode(&self, states: &BTreeMap<String, Vec<u8>>) {
        states.iter().filter_map(|(name, bytes)| self.saved.get(name)?.decode(bytes)).for_each(|set| set());
    }

    pub(crate) fn continue_from(&mut self, metadata: &TrainerMetadata) {
        self.decode(&metadata.user_state);
        let unchanged = self.watched.iter().filter(|it| !it.has_changed()).map(|it| it.name.clone());
        self.reset = unchanged.filter(|name| metadata.changed_closures.contains(name)).collect();
        self.is_continued = true;
    }

    pub(crate) fn check_not_reset(&self) -> Result<()> {
        if !self.reset.is_empty() && !self.is_reset_allowed {
            refuse!(
                "{} had changed variables that it captured, and they have their first values again, so training would \
                 not go on as it was\n{HELP}\nhelp: to go on with the first values, call trainer.allow_state_reset()",
                self.reset.join(" and ")
            );
        }
        Ok(())
    }

    /// Warns once, at a checkpoint, of unsaved state, so that a batch job does not first learn of it when requeued.
    pub(crate) fn warning(&mut self, metadata: &TrainerMetadata) -> Option<String> {
        let is_due = !metadata.changed_closures.is_empty() && !self.is_reset_allowed;
        (is_due && !std::mem::replace(&mut self.has_warned, true)).then(|| {
            format!(
                "warning: {} changes variables that it captured. No checkpoint holds them, so after a resume training \
                 will not go on until trainer.allow_state_reset() is called.\n{HELP}",
                metadata.changed_closures.join(" and ")
            )
        })
    }

    /// Returns whether a resume may have reset a hook's state unnoticed, since changes behind a pointer do not show.
    pub(crate) fn may_have_lost_state(&self) -> bool {
        self.is_continued && !self.is_reset_allowed
    }
}
