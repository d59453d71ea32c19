//! The store's runs, with each branch under its parent.

use std::collections::HashMap;
use std::time::SystemTime;

use rankbook_events::series;
use rankbook_runs::evaluations::{best_first, metric_names};
use rankbook_runs::{Entry, settings, text};
use ratatui::prelude::{Buffer, Rect, Style};

use super::paint::Paint;
use super::table::{Column, TableWidget};
use super::{Scene, comparison, footer};
use crate::dashboard::MARKS;
use crate::layout::Target;

const SORTS: [&str; 5] = ["newest first", "best evaluation first", "by name", "lowest loss first", "most steps first"];

/// The columns of the evaluation have no titles if no run has one, and so take no room.
fn columns(has_metric: bool) -> [Column<'static>; 14] {
    [
        ("", 'l', 0),
        ("id", 'l', 0),
        ("name", 'l', 0),
        ("state", 'l', 0),
        ("ranks", 'r', 7),
        ("type", 'l', 8),
        ("steps", 'r', 2),
        (if has_metric { "best" } else { "" }, 'r', 0),
        (if has_metric { "last" } else { "" }, 'r', 0),
        ("last loss", 'r', if has_metric { 4 } else { 0 }),
        ("trend", 'l', 6),
        ("findings", 'l', 3),
        ("settings", 'l', 1),
        ("started", 'l', 5),
    ]
}

pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    let Some((entries, now)) = &scene.dashboard.runs else {
        return buffer.centred(area, area.height / 2, "Reading the store.", Style::new());
    };
    let sort = scene.dashboard.screen_state().sort % SORTS.len();
    let metrics = metric_names(entries.iter().flat_map(|entry| entry.ending.evaluations()));
    let chosen = comparison::chosen_series(scene);
    let metric = metrics.iter().find(|name| **name == chosen).or(metrics.first()).copied();
    let rows = arrange(scene, entries, sort, metric.unwrap_or_default());
    let labels = settings::labels(&Vec::from_iter(rows.iter().map(|(entry, _)| &entry.header.setup)));
    let [list, comparison] = match scene.dashboard.compared.len() {
        0 if scene.dashboard.screen_state().enlarged == 0 => [Some(area), None],
        _ => scene.two_panes(area, rows.len() + 2),
    };
    if let Some(area) = list {
        let of_metric =
            metric.map(|name| format!("; best and last {}", text::escape_controls(name))).unwrap_or_default();
        buffer.title(area, &format!("runs, {}{of_metric}", SORTS[sort]), "Enter opens, c compares");
        let table = TableWidget {
            columns: &columns(metric.is_some()),
            targets: rows.iter().map(|(entry, _)| Target::Run(entry.header.id.clone())).collect(),
            selected: Some(scene.dashboard.screen_state().row),
            row: &|index| row(scene, rows[index], metric, &labels[index], *now),
            total: None,
            why_empty: "The store has no runs.",
        };
        table.draw(scene, area, buffer);
    }
    let Some(area) = comparison else { return };
    let marked = &scene.dashboard.compared;
    match marked.iter().map(|(_, run)| run.as_ref()).collect::<Option<Vec<_>>>() {
        Some(runs) if runs.len() > 1 => comparison::draw(scene, &runs, area, buffer),
        _ => {
            buffer.title(area, "compare", "");
            let why = if marked.len() < 2 { "Mark two runs with c, or up to eight." } else { "Reading the runs." };
            buffer.centred(area, area.height / 2, why, Style::new().dim());
        }
    }
}

/// Sorts the runs, and says of each whether it is under its parent. A family sits where its newest run would.
fn arrange<'a>(scene: &Scene<'_>, entries: &'a [Entry], sort: usize, metric: &str) -> Vec<(&'a Entry, bool)> {
    let words = |Entry { header, ending, .. }: &Entry| {
        let finding = ending.worst_finding.map(|kind| kind.to_string()).unwrap_or_default();
        format!("{} {} {} {finding}", header.id, header.setup.name, ending.state)
    };
    let mut rows: Vec<_> =
        entries.iter().filter(|entry| scene.passes_filter(|| words(entry))).map(|entry| (entry, false)).collect();
    let by = |metric: &str, a: &Entry, b: &Entry| best_first(metric, a.ending.score(metric), b.ending.score(metric));
    match sort {
        1 => rows.sort_by(|(a, _), (b, _)| by(metric, a, b)),
        2 => rows.sort_by_key(|(entry, _)| &entry.header.setup.name),
        3 => rows.sort_by(|(a, _), (b, _)| by(series::LOSS, a, b)),
        4 => rows.sort_by_key(|(entry, _)| std::cmp::Reverse(entry.ending.steps)),
        _ => {
            // The oldest run is visited first, so that a parent's lineage is known before its branch's.
            let mut lineages = HashMap::<&str, Vec<usize>>::new();
            let mut newest = HashMap::new();
            for (age, (entry, is_branch)) in rows.iter_mut().rev().enumerate() {
                let mut lineage =
                    entry.header.parent.as_deref().and_then(|parent| lineages.get(parent)).cloned().unwrap_or_default();
                *is_branch = !lineage.is_empty();
                lineage.push(age);
                newest.insert(lineage[0], age);
                lineages.insert(&entry.header.id, lineage);
            }
            let lineage = |entry: &Entry| &lineages[entry.header.id.as_str()];
            rows.sort_by_key(|(entry, _)| (std::cmp::Reverse(newest[&lineage(entry)[0]]), lineage(entry)));
        }
    }
    rows
}

fn row(
    scene: &Scene<'_>,
    (Entry { header, ending, .. }, is_branch): (&Entry, bool),
    metric: Option<&str>,
    label: &str,
    now: SystemTime,
) -> Vec<String> {
    let values = metric.and_then(|name| ending.evaluation(name)).map_or([None; 2], |it| [it.best, it.last]);
    let [best, last] =
        values.map(|value| value.map(text::number).or(metric.map(|_| "-".to_owned())).unwrap_or_default());
    let mark = scene.dashboard.compared.iter().position(|(id, _)| *id == header.id).map(|index| MARKS[index]);
    let minutes = now.duration_since(header.started.into()).unwrap_or_default().as_secs() / 60;
    vec![
        mark.unwrap_or(if header.id == scene.run.header.id { "●" } else { " " }).to_owned(),
        format!("{:.6}", header.id),
        if is_branch { format!("└ at {}", text::count(ending.inherited_steps)) } else { header.setup.name.clone() },
        ending.state.to_string(),
        text::count(header.setup.ranks.into()),
        header.setup.precision.clone(),
        text::count(ending.steps),
        best,
        last,
        ending.last_loss.clone().unwrap_or("-".to_owned()),
        text::bars(&ending.trend),
        ending.worst_finding.map(footer::label).unwrap_or_default(),
        label.to_owned(),
        match minutes {
            0 => "just now".to_owned(),
            1..120 => format!("{minutes} min ago"),
            120..2880 => format!("{} h ago", minutes / 60),
            _ => format!("{} days ago", minutes / 1440),
        },
    ]
}
