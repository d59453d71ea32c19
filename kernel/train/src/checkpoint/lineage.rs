//! Which checkpoints lie on a trainer's own way, and which belong to another or to a way that it gave up.

use serde::{Deserialize, Serialize};

/// Older ones are forgotten, and their checkpoints are then never deleted.
const MAX_ANCESTORS: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The id of the run that `build` or `resume` began. A recovery keeps it.
    branch: String,
    /// The branches before it, each with the step at which it was left.
    ancestors: Vec<(String, u64)>,
}

impl Lineage {
    pub(crate) fn new(branch: String) -> Self {
        Self { branch, ancestors: Vec::new() }
    }

    pub(crate) fn branched_at(&self, step: u64, branch: String) -> Self {
        let kept = &self.ancestors[self.ancestors.len().saturating_sub(MAX_ANCESTORS - 1)..];
        Self { branch, ancestors: [kept, &[(self.branch.clone(), step)]].concat() }
    }

    /// Whether it leads through the checkpoint that `writer` saved at this step.
    pub(super) fn includes(&self, writer: &Self, step: u64) -> bool {
        writer.branch == self.branch
            || self.ancestors.iter().any(|(branch, left)| *branch == writer.branch && step <= *left)
    }
}
