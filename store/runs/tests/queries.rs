//! Reports, findings and export, on made-up runs.

use rankbook_events::{Event, Origin, Scaling, Step};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{State, Update, export, findings, report};
use serde_json::json;

#[test]
fn the_report_has_the_figures_of_the_run() {
    let fixture =
        Fixture::healthy(2, 39).overflow([1], Origin::Backward, &[0, 1]).overflow([39], Origin::Forward, &[1]);
    let report = report::json(&fixture.run(State::Finished));

    assert_eq!(
        json!([report["state"], report["ranks"], report["steps"], report["updates"]]),
        json!(["finished", 2, 39, 37])
    );
    assert_eq!(report["loss"], json!({ "first": 1.125, "last": "nan", "last_by_rank": [0.05, "nan"] }));
    let changes = json!([{ "step": 1, "from": 65536, "to": 32768 }, { "step": 39, "from": 32768, "to": 16384 }]);
    assert_eq!(report["scale"], json!({ "last": 16384, "changes": changes }));
    let tensors = ["layers.1.bias", "layers.1.weight"];
    assert_eq!(report["overflows"][1], json!({ "step": 39, "ranks": [1], "tensors": tensors, "origin": "forward" }));
    assert_eq!(
        report["collectives"],
        json!([{ "op": "all_reduce", "calls": 39, "bytes": 39000, "p50_us": 40, "p99_us": 50 }])
    );
    assert_eq!(report["findings"][0]["evidence"], "rank 1 had a nan loss at step 39; rank 0 did not");
}

#[test]
fn a_run_with_no_steps_has_a_report() {
    let run = Fixture::healthy(2, 0).run(State::Finished);
    assert_eq!(report::json(&run)["loss"], json!({ "first": null, "last": null, "last_by_rank": [null, null] }));
    assert!(report::text(&run).contains("0, with 0 updates"));
}

#[test]
fn transfer_is_the_last_ranks_time_and_wait_is_the_first_ranks_excess() {
    let timing = Fixture::healthy(4, 3).run(State::Finished).timing;
    assert_eq!(
        [&timing.step_us, &timing.transfer_us, &timing.wait_us].map(|series| series.at(2)),
        [2000.0, 40.0, 30.0].map(Some)
    );
}

#[test]
fn a_replay_cuts_long_pauses_and_a_live_run_shows_only_whole_steps() {
    let mut run = Fixture::healthy(2, 3).run(State::Live);
    let after_lunch = vec![Event::Step(Step { step: 4, loss: 1.0, ended_us: 3_600_000_000, duration_us: 2000 })];
    run.apply(Update::Events { rank: 0, events: after_lunch.clone() });
    assert_eq!(run.steps(), 3);
    run.apply(Update::Events { rank: 1, events: after_lunch });
    assert_eq!((run.steps(), run.timing.replay_us(3), run.timing.replay_us(4)), (4, 6000, 1_008_000));
    assert_eq!([5999, 6000, 1_007_999].map(|time| run.timing.step_at(time)), [2, 3, 3]);
}

#[test]
fn csv_holds_every_point_and_no_formula() {
    let mut run = Fixture::healthy(1, 2).loss_at(1, 0, 0.5).loss_at(2, 0, f32::NEG_INFINITY).run(State::Finished);
    run.apply(Update::Events {
        rank: 0,
        events: vec![Event::Logged { step: 2, name: "=1,\"2\"".to_owned(), value: 1e-9 }],
    });
    let mut csv = Vec::new();
    export::csv(&run, &mut csv).unwrap();
    assert_eq!(
        String::from_utf8(csv).unwrap(),
        "step,rank,series,value\n\
         1,0,loss,0.5\n1,0,step_ms,2\n1,0,accuracy,0.5\n1,,loss_scale,65536\n1,,lr,0.003\n1,,grad_norm,1\n\
         2,0,loss,-inf\n2,0,step_ms,2\n2,0,\"'=1,\"\"2\"\"\",1e-9\n2,0,accuracy,1\n\
         2,,loss_scale,65536\n2,,lr,0.003\n2,,grad_norm,0.5\n"
    );
}

#[test]
fn findings_fire_on_their_side_of_each_threshold() {
    let check = |fixture: Fixture, expected: &[(&str, [u64; 2])]| {
        let found: Vec<_> =
            findings::until(&fixture.run(State::Finished), 100).iter().map(|found| (found.kind, found.steps)).collect();
        assert_eq!(found, expected);
    };
    let backward = |steps| Fixture::healthy(2, 100).overflow(steps, Origin::Backward, &[0]);
    let forward = |steps, ranks| Fixture::healthy(2, 100).overflow(steps, Origin::Forward, ranks);

    check(Fixture::healthy(2, 100), &[]);
    // An opening descent is routine unless it reaches 1, which takes 16 halvings.
    check(backward(1..=15), &[("routine-overflow", [1, 15])]);
    check(backward(1..=16), &[("scale-collapse", [1, 16])]);
    // After an update, 8 halvings are a fall of 256 times.
    check(backward(20..=26), &[("routine-overflow", [20, 26])]);
    check(backward(20..=27), &[("scale-collapse", [20, 27])]);
    check(backward(100..=100), &[]);
    check(backward(20..=28).scaling(Scaling::Fixed), &[]);
    check(backward(20..=29).scaling(Scaling::Fixed), &[("scale-collapse", [20, 29])]);
    check(forward(40..=41, &[1]), &[("bad-batch", [40, 41])]);
    check(forward(40..=40, &[0, 1]), &[("bad-batch", [40, 40])]);
    check(forward(10..=100, &[0, 1]), &[("scale-collapse", [10, 100])]);
}
