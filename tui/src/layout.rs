//! Records what a frame drew where, so that keys and the mouse act on what the user sees.

use ratatui::layout::{Position, Rect};

use crate::axis::Axis;
use crate::dashboard::Screen;

#[derive(Default)]
pub struct Layout {
    /// The width of the Overview's charts.
    pub(crate) columns: u16,
    /// The areas in which each column stands for some steps.
    pub(crate) charts: Vec<(Rect, Axis)>,
    pub(crate) tabs: Vec<(Rect, Screen)>,
    /// Every row of the table that has the selection, whether or not it is visible.
    pub(crate) rows: Vec<Target>,
    pub(crate) selected: usize,
    /// The area of each visible row, with its index in `rows`.
    pub(crate) seen: Vec<(Rect, usize)>,
}

/// What a row stands for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    Rank(usize),
    /// A step to go to, and perhaps a rank to select there.
    Step(u64, Option<usize>),
    Run(String),
    Block(String),
    Tensor(String),
    Nothing,
}

impl Layout {
    pub(crate) fn step_at(&self, position: Position) -> Option<u64> {
        let (area, axis) = self.charts.iter().find(|(area, _)| area.contains(position))?;
        Some(*axis.steps_under(position.x - area.x).start())
    }
}

pub(crate) fn hit<T: Copy>(areas: &[(Rect, T)], position: Position) -> Option<T> {
    areas.iter().find(|(area, _)| area.contains(position)).map(|(_, what)| *what)
}
