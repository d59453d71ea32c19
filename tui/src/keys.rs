//! The one table of keys. It drives the dashboard and its help, and a test holds the manual to it.

use crossterm::event::KeyCode::{self, Char, Down, End, Home, Left, Right, Up};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Columns(i64),
    Pages(i64),
    Steps(i64),
    Rank(isize),
    First,
    Last,
    NextEvent,
    PreviousEvent,
    ZoomIn,
    ZoomOut,
    WholeRun,
    GoTo,
    PlayOrPause,
    Speed(i32),
    LogAxis,
    Finding,
    Help,
    Quit,
}

pub struct Binding {
    pub keys: &'static str,
    pub help: &'static str,
    actions: &'static [(KeyCode, Action)],
}

const fn bind(keys: &'static str, help: &'static str, actions: &'static [(KeyCode, Action)]) -> Binding {
    Binding { keys, help, actions }
}

#[rustfmt::skip]
pub const KEYS: [Binding; 15] = {
    use Action::*;
    [
        bind("h l ← →", "move by a column",
            &[(Char('h'), Columns(-1)), (Char('l'), Columns(1)), (Left, Columns(-1)), (Right, Columns(1))]),
        bind("H L", "move by a page", &[(Char('H'), Pages(-1)), (Char('L'), Pages(1))]),
        bind(", .", "one step back, forward", &[(Char(','), Steps(-1)), (Char('.'), Steps(1))]),
        bind("g G Home End", "first step; last step, and follow",
            &[(Char('g'), First), (Char('G'), Last), (Home, First), (End, Last)]),
        bind("n N", "next, previous overflow or scale change", &[(Char('n'), NextEvent), (Char('N'), PreviousEvent)]),
        bind(":", "go to a step, as 140, or a rank, as r3", &[(Char(':'), GoTo)]),
        bind("j k ↓ ↑", "select a rank",
            &[(Char('j'), Rank(1)), (Char('k'), Rank(-1)), (Down, Rank(1)), (Up, Rank(-1))]),
        bind("+ -", "zoom in, out about the cursor", &[(Char('+'), ZoomIn), (Char('='), ZoomIn), (Char('-'), ZoomOut)]),
        bind("0", "show the whole run", &[(Char('0'), WholeRun)]),
        bind("Space", "play or pause; live, freeze the view", &[(Char(' '), PlayOrPause)]),
        bind("< >", "replay slower, faster", &[(Char('<'), Speed(-1)), (Char('>'), Speed(1))]),
        bind("y", "log or linear loss axis", &[(Char('y'), LogAxis)]),
        bind("f", "next finding", &[(Char('f'), Finding)]),
        bind("?", "help", &[(Char('?'), Help)]),
        bind("q Ctrl-C", "quit; training goes on", &[(Char('q'), Quit)]),
    ]
};

pub(crate) fn action_of(key: KeyCode) -> Option<Action> {
    KEYS.iter().flat_map(|binding| binding.actions).find(|(code, _)| *code == key).map(|(_, action)| *action)
}
