//! Starts the rank processes, gives them tasks, and tracks which of them are alive.

mod allocation;
mod command_queue;
mod hang_detector;
mod inspect_advice;
mod line_merger;
mod open_runs;
mod outcome;
mod parameter_servers;
mod progress;
mod rank;
mod rank_output;
mod recorder;
mod save_state;
mod supervisor;
mod task_output;
mod training;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rankbook_events::RankSet;

use rankbook_wire::{Departure, Status, Task, ToRank};

pub(crate) use allocation::{Allocation, Backend, LaunchConfig};
use command_queue::CommandQueue;
pub(crate) use command_queue::reply_text;
pub(crate) use open_runs::RecordingOptions;
pub(crate) use outcome::{Outcome, ReplayLog};
use parameter_servers::Servers;
use rank::{Handle, Rank};
use recorder::Recorder;
pub(crate) use save_state::RescuedState;
use supervisor::TaskOptions;
pub(crate) use training::{Pause, Training, TrainingState};

use crate::cell_output::Sink;
use crate::compiler::Runtime;
use crate::launch::Launcher;
use crate::rank_process::{OnEvent, Placement, Process, RankEvent};
use crate::signals::Signals;

/// How long a rank that is not in a task has to answer.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

type Start<'a> = Box<dyn FnOnce(OnEvent) -> Result<Handle> + 'a>;

/// The fields drop in order: the ranks and servers, then their launcher, and the recorder once every event is in.
pub(crate) struct Ranks {
    ranks: Vec<Rank>,
    inbox: Receiver<(usize, RankEvent)>,
    pub(crate) servers: Servers,
    launcher: Option<Launcher>,
    recorder: Recorder,
    signals: Arc<Signals>,
    pub(crate) command_queue: CommandQueue,
    pub(crate) config: LaunchConfig,
    pub(crate) backend: Backend,
    pub(crate) has_trainer: bool,
    /// The newest trainer's step count when the last task ended.
    pub(crate) steps: u64,
    /// The training that last took a step, as its task left it.
    pub(crate) last_training: Option<Training>,
    /// Counts the ranks that have taken the state of a recovery.
    restored: usize,
}

