//! The one table of keys. It drives the dashboard and its help, and a test holds the manual to it.

use crossterm::event::KeyCode::{self, BackTab, Char, Down, End, Esc, Home, Left, PageDown, PageUp, Right, Tab, Up};

use crate::dashboard::Overlay;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Screen(usize),
    NextScreen(isize),
    Columns(i64),
    Pages(i64),
    Steps(i64),
    Rows(isize),
    RowPages(isize),
    First,
    Last,
    Event { is_later: bool },
    ZoomIn,
    ZoomOut,
    WholeRun,
    GoTo,
    Filter,
    PlayOrPause,
    Speed(i32),
    LogAxis,
    Smoothing,
    Series(isize),
    Sort,
    Enlarge,
    Open(Overlay),
    Enter,
    Compare,
    Pause,
    Resume,
    Step,
    Inspect,
    Rewind,
    Back,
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
pub const KEYS: [Binding; 32] = {
    use Action::*;
    [
        bind("1-6", "go to a screen", &[(Char('1'), Screen(0)), (Char('2'), Screen(1)), (Char('3'), Screen(2)),
            (Char('4'), Screen(3)), (Char('5'), Screen(4)), (Char('6'), Screen(5))]),
        bind("Tab S-Tab", "next, previous screen", &[(Tab, NextScreen(1)), (BackTab, NextScreen(-1))]),
        bind("h l ← →", "move by a column",
            &[(Char('h'), Columns(-1)), (Char('l'), Columns(1)), (Left, Columns(-1)), (Right, Columns(1))]),
        bind("H L", "move by a page", &[(Char('H'), Pages(-1)), (Char('L'), Pages(1))]),
        bind(", .", "one step back, forward", &[(Char(','), Steps(-1)), (Char('.'), Steps(1))]),
        bind("g G Home End", "first step; last, follow",
            &[(Char('g'), First), (Char('G'), Last), (Home, First), (End, Last)]),
        bind("n N", "next, previous event",
            &[(Char('n'), Event { is_later: true }), (Char('N'), Event { is_later: false })]),
        bind(":", "go to step 140, rank r3", &[(Char(':'), GoTo)]),
        bind("j k ↓ ↑", "select a rank or row",
            &[(Char('j'), Rows(1)), (Char('k'), Rows(-1)), (Down, Rows(1)), (Up, Rows(-1))]),
        bind("PgDn PgUp", "the same, by a page", &[(PageDown, RowPages(1)), (PageUp, RowPages(-1))]),
        bind("Enter", "go to the row", &[(KeyCode::Enter, Enter)]),
        bind("+ -", "zoom in, out", &[(Char('+'), ZoomIn), (Char('='), ZoomIn), (Char('-'), ZoomOut)]),
        bind("0", "show the whole run", &[(Char('0'), WholeRun)]),
        bind("Space", "play, pause; freeze", &[(Char(' '), PlayOrPause)]),
        bind("< >", "replay slower, faster", &[(Char('<'), Speed(-1)), (Char('>'), Speed(1))]),
        bind("y", "log or linear axis", &[(Char('y'), LogAxis)]),
        bind("s", "more smoothing", &[(Char('s'), Smoothing)]),
        bind("m M", "next, previous series", &[(Char('m'), Series(1)), (Char('M'), Series(-1))]),
        bind("S", "sort by another column", &[(Char('S'), Sort)]),
        bind("/", "filter the rows", &[(Char('/'), Filter)]),
        bind("c", "mark a run to compare", &[(Char('c'), Compare)]),
        bind("e", "enlarge the next pane", &[(Char('e'), Enlarge)]),
        bind("f", "findings, inspections", &[(Char('f'), Open(Overlay::Findings))]),
        bind("o", "the ranks' output", &[(Char('o'), Open(Overlay::Output))]),
        bind("i", "settings and cell", &[(Char('i'), Open(Overlay::Settings))]),
        bind("p r", "pause, resume training", &[(Char('p'), Pause), (Char('r'), Resume)]),
        bind("t", "train one step", &[(Char('t'), Step)]),
        bind("I", "inspect the cursor's step", &[(Char('I'), Inspect)]),
        bind("R", "rewind to the cursor", &[(Char('R'), Rewind)]),
        bind("Esc", "back", &[(Esc, Back)]),
        bind("?", "help", &[(Char('?'), Open(Overlay::Help))]),
        bind("q Ctrl-C", "quit; training goes on", &[(Char('q'), Quit)]),
    ]
};

pub(crate) fn action_of(key: KeyCode) -> Option<Action> {
    KEYS.iter().flat_map(|binding| binding.actions).find(|(code, _)| *code == key).map(|(_, action)| *action)
}
