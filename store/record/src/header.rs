//! What is known of a run as it begins: its set-up, and the step of its parent that it goes on from.

use rankbook_events::{Resumption, RunSetup, Scaling};
use rankbook_runs::{Run, text};

use crate::messages::{Hello, Setup};

/// `setup` is `None` if the job has ended before its first step.
pub(crate) fn run_setup(name: &str, hello: &Hello, setup: Option<&Setup>) -> RunSetup {
    let is_on_gpu = setup.is_none_or(|setup| setup.device.starts_with("cuda"));
    // A group may have a backend for each kind of device, as in "cpu:gloo,cuda:nccl", or none until it is first used.
    let backend = match hello.backend.as_str() {
        several if several.contains("nccl") || several == "undefined" => {
            if is_on_gpu {
                "nccl"
            } else {
                "gloo"
            }
        }
        several if several.contains("gloo") => "gloo",
        other => other,
    };
    let settings = setup.map(|setup| {
        let parameters = text::count(setup.parameters);
        [("model", setup.models.join(", ")), ("parameters", parameters), ("optimizer", setup.optimizers.join(", "))]
    });
    RunSetup {
        name: name.to_owned(),
        ranks: hello.ranks,
        backend: backend.to_owned(),
        precision: setup.map_or("unknown", |setup| &setup.precision).to_owned(),
        scaling: if setup.is_some_and(|setup| setup.has_scaler) { Scaling::Dynamic } else { Scaling::Off },
        // Two models with an optimizer each may work against each other, as in a GAN.
        by_hand: setup.is_some_and(|setup| setup.optimizers.len() > 1 && setup.models.len() > 1),
        pytorch: Some(hello.pytorch.clone()),
        hyperparameters: setup.map(|setup| setup.hyperparameters.clone()).unwrap_or_default(),
        versions: [("PyTorch".to_owned(), hello.pytorch.clone())]
            .into_iter()
            .chain(setup.into_iter().flat_map(|it| it.versions.clone()))
            .collect(),
        settings: settings.into_iter().flatten().map(|(name, value)| (name.to_owned(), value)).collect(),
    }
}

/// Finds the parent's step after which the checkpoint was saved. An optimizer does not count the steps that it skips.
pub(crate) fn resumption(parent: &Run, updates: u64) -> Resumption {
    let (inherited_steps, inherited_updates) = parent.inherited();
    let mut steps = updates + if updates < inherited_updates { 0 } else { inherited_steps - inherited_updates };
    while steps < parent.steps() && parent.updates_until(steps) < updates {
        steps += 1;
    }
    let steps = steps.min(parent.steps());
    Resumption { parent: parent.header.id.clone(), steps, updates: updates.min(steps) }
}
