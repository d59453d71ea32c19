//! Takes over the terminal, and gives it back however the dashboard ends.

use std::fs::File;
use std::io::{self, IsTerminal, Stdout, stdin, stdout};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::Duration;

use crossterm::event::{self, Event};
use crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode};
use crossterm::{cursor, execute};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::buffer::Buffer;
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGTSTP};

static TAKEN: AtomicBool = AtomicBool::new(false);

pub(crate) struct Screen {
    /// Its own drop would panic once the terminal is gone. `give_back` does that work.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
    told_to_end: Arc<AtomicBool>,
    keyboard: File,
}

impl Screen {
    pub(crate) fn take() -> io::Result<Self> {
        static HOOK: Once = Once::new();
        // Before the message is printed, or it would vanish with the alternate screen.
        HOOK.call_once(|| {
            let print = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                give_back();
                print(panic);
            }));
        });
        // The one that crossterm reads.
        let keyboard =
            if stdin().is_terminal() { stdin().as_fd().try_clone_to_owned()?.into() } else { File::open("/dev/tty")? };
        let terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(stdout()))?);
        let screen = Self { keyboard, terminal, told_to_end: Arc::default() };
        for signal in [SIGTERM, SIGINT, SIGHUP] {
            signal_hook::flag::register(signal, screen.told_to_end.clone())?;
        }
        enter()?;
        Ok(screen)
    }

    pub(crate) fn is_told_to_end(&self) -> bool {
        self.told_to_end.load(SeqCst)
    }

    /// The waiting is done here, because crossterm cannot tell a closed terminal from a quiet one.
    pub(crate) fn next_event(&self, patience: Duration) -> io::Result<Option<Event>> {
        for wait in [Duration::ZERO, patience] {
            let mut keyboard = [PollFd::new(&self.keyboard, PollFlags::IN)];
            // A signal cuts it short, which is wanted: it may be a resize.
            let _ = poll(&mut keyboard, wait.try_into().ok().as_ref());
            if keyboard[0].revents().intersects(PollFlags::HUP | PollFlags::ERR) {
                self.told_to_end.store(true, SeqCst);
                break;
            }
            // It spins for this long, and given no time it reads nothing.
            if event::poll(Duration::from_micros(100))? {
                return event::read().map(Some);
            }
        }
        Ok(None)
    }

    pub(crate) fn area(&self) -> ratatui::layout::Rect {
        self.terminal.size().unwrap_or_default().into()
    }

    pub(crate) fn draw(&mut self, view: impl FnOnce(&mut Buffer)) -> io::Result<()> {
        self.terminal.draw(|frame| view(frame.buffer_mut())).map(drop)
    }

    /// Ctrl-Z, which raw mode delivers as a key. Returns when the shell continues the process.
    pub(crate) fn suspend(&mut self) -> io::Result<()> {
        give_back();
        signal_hook::low_level::raise(SIGTSTP)?;
        enter()?;
        // The new screen is blank, so the last frame must be forgotten.
        self.terminal.swap_buffers();
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

fn enter() -> io::Result<()> {
    TAKEN.store(true, SeqCst);
    enable_raw_mode()?;
    execute!(
        stdout(),
        EnterAlternateScreen,
        event::EnableMouseCapture,
        crossterm::terminal::Clear(crossterm::terminal::ClearType::All),
        cursor::Hide
    )
}

fn give_back() {
    if TAKEN.swap(false, SeqCst) {
        let _ = execute!(stdout(), event::DisableMouseCapture, LeaveAlternateScreen, cursor::Show);
        let _ = disable_raw_mode();
    }
}
