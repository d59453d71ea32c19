//! The store's runs, with each branch under its parent, and two of them compared.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use rankbook_events::series;
use rankbook_runs::{Entry, Run, text};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::chart::{self, Line, Stroke};
use super::paint::Paint;
use super::table::{Column, Table};
use super::{Scene, footer};
use crate::axis::Axis;
use crate::layout::Target;

const COLUMNS: [Column<'_>; 11] = [
    ("", 'l', 0),
    ("id", 'l', 0),
    ("name", 'l', 0),
    ("state", 'l', 0),
    ("ranks", 'r', 4),
    ("type", 'l', 5),
    ("steps", 'r', 0),
    ("last loss", 'r', 0),
    ("trend", 'l', 3),
    ("findings", 'l', 1),
    ("started", 'l', 2),
];
const SORTS: [&str; 4] = ["newest first", "by name", "lowest loss first", "most steps first"];
const MARKS: [&str; 2] = ["A", "B"];

pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    let Some((entries, now)) = &scene.dashboard.runs else {
        return buffer.centred(area, area.height / 2, "Reading the store.", Style::new());
    };
    let sort = scene.dashboard.choices().sort % SORTS.len();
    let rows = arrange(scene, entries, sort);
    let [list, comparison] = match scene.dashboard.compared.len() {
        0 if scene.dashboard.choices().enlarged == 0 => [Some(area), None],
        _ => scene.two_panes(area, rows.len() + 2),
    };
    if let Some(area) = list {
        buffer.title(area, &format!("runs, {}", SORTS[sort]), "Enter opens, c compares");
        let table = Table {
            columns: &COLUMNS,
            targets: rows.iter().map(|(entry, _)| Target::Run(entry.header.id.clone())).collect(),
            selected: Some(scene.dashboard.choices().row),
            row: &|index| row(scene, rows[index], *now),
            total: None,
            why_empty: "The store has no runs.",
        };
        table.draw(scene, area, buffer);
    }
    match (comparison, &scene.dashboard.compared[..]) {
        (Some(area), [(_, Some(a)), (_, Some(b))]) => draw_comparison(scene, [a, b], area, buffer),
        (Some(area), marked) => {
            buffer.title(area, "compare", "");
            let why = if marked.len() < 2 { "Mark two runs with c." } else { "Reading the runs." };
            buffer.centred(area, area.height / 2, why, Style::new().dim());
        }
        (None, _) => {}
    }
}

/// Each run with whether it is under its parent. A family is where its newest run would be.
fn arrange<'a>(scene: &Scene<'_>, entries: &'a [Entry], sort: usize) -> Vec<(&'a Entry, bool)> {
    let words = |entry: &Entry| {
        format!(
            "{} {} {} {:?}",
            entry.header.id,
            entry.header.setup.name,
            entry.ending.state,
            entry.ending.worst_finding.map(|kind| kind.to_string())
        )
    };
    let mut rows: Vec<_> =
        entries.iter().filter(|entry| scene.passes(|| words(entry))).map(|entry| (entry, false)).collect();
    let loss = |entry: &Entry| entry.ending.last_loss.as_ref().and_then(|loss| loss.parse().ok()).unwrap_or(f32::NAN);
    match sort {
        1 => rows.sort_by_key(|(entry, _)| &entry.header.setup.name),
        2 => rows.sort_by(|(a, _), (b, _)| loss(a).total_cmp(&loss(b))),
        3 => rows.sort_by_key(|(entry, _)| std::cmp::Reverse(entry.ending.steps)),
        _ => {
            // The oldest first, so that a parent's way is known before its branch's.
            let (mut ways, mut newest) = (HashMap::<&str, Vec<usize>>::new(), HashMap::new());
            for (age, (entry, is_branch)) in rows.iter_mut().rev().enumerate() {
                let mut way =
                    entry.header.parent.as_deref().and_then(|parent| ways.get(parent)).cloned().unwrap_or_default();
                *is_branch = !way.is_empty();
                way.push(age);
                newest.insert(way[0], age);
                ways.insert(&entry.header.id, way);
            }
            let way = |entry: &Entry| &ways[entry.header.id.as_str()];
            rows.sort_by_key(|(entry, _)| (std::cmp::Reverse(newest[&way(entry)[0]]), way(entry)));
        }
    }
    rows
}

fn row(scene: &Scene<'_>, (Entry { header, ending, .. }, is_branch): (&Entry, bool), now: SystemTime) -> Vec<String> {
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
        ending.last_loss.clone().unwrap_or("-".to_owned()),
        text::bars(&ending.trend),
        ending.worst_finding.map(footer::marked).unwrap_or_default(),
        match minutes {
            0 => "just now".to_owned(),
            1..120 => format!("{minutes} min ago"),
            120..2880 => format!("{} h ago", minutes / 60),
            _ => format!("{} days ago", minutes / 1440),
        },
    ]
}

