//! Draws the dashboard. Nothing here changes it, reads a clock or costs by the run's length.
//!
//! Every screen has the header above it and the footer below, and is made of panes that each begin with a rule.

mod buckets;
mod chart;
mod collectives;
mod comparison;
mod footer;
mod header;
mod layers;
mod numerics;
mod operations;
mod overlay;
mod overview;
mod paint;
mod ranks;
mod runs;
mod table;

use std::cell::RefCell;
use std::ops::RangeInclusive;

use rankbook_runs::findings::{self, Finding};
use rankbook_runs::{Run, Series, State, text};
use ratatui::prelude::{Buffer, Rect, Style};

use crate::axis::Axis;
use crate::dashboard::Screen;
use crate::{Dashboard, Layout, Theme};
use paint::Paint;

const LABEL_WIDTH: u16 = 9;
const SIDE_WIDTH: u16 = 28;
const MIN_WIDTH_WITH_SIDE: u16 = 96;
const MIN_SIZE: (u16, u16) = (60, 16);
/// Tables sum up this many steps, up to the cursor.
const WINDOW: u64 = 100;

/// What every pane is drawn from.
#[derive(Clone, Copy)]
struct Scene<'a> {
    dashboard: &'a Dashboard,
    run: &'a Run,
    theme: Theme,
    axis: Axis,
    end: u64,
    cursor: u64,
    findings: &'a [Finding],
    layout: &'a RefCell<Layout>,
}

/// A pane with a chart.
#[derive(Clone, Copy)]
struct Pane {
    rule: Rect,
    chart: Rect,
    /// The column of figures beside the chart, which is empty in a narrow terminal.
    side: Rect,
}

pub fn draw(dashboard: &Dashboard, theme: Theme, buffer: &mut Buffer) -> Layout {
    let area = buffer.area;
    let end = dashboard.end();
    let run = &dashboard.run;
    let columns =
        area.width.saturating_sub(LABEL_WIDTH + if area.width >= MIN_WIDTH_WITH_SIDE { SIDE_WIDTH } else { 1 });
    let findings = &findings::until(run, end);
    let layout = RefCell::new(Layout { columns, ..Layout::default() });
    let axis = dashboard.axis(columns);
    let cursor = dashboard.cursor();
    let scene = &Scene { dashboard, run, theme, axis, end, cursor, findings, layout: &layout };
    if area.width < MIN_SIZE.0 || area.height < MIN_SIZE.1 {
        draw_as_text(scene, buffer);
    } else {
        let body = Rect { y: 1, height: area.height - 4, ..area };
        header::draw(scene, buffer);
        match (dashboard.screen, scene.why_empty()) {
            (Screen::Runs, _) => runs::draw(scene, body, buffer),
            (_, Some(why)) => buffer.centred(body, body.height / 2, why, Style::new()),
            (Screen::Overview, _) => overview::draw(scene, body, buffer),
            (Screen::Ranks, _) => ranks::draw(scene, body, buffer),
            (Screen::Numerics, _) => numerics::draw(scene, body, buffer),
            (Screen::Collectives, _) => collectives::draw(scene, body, buffer),
            (Screen::Layers, _) => layers::draw(scene, body, buffer),
        }
        overlay::draw(scene, body, buffer);
        footer::draw(scene, Rect { y: body.bottom(), height: 3, ..area }, buffer);
    }
    theme.finish(buffer);
    layout.take()
}

/// Draws centred lines of text, for when there is no run to show.
pub(crate) fn draw_message(lines: &[String], theme: Theme, buffer: &mut Buffer) {
    let area = buffer.area;
    for (row, line) in (area.height.saturating_sub(lines.len() as u16) / 2..).zip(lines) {
        buffer.centred(area, row, &text::escape_controls(line), Style::new());
    }
    theme.finish(buffer);
}

fn draw_as_text(scene: &Scene<'_>, buffer: &mut Buffer) {
    let lines = [
        Some(format!("step {}, {}", text::count(scene.cursor), scene.run.state)),
        scene.run.mean_losses().last_in(0..=scene.cursor).map(|(_, loss)| format!("loss {}", text::number(loss))),
        overview::scale_at_cursor(scene).map(|scale| format!("scale {scale}")),
        scene.findings.first().map(|finding| footer::label(finding.kind)),
        Some("Charts need 60×16.".to_owned()),
    ];
    for (row, line) in (0..).zip(lines.into_iter().flatten()) {
        buffer.left(buffer.area, row, &line, Style::new());
    }
}

