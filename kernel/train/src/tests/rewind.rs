use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;

use super::*;

fn rewind(step: u64) -> Action {
    Action::Rewind { step, redo: false }
}

fn set_lr(lr: f64) -> Action {
    Action::SetLr { lr, optimizer: None }
}

/// An epoch has 5 batches, step 6 overflows, and each step takes long enough for snapshots to come between some.
fn eventful(params: &Params, weight: f64) -> Result<impl FnMut(&Batch) -> Result<Tensor> + use<>> {
    let (first, norm) = (Linear::new(64, 16, params.builder().pp("a"))?, BatchNorm::new(16, params.builder().pp("n"))?);
    let last = Linear::new(16, 10, params.builder().pp("b"))?;
    Ok(move |batch: &Batch| {
        std::thread::sleep(Duration::from_millis(1));
        let hidden = dropout(&relu(&norm.forward(&first.forward(&batch["x"])?)?)?, 0.3)?;
        cross_entropy(&last.forward(&hidden)?, &batch["y"])? * if batch.step() == 6 { f64::INFINITY } else { weight }
    })
}

fn builder(params: &Params) -> Result<TrainerBuilder> {
    let data = Loader::new(datasets::digits()?.split_at(125).0).global_batch(24).shuffle(3);
    let scale = LossScale::dynamic().initial(256.0).growth_interval(4);
    Ok(Trainer::builder(params).data(data).optimizer(AdamW::new(1e-2)).loss_scale(scale).loss(eventful(params, 1.0)?))
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn any_step_is_reached_and_leads_to_the_same_weights(
        ranks in 1..=3_usize, accumulate in 1..=2_u64, shards: bool, targets in prop::collection::vec(0..=30_u64, 3),
    ) {
        on_ranks(ranks, move |tape| {
            let params = Params::new(Precision::F16, 5);
            let builder = builder(&params)?.accumulate(accumulate);
            let trainer = if shards { builder.shard_updates() } else { builder }.build()?;
            let mut checksums = vec![params.checksum()?];
            tape.obey(Action::Skip(Some(22)))?;
            for step in 1..=30 {
                trainer.step()?;
                checksums.push(params.checksum()?);
                match step {
                    9 => tape.obey(set_lr(2e-3))?,
                    13 => tape.obey(Action::SetLossScale(8.0))?,
                    17 => trainer.set_loss(eventful(&params, 0.5)?),
                    _ => {}
                }
            }
            assert_eq!(trainer.updates(), 28);
            for &step in &targets {
                tape.obey(Action::Rewind { step, redo: true })?;
                assert_eq!((trainer.steps(), params.checksum()?), (step, checksums[step as usize]));
                trainer.run(30 - step)?;
                assert_eq!((trainer.updates(), params.checksum()?), (28, checksums[30]), "after step {step}");
            }
            Ok(())
        });
    }
}

#[test]
fn later_changes_are_undone_and_named_and_what_follows_is_a_branch() {
    on_ranks(2, |tape| {
        let control = Params::new(Precision::F16, 5);
        builder(&control)?.build()?.run(20)?;
        let params = Params::new(Precision::F16, 5);
        let trainer = builder(&params)?.build()?;
        trainer.run(10)?;
        tape.obey(set_lr(50.0))?;
        trainer.run(3)?;
        trainer.set_loss(eventful(&params, -1.0)?);
        params.freeze("a")?;
        trainer.run(3)?;
        tape.events.lock().unwrap().clear();

        let undone = "Undone: :set lr 50 after step 10, set_loss after step 13, a load or a freeze after step 13.";
        tape.assert_reply(rewind(10), undone)?;
        assert_eq!(tape.pick(|event| matches!(event, Event::Step(_) | Event::Collective(_)).then_some(())), []);
        let parents = tape
            .pick(|event| if let Event::Resumed(it) = event { Some((it.parent, it.steps, it.updates)) } else { None });
        assert!(rank() > 0 || parents == [(tape.runs.lock().unwrap()[1].to_string(), 10, 9)]);
        trainer.run(10)?;
        assert_eq!(params.checksum()?, control.checksum()?);
        tape.assert_reply(rewind(21), "has taken 20 steps")
    });
}

#[test]
fn a_load_is_not_crossed_but_both_its_sides_are_reached() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(2, move |tape| {
        let (params, file) = (Params::new(Precision::F16, 5), folder.path().join(rank().to_string()));
        let (trainer, mut checksums) = (builder(&params)?.build()?, BTreeMap::new());
        params.save(&file)?;
        for step in 1..=8 {
            trainer.step()?;
            checksums.insert(step, params.checksum()?);
            if step == 4 {
                params.load(&file)?;
            }
        }
        for step in [7, 5, 4, 2] {
            tape.obey(rewind(step))?;
            assert_eq!(params.checksum()?, checksums[&step]);
        }
        Ok(())
    });
}

#[test]
fn losses_that_do_not_repeat_are_owned_up_to_and_nothing_changes() {
    on_ranks(2, |tape| {
        let (params, calls) = (Params::new(Precision::F32, 1), Cell::new(0.0));
        let counting = move |w: &Tensor, _: &Batch| w * (1.0 + calls.replace(calls.get() + 1.0) * rank() as f64);
        let trainer = scalar_trainer(&params, counting)?.build()?;
        trainer.run(3)?;
        let before = params.checksum()?;
        tape.assert_reply(rewind(2), "step 1 does not repeat on rank 1: its loss was 1, and is now 4")?;
        assert_eq!((trainer.steps(), params.checksum()?, tape.runs.lock().unwrap().len()), (3, before, 1));
        Ok(())
    });
}

#[test]
fn snapshots_stay_within_their_budget() {
    on_ranks(1, |tape| {
        // 1,242 trained numbers with two moments each, and 32 in buffers.
        let (params, one) = (Params::new(Precision::F16, 5), (1242 * 3 + 32) * 4);
        builder(&params)?.snapshot_budget(one * 7 / 2).build()?.run(150)?;
        let held = tape.pick(|event| match event {
            Event::Gauge { name, value, .. } if name == "sys/snapshots_mib" => Some((value * 1_048_576.0) as usize),
            _ => None,
        });
        assert!(held.len() > 1 && held.iter().all(|&bytes| bytes <= 3 * one), "{held:?}");
        Ok(())
    });
}

#[test]
fn with_no_room_for_snapshots_checkpoints_serve_and_a_resume_follows_the_branch() {
    let folder = tempfile::tempdir().unwrap();
    let build = |params: &Params, dir: &Path| {
        builder(params)?.shard_updates().snapshot_budget(0).checkpoints(Checkpoints::new(dir).every(5)).build()
    };
    on_ranks(2, move |tape| {
        let params = Params::new(Precision::F16, 5);
        let trainer = build(&params, folder.path())?;
        trainer.run(7)?;
        tape.obey(set_lr(1e-3))?;
        trainer.run(1)?;
        let at_eight = params.checksum()?;
        trainer.run(9)?;
        let at_the_end = params.checksum()?;
        tape.assert_reply(rewind(3), "no snapshot or checkpoint lies before that step")?;
        tape.obey(rewind(8))?;
        assert_eq!(params.checksum()?, at_eight);

        let other = Params::new(Precision::F16, 5);
        let resumed = build(&other, folder.path())?;
        resumed.resume(folder.path())?;
        assert_eq!(resumed.steps(), 8);
        resumed.run(9)?;
        assert_eq!(other.checksum()?, at_the_end);
        Ok(())
    });
}
