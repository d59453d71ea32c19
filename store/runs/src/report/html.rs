//! The report of one run as an HTML page, which needs no other file and may run no script.
//!
//! What went wrong comes first, then how well the model does, and then the timings and the settings.

use std::fmt::Write;

use rankbook_events::series;

use super::{
    MAX_LISTED, ReportTable, collectives, evaluations, facts, layers, not_shown, other_series, overflows,
    too_late_remark,
};
use crate::findings::{self, Finding, Level};
use crate::plot::{Plot, safe};
use crate::text::{self, count, step_range};
use crate::{Name, Run, State};

const MAX_PLOTS: usize = 40;

pub fn html(run: &Run) -> String {
    let findings = findings::until(run, run.steps());
    let mut body = format!("<p class=\"quiet\">{}</p>\n{}", safe(&outline(run)), troubles(run, &findings, MAX_LISTED));
    body.extend(too_late_remark(run, &findings).map(|remark| format!("<p class=\"quiet\">{}</p>", safe(remark))));
    for inspected in run.inspections().take(MAX_LISTED) {
        let lines: Vec<_> = super::inspection(inspected).iter().map(|line| safe(line)).collect();
        let _ = writeln!(body, r#"<pre class="finding">{}</pre>"#, lines.join("\n"));
    }

    let plot = Plot::of(run);
    let evaluated = Vec::from_iter(run.evaluated_series().map(|(name, _)| name));
    let is_other = |name: &&Name| {
        let is_elsewhere = **name == run.loss_name() || evaluated.contains(name);
        !is_elsewhere && name.shown().is_some_and(|shown| run.is_imported() || shown != series::LOSS_SCALE)
    };
    let is_timing =
        |name: &&Name| name.shown().is_some_and(|it| it == series::STEP_MS || it.starts_with(series::GAUGES));
    let (timings, others): (Vec<_>, Vec<_>) = run.names().filter(is_other).partition(is_timing);
    let charts = |names: &[&Name]| {
        let has_curve = |name: &&&Name| run.all(name).iter().any(|series| series.extent(0..=u64::MAX).count() > 1);
        let drawn =
            names.iter().filter(has_curve).take(MAX_PLOTS).filter_map(|name| Some(plot.as_ref()?.series(name).html()));
        let more = names
            .len()
            .checked_sub(MAX_PLOTS + 1)
            .map(|more| format!("<p>{} more series are in the CSV export.</p>", more + 1));
        String::from_iter(drawn.chain(more))
    };
    let training = plot.iter().flat_map(|plot| [Some(plot.loss(&findings)), plot.scale()]).flatten();
    let notes = findings.iter().filter(|finding| finding.kind.level() == Level::Note).map(|note| finding(run, note));
    let waits = plot.as_ref().and_then(Plot::waits).map(|chart| chart.html()).unwrap_or_default();
    let sections = [
        ("Training", String::from_iter(training.map(|chart| chart.html()))),
        ("Evaluations", table(&evaluations(run), true) + &charts(&evaluated)),
        ("Layers", layers::heat_maps(run)),
        ("Other series", table(&other_series(run), true) + &charts(&others)),
        ("Overflows", String::from_iter(notes) + &table(&overflows(run), true)),
        ("Time and memory", waits + &table(&collectives(run), true) + &charts(&timings)),
        ("Settings", table(&ReportTable("ll".to_owned(), facts(run), 0), false)),
    ];
    page(&run.header.setup.name, body, sections)
}

/// A section that is empty is left out.
pub(super) fn page(
    title: &str,
    mut body: String,
    sections: impl IntoIterator<Item = (&'static str, String)>,
) -> String {
    for (heading, content) in sections.into_iter().filter(|(_, content)| !content.is_empty()) {
        let _ = write!(body, "<h2>{heading}</h2>\n{content}");
    }
    format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
{}</style>
<title>{title}</title>
<h1>{title}</h1>
{body}</html>
"#,
        include_str!("page.css"),
        title = safe(title)
    )
}

fn outline(run: &Run) -> String {
    let setup = &run.header.setup;
    let steps = if run.steps() == 1 { "1 step".to_owned() } else { format!("{} steps", count(run.steps())) };
    let started = text::local_time(run.header.started);
    let ranks = if setup.ranks == 1 { "1 rank".to_owned() } else { format!("{} ranks", count(setup.ranks.into())) };
    let line = match run.is_imported() {
        true => format!("This run of {steps} was imported on {started}."),
        false => format!(
            "This run began on {started}, on {ranks} in {}. It has {steps}, and its state is {}.",
            setup.precision, run.state
        ),
    };
    run.origin().map_or(line.clone(), |origin| format!("{line} {origin}"))
}

/// Lists why the run ended early, and its errors and warnings. Of each kind only the first few are shown.
pub(super) fn troubles(run: &Run, findings: &[Finding], most: usize) -> String {
    const MAX_OF_A_KIND: usize = 2;
    let serious = Vec::from_iter(findings.iter().filter(|finding| finding.kind.level() != Level::Note));
    let is_explained =
        serious.iter().any(|it| matches!(it.kind, findings::Kind::StepFailed | findings::Kind::RankLost));
    let level = if matches!(run.state, State::Failed | State::Crashed) { "error" } else { "warning" };
    let reason = run.reason.as_ref().filter(|_| !is_explained);
    let mut html = String::from_iter(
        reason.map(|it| format!("<p class=\"finding {level}\"><b>{}:</b> {}</p>\n", run.state, safe(it))),
    );
    let mut counts = std::collections::BTreeMap::new();
    let is_early =
        |it: &&&Finding| *counts.entry(it.kind).and_modify(|count| *count += 1).or_insert(1) <= MAX_OF_A_KIND;
    let shown = Vec::from_iter(serious.iter().filter(is_early).take(most));
    html.extend(shown.iter().map(|it| finding(run, it)));
    if html.is_empty() {
        return "<p>Nothing was found to be wrong.</p>\n".to_owned();
    } else if shown.len() < serious.len() {
        let _ = write!(
            html,
            "<p>There are {} more, which <code>rankbook report</code> lists.</p>",
            count((serious.len() - shown.len()) as u64)
        );
    }
    html
}

fn finding(run: &Run, finding: &Finding) -> String {
    let (level, kind, steps) = (finding.kind.level(), finding.kind, step_range(finding.steps));
    let hosts = finding.ranks.iter().filter_map(|rank| Some(run.placement(*rank as usize)?.host.as_str()));
    let hosts = Vec::from_iter(std::collections::BTreeSet::from_iter(hosts));
    let host = if hosts.len() == 1 && finding.ranks.len() < run.ranks() {
        format!(", on {}", safe(hosts[0]))
    } else {
        String::new()
    };
    format!(
        "<p class=\"finding {level}\"><b>{level}: {kind}, {steps}{host}.</b> {}<br>What was seen: {}.<br>What to do: {}</p>\n",
        kind.meaning(),
        safe(finding.evidence.trim_end_matches('.')),
        safe(&finding.advice)
    )
}

pub(super) fn table(ReportTable(alignment, rows, more): &ReportTable, has_titles: bool) -> String {
    if rows.len() <= usize::from(has_titles) {
        return String::new();
    }
    let mut html = r#"<div class="scroll"><table>"#.to_owned();
    for (index, row) in rows.iter().enumerate() {
        let tag = if has_titles && index == 0 { "th" } else { "td" };
        let cells = row
            .iter()
            .zip(alignment.chars())
            .map(|(cell, side)| format!(r#"<{tag} class="{side}">{}</{tag}>"#, safe(cell)));
        let _ = writeln!(html, "<tr>{}</tr>", cells.collect::<String>());
    }
    html + "</table></div>" + &not_shown(*more)
}
