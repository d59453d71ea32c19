//! Compiles cells with evcxr, and keeps its belief about the variables true.
//!
//! Invariant: evcxr is told of a failure on any rank. If it believed in a variable that some rank lacks, a later cell
//! would abort that rank.

mod folder;
mod relay;
mod toolchain;
mod worker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

pub use folder::{BuildFolder, BuildProgress};
pub(crate) use folder::{RUNTIME_FILES, Runtime, cache_dir};
pub use relay::relay;
pub(crate) use relay::{CHANGED_TYPE, Compiled, PANICKED, Ran};
pub(crate) use toolchain::{Toolchain, find_program, output_of, path_with_cargo};

use crate::shown::{CellError, ProgressLine, Shown, Sink, plain};
use crate::signals::Signals;

/// rust-analyzer recurses deeply.
const STACK_BYTES: usize = 64 << 20;

pub(crate) type Evaluated = Result<evcxr::EvalOutputs, evcxr::Error>;

pub(crate) enum Request {
    Evaluate(String),
    /// Compiles without running or remembering anything.
    Check(String),
    /// Forgets all variables, items and dependencies.
    Clear,
}

enum Event {
    Building(BuildProgress),
    Ready { runtime: Runtime, cell_dir: PathBuf },
    Compiled(Compiled),
    Finished { result: Evaluated, variables: BTreeMap<String, String> },
    Stopped(anyhow::Error),
}

/// A compiler that is being built and warmed up in the background.
pub(crate) struct Starting {
    requests: Sender<Request>,
    events: Receiver<Event>,
}

pub(crate) struct Compiler {
    link: Starting,
    pub(crate) runtime: Runtime,
    cell_dir: PathBuf,
    /// Names and types.
    pub(crate) variables: BTreeMap<String, String>,
}

impl Starting {
    pub(crate) fn begin(private_dir: &Path) -> Self {
        let ((requests, inbox), (outbox, events)) = (channel(), channel());
        let ((worker_events, early_events), private_dir) = (channel(), private_dir.to_owned());
        let work = move || {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                worker::work(&private_dir, &worker_events, inbox)
            }));
            if let Err(error) =
                outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("evcxr panicked; the kernel's log has the details")))
            {
                let _ = worker_events.send(Event::Stopped(error));
            }
        };
        std::thread::Builder::new()
            .name("evcxr".to_owned())
            .stack_size(STACK_BYTES)
            .spawn(work)
            .expect("a thread can be started");
        // The warm-up's own cells are answered here, since it must not wait for the user's first.
        std::thread::spawn(move || {
            let mut ready = false;
            early_events.into_iter().try_for_each(|event| {
                ready |= matches!(event, Event::Ready { .. });
                match event {
                    Event::Compiled(cell) if !ready => {
                        cell.answer(Ran::Badly);
                        Ok(())
                    }
                    event => outbox.send(event).map_err(drop),
                }
            })
        });
        Self { requests, events }
    }

    /// Shows progress until the compiler is ready. After an interrupt it goes on starting, and is handed back.
    pub(crate) fn finish(self, signals: &Signals, show: Sink<'_>) -> Result<Compiler, (Option<Self>, CellError)> {
        let mut bar = ProgressLine::default();
        while !signals.wants_stop() {
            match self.events.recv_timeout(Duration::from_millis(50)) {
                Ok(Event::Building(BuildProgress::Activity(activity))) => show(Shown::Display(plain(activity))),
                Ok(Event::Building(progress @ BuildProgress::Crates { done, total })) => {
                    show(bar.update(progress.to_string(), done == total))
                }
                Ok(Event::Ready { runtime, cell_dir }) => {
                    return Ok(Compiler { link: self, runtime, cell_dir, variables: BTreeMap::new() });
                }
                Ok(Event::Stopped(error)) => return Err((None, error.into())),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err((None, CellError::new("KernelError", "the compiler has stopped")));
                }
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Err((Some(self), CellError::interrupted("the cell did not run; the kernel goes on starting")))
    }
}

impl Compiler {
    /// `run` is given each library that evcxr wants run, with the source that it was compiled from.
    pub(crate) fn ask(&mut self, request: Request, mut run: impl FnMut(&Compiled, String) -> Ran) -> Evaluated {
        let stopped =
            |why: String| evcxr::Error::Message(format!("the compiler has stopped{why}\nhelp: restart the kernel"));
        self.link.requests.send(request).map_err(|_| stopped(String::new()))?;
        loop {
            match self.link.events.recv().map_err(|_| stopped(String::new()))? {
                Event::Compiled(cell) => {
                    let ran = run(&cell, std::fs::read_to_string(self.cell_dir.join("src/lib.rs")).unwrap_or_default());
                    // evcxr keeps its old state only if a compilation fails, so the one that it now repeats is made
                    // to. It writes the manifest afresh for the next cell.
                    if matches!(ran, Ran::NotAtAll) {
                        let _ = std::fs::write(self.cell_dir.join("Cargo.toml"), "not a manifest");
                    }
                    cell.answer(ran);
                }
                Event::Finished { result, variables } => {
                    self.variables = variables;
                    return result;
                }
                Event::Stopped(error) => return Err(stopped(format!(": {error:#}"))),
                Event::Building(_) | Event::Ready { .. } => {}
            }
        }
    }

    /// For a request that no rank takes part in. Any variable that it binds is forgotten.
    pub(crate) fn ask_without_ranks(&mut self, request: Request) -> Evaluated {
        self.ask(request, |_, _| Ran::Badly)
    }

    /// For when the ranks that held the variables are gone. evcxr's own `:restart` goes on believing in them.
    pub(crate) fn forget_variables(&mut self) -> Evaluated {
        let shadows = self.variables.keys().map(|name| format!("let {name}: () = ();")).collect();
        self.ask_without_ranks(Request::Evaluate(shadows))
    }
}
