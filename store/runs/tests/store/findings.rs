//! Each finding, on both sides of each of its thresholds.

use std::ops::RangeInclusive;

use rankbook_events::{Event, GradientRange, KernelObservation, Origin, Phase, Scaling};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{State, findings};

/// Each finding is written as its kind, its ranks and its steps.
#[track_caller]
fn check(fixture: Fixture, expected: &str) {
    check_at(100, fixture, expected);
}

#[track_caller]
fn check_at(step: u64, fixture: Fixture, expected: &str) {
    let found = findings::until(&fixture.run(State::Finished), step);
    let found: Vec<_> = found.iter().map(|it| format!("{} {:?} {:?}", it.kind, it.ranks, it.steps)).collect();
    assert_eq!(found.join("; "), expected);
}

fn healthy() -> Fixture {
    Fixture::healthy(3, 100)
}

/// Every loss is 0.25, and so the unit is 1, except these.
fn losses(steps: RangeInclusive<u64>, ranks: &'static [usize], loss: f32) -> Fixture {
    healthy().edit_steps(move |rank, it| {
        it.loss = if steps.contains(&it.step) && ranks.contains(&rank) { loss } else { 0.25 }
    })
}

fn on_steps(fixture: Fixture, steps: &'static [u64], event: impl Fn(u64, usize) -> Option<Event> + 'static) -> Fixture {
    fixture.edit(move |step, rank, events| events.extend(steps.contains(&step).then(|| event(step, rank)).flatten()))
}

#[test]
fn overflows_are_routine_until_the_scale_collapses() {
    let backward = |steps| healthy().overflow(steps, Origin::Backward, &[0]);
    check(healthy(), "");
    // An opening descent is routine unless it reaches 1, which takes 16 halvings.
    check(backward(1..=15), "routine-overflow [0] [1, 15]");
    check(backward(1..=16), "scale-collapse [0] [1, 16]");
    // After an update, 8 halvings are a fall of 256 times.
    check(backward(20..=26), "routine-overflow [0] [20, 26]");
    check(backward(20..=27), "scale-collapse [0] [20, 27]");
    check(backward(100..=100), "");
    check(backward(20..=28).scaling(Scaling::Fixed), "");
    check(backward(20..=29).scaling(Scaling::Fixed), "scale-collapse [0] [20, 29]");
    let slow_fall = |gap: u64| healthy().overflow((0..8).map(|cut| 10 + cut * gap), Origin::Backward, &[0]);
    check(slow_fall(7), "scale-collapse [0] [10, 59]");
    check(slow_fall(8), "routine-overflow [0] [10, 66]");
    let advice = |steps| findings::until(&backward(steps).run(State::Finished), 100)[0].advice.clone();
    assert!(advice(1..=16).starts_with("No scale fits") && advice(20..=27).starts_with("The gradients grew"));
}

#[test]
fn a_bad_batch_is_a_loss_that_is_odd_and_then_is_not() {
    check(healthy().overflow(40..=41, Origin::Forward, &[1]), "bad-batch [1] [40, 41]");
    check(losses(40..=40, &[1], 1.25), "");
    check(losses(40..=40, &[1], 1.26), "bad-batch [1] [40, 40]");
    check(losses(10..=10, &[1], 900.0), "");
    // The whole model has moved, though only one rank is over the limit.
    check(losses(40..=40, &[0, 2], 1.0).loss_at(40, 1, 1.3), "");
    check(losses(11..=11, &[1], 900.0), "bad-batch [1] [11, 11]");
    check(losses(2..=2, &[1], f32::INFINITY), "bad-batch [1] [2, 2]");
    check_at(42, losses(40..=40, &[0, 1, 2], 9.0), "");
    check_at(43, losses(40..=40, &[0, 1, 2], 9.0), "bad-batch [0, 1, 2] [40, 40]");
    // Losses of 0, 0.25 and 0.5 have a median absolute deviation of 0.25.
    let spread = || healthy().edit_steps(|rank, it| it.loss = rank as f32 / 4.0);
    check(spread().loss_at(40, 1, 2.75), "");
    check(spread().loss_at(40, 1, 2.76), "bad-batch [1] [40, 40]");
}

#[test]
fn a_loss_that_stays_high_on_most_ranks_has_diverged() {
    check(losses(40..=48, &[0, 2], 0.76), "");
    check(losses(40..=49, &[0, 2], 0.76), "diverged [0, 2] [40, 49]");
    check(losses(40..=100, &[0, 2], 0.75), "");
    check(losses(40..=100, &[2], 0.76), "");
    check(losses(40..=100, &[0, 1, 2], -50.0), "");
    check_at(48, losses(40..=100, &[0, 2], f32::NAN), "bad-batch [0, 2] [40, 48]");
    check(losses(40..=100, &[0, 2], f32::NAN), "diverged [0, 2] [40, 100]");
    let nan_from_10 = healthy().overflow(10..=100, Origin::Forward, &[0, 1, 2]);
    check(nan_from_10, "diverged [0, 1, 2] [10, 100]; scale-collapse [0, 1, 2] [10, 100]");
}

