//! What each key and the mouse do. Both are given the layout of the frame that the user was looking at.

use crossterm::event::{KeyCode, MouseButton, MouseEvent, MouseEventKind};
use rankbook_events::Action as Command;
use ratatui::layout::Position;

use super::{Dashboard, MARKS, Overlay, Prompt, SCREENS, Screen, ScreenState, StoreRequest};
use crate::keys::{Action, action_of};
use crate::layout::{Layout, Target, hit};

const MAX_TYPED_BYTES: usize = 60;
const WHEEL_ROWS: isize = 3;

impl Dashboard {
    /// Handles a key. Returns false to quit.
    pub fn press(&mut self, key: KeyCode, layout: &Layout) -> bool {
        self.notice = None;
        match (self.prompt.take(), action_of(key)) {
            (Some((Prompt::Rewind(step), _)), _) if key == KeyCode::Char('y') => {
                self.steer(Command::Rewind { step, redo: false })
            }
            (Some((Prompt::Rewind(_), _)), _) => {}
            (Some((prompt, typed)), _) => self.type_into(prompt, typed, key),
            (None, Some(Action::Quit)) => return false,
            (None, Some(action)) => self.act(action, layout),
            (None, None) => {}
        }
        self.remember_view();
        true
    }

    pub fn handle_mouse(&mut self, mouse: MouseEvent, layout: &Layout) {
        let position = Position::new(mouse.column, mouse.row);
        match (mouse.kind, layout.step_at(position)) {
            (MouseEventKind::Down(MouseButton::Left), Some(step)) => {
                self.drag_from = Some(step);
                self.seek_and_pause(step);
            }
            (MouseEventKind::Down(MouseButton::Left), None) => {
                match (hit(&layout.tabs, position), hit(&layout.seen, position)) {
                    (Some(screen), _) => self.act(Action::Screen(screen as usize), layout),
                    (None, Some(row)) => self.select(row, layout),
                    (None, None) => {}
                }
            }
            (MouseEventKind::Up(MouseButton::Left), to) => {
                if let Some((from, to)) = self.drag_from.take().zip(to).filter(|(from, to)| from != to) {
                    self.seek_and_pause(from.max(to));
                    self.zoom_about((from + to).div_ceil(2), from.abs_diff(to) + 1);
                }
            }
            (MouseEventKind::ScrollUp, Some(step)) => {
                self.seek(step);
                self.act(Action::ZoomIn, layout);
            }
            (MouseEventKind::ScrollDown, Some(_)) => self.act(Action::ZoomOut, layout),
            (MouseEventKind::ScrollUp, None) => self.act(Action::Rows(-WHEEL_ROWS), layout),
            (MouseEventKind::ScrollDown, None) => self.act(Action::Rows(WHEEL_ROWS), layout),
            _ => {}
        }
        self.remember_view();
    }

    fn act(&mut self, action: Action, layout: &Layout) {
        let cursor = self.cursor();
        let axis = self.axis(layout.columns);
        let moved = |count: i64, unit: u64| cursor.saturating_add_signed(count.saturating_mul(unit.max(1) as i64));
        match action {
            Action::Screen(index) => (self.screen, self.overlay) = (SCREENS[index % SCREENS.len()], None),
            Action::NextScreen(count) => {
                self.act(Action::Screen((self.screen as usize + SCREENS.len()).saturating_add_signed(count)), layout)
            }
            Action::Columns(count) => self.seek(moved(count, axis.steps / u64::from(axis.columns))),
            Action::Pages(count) => {
                self.seek(moved(count, if self.is_zoomed() { axis.steps } else { axis.steps / 10 }))
            }
            Action::Steps(count) => self.seek_and_pause(moved(count, 1)),
            Action::Rows(count) => self.select(layout.selected.saturating_add_signed(count), layout),
            Action::RowPages(count) => self.act(Action::Rows(count * layout.seen.len().max(1) as isize), layout),
            Action::First => self.seek(0),
            Action::Last => self.seek_the_end(),
            Action::Event { is_later } => match self.adjacent_event(is_later) {
                Some(step) => self.seek_and_pause(step),
                None if is_later => self.notice = Some("no later event; N goes to the one before".to_owned()),
                None => self.notice = Some("no earlier event".to_owned()),
            },
            Action::ZoomIn => self.zoom_about(cursor, axis.steps / 2),
            Action::ZoomOut => self.zoom_about(cursor, axis.steps.saturating_mul(2)),
            Action::WholeRun => self.zoom = None,
            Action::GoTo => self.prompt = Some((Prompt::GoTo, String::new())),
            Action::Filter if self.screen == Screen::Overview => {
                self.notice = Some("the Overview has no rows to filter".to_owned())
            }
            Action::Filter => self.prompt = Some((Prompt::Filter, self.screen_state().filter.clone())),
            Action::PlayOrPause => self.play_or_pause(),
            Action::Speed(change) => self.change_speed(change),
            Action::LogAxis => self.log_axis = !self.log_axis,
            Action::Smoothing => self.smoothing += 1,
            Action::Series(count) if matches!(self.screen, Screen::Runs | Screen::Layers) => {
                self.screen_state_mut().series += count
            }
            Action::Series(count) => self.screen_states[Screen::Overview as usize].series += count,
            Action::Sort => self.screen_state_mut().sort += 1,
            Action::Enlarge => {
                let panes = match self.screen {
                    Screen::Collectives => 4,
                    Screen::Overview => 3,
                    _ => 2,
                };
                let state = self.screen_state_mut();
                (state.enlarged, state.row) = ((state.enlarged + 1) % (panes + 1), 0);
            }
            Action::Open(overlay) if self.overlay.is_some_and(|(open, _)| open == overlay) => self.overlay = None,
            Action::Open(overlay) => {
                self.overlay = Some((overlay, if overlay == Overlay::Output { usize::MAX } else { 0 }))
            }
            Action::Enter => self.enter(layout.rows.get(layout.selected).unwrap_or(&Target::Nothing)),
            Action::Compare => self.toggle_comparison(layout.rows.get(layout.selected)),
            Action::Pause => self.steer(Command::Pause),
            Action::Resume => self.steer(Command::Resume),
            Action::Step => self.steer(Command::Step),
            Action::Inspect => self.steer(Command::Inspect(cursor)),
            Action::Rewind => self.ask_to_rewind(),
            Action::Back => self.back(),
            Action::Quit => {}
        }
    }

