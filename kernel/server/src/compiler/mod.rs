//! Compiles cells with evcxr, and keeps evcxr's list of variables equal to what the ranks have.
//!
//! Invariant: evcxr is told of a failure on any rank. If it believed in a variable that some rank lacks, a later cell
//! would abort that rank.

mod analyzer;
mod analyzer_sources;
mod build_folder;
mod cargo;
mod dependencies;
mod interrupt;
mod precompiled;
mod relay;
mod target;
mod toolchain;
mod worker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

pub(crate) use analyzer::{AnalyzerQuery, AnalyzerReply, Completion};
pub(crate) use analyzer_sources::library_in;
pub use build_folder::BuildFolder;
pub(crate) use build_folder::{RUNTIME_FILES, Runtime, cache_dir, require_locks};
pub use cargo::BuildProgress;
pub(crate) use precompiled::{Precompiled, PrecompiledCell};
pub use relay::relay;
pub(crate) use relay::{CHANGED_TYPE, CompiledCell, PANICKED, RunResult};
pub(crate) use target::Target;
pub(crate) use toolchain::{Toolchain, user_library_sources};
use worker::{Event, Worker};

use crate::cell_output::{CellError, CellOutput, DisplayHandle, ErrorKind, Sink, plain_text};
use crate::signals::Signals;

const TICK: Duration = Duration::from_millis(50);
const OUTDATED: &str = "Rust has been upgraded since the ranks started, so they could not load this cell\n\
                        help: :recover moves them to the new toolchain and keeps the model; :restart drops it";

pub(crate) type EvalResult = Result<evcxr::EvalOutputs, evcxr::Error>;

pub(crate) enum Request {
    Evaluate(String),
    /// Carries out a whole `:dep` line.
    AddDependency(String),
    /// Compiles without running or remembering anything.
    Check(String),
    /// Forgets all variables, items and dependencies.
    Clear,
    /// The answer is `Event::Analyzed`.
    Analyze(AnalyzerQuery),
}

pub(crate) struct Compiler {
    private_dir: PathBuf,
    target: Option<Target>,
    /// This is `None` if the worker failed to start. The next cell then tries again.
    worker: Option<Worker>,
    ready: Option<Arc<BuildFolder>>,
    /// A kernel that has precompiled cells starts no worker.
    precompiled: Option<anyhow::Result<Precompiled>>,
    /// Maps each variable to its type.
    pub(crate) variables: BTreeMap<String, String>,
}

impl Compiler {
    pub(crate) fn new(private_dir: &Path) -> Self {
        Self {
            private_dir: private_dir.to_owned(),
            target: None,
            worker: None,
            ready: None,
            precompiled: std::env::var_os(precompiled::VARIABLE).map(|list| Precompiled::load(list.as_ref())),
            variables: BTreeMap::new(),
        }
    }

    /// Begins to build and warm up for `target` in the background. It says whether that or the toolchain is new, in
    /// which case all items and dependencies are forgotten.
    pub(crate) fn set_target(&mut self, target: &Target) -> bool {
        let is_new = self.target.replace(target.clone()).as_ref() != Some(target) || self.is_outdated();
        if self.precompiled.is_some() {
            return false;
        } else if is_new || self.worker.is_none() {
            (self.ready, self.variables) = (None, BTreeMap::new());
            self.worker = Some(Worker::start(&self.private_dir, target.clone(), self.worker.take()));
        }
        is_new
    }

