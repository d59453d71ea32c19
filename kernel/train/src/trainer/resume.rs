//! A trainer's checkpoints: saving them between steps, and going on from one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{Error, Tensor};
use rankbook_events::Shaping;
use serde::{Deserialize, Serialize};

use super::{Run, Trainer};
use crate::checkpoint::{self, Facts, Lineage, OptimizerState, Snapshot, Stored, parts_of, plane_key};
use crate::group::Group;
use crate::params::{Params, Shapes, Tensors, in_brief};
use crate::recovery::journal::{self, Call, Entered};
use crate::tables::Planes;
use crate::{Result, refuse};

/// Settings that change no number.
const HARMLESS: [&str; 5] = ["checkpoints", "fusion", "sharded", "hooks", "full_batch"];

/// A checkpoint without its numbers. Only rank 0 reads the files, so no disk need be shared.
#[derive(Serialize, Deserialize)]
struct Outline {
    folder: String,
    facts: Facts,
    masters: Shapes,
    moments: Shapes,
}

pub(super) struct Fetched {
    folder: String,
    pub(super) facts: Facts,
    pub(super) masters: Tensors,
    pub(super) moments: BTreeMap<String, Vec<Tensor>>,
    /// On rank 0, with what is to go to the servers.
    stored: Option<Stored>,
}

impl Trainer {
    /// Goes on from the newest whole checkpoint in `dir`, whose run becomes this one's parent. Every rank must call it.
    ///
    /// It needs the same parameters and kind of optimizer. On an error nothing has changed.
    #[track_caller]
    pub fn resume(&self, dir: impl AsRef<Path>) -> Result<()> {
        let dir = std::path::absolute(dir.as_ref()).unwrap_or(dir.as_ref().to_owned());
        let (counts, lineage) = match journal::enter(Call::Resume) {
            Entered::Replayed(outcome) => outcome?,
            Entered::Live(call) => call.leave(self.0.resume(&dir, None))?,
        };
        self.0.set_counts(counts);
        self.0.state.borrow_mut().lineage = lineage;
        self.0.resumed_from.replace(Some(dir));
        journal::note_shaping(Shaping::Changed(self.0.first_id));
        Ok(())
    }

    /// Resumes if a checkpoint has ever been finished in `dir`, and says whether it did. A damaged one is an error.
    #[track_caller]
    pub fn resume_if_any(&self, dir: impl AsRef<Path>) -> Result<bool> {
        let world = Group::world_of(&self.0.context).on_behalf_of("trainer.resume_if_any");
        let is_there = match journal::enter(Call::FindCheckpoint) {
            Entered::Replayed(outcome) => outcome?,
            Entered::Live(call) => call.leave(world.ask_first(|| checkpoint::has_any(dir.as_ref())))?,
        };
        if is_there { self.resume(dir).map(|()| true) } else { Ok(false) }
    }
}

impl Run {
    /// Before the job is ended from outside. It gives a line that says what is kept.
    pub(super) fn save_for_later(&self) -> Result<String> {
        let (name, step) = (self.name(), self.counts().0);
        let Some(saver) = &self.settings.saver else {
            return Ok(format!(
                "{name} stopped after step {step}, and nothing is kept, since it has no .checkpoints(..)"
            ));
        };
        // It may not have resumed yet, and the newest checkpoint is the one that the next attempt takes.
        if step == 0 {
            return Ok(format!("{name} stopped before its first step"));
        }
        self.check_not_torn()?;
        let world = Group::world_of(&self.context).on_behalf_of("the last checkpoint");
        let is_saved = || {
            let saved = || checkpoint::of_lineage(saver.dir(), &self.state.borrow().lineage);
            world.ask_first(|| Ok(saved().iter().any(|(saved, _)| *saved == step)))
        };
        if !is_saved()? {
            self.checkpoint()?;
        }
        let kept = if is_saved()? { "which is saved in" } else { "which could not be saved in" };
        Ok(format!("{name} stopped after step {step}, {kept} {}", saver.dir().display()))
    }

    pub(super) fn checkpoint_if_due(&self, step: u64) -> Result<()> {
        if self.settings.saver.as_ref().is_some_and(|saver| saver.is_due(step)) { self.checkpoint() } else { Ok(()) }
    }

    pub(super) fn checkpoint(&self) -> Result<()> {
        let Some(saver) = &self.settings.saver else { return Ok(()) };
        let (facts, world) = (self.facts(), Group::world_of(&self.context).on_behalf_of("trainer.step"));
        self.claim_tables()?;
        self.params.served().iter().try_for_each(|table| table.flush(&world))?;
        let (masters, moments) = match facts.is_spread && saver.is_integrated() {
            true => (Params::gather(&world, self.params.held())?, self.gather_moments(&world)?),
            false => (self.params.masters()?, self.moments()?),
        };
        saver.save(
            &self.context,
            &Snapshot { owners: self.owners(), ..Snapshot::of(&self.params, facts, masters, moments) },
        )
    }

    /// Goes on from the newest checkpoint that this trainer wrote, or else from the one that it had resumed from.
    pub(crate) fn resume_from_own(&self) -> Result<()> {
        let lineage = self.state.borrow().lineage.clone();
        let mut outcome = Err(Error::Msg("it has no .checkpoints(..)".to_owned()));
        for dir in self.checkpoint_dirs() {
            outcome = outcome.or_else(|_| self.resume(&dir, Some(&lineage)).map(drop));
        }
        outcome
    }