    fn screen_state_mut(&mut self) -> &mut ScreenState {
        &mut self.screen_states[self.screen as usize]
    }

    fn select(&mut self, row: usize, layout: &Layout) {
        let row = row.min(layout.rows.len().saturating_sub(1));
        match (&mut self.overlay, layout.rows.get(row)) {
            (Some((_, selected)), _) => *selected = row,
            (None, Some(Target::Rank(rank))) => self.rank = *rank,
            (None, _) => self.screen_state_mut().row = row,
        }
    }

    fn enter(&mut self, row: &Target) {
        match row {
            Target::Rank(rank) => self.rank = *rank,
            Target::Step(step, rank) => {
                self.seek_and_pause(*step);
                self.rank = rank.filter(|rank| *rank < self.run.ranks()).unwrap_or(self.rank);
            }
            Target::Run(id) => self.requests.extend(self.entry(id).map(StoreRequest::Show)),
            Target::Block(name) => {
                return self.block = Some((name.clone(), std::mem::take(&mut self.screen_state_mut().row)));
            }
            Target::Tensor(name) => return self.tensor = Some(name.clone()),
            Target::Nothing => return,
        }
        // The Collectives screen stays open, since it shows the step's timeline below its table.
        if self.overlay.take().is_some() || self.screen != Screen::Collectives {
            self.screen = Screen::Overview;
        }
    }

    fn entry(&self, id: &str) -> Option<rankbook_runs::Entry> {
        self.runs.as_ref()?.0.iter().find(|entry| entry.header.id == id).cloned()
    }

    fn toggle_comparison(&mut self, row: Option<&Target>) {
        let Some(Target::Run(id)) = row else {
            self.notice = Some("c marks a run on screen 5".to_owned());
            return;
        };
        if self.compared.extract_if(.., |(marked, _)| marked == id).count() == 0 {
            self.compared.truncate(MARKS.len() - 1);
            self.compared.push((id.clone(), None));
            self.requests.extend(self.entry(id).map(StoreRequest::Compare));
        }
    }

    /// Closes the chart of a tensor, or else goes back from a block to all blocks. Returns whether there was either.
    fn leave_layer(&mut self) -> bool {
        self.tensor.take().is_some() || self.block.take().map(|(_, row)| self.screen_state_mut().row = row).is_some()
    }

    /// Undoes the nearest thing that narrows the view.
    fn back(&mut self) {
        let is_undone = self.overlay.take().is_some()
            || std::mem::take(&mut self.screen_state_mut().enlarged) > 0
            || self.screen == Screen::Layers && self.leave_layer()
            || !std::mem::take(&mut self.screen_state_mut().filter).is_empty();
        if !is_undone {
            self.screen = Screen::Overview;
        }
    }

    fn type_into(&mut self, prompt: Prompt, mut typed: String, key: KeyCode) {
        match key {
            KeyCode::Esc => typed.clear(),
            KeyCode::Backspace => _ = typed.pop(),
            KeyCode::Char(symbol) if typed.len() < MAX_TYPED_BYTES => typed.push(symbol),
            _ => {}
        }
        match (prompt, key) {
            (Prompt::Filter, _) => (self.screen_state_mut().filter, self.screen_state_mut().row) = (typed.clone(), 0),
            (Prompt::GoTo, KeyCode::Enter) => self.go_to(&typed.replace([',', '_', ' '], "")),
            _ => {}
        }
        self.prompt = (!matches!(key, KeyCode::Enter | KeyCode::Esc)).then_some((prompt, typed));
    }

    fn go_to(&mut self, typed: &str) {
        let last_rank = self.run.ranks() - 1;
        match (typed.strip_prefix('r').map(str::parse), typed.parse()) {
            (Some(Ok(rank)), _) if rank <= last_rank => self.rank = rank,
            (Some(_), _) => self.notice = Some(format!("the ranks are r0 to r{last_rank}")),
            (None, Ok(step)) => self.seek_and_pause(step),
            (None, Err(_)) => self.notice = Some("type a step, as 140, or a rank, as r1".to_owned()),
        }
    }
}
