//! A run's summary, for programs and for people.

use std::fmt::Write;

use rankbook_events::{RankSet, Scaling, series};
use serde_json::{Value, json};

use crate::text::{self, count, inert, number};
use crate::{Entry, Extent, Run, findings, quantile};

/// How many findings and overflows the text lists. The JSON has them all.
const SHOWN: usize = 20;

/// JSON has no NaN or infinity, so those are strings.
fn json_number(value: f32) -> Value {
    match text::exact(value) {
        name if !value.is_finite() => name.into(),
        _ if value.fract() == 0.0 && value.abs() < 1e18 => (value as i64).into(),
        // Through text, so that 0.1 does not become 0.10000000149011612.
        shortest => shortest.parse::<f64>().ok().into(),
    }
}

/// One object of `rankbook runs --json`.
pub fn entry_json(Entry { header, ending, .. }: &Entry) -> Value {
    json!({
        "id": header.id, "name": header.setup.name, "state": ending.state, "ranks": header.setup.ranks,
        "steps": ending.steps, "parent": header.parent, "precision": header.setup.precision, "started": header.started,
    })
}

pub fn json(run: &Run) -> Value {
    let (header, steps) = (&run.header, run.steps());
    let changes = run.scale_changes_in(1..=steps).iter();
    let changes = changes
        .map(|change| json!({ "step": change.step, "from": json_number(change.from), "to": json_number(change.to) }));
    let collectives = run.timing.by_op.iter().map(|(op, totals)| {
        let [p50, p99] = [0.5, 0.99].map(|share| quantile(&totals.durations_us, share).map(json_number));
        json!({ "op": op, "calls": totals.calls, "bytes": totals.bytes, "p50_us": p50, "p99_us": p99 })
    });
    json!({
        "id": header.id, "name": header.setup.name, "parent": header.parent, "state": run.state, "reason": run.reason,
        "started": header.started, "ranks": run.ranks(), "backend": header.setup.backend,
        "precision": header.setup.precision, "steps": steps, "updates": run.updates_until(steps),
        "loss": {
            "first": run.mean_loss(run.first_step()).map(json_number),
            "last": run.mean_loss(steps).map(json_number),
            "last_by_rank": run.loss.iter().map(|series| series.at(steps).map(json_number)).collect::<Value>(),
        },
        "scale": { "last": run.scale_after(steps).map(json_number), "changes": changes.collect::<Value>() },
        "overflows": run.overflows_in(1..=steps),
        "collectives": collectives.collect::<Value>(),
        "findings": findings::until(run, steps),
        "placement": (0..run.ranks()).map(|rank| placement_json(run, rank)).collect::<Value>(),
        "missing_events": run.missing_events,
    })
}

fn placement_json(run: &Run, rank: usize) -> Value {
    let (host, device) = run.placements[rank].as_ref().map(|placed| (&placed.host, &placed.device)).unzip();
    let memory = run.gauges.get(series::MEMORY_MIB).map(|by_rank| by_rank[rank].extent(0..=u64::MAX));
    let peak = memory.filter(Extent::has_finite).map(|extent| json_number(extent.max));
    json!({ "rank": rank, "host": host, "device": device, "peak_memory_mib": peak })
}

pub fn text(run: &Run) -> String {
    let mut out = text::table("ll", &facts(run));
    let findings = findings::until(run, run.steps());
    for finding in findings.iter().take(SHOWN) {
        let level = format!("{:?}", finding.level).to_lowercase();
        let _ = write!(out, "\n{level}: {}: {}\n  {}\n", finding.kind, inert(&finding.evidence), finding.advice);
    }
    out += &not_shown(findings.len());
    for section in [overflows(run), collectives(run)].into_iter().flatten() {
        let _ = write!(out, "\n{section}");
    }
    out
}

fn not_shown(total: usize) -> String {
    match total.saturating_sub(SHOWN) {
        0 => String::new(),
        more => format!("and {} more, which --json lists\n", count(more as u64)),
    }
}

fn facts(run: &Run) -> Vec<Vec<String>> {
    let (header, steps) = (&run.header, run.steps());
    let loss = |step| run.mean_loss(step).map_or("none".to_owned(), number);
    let mut facts = vec![
        ("run", format!("{} {}", header.setup.name, header.id)),
        ("state", run.reason.as_ref().map_or(run.state.to_string(), |reason| format!("{}: {reason}", run.state))),
        ("started", text::local_time(header.started)),
        ("ranks", format!("{} over {}, in {}", run.ranks(), header.setup.backend, header.setup.precision)),
        ("steps", format!("{}, with {} updates", count(steps), count(run.updates_until(steps)))),
        ("loss", format!("{} at first, {} at last", loss(run.first_step()), loss(steps))),
    ];
    facts
        .extend(header.parent.iter().map(|parent| ("parent", format!("{parent}, to step {}", count(run.inherited.0)))));
    let hosts = run.placements.iter().enumerate().filter_map(|(rank, placed)| Some((rank, &placed.as_ref()?.host)));
    facts.extend(RankSet::group(hosts).iter().map(|(ranks, host)| ("host", format!("{host}, with {ranks}"))));
    if let Some(scale) = run.scale_after(steps).filter(|_| header.setup.scaling != Scaling::Off) {
        facts.push((
            "last scale",
            format!("{}, after {} changes", text::scale(scale), run.scale_changes_in(1..=steps).len()),
        ));
    }
    if let Some(median) = quantile(run.timing.step_us.values(1..=steps), 0.5) {
        facts.push(("median step", text::duration(median)));
    }
    facts.extend(run.loss_replacements.iter().map(|&step| ("set_loss", format!("after step {}", count(step)))));
    if run.missing_events > 0 {
        facts.push(("missing", format!("{} events were not recorded", count(run.missing_events))));
    }
    facts.extend(header.setup.settings.iter().map(|(name, value)| (name.as_str(), value.clone())));
    facts.into_iter().map(|(name, value)| vec![name.to_owned(), value]).collect()
}

fn overflows(run: &Run) -> Option<String> {
    let overflows = run.overflows_in(1..=run.steps());
    let scale = |value: Option<f32>| value.map_or("?".to_owned(), text::power_of_two);
    let mut rows = vec![["skipped step", "ranks", "origin", "scale", "tensors"].map(String::from).to_vec()];
    rows.extend(overflows.iter().take(SHOWN).map(|overflow| {
        vec![
            count(overflow.step),
            RankSet::from(&overflow.ranks[..]).numbers(),
            overflow.origin.to_string(),
            format!("{} to {}", scale(run.loss_scale.at(overflow.step)), scale(run.scale_after(overflow.step))),
            overflow.tensors_in_brief(),
        ]
    }));
    (!overflows.is_empty()).then(|| text::table("rllll", &rows) + &not_shown(overflows.len()))
}

fn collectives(run: &Run) -> Option<String> {
    let mut rows = vec![["collective", "calls", "bytes", "p50", "p99"].map(String::from).to_vec()];
    rows.extend(run.timing.by_op.iter().map(|(op, totals)| {
        let time = |share| quantile(&totals.durations_us, share).map_or(String::new(), text::duration);
        vec![op.to_string(), count(totals.calls), text::bytes(totals.bytes), time(0.5), time(0.99)]
    }));
    (rows.len() > 1).then(|| text::table("lrrrr", &rows))
}