    pub(super) fn checkpoint_dirs(&self) -> Vec<PathBuf> {
        let own = self.settings.saver.as_ref().map(|saver| saver.dir().to_owned());
        own.into_iter().chain(self.resumed_from.borrow().clone()).collect()
    }

    /// With a lineage it goes on in that, and otherwise it branches off. It gives the new counts and lineage.
    #[track_caller]
    fn resume(&self, dir: &Path, lineage: Option<&Lineage>) -> Result<((u64, u64), Lineage)> {
        let _not_in_the_loss = self.machinery("resume")?;
        let world = Group::world_of(&self.context).on_behalf_of("trainer.resume");
        let Fetched { folder, facts, masters, moments, stored } = self.fetch(&world, dir, lineage)?;
        self.fill_servers(&world, stored.as_ref())?;
        if !self.recording.is_blank() {
            self.begin_new_run(&world)?;
        }
        self.params.set_masters(&masters)?;
        self.warn_of_other_settings(&facts);
        let branched = || facts.lineage.branched_at(facts.steps, self.recording.id().to_string());
        let kept = lineage.map(|own| if own.was_rewound_into(&facts.lineage) { &facts.lineage } else { own });
        let facts = Facts { lineage: kept.cloned().unwrap_or_else(branched), ..facts };
        self.continue_from(&facts, moments);
        self.context.notice(format!("{} goes on after step {}, from {folder}.", self.name(), facts.steps));
        Ok((self.counts(), facts.lineage))
    }

    /// Rank 0 reads the newest whole checkpoint, and gives each rank its part. Nothing changes.
    #[track_caller]
    pub(super) fn fetch(&self, world: &Group, dir: &Path, lineage: Option<&Lineage>) -> Result<Fetched> {
        let mut stored: Option<Stored> = None;
        let Outline { folder, facts, masters, moments } = world.ask_first(|| {
            let (folder, read) = checkpoint::read_newest(dir, lineage, &|warning| self.context.notice(warning))?;
            let (facts, [masters, moments]) = (read.facts.clone(), read.shapes.clone());
            stored = Some(read);
            Ok(Outline { folder: folder.display().to_string(), facts, masters, moments })
        })?;
        let unfit = |why: Error| Error::Msg(format!("cannot resume from {folder}: {why}\nThe trainer is unchanged."));
        self.check_fit(&facts, &masters).and_then(|()| self.check_moments(&moments)).map_err(unfit)?;

        let mut slices = Tensors::new();
        for parameter in self.params.held() {
            let whole = stored.as_mut().map(|stored| stored.take(0, &parameter.name)).transpose()?;
            slices.insert(parameter.name, parameter.slicing.deal(world, whole.as_ref())?);
        }
        let mut wholes = Tensors::new();
        for key in moments.keys().filter(|key| slices.contains_key(parts_of(key).0)) {
            wholes.extend(
                stored.as_mut().map(|stored| stored.take(1, key)).transpose()?.map(|whole| (key.clone(), whole)),
            );
        }
        let moments = self.arrange_moments(self.scatter_moments(world, &moments, wholes, facts.ranks)?)?;
        Ok(Fetched { folder, facts, masters: slices, moments, stored })
    }

    /// Only rank 0 has `stored`.
    #[track_caller]
    fn fill_servers(&self, world: &Group, stored: Option<&Stored>) -> Result<()> {
        self.claim_tables()?;
        self.params.served().iter().try_for_each(|table| {
            table.overwrite(world, |rows| {
                let stored = stored.expect("rank 0 has read it");
                let weights = stored.rows(0, &table.name, rows.clone())?;
                // A table that had never been trained has no state.
                let moment = |key: String| match stored.shapes[1].contains_key(&key) {
                    true => stored.rows(1, &key, rows.clone()),
                    false => weights.zeros_like(),
                };
                let moments =
                    (1..=self.settings.moments_of(&table.name)).map(|plane| moment(plane_key(&table.name, plane)));
                Ok(Planes([Ok(weights.clone())].into_iter().chain(moments).collect::<Result<_>>()?))
            })
        })
    }

    fn check_fit(&self, facts: &Facts, masters: &Shapes) -> Result<()> {
        let [then, now] = [facts, &self.facts()].map(|facts| {
            let mut kinds: Vec<_> = facts.optimizers.iter().map(OptimizerState::to_string).collect();
            kinds.sort();
            kinds.join(" and ")
        });
        if then != now {
            refuse!("its optimizer is {then}, but this trainer's is {now}");
        }
        self.params.check_shapes(masters, "the checkpoint")
    }

    fn warn_of_other_settings(&self, facts: &Facts) {
        for (name, now) in self.recording.setup.settings.iter().filter(|(name, _)| !HARMLESS.contains(&name.as_str())) {
            if let Some(then) = facts.settings.get(name).filter(|then| *then != now) {
                self.context.notice(format!("warning: {name} is now {now}, but was {then} in the checkpoint"));
            }
        }
        for (group, saved) in
            self.settings.groups.iter().flat_map(|it| facts.optimizers.iter().map(move |saved| (it, saved)))
        {
            if group.name == saved.name && saved.lr != group.rule.initial_lr() {
                self.context.notice(format!("warning: the learning rate stays the checkpoint's, {}", saved.lr));
            }
        }
        let now = self.facts().frozen;
        if now != facts.frozen {
            let [now, then] = [&now, &facts.frozen].map(in_brief);
            self.context
                .notice(format!("warning: the frozen parameters are now [{now}], but were [{then}] in the checkpoint"));
        }
    }
}
