//! The Ranks screen, which shows which rank is slow or has failed. A cell shows its worst rank, never a mean.

use std::collections::HashMap;

use rankbook_events::{Origin, series};
use rankbook_runs::State;
use rankbook_runs::findings::Kind;
use rankbook_runs::text::{self, BARS};
use rankbook_runs::{Name, OfRank, OfRun, quantile};
use ratatui::prelude::{Buffer, Rect, Style};

use super::paint::Paint;
use super::table::{Column, TableWidget};
use super::{LABEL_WIDTH, Scene, chart, steps_of, trend};
use crate::layout::Target;

/// With more ranks than this, each is a cell of a grid instead of a strip over the steps.
const MAX_STRIPS: usize = 16;
const TALLEST_STRIP: usize = 4;
const GRID_ROWS: usize = 4;
const CELLS_PER_GROUP: usize = 16;
const COLUMNS: [Column<'_>; 11] = [
    ("rank", 'r', 0),
    ("host", 'l', 3),
    ("device", 'l', 6),
    ("loss", 'r', 0),
    ("trend", 'l', 5),
    ("work ms", 'r', 0),
    ("wait ms", 'r', 0),
    ("last", 'r', 1),
    ("overflows", 'r', 2),
    ("memory", 'r', 4),
    ("now", 'l', 0),
];
/// Each order has its title and its key. The rank with the greatest key comes first.
const SORTS: [(&str, SortKey); 7] = [
    ("worst first", |stats, rank| match stats.troubles.get(&rank) {
        Some(Trouble::Lost) => Some(f32::INFINITY),
        Some(Trouble::NotFinite) => Some(f32::MAX),
        None => stats.work[rank],
    }),
    ("by number", |_, rank| Some(-(rank as f32))),
    ("by loss", |stats, rank| stats.loss(rank).map(|loss| if loss.is_nan() { f32::INFINITY } else { loss })),
    ("by wait", |stats, rank| stats.wait(rank)),
    ("by last", |stats, rank| Some(stats.times_last.get(&rank).copied().unwrap_or(0) as f32)),
    ("by overflows", |stats, rank| Some(stats.overflows.get(&rank).copied().unwrap_or(0) as f32)),
    ("by memory", |stats, rank| stats.memory(rank)),
];

type SortKey = fn(&RankStats<'_>, usize) -> Option<f32>;

/// These are in rising order of severity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    NotFinite,
    Lost,
}

/// Every rank's figures over the window. They must cost no more than one series for each rank.
struct RankStats<'a> {
    scene: &'a Scene<'a>,
    work: Vec<Option<f32>>,
    usual_work: f32,
    times_last: HashMap<usize, usize>,
    overflows: HashMap<usize, usize>,
    troubles: HashMap<usize, Trouble>,
}

pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    let stats = RankStats::of(scene);
    let ranks = scene.run.ranks();
    let strip_rows = (usize::from(area.height / 2 - 3) / ranks).clamp(1, TALLEST_STRIP);
    let grid_rows = usize::from(area.height / 4).max(GRID_ROWS).min(ranks.div_ceil(stats.cells_across()).max(3));
    let [heat, table] = scene.two_panes(area, if ranks <= MAX_STRIPS { ranks * strip_rows + 3 } else { grid_rows + 1 });
    if let Some(area) = heat {
        if ranks <= MAX_STRIPS && ranks + 3 <= area.height.into() {
            stats.draw_strips(area, buffer)
        } else {
            stats.draw_grid(area, buffer)
        }
    }
    let Some(area) = table else { return };
    let (sort, key) = SORTS[scene.dashboard.screen_state().sort % SORTS.len()];
    let shown = (0..ranks).filter(|&rank| scene.passes_filter(|| stats.filter_text(rank)));
    let mut order: Vec<_> = shown.map(|rank| (key(&stats, rank).unwrap_or(f32::MIN), rank)).collect();
    order.sort_by(|a, b| b.0.total_cmp(&a.0));
    buffer.title(area, &format!("ranks, {sort}"), &steps_of(&scene.window()));
    let table = TableWidget {
        columns: &COLUMNS,
        targets: order.iter().map(|(_, rank)| Target::Rank(*rank)).collect(),
        selected: order.iter().position(|(_, rank)| *rank == scene.dashboard.rank).or(Some(0)),
        row: &|row| stats.row(order[row].1),
        total: Some(stats.medians()).filter(|_| ranks > 1),
        why_empty: "",
    };
    table.draw(scene, area, buffer);
}