#[test]
fn underflow_needs_three_samples_on_every_rank_in_f16() {
    let sampled = |steps: &'static [u64], shares: [f32; 3], max: f32| {
        let range = move |rank: usize| GradientRange { tensor: "w".to_owned(), max, underflow: shares[rank] };
        on_steps(healthy(), steps, move |step, rank| Some(Event::Gradients { step, ranges: vec![range(rank)] }))
    };
    check(sampled(&[20, 30, 40], [0.5; 3], 0.01), "underflow [0, 1, 2] [20, 40]");
    check(sampled(&[20, 30, 50], [0.5; 3], 0.01), "");
    check(sampled(&[20, 30, 40], [0.9, 0.49, 0.9], 0.01), "");
    check(sampled(&[20, 30, 40], [0.0; 3], 0.0), "underflow [0, 1, 2] [20, 40]");
    check(sampled(&[20, 30, 40], [0.0; 3], 0.0).edit_steps(|_, it| it.loss = 0.0), "");
    let mut in_bf16 = sampled(&[20, 30, 40], [0.5; 3], 0.01);
    in_bf16.setup.precision = "bf16".to_owned();
    check(in_bf16, "");
}

/// All the work is `usual` ms in this phase, but `slow` ms on these ranks and steps.
fn timed(phase: Phase, usual: f32, slow: f32, ranks: &'static [usize], steps: RangeInclusive<u64>) -> Fixture {
    healthy().edit_steps(move |rank, it| {
        let ms = if steps.contains(&it.step) && ranks.contains(&rank) { slow } else { usual };
        it.phases.wall = [0.0; 5];
        it.phases.wall[phase as usize] = ms;
        (it.phases.net, it.duration_us) = (Some(it.phases.wall), 1000 * ms as u64);
    })
}

#[test]
fn a_straggler_is_steadily_slower_in_net_time() {
    let forward = |usual, slow| timed(Phase::Forward, usual, slow, &[2], 30..=60);
    check(forward(2.0, 7.0), "straggler [2] [30, 60]");
    check(forward(2.0, 6.9), "");
    check(forward(20.0, 30.0), "straggler [2] [30, 60]");
    check(forward(20.0, 29.9), "");
    check(timed(Phase::Forward, 2.0, 50.0, &[2], 30..=47), "straggler [2] [30, 47]");
    check(timed(Phase::Forward, 2.0, 50.0, &[2], 30..=46), "");
    check(timed(Phase::Forward, 2.0, 50.0, &[2], 1..=22), "");
    check(timed(Phase::Forward, 2.0, 50.0, &[0, 1, 2], 30..=60), "");
    check(forward(2.0, 50.0).edit_steps(|_, it| it.phases.net = Some([1.0; 5])), "");
    check(forward(20.0, 59.0).edit_steps(|_, it| it.phases.net = None), "");
    check(forward(20.0, 60.0).edit_steps(|_, it| it.phases.net = None), "straggler [2] [30, 60]");
    for (slow, expected) in [(119.0, ""), (121.0, "straggler [2] [30, 60]")] {
        let mut on_gpus = forward(100.0, slow);
        on_gpus.setup.backend = "nccl".to_owned();
        check(on_gpus, expected);
    }
}

#[test]
fn a_run_is_input_bound_if_data_takes_much_of_most_ranks_steps() {
    let data = |ms, ranks| timed(Phase::Data, 1.0, ms, ranks, 30..=60);
    check(data(5.0, &[0, 1]), "input-bound [0, 1] [30, 60]");
    check(data(4.9, &[0, 1, 2]), "");
    check(data(9.0, &[1]), "straggler [1] [30, 60]");
    check(data(30.0, &[0, 1, 2]).edit_steps(|_, it| it.duration_us = 99_000), "input-bound [0, 1, 2] [30, 60]");
    check(data(30.0, &[0, 1, 2]).edit_steps(|_, it| it.duration_us = 101_000), "");
}

#[test]
fn replicas_drift_only_if_their_checksums_differ_at_one_step() {
    let checked = |hash: fn(u64, usize) -> Option<u64>| {
        on_steps(healthy(), &[10, 20, 30], move |step, rank| {
            Some(Event::Checksums { step, hashes: vec![("w".to_owned(), hash(step, rank)?)] })
        })
    };
    check(checked(|step, _| Some(step)), "");
    check(checked(|step, rank| (step / 10 == rank as u64 + 1).then_some(step)), "");
    check(checked(|step, rank| Some(u64::from(step > 10 && rank == 0))), "replica-drift [0] [20, 30]");
}

