//! Compiles cells with evcxr, and keeps its belief about the variables true.
//!
//! Invariant: evcxr is told of a failure on any rank. If it believed in a variable that some rank lacks, a later cell
//! would abort that rank.

mod cargo;
mod folder;
mod relay;
mod target;
mod toolchain;
mod worker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

pub use cargo::BuildProgress;
pub use folder::BuildFolder;
pub(crate) use folder::{RUNTIME_FILES, Runtime, cache_dir};
pub use relay::relay;
pub(crate) use relay::{CHANGED_TYPE, Compiled, PANICKED, Ran};
pub(crate) use target::Target;
pub(crate) use toolchain::{Toolchain, find_program, output_of, path_with_cargo};
use worker::{Event, Ready, Worker};

use crate::shown::{CellError, ProgressLine, Shown, Sink, plain};
use crate::signals::Signals;

pub(crate) type Evaluated = Result<evcxr::EvalOutputs, evcxr::Error>;

pub(crate) enum Request {
    Evaluate(String),
    /// Compiles without running or remembering anything.
    Check(String),
    /// Forgets all variables, items and dependencies.
    Clear,
}

pub(crate) struct Compiler {
    private_dir: PathBuf,
    target: Option<Target>,
    /// `None` if it failed to start. The next cell then tries again.
    worker: Option<Worker>,
    ready: Option<Ready>,
    /// Names and types.
    pub(crate) variables: BTreeMap<String, String>,
}

impl Compiler {
    pub(crate) fn new(private_dir: &Path) -> Self {
        Self {
            private_dir: private_dir.to_owned(),
            target: None,
            worker: None,
            ready: None,
            variables: BTreeMap::new(),
        }
    }

    /// Begins to build and warm up for `target` in the background. It says whether that is another one than before, in
    /// which case all items and dependencies are forgotten.
    pub(crate) fn aim_at(&mut self, target: &Target) -> bool {
        let is_new = self.target.replace(target.clone()).as_ref() != Some(target);
        if is_new || self.worker.is_none() {
            (self.ready, self.variables) = (None, BTreeMap::new());
            self.worker = Some(Worker::start(&self.private_dir, target.clone(), self.worker.take()));
        }
        is_new
    }

    /// Shows progress until the compiler is ready. After an interrupt it goes on starting.
    pub(crate) fn wait_until_ready(&mut self, signals: &Signals, show: Sink<'_>) -> Result<Runtime, CellError> {
        self.aim_at(&self.target.clone().unwrap_or_else(Target::of_this_host));
        let mut bar = ProgressLine::default();
        loop {
            if let Some(ready) = &self.ready {
                return Ok(ready.runtime.clone());
            } else if signals.wants_stop() {
                return Err(CellError::interrupted("the cell did not run; the kernel goes on starting"));
            }
            let Some(worker) = &self.worker else {
                return Err(CellError::new("KernelError", "the compiler has stopped"));
            };
            match worker.events.recv_timeout(Duration::from_millis(50)) {
                Ok(Event::Building(BuildProgress::Activity(activity))) => show(Shown::Display(plain(activity))),
                Ok(Event::Building(progress @ BuildProgress::Crates { done, total })) => {
                    show(bar.update(progress.to_string(), done == total))
                }
                Ok(Event::Ready(ready)) => self.ready = Some(ready),
                Ok(Event::Stopped(error)) => {
                    self.worker = None;
                    return Err(error.into());
                }
                Err(RecvTimeoutError::Disconnected) => self.worker = None,
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    /// `run` is given each library that evcxr wants run, with the source that it was compiled from.
    pub(crate) fn ask(&mut self, request: Request, mut run: impl FnMut(&Compiled, String) -> Ran) -> Evaluated {
        let stopped =
            |why: String| evcxr::Error::Message(format!("the compiler has stopped{why}\nhelp: restart the kernel"));
        let (worker, ready) = self.worker.as_ref().zip(self.ready.as_ref()).ok_or_else(|| stopped(String::new()))?;
        worker.requests.send(request).map_err(|_| stopped(String::new()))?;
        loop {
            match worker.events.recv().map_err(|_| stopped(String::new()))? {
                Event::Compiled(cell) => {
                    let ran =
                        run(&cell, std::fs::read_to_string(ready.cell_dir.join("src/lib.rs")).unwrap_or_default());
                    // evcxr keeps its old state only if a compilation fails, so the one that it now repeats is made
                    // to. It writes the manifest afresh for the next cell.
                    if matches!(ran, Ran::NotAtAll) {
                        let _ = std::fs::write(ready.cell_dir.join("Cargo.toml"), "not a manifest");
                    }
                    cell.answer(ran);
                }
                Event::Finished { result, variables } => {
                    self.variables = variables;
                    return result;
                }
                Event::Stopped(error) => return Err(stopped(format!(": {error:#}"))),
                Event::Building(_) | Event::Ready(_) => {}
            }
        }
    }

    /// For a request that no rank takes part in. Any variable that it binds is forgotten.
    pub(crate) fn ask_without_ranks(&mut self, request: Request) -> Evaluated {
        self.ask(request, |_, _| Ran::Badly)
    }

    /// For when the ranks that held the variables are gone. evcxr's own `:restart` goes on believing in them.
    pub(crate) fn forget_variables(&mut self) -> Evaluated {
        if self.variables.is_empty() {
            return Ok(Default::default());
        }
        let shadows = self.variables.keys().map(|name| format!("let {name}: () = ();")).collect();
        self.ask_without_ranks(Request::Evaluate(shadows))
    }
}