impl<'a> RankStats<'a> {
    fn of(scene: &'a Scene<'a>) -> Self {
        let mean = |rank| scene.run.series(&Name::OfRank(OfRank::Work), rank).extent(scene.window()).mean();
        let work: Vec<_> = (0..scene.run.ranks()).map(mean).collect();
        let usual_work = quantile(&work.iter().flatten().copied().collect::<Vec<_>>(), 0.5).unwrap_or(0.0);
        let mut times_last = HashMap::new();
        let mut overflows = HashMap::new();
        let mut troubles = HashMap::new();
        for rank in scene.run.of_run(OfRun::LastRank).values(scene.window()) {
            *times_last.entry(rank as usize).or_default() += 1;
        }
        for overflow in scene.run.overflows_in(scene.window()) {
            for rank in overflow.ranks.iter().map(|&rank| rank as usize) {
                *overflows.entry(rank).or_default() += 1;
                troubles.extend((overflow.origin == Origin::Forward).then_some((rank, Trouble::NotFinite)));
            }
        }
        let lost =
            scene.findings.iter().filter(|finding| finding.kind == Kind::RankLost && finding.steps[0] <= scene.cursor);
        troubles.extend(lost.flat_map(|finding| &finding.ranks).map(|&rank| (rank as usize, Trouble::Lost)));
        Self { scene, work, usual_work, times_last, overflows, troubles }
    }

    fn draw_strips(&self, area: Rect, buffer: &mut Buffer) {
        let scene = self.scene;
        let pane = self.scene.pane(area);
        let steps = |column| scene.visible(scene.axis, column);
        let strip = |rank| {
            (0..scene.axis.columns)
                .map(move |column| scene.run.series(&Name::OfRank(OfRank::Work), rank).extent(steps(column)).mean())
        };
        let strips: Vec<Vec<_>> = (0..scene.run.ranks()).map(|rank| strip(rank).collect()).collect();
        let usual = quantile(&strips.iter().flatten().flatten().copied().collect::<Vec<_>>(), 0.5).unwrap_or(0.0);
        let height = (area.height - 3) / scene.run.ranks() as u16;
        buffer.heading(pane, "work time", "▁ median  full at 2×  ! not finite", "");
        (0..height * strips.len() as u16).for_each(|row| buffer.edge(pane.chart, row, "", '│'));
        for (rank, strip) in strips.into_iter().enumerate() {
            let top = rank as u16 * height;
            let bottom = (rank as u16 + 1) * height - 1;
            buffer.edge(pane.chart, bottom, &rank.to_string(), '│');
            for (column, work) in (0..).zip(strip) {
                let place = Rect::new(pane.chart.x + column, pane.chart.y + top, 1, height);
                let is_bad = scene.run.worst_origin_in(scene.marked(column)) == Some(Origin::Forward)
                    && scene.run.series(&scene.run.loss_name(), rank).extent(scene.marked(column)).not_finite > 0;
                match (self.cell(is_bad.then_some(Trouble::NotFinite), work, usual), work) {
                    ((_, style), Some(work)) if !is_bad => buffer.bar(place, work / usual - 1.0, style),
                    ((symbol, style), _) => buffer.mark(place.x, place.bottom() - 1, symbol, style),
                }
            }
            let now = scene.run.series(&Name::OfRank(OfRank::Work), rank).at(scene.cursor);
            buffer.left(pane.side, bottom, &now.map_or("-".to_owned(), |ms| text::duration(ms * 1e3)), Style::new());
        }
        let strips = Rect { height: height * scene.run.ranks() as u16, ..pane.chart };
        scene.draw_cursor(strips, buffer);
        chart::draw_axis(scene, Rect { y: strips.bottom(), height: 2, ..strips }, buffer);
    }

    fn cells_across(&self) -> usize {
        (usize::from(self.scene.axis.columns + 1) / (CELLS_PER_GROUP + 1)).max(1) * CELLS_PER_GROUP
    }

    fn draw_grid(&self, area: Rect, buffer: &mut Buffer) {
        let pane = self.scene.pane(area);
        let ranks = self.work.len();
        let selected = self.scene.dashboard.rank;
        let across = self.cells_across();
        let per_cell = ranks.div_ceil(across * usize::from(pane.chart.height.max(1))).next_power_of_two();
        let each =
            if per_cell == 1 { "a rank a cell".to_owned() } else { format!("{per_cell} ranks a cell, worst shown") };
        buffer.heading(pane, &format!("work time, {} ranks", text::count(ranks as u64)), &each, "");
        for (cell, first) in (0..ranks).step_by(per_cell).enumerate() {
            let members = first..ranks.min(first + per_cell);
            let row = (cell / across) as u16;
            let column = cell % across;
            let trouble = members.clone().filter_map(|rank| self.troubles.get(&rank).copied()).max();
            let work = members.clone().filter_map(|rank| self.work[rank]).reduce(f32::max);
            let (symbol, style) = self.cell(trouble, work, self.usual_work);
            let style = if members.contains(&selected) { style.reversed() } else { style };
            buffer.mark(pane.chart.x + (column + column / CELLS_PER_GROUP) as u16, pane.chart.y + row, symbol, style);
            if column == 0 {
                buffer.right(
                    Rect { x: 0, width: LABEL_WIDTH - 2, ..pane.chart },
                    row,
                    &first.to_string(),
                    Style::new(),
                );
            }
        }
        for (row, line) in
            (0..).zip(["▁ median  ▄ 1.5×  █ 2×", "! not finite  x lost", &format!("selected: rank {selected}")])
        {
            buffer.left(pane.side, row, line, Style::new().dim());
        }
    }