#[test]
fn what_the_kernel_witnesses_is_a_hang_or_a_loss_unless_it_is_harmless() {
    let seen = |fixture, steps, it: KernelObservation| {
        on_steps(fixture, steps, move |_, rank| (rank == 2).then(|| Event::KernelObservation(it.clone())))
    };
    let wait = |seconds| KernelObservation::LongWait { ranks: vec![1], seconds, evidence: String::new() };
    let a_second_a_step = || healthy().edit_steps(|_, it| it.duration_us = 1_000_000);
    check(seen(a_second_a_step(), &[51], wait(19)), "");
    check(seen(a_second_a_step(), &[51], wait(20)), "hang [1] [50, 50]");
    check(seen(seen(healthy(), &[51], wait(20)), &[52], KernelObservation::WaitOver), "");
    let lost =
        |was_asked_for| KernelObservation::Lost { how: "exited".to_owned(), last_output: String::new(), was_asked_for };
    check(seen(healthy(), &[100], lost(false)), "rank-lost [2] [100, 100]");
    check(seen(healthy(), &[100], lost(true)), "");
}

#[test]
fn the_loss_of_a_hand_written_step_may_rise_but_must_be_finite() {
    for (loss, expected) in [(90.0, ""), (f32::NAN, "diverged [0, 2] [40, 100]")] {
        let mut by_hand = losses(40..=100, &[0, 2], loss);
        by_hand.setup.by_hand = true;
        check(by_hand, expected);
    }
}

/// The loss stays at 2, and each of these layers has a weight.
fn flat_with_layers(count: usize, norms: impl Fn(u64, usize) -> [f64; 3] + 'static) -> Fixture {
    healthy().edit_steps(|_, it| it.loss = 2.0).layers((0..count).map(|layer| format!("{layer}.weight")), norms)
}

#[test]
fn a_layer_is_not_learning_if_it_stays_still_for_five_samples() {
    let still = |last: u64, norms: [f64; 3]| {
        flat_with_layers(2, move |step, layer| if layer == 0 && step <= last { norms } else { [1.0, 1.0, 1e-3] })
    };
    check(still(30, [1.0, 0.0, 0.0]), "");
    check(still(40, [1.0, 0.0, 0.0]), "not-learning [0, 1, 2] [1, 40]");
    check(still(100, [1.0, 1.0, 1.1e-7]), "");
    check(still(100, [1.0, 1.0, 0.9e-7]), "not-learning [0, 1, 2] [1, 100]");
    check(flat_with_layers(2, |_, _| [1.0, 1.0, 1.1e-6]), "");
    check(flat_with_layers(2, |_, _| [1.0, 1.0, 0.9e-6]), "not-learning [0, 1, 2] [1, 100]");
}

#[test]
fn a_gradient_vanishes_if_it_falls_a_thousandfold_by_depth() {
    let by_depth = |norms: [f64; 4]| flat_with_layers(4, move |_, layer| [1.0, norms[layer], 1e-3]);
    check(by_depth([0.9e-3, 1e-2, 1e-1, 1.0]), "vanishing-gradient [0, 1, 2] [1, 100]");
    check(by_depth([1.1e-3, 1e-2, 1e-1, 1.0]), "");
    check(by_depth([1e-6, 1.0, 1.0, 1.0]), "");
}

#[test]
fn the_rate_is_too_high_only_if_a_large_update_is_followed_by_a_rise() {
    let kinds = |update: f64, later: f32| {
        let fixture = flat_with_layers(2, move |step, _| [1.0, 1.0, if step == 40 { update } else { 1e-3 }]);
        let run =
            fixture.edit_steps(move |_, it| it.loss = if it.step > 40 { later } else { 2.0 }).run(State::Finished);
        findings::until(&run, 100).iter().any(|it| it.kind == findings::Kind::RateTooHigh)
    };
    assert_eq!([kinds(0.051, 3.1), kinds(0.049, 3.1), kinds(0.051, 2.9)], [true, false, false]);
}

#[test]
fn memory_creeps_only_while_it_goes_on_growing() {
    let used = |mib: fn(u64) -> u64| {
        let gauge = move |step| Event::Gauge {
            step,
            name: rankbook_events::series::PRIVATE_MEMORY_MIB.to_owned(),
            value: mib(step) as f32,
        };
        let fixture = Fixture::healthy(2, 1000)
            .edit(move |step, rank, events| events.extend((rank == 1 && step % 10 == 0).then(|| gauge(step))));
        let found = findings::until(&fixture.run(State::Finished), 1000);
        Vec::from_iter(found.iter().map(|it| format!("{} {:?}", it.kind, it.ranks)))
    };
    assert_eq!(used(|step| 500 + step), ["memory-creep [1]"]);
    let harmless: [fn(u64) -> u64; 4] = [
        |step| 500 + step / 20,
        |step| 500 + step.min(300),
        |step| 500 + step % 100 * 5,
        |step| if step > 500 { 900 } else { 500 },
    ];
    assert_eq!(harmless.map(|mib| used(mib).len()), [0; 4]);
}
