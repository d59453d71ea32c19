//! Reports and exports.

use rankbook_events::{Event, Origin};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{Name, OfRun, State, export, report};
use serde_json::{Value, json};

use crate::csv;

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
    assert_eq!(report["findings"][0]["evidence"], "rank 1 had a loss of nan, against 0.050 on rank 0");
}

#[test]
fn a_run_with_no_steps_has_a_report() {
    let run = Fixture::healthy(2, 0).run(State::Finished);
    assert_eq!(report::json(&run)["loss"], json!({ "first": null, "last": null, "last_by_rank": [null, null] }));
    assert!(report::text(&run).contains("0, with 0 updates"));
}

#[test]
fn transfer_is_the_last_ranks_time_and_wait_is_the_first_ranks_excess() {
    let run = Fixture::healthy(4, 3).run(State::Finished);
    let figures = [OfRun::StepUs, OfRun::TransferUs, OfRun::WaitUs, OfRun::LastRank];
    assert_eq!(figures.map(|figure| run.of_run(figure).at(2)), [2000.0, 40.0, 30.0, 0.0].map(Some));
}

#[test]
fn a_replay_cuts_long_pauses_and_a_live_run_shows_only_whole_steps() {
    let fixture = Fixture::healthy(2, 5)
        .edit_steps(|_, step| step.ended_us += if step.step >= 4 { 3_600_000_000 } else { 0 })
        .edit(|step, rank, events| events.retain(|_| (step, rank) != (5, 1)));
    let run = fixture.run(State::Live);
    assert_eq!((run.steps(), run.of_run(OfRun::PaceUs).values(1..=5)), (4, vec![2000.0, 2000.0, 2000.0, 1_002_000.0]));
}

#[test]
fn ranks_are_weighted_by_their_counts_and_text_has_a_perplexity_and_a_rate_of_tokens() {
    let fixture = Fixture::healthy(2, 2).edit_steps(|rank, step| {
        (step.loss, step.weight) = if rank == 0 { (1.0, 3.0) } else { (5.0, 1.0) };
        (step.tokens, step.has_perplexity) = (10, true);
    });
    // Only in step 2 do the ranks count alike.
    let fixture = fixture.edit(|step, rank, events| {
        let weight = Some(if (step, rank) == (1, 0) { 3.0 } else { 1.0 });
        events.insert(0, Event::Logged { step, name: "hits".to_owned(), value: rank as f32, weight });
    });
    let run = fixture.run(State::Finished);

    assert_eq!(run.of_run(OfRun::MeanLoss).at(1), Some(2.0));
    assert_eq!(
        ["perplexity", "tokens_per_second"].map(|name| run.whole(name).at(2)),
        [2_f32.exp(), 10_000.0].map(Some)
    );
    let hits = [0, 1].map(|rank| run.series(&Name::ByRank("hits".to_owned()), rank).values(1..=2));
    assert_eq!(hits, [[0.25, 0.0], [0.25, 1.0]]);
}

fn logging(name: &'static str, fixture: Fixture) -> Fixture {
    fixture.edit(move |step, _, events| {
        events.retain(|event| !matches!(event, Event::Logged { .. } | Event::Gauge { .. }));
        events.insert(0, Event::Logged { step, name: name.to_owned(), value: 1e-9, weight: None });
    })
}

#[test]
fn csv_holds_every_point_and_no_formula() {
    let fixture = Fixture::healthy(1, 2).loss_at(1, 0, 0.5).loss_at(2, 0, f32::NEG_INFINITY);
    assert_eq!(
        csv(&logging("=1,\"2\"\x1b", fixture).run(State::Finished)),
        r#"step,rank,series,value
1,0,"'=1,""2""\x1b",1e-9
1,0,loss,0.5
1,0,step_ms,2
1,,grad_norm,1
1,,loss_scale,65536
1,,lr,0.003
2,0,"'=1,""2""\x1b",1e-9
2,0,loss,-inf
2,0,step_ms,2
2,,grad_norm,0.5
2,,loss_scale,65536
2,,lr,0.003
"#
    );
}

#[test]
fn an_export_of_a_long_run_has_every_step_and_its_spike() {
    let text = csv(&Fixture::healthy(1, 14_000).loss_at(9001, 0, 77.0).run(State::Finished));
    assert!(text.matches(",0,loss,").count() == 14_000 && text.contains("\n9001,0,loss,77\n"));
}

#[test]
fn names_stay_text_in_the_page_and_in_the_report() {
    let mut fixture = logging("<img src=x>", crate::eventful());
    fixture.setup.name = "</title><script>\x1b[2J\u{202e}".to_owned();
    let run = fixture.run(State::Finished);

    let (page, text) = (report::html(&run), report::text(&run));

    assert!(page.contains("<b>&lt;img src=x&gt;</b>") && page.contains("warning: bad-batch, step 5"));
    assert!(["<script", "<img", "\x1b", "\u{202e}", "href="].iter().all(|active| !page.contains(active)));
    assert!(text.contains("<script>\\x1b[2J") && !text.contains(['\x1b', '\u{202e}']));
}

#[test]
fn a_trace_has_a_track_for_each_rank_with_the_parts_of_each_step() {
    let mut trace = Vec::new();
    export::trace(&Fixture::healthy(2, 3).run(State::Finished), &mut trace).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let of_rank_1: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["tid"] == 2).collect();

    assert_eq!(of_rank_1[0]["args"]["name"], "rank 1");
    let parts = [("step", 2000), ("data", 100), ("forward", 600), ("backward", 1050), ("wait", 10), ("reduce", 40)];
    for (slice, (name, duration)) in of_rank_1[1..].iter().zip(parts) {
        assert!(slice["name"] == name && slice["dur"].as_u64().unwrap().abs_diff(duration) <= 1, "{slice}");
    }
    assert_eq!(of_rank_1.iter().filter(|slice| slice["name"] == "step").count(), 3);
}
