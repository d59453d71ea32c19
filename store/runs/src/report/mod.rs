//! A run's summary: as JSON for programs, and as text or a page for people.

mod html;
mod inspection;
mod json;
mod layers;
mod sweep;

use std::fmt::Write;

use rankbook_events::{RankSet, Scaling, series};

pub use html::html;
pub use inspection::{inspection, inspection_with_texts};
pub(crate) use json::{change, number as json_number};
pub use json::{entry_json, finding_json, json};
pub use sweep::{html_of_several, text_of_several};

use crate::text::{self, count, number};
use crate::{NoteKind, OfRun, Run, State, findings, quantile};

/// How many findings and overflows are listed. The JSON has them all.
const MAX_LISTED: usize = 20;
/// The median step time is taken over this many of the last steps.
const RECENT_STEPS: u64 = 10_000;

/// A table's column alignment, its rows with the titles first, and the number of rows that were left out.
struct ReportTable(String, Vec<Vec<String>>, usize);

pub fn text(run: &Run) -> String {
    let mut out = text::table("ll", &facts(run));
    let findings = findings::until(run, run.steps());
    for finding in findings.iter().take(MAX_LISTED) {
        let _ = write!(out, "\n{finding}\n");
    }
    out += &not_shown(findings.len().saturating_sub(MAX_LISTED));
    out.extend(too_late_remark(run, &findings).map(|remark| format!("\n{remark}\n")));
    for inspected in run.inspections().take(MAX_LISTED) {
        let _ = write!(out, "\n{}\n", inspection(inspected).join("\n"));
    }
    for ReportTable(alignment, rows, more) in tables(run) {
        let _ = write!(out, "\n{}{}", text::table(&alignment, &rows), not_shown(more));
    }
    out
}

/// Warns that the advice cannot be followed, since `:inspect` and `:rewind` act only on a kernel's newest trainer.
fn too_late_remark(run: &Run, findings: &[findings::Finding]) -> Option<&'static str> {
    (run.state != State::Live && findings.iter().any(|finding| finding.advised_command().is_some())).then_some(
        "This run has ended. Unless a kernel's newest trainer has gone on from it, it is too late for :inspect and \
         :rewind: run the notebook again up to that trainer's steps first.",
    )
}

fn not_shown(more: usize) -> String {
    if more == 0 { String::new() } else { format!("and {} more, which --json lists\n", count(more as u64)) }
}

/// Lists the run's main facts, each as a name and a value.
pub fn facts(run: &Run) -> Vec<Vec<String>> {
    let header = &run.header;
    let steps = run.steps();
    let loss = |point: Option<(u64, f32)>| point.map_or("none".to_owned(), |(_, loss)| number(loss));
    let (first, last) = (loss(run.mean_losses().first_in(0..=steps)), loss(run.mean_losses().last_in(0..=steps)));
    let mut facts = vec![
        ("run", format!("{} {}", header.setup.name, header.id)),
        ("state", run.reason.as_ref().map_or(run.state.to_string(), |reason| format!("{}: {reason}", run.state))),
        ("started", text::local_time(header.started)),
    ];
    if run.is_imported() {
        facts.push(("steps", count(steps)));
        let name = run.loss_name();
        facts.push(("loss", format!("{first} at first, {last} at last, in {}", name.shown().unwrap_or_default())));
    } else {
        facts.push(("ranks", format!("{} over {}, in {}", run.ranks(), header.setup.backend, header.setup.precision)));
        facts.push(("steps", format!("{}, with {} updates", count(steps), count(run.updates_until(steps)))));
        facts.push(("loss", format!("{first} at first, {last} at last")));
    }
    facts.extend(run.origin().map(|origin| ("parent", origin)));
    facts.extend(run.missing_history().map(|missing| ("history", missing)));
    let hosts = (0..run.ranks()).filter_map(|rank| Some((rank, &run.placement(rank)?.host)));
    facts.extend(RankSet::group(hosts).iter().map(|(ranks, host)| ("host", format!("{host}, with {ranks}"))));
    if let Some(scale) = run.scale_after(steps).filter(|_| header.setup.scaling != Scaling::Off) {
        let changes = run.scale_changes_in(1..=steps).len();
        facts.push(("last scale", format!("{}, after {changes} changes", text::scale(scale))));
    }
    facts.extend(median_step(run).map(|median| ("median step", text::duration(median))));
    facts.extend(run.notes().filter_map(|note| match note.kind {
        NoteKind::LossReplaced => Some(("set_loss", format!("after step {}", count(note.step)))),
        NoteKind::Import => Some(("import", note.text.clone())),
        NoteKind::Set => Some(("changed", format!("{} after step {}", note.text, count(note.step)))),
        NoteKind::SkippedByUser => Some((":skip", format!("step {}", count(note.step + 1)))),
        _ => None,
    }));
    if run.missing_events() > 0 {
        facts.push(("missing", format!("{} events were not recorded", count(run.missing_events()))));
    }
    let settings = header.setup.hyperparameters.iter().chain(&header.setup.settings).chain(&header.setup.versions);
    facts.extend(settings.map(|(name, value)| (name.as_str(), value.clone())));
    facts.into_iter().map(|(name, value)| vec![name.to_owned(), value]).collect()
}