    /// Shows progress until the compiler is ready. An interrupt ends the wait, but the compiler goes on starting.
    pub(crate) fn wait_until_ready(&mut self, signals: &Signals, show: Sink<'_>) -> Result<Runtime, CellError> {
        if let Some(precompiled) = &self.precompiled {
            let precompiled =
                precompiled.as_ref().map_err(|error| CellError::new(ErrorKind::KernelError, format!("{error:#}")))?;
            return Ok(precompiled.runtime(self.target.as_ref().unwrap_or(&Target::Cpu)));
        } else if self.worker.is_none() {
            self.set_target(&self.target.clone().unwrap_or_else(Target::for_this_host));
        }
        let mut bar = DisplayHandle::default();
        loop {
            if let Some(ready) = &self.ready {
                return Ok(ready.runtime());
            } else if signals.wants_stop() {
                return Err(CellError::interrupted("the cell did not run; the kernel goes on starting"));
            }
            let Some(worker) = &self.worker else {
                return Err(CellError::new(ErrorKind::KernelError, "the compiler has stopped"));
            };
            match worker.events.recv_timeout(TICK) {
                Ok(Event::Building(BuildProgress::Activity(activity))) => {
                    show(CellOutput::Display(plain_text(activity)))
                }
                Ok(Event::Building(progress @ BuildProgress::Crates { done, total, .. })) => {
                    show(bar.progress(progress.to_string(), done == total))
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

    /// Whether rustc has been replaced since the runtime was built. No rank could load what it now compiles.
    pub(crate) fn is_outdated(&self) -> bool {
        self.ready.as_ref().is_some_and(|ready| !ready.toolchain.is_unchanged())
    }

    /// Lists the files that declare the types of candle and of the standard library that cells use most.
    pub(crate) fn library_files(&self) -> Vec<PathBuf> {
        let Some(ready) = &self.ready else { return Vec::new() };
        let core = [
            "tensor",
            "backprop",
            "conv",
            "custom_op",
            "sort",
            "tensor_cat",
            "variable",
            "device",
            "dtype",
            "shape",
            "indexer",
            "safetensors",
            "npy",
            "convert",
            "display",
        ];
        let candle = core
            .map(|name| format!("core/patched/{name}.rs"))
            .into_iter()
            .chain(["nn/patched/var_builder.rs".to_owned()]);
        let standard = [
            "alloc/src/vec/mod.rs",
            "alloc/src/string.rs",
            "alloc/src/collections/btree/map.rs",
            "core/src/slice/mod.rs",
            "std/src/collections/hash/map.rs",
        ];
        let candle = candle.map(|file| ready.path().join("kernel/candle").join(file));
        candle.chain(standard.map(|file| ready.toolchain.library_sources.join(file))).collect()
    }

    pub(crate) fn begin_preparing(&self) {
        self.ready.iter().for_each(|ready| ready.is_preparing.store(true, std::sync::atomic::Ordering::SeqCst));
    }

    pub(crate) fn mark_prepared(&self, lines: &[String]) -> std::io::Result<()> {
        self.ready.iter().try_for_each(|ready| ready.mark_prepared(lines))
    }

    /// Whether the `:dep` lines `after` would build a different runtime than the lines `before`.
    pub(crate) fn changes_the_runtime(&self, before: &[String], after: &[String]) -> anyhow::Result<bool> {
        self.ready.as_ref().map_or(Ok(true), |ready| ready.runtime_differs(before, after))
    }

    /// `None` if rust-analyzer is not ready, or has nothing to say.
    pub(crate) fn analyze(&mut self, query: AnalyzerQuery) -> Option<AnalyzerReply> {
        let worker = self.worker.as_ref()?;
        while self.ready.is_none() {
            match worker.events.try_recv().ok()? {
                Event::Ready(ready) => self.ready = Some(ready),
                // The next cell tries again, and gives the error.
                Event::Stopped(_) => return self.worker.take().and(None),
                _ => {}
            }
        }
        worker.requests.send(Request::Analyze(query)).ok()?;
        worker.events.iter().find_map(|event| if let Event::Analyzed(answer) = event { Some(answer) } else { None })?
    }

    /// `run` is given each library that evcxr wants run, with the source that it was compiled from. With `signals`, an
    /// interrupt makes the compilation fail.
    pub(crate) fn request(
        &mut self,
        request: Request,
        signals: Option<&Signals>,
        mut run: impl FnMut(&CompiledCell, String) -> RunResult,
    ) -> EvalResult {
        if let (Some(Ok(precompiled)), Request::Evaluate(code) | Request::AddDependency(code)) =
            (&mut self.precompiled, &request)
        {
            let unknown = || evcxr::Error::Message("this kernel runs only its precompiled cells, in order".to_owned());
            let PrecompiledCell { library, function, generated, variables, .. } =
                precompiled.take(code).ok_or_else(unknown)?;
            if matches!(run(&CompiledCell { library, function, relay: None }, generated), RunResult::Succeeded) {
                self.variables = variables;
            }
            return Ok(Default::default());
        } else if self.is_outdated() {
            return Err(evcxr::Error::Message(OUTDATED.to_owned()));
        }
        let stopped =
            |why: String| evcxr::Error::Message(format!("the compiler has stopped{why}\nhelp: restart the kernel"));
        let (worker, ready) = self.worker.as_ref().zip(self.ready.as_ref()).ok_or_else(|| stopped(String::new()))?;
        worker.requests.send(request).map_err(|_| stopped(String::new()))?;
        loop {
            let event = match worker.events.recv_timeout(TICK) {
                Ok(event) => event,
                Err(RecvTimeoutError::Disconnected) => return Err(stopped(String::new())),
                Err(RecvTimeoutError::Timeout) => {
                    signals.filter(|signals| signals.wants_stop()).inspect(|_| interrupt::kill_cargo());
                    continue;
                }
            };
            match event {
                Event::CompiledCell(cell) => {
                    let result =
                        run(&cell, std::fs::read_to_string(ready.cell_dir().join("src/lib.rs")).unwrap_or_default());
                    // evcxr keeps its old state only if a compilation fails. It now compiles the cell again, so a
                    // broken manifest makes that fail. evcxr writes the manifest afresh for the next cell.
                    if matches!(result, RunResult::NotRun) {
                        let _ = std::fs::write(ready.cell_dir().join("Cargo.toml"), "not a manifest");
                    }
                    cell.answer(result);
                }
                Event::Finished { result, variables } => {
                    self.variables = variables;
                    return result;
                }
                Event::Stopped(error) => return Err(stopped(format!(": {error:#}"))),
                Event::Building(_) | Event::Ready(_) | Event::Analyzed(_) => {}
            }
        }
    }

    /// Runs a request that no rank takes part in, and gives its text. Any variable that it binds is forgotten.
    pub(crate) fn run_without_ranks(&mut self, request: Request) -> Result<String, CellError> {
        let outputs = self
            .request(request, None, |_, _| RunResult::Failed)
            .map_err(|error| CellError::command(error.to_string()))?;
        Ok(outputs.get("text/plain").unwrap_or_default().trim_end().lines().map(|line| format!("{line}\n")).collect())
    }

    /// Makes evcxr forget the variables once the ranks that held them are gone. evcxr's own `:restart` does not.
    pub(crate) fn forget_variables(&mut self) -> Result<String, CellError> {
        if self.variables.is_empty() || self.is_outdated() {
            return Ok(Default::default());
        }
        let shadows = self.variables.keys().map(|name| format!("let {name}: () = ();")).collect();
        self.run_without_ranks(Request::Evaluate(shadows))
    }
}