    fn cell(&self, trouble: Option<Trouble>, work: Option<f32>, usual: f32) -> (char, Style) {
        match (trouble, work.map(|work| ((work / usual - 1.0) * 7.0) as usize)) {
            (Some(Trouble::NotFinite), _) => ('!', self.scene.theme.alarm()),
            (Some(Trouble::Lost), _) => ('x', self.scene.theme.alarm()),
            (None, Some(level)) => (BARS[level.min(7)], self.scene.theme.line(usize::from(level >= 3))),
            (None, None) => (' ', Style::new()),
        }
    }

    fn loss(&self, rank: usize) -> Option<f32> {
        self.scene.run.series(&self.scene.run.loss_name(), rank).at(self.scene.cursor)
    }

    fn wait(&self, rank: usize) -> Option<f32> {
        self.scene.run.series(&Name::OfRank(OfRank::Wait), rank).extent(self.scene.window()).mean()
    }

    /// The rank's GPU memory if it has a GPU, and otherwise its host memory.
    fn memory(&self, rank: usize) -> Option<f32> {
        let gauge =
            |name: &str| self.scene.run.series(&Name::ByRank(name.to_owned()), rank).last_in(0..=self.scene.cursor);
        gauge(series::GPU_MEMORY_MIB).or_else(|| gauge(series::MEMORY_MIB)).map(|(_, mib)| mib)
    }

    fn filter_text(&self, rank: usize) -> String {
        let placement = self.scene.run.placement(rank);
        placement.map_or(rank.to_string(), |placed| format!("{rank} {} {}", placed.host, placed.device))
    }

    fn status(&self, rank: usize) -> &'static str {
        let is_awaited = |finding: &rankbook_runs::findings::Finding| {
            finding.kind == Kind::Hang
                && finding.steps[1] == self.scene.cursor
                && finding.ranks.contains(&(rank as u32))
        };
        match self.troubles.get(&rank) {
            Some(Trouble::Lost) => "lost",
            _ if self.scene.findings.iter().any(is_awaited) => "▲ waited for",
            _ if self.loss(rank).is_none() => "no word",
            _ if self.scene.run.state != State::Live && self.scene.cursor == self.scene.run.steps() => "ended",
            _ => "training",
        }
    }

    fn row(&self, rank: usize) -> Vec<String> {
        let scene = self.scene;
        let window = self.scene.window();
        let (host, device) =
            scene.run.placement(rank).map(|placed| (placed.host.clone(), placed.device.clone())).unwrap_or_default();
        let times_last = self.times_last.get(&rank).copied().unwrap_or(0);
        vec![
            rank.to_string(),
            host,
            device,
            or_dash(self.loss(rank), text::number),
            trend(scene.run.series(&scene.run.loss_name(), rank), window.clone()),
            or_dash(self.work[rank], milliseconds),
            or_dash(self.wait(rank), milliseconds),
            format!("{}%", times_last * 100 / window.count().max(1)),
            self.overflows.get(&rank).copied().unwrap_or(0).to_string(),
            or_dash(self.memory(rank), mebibytes),
            self.status(rank).to_owned(),
        ]
    }

    /// Returns the row of medians. With very many ranks, it is taken from an even sample of them.
    fn medians(&self) -> Vec<String> {
        let scene = self.scene;
        let sample = (0..self.work.len()).step_by(self.work.len().div_ceil(64));
        let median = |of: fn(&Self, usize) -> Option<f32>| {
            quantile(&sample.clone().filter_map(|rank| of(self, rank)).collect::<Vec<_>>(), 0.5)
        };
        let loss = scene.run.of_run(OfRun::MedianLoss).at(scene.cursor).or_else(|| median(Self::loss));
        let loss = or_dash(loss, text::number);
        let trend = trend(scene.run.mean_losses(), scene.window());
        let work = milliseconds(self.usual_work);
        let wait = or_dash(median(Self::wait), milliseconds);
        ["all", "median", "", &loss, &trend, &work, &wait, "", "", &or_dash(median(Self::memory), mebibytes)]
            .map(String::from)
            .to_vec()
    }
}

fn or_dash(value: Option<f32>, show: fn(f32) -> String) -> String {
    value.map_or("-".to_owned(), show)
}

fn milliseconds(ms: f32) -> String {
    format!("{ms:.precision$}", precision = if ms < 10.0 { 2 } else { 1 })
}

fn mebibytes(mib: f32) -> String {
    text::bytes((f64::from(mib) * 1024.0 * 1024.0) as u64)
}