/// The median of the last steps' times, in microseconds.
fn median_step(run: &Run) -> Option<f32> {
    quantile(&run.of_run(OfRun::StepUs).values(run.steps().saturating_sub(RECENT_STEPS)..=run.steps()), 0.5)
}

fn tables(run: &Run) -> impl Iterator<Item = ReportTable> {
    [evaluations(run), other_series(run), overflows(run), collectives(run)]
        .into_iter()
        .filter(|table| table.1.len() > 1)
}

fn titles<const N: usize>(titles: [&str; N]) -> Vec<Vec<String>> {
    vec![titles.map(String::from).to_vec()]
}

fn overflows(run: &Run) -> ReportTable {
    let overflows = run.overflows_in(1..=run.steps());
    let scale = |value: Option<f32>| value.map_or("?".to_owned(), text::power_of_two);
    let step_title = if run.header.setup.pytorch.is_some() { "overflow" } else { "skipped step" };
    let mut rows = titles([step_title, "ranks", "origin", "scale", "tensors"]);
    rows.extend(overflows.iter().take(MAX_LISTED).map(|overflow| {
        let used = run.whole(series::LOSS_SCALE).at(overflow.step);
        vec![
            count(overflow.step),
            RankSet::from(&overflow.ranks[..]).numbers(),
            overflow.origin.to_string(),
            format!("{} to {}", scale(used), scale(run.scale_after(overflow.step))),
            overflow.tensors_in_brief(),
        ]
    }));
    ReportTable("rllll".to_owned(), rows, overflows.len().saturating_sub(MAX_LISTED))
}

fn collectives(run: &Run) -> ReportTable {
    let mut rows = titles(["collective", "calls", "bytes", "p50", "p99"]);
    rows.extend(run.contents.calls.iter().map(|(op, totals)| {
        let time = |share| totals.durations_us.quantile(share).map_or(String::new(), text::duration);
        vec![op.to_string(), count(totals.calls), text::bytes(totals.bytes), time(0.5), time(0.99)]
    }));
    ReportTable("lrrrr".to_owned(), rows, 0)
}

fn evaluations(run: &Run) -> ReportTable {
    let mut rows = titles(["evaluation", "best", "at step", "last"]);
    rows.extend(run.evaluations().into_iter().map(|it| {
        let cells = [it.best.map(number), run.best_step(&it).map(count), it.last.map(number)];
        [it.name].into_iter().chain(cells.map(|cell| cell.unwrap_or("-".to_owned()))).collect()
    }));
    ReportTable("lrrr".to_owned(), rows, 0)
}

/// Tabulates the series of an imported run, which has little else.
fn other_series(run: &Run) -> ReportTable {
    let mut rows = titles(["series", "points", "last step", "last value"]);
    let names = run.names().filter_map(|name| Some((name, name.shown()?)));
    for (name, shown) in names.filter(|(_, shown)| run.is_imported() && !crate::evaluations::is_evaluation(shown)) {
        let points: u64 = run.all(name).iter().map(|series| series.extent(0..=u64::MAX).count()).sum();
        let last = run.all(name).iter().find_map(|series| series.last_in(0..=u64::MAX));
        rows.extend(last.map(|(step, value)| vec![shown.to_owned(), count(points), count(step), number(value)]));
    }
    ReportTable("lrrr".to_owned(), rows, 0)
}