impl Scene<'_> {
    fn why_empty(&self) -> Option<&'static str> {
        match self.run.state {
            _ if self.run.is_imported() => (!matches!(self.dashboard.screen, Screen::Overview | Screen::Layers))
                .then_some("An imported run has only its series, which the Overview shows."),
            _ if self.end >= self.run.first_step() => None,
            State::Live => Some("The trainer has not taken a step yet."),
            _ => Some("This run took no steps."),
        }
    }

    /// Splits `area` into a rule, a chart and a side column. `area` starts at the screen's left edge.
    fn pane(&self, area: Rect) -> Pane {
        let chart = Rect::new(LABEL_WIDTH, area.y + 1, self.axis.columns, area.height.saturating_sub(1));
        let side = Rect { x: chart.right() + 2, width: SIDE_WIDTH - 3, ..chart };
        let side = if area.width >= MIN_WIDTH_WITH_SIDE { side } else { Rect::ZERO };
        Pane { rule: Rect { height: 1, ..area }, chart, side }
    }

    /// Splits `area` in two, the upper with about `wanted` rows. A pane is `None` while another one is enlarged.
    fn two_panes(&self, area: Rect, wanted: usize) -> [Option<Rect>; 2] {
        let upper = Rect { height: wanted.clamp(2, usize::from(area.height / 2)) as u16, ..area };
        match self.dashboard.screen_state().enlarged {
            0 => [Some(upper), Some(Rect { y: upper.bottom(), height: area.height - upper.height, ..area })],
            1 => [Some(area), None],
            _ => [None, Some(area)],
        }
    }

    /// The steps that tables sum up.
    fn window(&self) -> RangeInclusive<u64> {
        self.cursor.saturating_sub(WINDOW - 1).max(self.run.first_step())..=self.cursor
    }

    /// The steps under a column of `axis`, as far as the view's end. Only an import has a step 0.
    fn visible(&self, axis: Axis, column: u16) -> RangeInclusive<u64> {
        let steps = axis.steps_under(column);
        (if *steps.start() == 1 { 0 } else { *steps.start() })..=self.end.min(*steps.end())
    }

    /// Like `visible`, but a step that is wider than a column is under its middle one alone.
    fn marked(&self, column: u16) -> RangeInclusive<u64> {
        let first = *self.axis.steps_under(column).start();
        let is_middle = self.axis.steps >= self.axis.columns.into() || self.axis.column_of(first) == column;
        first..=if is_middle { *self.visible(self.axis, column).end() } else { 0 }
    }

    fn in_view(&self) -> RangeInclusive<u64> {
        self.axis.first..=self.end.min(self.axis.last())
    }

    fn at_cursor(&self, series: &Series) -> String {
        series.at(self.cursor).map_or("-".to_owned(), text::number)
    }

    /// Formats the last value up to the cursor, for a series that only some steps have.
    fn latest_at_cursor(&self, series: &Series) -> String {
        series.last_in(0..=self.cursor).map_or("-".to_owned(), |(_, value)| text::number(value))
    }

    /// Whether a row with these words passes the screen's filter.
    fn passes_filter(&self, words: impl FnOnce() -> String) -> bool {
        let filter = &self.dashboard.screen_state().filter;
        filter.is_empty() || words().to_lowercase().contains(&filter.to_lowercase())
    }

    /// Draws the cursor down through a chart's empty cells, and lets the mouse move it in that chart.
    fn draw_cursor(&self, chart: Rect, buffer: &mut Buffer) {
        self.layout.borrow_mut().charts.push((chart, self.axis));
        let x = chart.x + self.axis.column_of(self.cursor.max(self.axis.first));
        for y in chart.top()..chart.bottom() {
            if buffer[(x, y)].symbol() == " " {
                buffer.mark(x, y, '┊', Style::new().dim());
            }
        }
    }
}

/// Draws a sparkline of eight bars over these steps.
fn trend(series: &Series, steps: RangeInclusive<u64>) -> String {
    let axis = Axis { first: *steps.start(), steps: steps.end().saturating_sub(*steps.start()) + 1, columns: 8 };
    text::bars(&(0..axis.columns).map(|column| series.extent(axis.steps_under(column)).mean()).collect::<Vec<_>>())
}

fn steps_of(steps: &RangeInclusive<u64>) -> String {
    text::step_range([*steps.start(), *steps.end()])
}
