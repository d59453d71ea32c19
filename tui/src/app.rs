//! The dashboard's loop. It draws only after a key or new data, so an idle one writes nothing.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use crossterm::event::{Event, KeyCode, KeyEventKind, KeyModifiers};
use rankbook_runs::{Entry, Store};

use crate::feed::{self, News};
use crate::terminal::Screen;
use crate::{Dashboard, Mode, Theme, view};

const FRAME: Duration = Duration::from_millis(34);
const IDLE_POLL: Duration = Duration::from_millis(100);
const STORE_POLL: Duration = Duration::from_millis(200);
const CLOSING_TIME: Duration = Duration::from_secs(5);

/// What the program around the dashboard tells it.
pub enum Direction {
    Show(Box<Entry>),
    /// Closes after a few seconds, unless a key is pressed or has been.
    CloseSoon,
    Close,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] rankbook_runs::Error),
    #[error("cannot use the terminal: {0}")]
    Terminal(#[from] std::io::Error),
}

/// Directs the dashboard to the newest run, and from then on to each new one.
pub fn follow_newest(store: Store, directions: Sender<Direction>) -> rankbook_runs::Result<()> {
    let mut known = store.ids().map(|_| BTreeSet::new())?;
    let mut shown: Option<Entry> = None;
    std::thread::spawn(move || {
        loop {
            let ids = store.ids().unwrap_or_default();
            // One that cannot be read is tried again, since it may be in the middle of being copied.
            let new: Vec<_> =
                ids.difference(&known).filter_map(|id| Some((id.clone(), store.entry(id).ok()?))).collect();
            known.extend(new.iter().map(|(id, _)| id.clone()));
            let newest = new.into_iter().map(|(_, entry)| entry).max_by_key(|entry| entry.header.started);
            if let Some(entry) =
                newest.filter(|entry| shown.as_ref().is_none_or(|shown| shown.header.started < entry.header.started))
                && directions.send(Direction::Show(Box::new(shown.insert(entry).clone()))).is_err()
            {
                return;
            }

            std::thread::sleep(STORE_POLL);
        }
    });
    Ok(())
}

/// Runs the dashboard until the user quits. The terminal is restored before this returns or a panic is printed.
pub fn show(store: &Store, mode: Mode, theme: Theme, directions: &Receiver<Direction>) -> Result<(), Error> {
    let mut app =
        App { screen: Screen::take()?, dashboard: None, news: None, touched: false, closes_at: None, stale: true };
    let (mut drawn_at, mut advanced_at) = (None::<Instant>, Instant::now());
    while !app.screen.is_told_to_end() && app.closes_at.is_none_or(|at| Instant::now() < at) {
        for direction in directions.try_iter() {
            match direction {
                Direction::Show(entry) => app.news = Some(feed::open(store.clone(), *entry)),
                Direction::CloseSoon => app.closes_at = (!app.touched).then(|| Instant::now() + CLOSING_TIME),
                Direction::Close => return Ok(()),
            }
            app.stale = true;
        }
        let elapsed = std::mem::replace(&mut advanced_at, Instant::now()).elapsed();
        app.stale |= app.dashboard.as_mut().is_some_and(|dashboard| dashboard.advance(elapsed));
        app.take_news(mode)?;

        let until_next_frame = drawn_at.map_or(Duration::ZERO, |at| FRAME.saturating_sub(at.elapsed()));
        if app.stale && until_next_frame.is_zero() {
            app.draw(store, theme)?;
            drawn_at = Some(Instant::now());
        }
        let was_playing = app.dashboard.as_ref().is_some_and(Dashboard::is_playing);
        let is_loading = app.dashboard.is_none() && app.news.is_some();
        let rest = if was_playing || is_loading { FRAME } else { IDLE_POLL };
        if let Some(event) = app.screen.next_event(if app.stale { until_next_frame } else { rest })?
            && !app.handle(event)?
        {
            break;
        }
        if !was_playing {
            advanced_at = Instant::now();
        }
    }
    Ok(())
}

struct App {
    screen: Screen,
    dashboard: Option<Dashboard>,
    news: Option<Receiver<News>>,
    touched: bool,
    closes_at: Option<Instant>,
    stale: bool,
}

impl App {
    fn take_news(&mut self, mode: Mode) -> Result<(), Error> {
        for news in self.news.iter().flat_map(|news| news.try_iter().take(4096)) {
            self.stale = true;
            match (news, &mut self.dashboard) {
                (News::Loaded(run), _) => self.dashboard = Some(Dashboard::new(*run, mode)),
                (News::Update(update), Some(dashboard)) => dashboard.apply(update),
                (News::Update(_), None) => {}
                // The picture is worth keeping.
                (News::Failed(error), Some(dashboard)) => {
                    dashboard.notice = error.to_string().lines().next().map(String::from)
                }
                (News::Failed(error), None) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn draw(&mut self, store: &Store, theme: Theme) -> std::io::Result<()> {
        self.stale = false;
        let Some(dashboard) = &mut self.dashboard else {
            let waiting = [
                "Waiting for a run in".to_owned(),
                store.path().display().to_string(),
                String::new(),
                "q quits".to_owned(),
            ];
            let lines = if self.news.is_some() { &["Loading the run".to_owned()][..] } else { &waiting };
            return self.screen.draw(|buffer| view::draw_message(lines, theme, buffer));
        };
        if self.closes_at.is_some() {
            dashboard.notice =
                Some("The notebook has ended. This closes in a moment, unless you press a key.".to_owned());
        }
        self.screen.draw(|buffer| view::draw(dashboard, theme, buffer))
    }

    /// Returns false to quit.
    fn handle(&mut self, event: Event) -> std::io::Result<bool> {
        self.stale = true;
        let Some(key) = event.as_key_event().filter(|key| key.kind != KeyEventKind::Release) else { return Ok(true) };
        (self.touched, self.closes_at) = (true, None);
        match (key.code, key.modifiers.contains(KeyModifiers::CONTROL), &mut self.dashboard) {
            (KeyCode::Char('c'), true, _) => Ok(false),
            (KeyCode::Char('z'), true, _) => self.screen.suspend().map(|()| true),
            (_, true, _) => Ok(true),
            (code, false, Some(dashboard)) => Ok(dashboard.press(code, view::chart_columns(self.screen.width()))),
            (code, false, None) => Ok(code != KeyCode::Char('q')),
        }
    }
}