impl Ranks {
    pub(crate) fn start(
        allocation: Allocation,
        runtime: &Runtime,
        recording: &RecordingOptions,
        signals: &Arc<Signals>,
        show: Sink<'_>,
    ) -> Result<Self> {
        let shares_gpus = allocation.shares_gpus();
        let Allocation { remotes, launcher, config, backend, gpus, .. } = allocation;
        if backend == Backend::Nccl {
            crate::gpus::weak_imports::make_optional(&runtime.library)
                .context("cannot prepare the runtime for CUDA")?;
        }
        // The channel is bounded, so that a flood of output slows the ranks and does not fill the kernel's memory.
        let (outbox, inbox) = sync_channel(256);
        let size = config.size;
        let (new_requests, requests) = channel();
        let (from_servers, servers_inbox) = sync_channel(256);
        let processes = size + config.servers;
        let recorder = Recorder::start(recording.clone(), size, new_requests);
        let mut ranks = Self {
            ranks: Vec::new(),
            inbox,
            servers: Servers::new(servers_inbox),
            launcher,
            recorder,
            signals: signals.clone(),
            command_queue: CommandQueue::new(requests),
            steps: 0,
            last_training: None,
            config,
            backend,
            has_trainer: false,
            restored: 0,
        };

        let is_launched = ranks.launcher.is_some();
        let mut add = |number: usize, start: Start<'_>| {
            match number.checked_sub(size) {
                None => {
                    ranks.ranks.push(Rank::start(number, outbox.clone(), Some(ranks.recorder.sender.clone()), start)?)
                }
                Some(server) => ranks.servers.all.push(Rank::start(server, from_servers.clone(), None, start)?),
            }
            anyhow::Ok(())
        };
        if is_launched {
            let hosts: Vec<_> = remotes.iter().map(|remote| remote.host().to_owned()).collect();
            for (rank, remote) in remotes.into_iter().enumerate() {
                let neighbours = hosts.iter().filter(|host| *host == remote.host()).count();
                let start = |on_event| {
                    Ok(Handle::Remote(remote.start(runtime, size, neighbours, gpus.get(rank).copied(), on_event)))
                };
                add(rank, Box::new(start))?;
            }
        } else {
            // A memfd has no name, so it is gone when the ranks are, and the size of /dev/shm does not matter.
            let memory = rustix::fs::memfd_create("rankbook", rustix::fs::MemfdFlags::CLOEXEC)
                .context("cannot make shared memory")?;
            let threads = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / size).max(1));
            for rank in 0..processes {
                let (memory, gpu) = (Some(&memory), gpus.get(rank).copied());
                let placement = Placement { rank, size, threads, memory, mpi_library: None, gpu, shares_gpus };
                let start = |on_event| Process::start(runtime, placement, on_event).map(Handle::Local);
                add(rank, Box::new(start))?;
            }
        }
        let options = TaskOptions { is_joining: true, ..TaskOptions::default() };
        let joined = supervisor::supervise(&mut ranks, options, show);
        if let Some((who, exit)) = joined.exits().next() {
            let (said, advice) = (exit.last_output.trim_end(), Launcher::advice(&exit.last_output));
            bail!("{who} {} as it started\n{said}{}{advice}", exit.how, ranks.launcher_output());
        }
        if processes > size {
            ranks.servers.connect(&ranks.ranks)?;
            // An agent answers only once it has reached the servers.
            while ranks.status().iter().any(Result::is_err) {
                if ranks.has_exits() || signals.wants_stop() {
                    bail!("the ranks have not all reached the parameter servers{}", ranks.launcher_output());
                }
            }
        }
        Ok(ranks)
    }

    /// Gives lines to add to an error about a lost rank.
    pub(crate) fn launcher_output(&self) -> String {
        self.launcher.as_ref().map(Launcher::last_output).unwrap_or_default()
    }

    pub(crate) fn size(&self) -> usize {
        self.ranks.len()
    }

    pub(crate) fn lost(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.ranks[rank].has_exited())
    }

    pub(crate) fn has_exits(&self) -> bool {
        self.ranks.iter().chain(&self.servers.all).any(Rank::has_exited)
    }

    /// Whether every rank has taken the state of a recovery.
    pub(crate) fn are_restored(&self) -> bool {
        self.restored >= self.size()
    }

    /// Gives lines that say which run the last `:inspect` acted on.
    pub(crate) fn describe_inspected_run(&self, step: u64) -> String {
        self.recorder.ask(move |open_runs| open_runs.advice.describe_inspected_run(step)).flatten().unwrap_or_default()
    }

    /// Steps from now on are recorded as this cell's.
    pub(crate) fn set_running_cell(&self, number: u64, text: &str) {
        let cell = (number, text.to_owned());
        self.recorder.submit(move |open_runs| open_runs.set_running_cell(cell));
    }

    /// The run that was last active will be sealed as preempted, with this reason.
    pub(crate) fn mark_preempted(&self, reason: String) {
        self.recorder.submit(move |open_runs| open_runs.mark_preempted(reason));
    }

    /// Runs a task on every living rank.
    pub(crate) fn run(&mut self, task: Task, show: Sink<'_>) -> Outcome {
        self.run_each(|_| task.clone(), None, show)
    }

    /// Runs each living rank's own form of a task, and shows the output of `shown_ranks` alone, if they are given.
    pub(crate) fn run_each(
        &mut self,
        task: impl Fn(usize) -> Task,
        shown_ranks: Option<&RankSet>,
        show: Sink<'_>,
    ) -> Outcome {
        let passes_on_orders = matches!(task(0), Task::Cell { .. } | Task::Step { .. });
        self.run_on(TaskOptions { shown_ranks, passes_on_orders, ..TaskOptions::default() }, task, show)
    }

    /// Runs a task during which a dashboard's orders wait in the queue.
    pub(crate) fn run_without_orders(&mut self, task: Task, show: Sink<'_>) -> Outcome {
        self.run_on(TaskOptions::default(), |_| task.clone(), show)
    }

    /// Continues background training. With `is_cell_waiting`, it stops as soon as the ranks are wanted for something else.
    pub(crate) fn train(
        &mut self,
        training: &mut Training,
        is_cell_waiting: Option<&dyn Fn() -> bool>,
        show: Sink<'_>,
    ) -> Outcome {
        let task = Task::Train { from: training.from, until: training.until };
        let passes_on_orders = is_cell_waiting.is_none();
        let options = TaskOptions {
            training: Some(training.clone()),
            is_cell_waiting,
            passes_on_orders,
            ..TaskOptions::default()
        };
        let outcome = self.run_on(options, |_| task.clone(), show);
        self.last_training.take().into_iter().for_each(|left| *training = left);
        outcome
    }

    fn run_on(&mut self, options: TaskOptions<'_>, task: impl Fn(usize) -> Task, show: Sink<'_>) -> Outcome {
        self.ranks.iter().enumerate().for_each(|(number, rank)| rank.send(&ToRank::Do(task(number))));
        let mut outcome = supervisor::supervise(self, options, show);
        if outcome.needs_communicator_reset {
            self.send_to_all(&ToRank::Do(Task::ResetCommunicator));
            let regrouped = supervisor::supervise(self, TaskOptions::default(), show);
            outcome.lost.extend(regrouped.lost);
            outcome.lost_servers.extend(regrouped.lost_servers);
        }
        outcome
    }

    /// Gives each rank's status, or the reason why it has none.
    pub(crate) fn status(&mut self) -> Vec<Result<Status, String>> {
        let (statuses, lost) = rank::statuses(&mut self.ranks, &self.inbox);
        lost.into_iter().for_each(|rank| self.send_to_all(&ToRank::Departed(vec![(rank, Departure::Lost)])));
        statuses
    }

    fn send_to_all(&self, message: &ToRank) {
        self.ranks.iter().for_each(|rank| rank.send(message));
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.recorder.expect_exits();
        self.send_to_all(&ToRank::Do(Task::Exit));
        while self.ranks.iter().any(|rank| rank.exit.is_none()) {
            match self.inbox.recv_timeout(REPLY_TIMEOUT) {
                Ok((rank, RankEvent::Exit(exit))) => self.ranks[rank].exit = Some(exit),
                Ok(_) => {}
                Err(_) => break,
            }
        }
    }
}
