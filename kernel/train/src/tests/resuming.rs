//! A resume goes on with the same experiment and the same state, or says what differs.

use std::path::Path;

use super::checkpoints::in_folder;
use super::*;
use crate::api::commands::save_last_steps;

fn saving(dir: &Path, seed: u64, lr: f64) -> Result<TrainerBuilder> {
    let builder = scalar_trainer(&Params::new(Precision::F32, seed), |w, _| w.affine(1.0, 0.0))?;
    Ok(builder.optimizer(Sgd::new(lr)).checkpoints(Checkpoints::new(dir).every(2)))
}

fn next_change(trainer: &Trainer) -> Result<f32> {
    let before = values(&trainer.params().get("w")?)[0];
    trainer.step()?;
    Ok(before - values(&trainer.params().get("w")?)[0])
}

#[test]
fn resume_if_any_refuses_another_experiments_checkpoint() {
    in_folder(2, |_, dir| {
        saving(dir, 0, 1.0)?.name("first").build()?.run(2)?;
        let other = saving(dir, 5, 1.0)?.name("second").data(Loader::new(counting(24)?).global_batch(8)).build()?;
        let differences =
            "  name: first there, second here\n  seed: 0 there, 5 here\n  global_batch: 2 there, 8 here\n";
        assert_refused(other.resume_if_any(dir), differences);
        assert_eq!(other.steps(), 0);
        other.resume(dir)?;
        let another_fold = Loader::new(counting(48)?.split_at(24).1).global_batch(2);
        assert_refused(saving(dir, 0, 1.0)?.name("first").data(another_fold).build()?.resume_if_any(dir), "  data: ");
        assert!(saving(dir, 0, 1.0)?.name("first").build()?.resume_if_any(dir)?);
        Ok(())
    });
}

#[test]
fn a_rate_that_the_notebook_has_changed_wins_and_an_unchanged_one_does_not() {
    in_folder(2, |tape, dir| {
        let first = saving(dir, 0, 1.0)?.build()?;
        tape.obey(Action::SetLr { lr: 0.5, optimizer: None })?;
        first.run(2)?;
        for (lr, expected) in [(1.0, 0.5), (0.25, 0.25)] {
            let trainer = saving(dir, 0, lr)?.build()?;
            trainer.resume_if_any(dir)?;
            assert_eq!(next_change(&trainer)?, expected);
        }
        assert!(rank() > 0 || tape.notices.lock().unwrap().iter().any(|said| said.contains("0.25")));
        Ok(())
    });
}

#[test]
fn a_hooks_state_is_saved_or_its_loss_is_an_error() {
    in_folder(2, |_, dir| {
        let with_saved = || {
            let best = SavedState::new(0_u64);
            let own = best.clone();
            let builder = saving(&dir.join("saved"), 0, 1.0)?.state("best", &best).every(1, move |trainer| {
                own.set(own.get() + trainer.steps());
                Ok(())
            });
            builder.build().map(|trainer| (trainer, best))
        };
        with_saved()?.0.run(4)?;
        let (trainer, best) = with_saved()?;
        trainer.resume(dir.join("saved"))?;
        assert_eq!(best.get(), 1 + 2 + 3 + 4);

        let with_captured = || {
            let mut best = 0;
            let builder = saving(&dir.join("captured"), 0, 1.0)?.every(1, move |trainer| {
                best = trainer.steps().max(best);
                Ok(())
            });
            builder.build()
        };
        with_captured()?.run(4)?;
        let trainer = with_captured()?;
        trainer.resume(dir.join("captured"))?;
        assert_refused(trainer.step(), "had changed variables that it captured");
        trainer.allow_state_reset();
        trainer.run(1)
    });
}

#[test]
fn a_saved_state_that_differs_between_ranks_is_refused_and_the_advice_works() {
    in_folder(3, |_, dir| {
        let build = |value: fn(u64) -> Result<Option<f64>>| {
            let best = SavedState::new(0.0);
            let own = best.clone();
            let hook =
                move |trainer: &Trainer| value(trainer.steps()).map(|it| it.into_iter().for_each(|it| own.set(it)));
            saving(dir, 0, 1.0)?.state("best", &best).every(3, hook).build().map(|trainer| (trainer, best))
        };
        let only_on_rank_0 = build(|step| Ok((rank() == 0).then_some(step as f64)))?.0;
        assert_refused(
            only_on_rank_0.run(9),
            "after step 3 the SavedState \"best\" differs between rank 0 and ranks 1-2",
        );
        let from_own_batch = build(|_| Ok(Some((rank() / 2) as f64)))?.0;
        assert_refused(from_own_batch.run(9), "differs between ranks 0-1 and rank 2");

        let (trainer, best) = build(|step| {
            let local = Tensor::new((step + rank() as u64) as f64, &device())?;
            world().all_reduce(&local, Reduce::Sum)?.to_scalar().map(Some)
        })?;
        trainer.run(7)?;
        assert_eq!(best.get(), 6.0 + 7.0 + 8.0);
        Ok(())
    });
}