fn draw_comparison(scene: &Scene<'_>, runs: [&Run; 2], area: Rect, buffer: &mut Buffer) {
    let [a, b] = runs;
    let (end, step) = (a.steps().max(b.steps()).max(1), scene.cursor.min(a.steps()).min(b.steps()).max(1));
    let figures = differences(runs, step);
    let side_width = (area.width / 2).min(54);
    let axis = Axis { first: 1, steps: end, columns: area.width - side_width - super::LABELS - 2 };
    let scene = &Scene { axis, end, cursor: step, ..*scene };
    let pane = scene.pane(area);
    let chart = Rect { height: pane.chart.height.saturating_sub(2).max(1), ..pane.chart };
    let lines =
        [0, 1].map(|index| Line::of(scene, runs[index].mean_losses(), scene.theme.line(index), Stroke::Bridging));
    chart::draw(scene, chart, &lines, scene.dashboard.log_axis, buffer);
    scene.draw_cursor(chart, buffer);
    chart::draw_axis(scene, Rect { y: chart.bottom(), height: 2, ..chart }, buffer);
    for (index, line) in lines.iter().enumerate() {
        let last = line.extents.iter().rposition(|extent| extent.has_finite()).unwrap_or(0) as u16 / 2;
        buffer.left(
            Rect { x: chart.x + last, width: 1, ..chart },
            index as u16,
            MARKS[index],
            scene.theme.line(index).bold(),
        );
    }
    let equal = equal_through(runs).map(|step| format!("equal through step {}", text::count(step)));
    buffer.title(area, "compare: mean loss", &equal.unwrap_or("they differ from the start".to_owned()));

    let side = Rect { x: area.right() - side_width, width: side_width - 1, ..pane.chart };
    let width = (side.width - 14) / 3;
    for (row, [name, values @ ..]) in (0..).zip(&figures) {
        let style = |column: usize| {
            if row > 0 {
                Style::new()
            } else if column < 2 {
                scene.theme.line(column).bold()
            } else {
                Style::new().dim()
            }
        };
        buffer.left(
            Rect { width: 14, ..side },
            row,
            &text::inert(name),
            if row == 0 { Style::new().dim() } else { Style::new() },
        );
        for (column, value) in values.iter().enumerate() {
            buffer.right(
                Rect { x: side.x + 15 + column as u16 * width, width: width - 1, ..side },
                row,
                &text::inert(value),
                style(column),
            );
        }
    }
}

/// The last step up to which the two losses have the same count, range and sum.
fn equal_through(runs: [&Run; 2]) -> Option<u64> {
    let is_equal = |step: u64| {
        let [a, b] = runs.map(|run| run.mean_losses().extent(0..=step));
        // The sums may have been added up in other groups.
        (a.count(), a.min, a.max) == (b.count(), b.min, b.max) && (a.sum - b.sum).abs() <= a.sum.abs() * 1e-13
    };
    let (mut equal, mut unknown) = (0, runs[0].steps().min(runs[1].steps()));
    while equal < unknown {
        let middle = (equal + unknown).div_ceil(2);
        if is_equal(middle) { equal = middle } else { unknown = middle - 1 }
    }
    (runs[0].mean_losses().extent(0..=equal).count() > 0).then_some(equal)
}

/// Titles, figures, and then only the settings that differ.
fn differences(runs: [&Run; 2], step: u64) -> Vec<[String; 4]> {
    let figure = |name: &str, of: &dyn Fn(&Run) -> Option<f32>, show: fn(f32) -> String| {
        let [a, b] = runs.map(of);
        let [a, b, change] = [a, b, a.zip(b).map(|(a, b)| b - a)].map(|value| value.map_or("-".to_owned(), show));
        [name.to_owned(), a, b, change]
    };
    let mut rows = vec![
        [format!("at step {}", text::count(step)), "A".to_owned(), "B".to_owned(), "B - A".to_owned()],
        figure(series::LOSS, &|run| Some(run.mean_losses().last_in(0..=step)?.1), text::number),
        figure(series::LR, &|run| run.whole(series::LR).at(step), text::number),
        figure("skipped", &|run| Some(run.skipped_in(1..=step) as f32), text::exact),
    ];
    let mut settings = BTreeMap::<String, [String; 2]>::new();
    for (index, setup) in runs.map(|run| &run.header.setup).into_iter().enumerate() {
        let own = [
            ("ranks", setup.ranks.to_string()),
            ("precision", setup.precision.clone()),
            ("backend", setup.backend.clone()),
        ];
        for (name, value) in own.map(|(name, value)| (name.to_owned(), value)).into_iter().chain(setup.settings.clone())
        {
            settings.entry(name).or_default()[index] = value;
        }
    }
    rows.extend(settings.into_iter().filter(|(_, [a, b])| a != b).map(|(name, [a, b])| {
        let [a, b] = [differing_words(&a, &b), differing_words(&b, &a)];
        [name, a, b, String::new()]
    }));
    rows
}

/// Of `AdamW { lr: 0.003, eps: 1e-8 }` beside one with another rate, that is `0.003`.
fn differing_words(own: &str, other: &str) -> String {
    let mut others = other.split(' ');
    let words = own.split(' ').filter(|word| others.next() != Some(word));
    words.map(|word| word.trim_end_matches(',')).collect::<Vec<_>>().join(" ")
}