#[test]
fn equal_saved_states_pass_though_they_hold_a_nan_or_are_encoded_in_another_order() {
    on_ranks(3, |_| {
        let map = SavedState::new(std::collections::HashMap::<u32, u32>::from_iter((0..50).zip(1..)));
        let trainer = scalar_trainer(&Params::new(Precision::F32, 0), |w, _| w.affine(1.0, 0.0))?;
        let trainer = trainer.state("map", &map).state("nan", &SavedState::new(f64::NAN)).build()?;
        trainer.run(2)?;
        map.set(if rank() == 1 { Default::default() } else { map.get() });
        assert_refused(trainer.step(), "after step 3 the SavedState \"map\" differs");
        Ok(())
    });
}

#[test]
fn a_hook_whose_state_is_behind_a_pointer_does_not_overwrite_the_only_copy_of_a_model() {
    in_folder(1, |_, dir| {
        let (file, older) = (dir.join("best.safetensors"), dir.join("best.before-step-3.safetensors"));
        saving(dir, 0, 1.0)?.build()?.run(2)?;
        std::fs::write(&file, "the best so far")?;
        let trainer = saving(dir, 0, 1.0)?
            .state("unrelated", &SavedState::new(0))
            .every(1, move |trainer| trainer.params().save(&file))
            .build()?;
        trainer.resume(dir)?;
        trainer.run(2)?;
        assert_eq!(std::fs::read_to_string(older)?, "the best so far");
        Ok(())
    });
}

#[test]
fn the_last_steps_are_saved_by_all_ranks_or_by_one() {
    for is_alone in [false, true] {
        in_folder(2, move |_, dir| {
            let trainer = saving(dir, 0, 1.0)?.build()?;
            trainer.run(3)?;
            if !is_alone || rank() == 1 {
                assert!(
                    save_last_steps(false, is_alone)?[0].starts_with("run stopped after step 3, which is saved in ")
                );
                assert_eq!(save_last_steps(false, is_alone)?, [""; 0]);
            }
            world().barrier()?;
            let resumed = saving(dir, 0, 1.0)?.build()?;
            resumed.resume(dir)?;
            assert_eq!((resumed.steps(), values(&resumed.params().get("w")?)), (3, vec![-2.0]));
            Ok(())
        });
    }
}

#[test]
fn a_trainer_that_is_replaced_is_saved_but_hides_no_other_runs_checkpoint() {
    in_folder(2, |_, dir| {
        for steps in [5, 1] {
            saving(dir, 0, 1.0)?.build()?.run(steps)?;
        }
        let trainer = saving(dir, 0, 1.0)?.build()?;
        trainer.resume(dir)?;
        assert_eq!(trainer.steps(), 5);
        let apart = std::fs::read_dir(dir)?.flatten().find(|it| it.file_name().to_string_lossy().starts_with("run-"));
        trainer.resume(apart.unwrap().path())?;
        assert_eq!(trainer.steps(), 1);
        Ok(())
    });
}

#[test]
fn the_debugger_leaves_a_saved_state_as_it_is_and_says_so() {
    on_ranks(1, |tape| {
        let calls = SavedState::new(0_u32);
        let own = calls.clone();
        let counting_loss = move |w: &Tensor, _: &Batch| {
            own.set(own.get() + 1);
            w.affine(1.0, 0.0)
        };
        let trainer = scalar_trainer(&Params::new(Precision::F32, 0), counting_loss)?.state("calls", &calls).build()?;
        trainer.run(3)?;
        tape.obey(Action::Inspect(2))?;
        tape.assert_reply(
            Action::Rewind { step: 1, redo: false },
            "Not rewound, since no hook runs again: the state calls.",
        )?;
        assert_eq!(calls.get(), 3);
        Ok(())
    });
}

#[test]
fn a_last_checkpoint_does_not_push_out_the_one_that_the_next_trainer_resumes_from() {
    in_folder(2, |_, dir| {
        let build = || {
            let trainer = scalar_trainer(&Params::new(Precision::F32, 0), |w, _| w.affine(1.0, 0.0))?;
            trainer.checkpoints(Checkpoints::new(dir).every(2).keep(1)).build()
        };
        build()?.run(3)?;
        let resumed = build()?;
        resumed.resume(dir.join("000001-step-2"))?;
        assert_eq!(values(&resumed.params().get("w")?), [-1.0]);
        assert!(dir.join("000002-step-3").exists());
        Ok(())
    });
}
