//! Supervises one task on all ranks, until each has finished it or is lost.
//!
//! Invariant: a rank that has left the task is soon named to the others, so none waits for it for ever.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankbook_events::{Action, KernelObservation, Progress, RankSet, Reply, TrainerCommand};
use rankbook_wire::{Departure, FailureKind, FromRank, ToRank};

use super::hang_detector::HangDetector;
use super::progress::ProgressDisplays;
use super::recorder::Recorder;
use super::task_output::TaskOutput;
use super::training::{Pause, Training, TrainingState};
use super::{Outcome, Ranks, reply_text};
use crate::cell_output::{CellOutput, Sink, stderr_text, stdout_text};
use crate::rank_process::RankEvent;
use crate::signals::Signals;

const TICK: Duration = Duration::from_millis(50);
/// A task that has lasted this long is looked at a third as often, which leaves more time to the ranks.
const LONG_TASK: Duration = Duration::from_secs(2);
/// How soon a waiting cell is noticed, while the ranks train in the background.
const BACKGROUND_POLL: Duration = Duration::from_millis(5);
/// This long after an interrupt, the ranks that still run are reported. At a shutdown they are killed.
const INTERRUPT_GRACE: Duration = Duration::from_secs(2);
/// How long the other ranks may go on after a failure before the cell reports it.
const FAILURE_REPORT_DELAY: Duration = Duration::from_millis(500);
/// How many of the last steps of a `:step` are kept.
const STEPS_KEPT: usize = 20;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Working,
    /// The rank has run the cell's last statement, and waits for the verdict.
    Reached,
    Done,
}

struct Supervisor<'a> {
    ranks: &'a mut Ranks,
    show: Sink<'a>,
    stages: Vec<Stage>,
    outcome: Outcome,
    output: TaskOutput,
    unsent_departures: Vec<(usize, Departure)>,
    hang_detector: HangDetector,
    verdict_sent: bool,
    interrupted_at: Option<Instant>,
    has_reported_stuck: bool,
    /// The first failure or exit, which is kept here until it has been reported.
    unreported_failure: Option<(Instant, String)>,
    displays: ProgressDisplays,
    /// Whether the ranks have an order that they have not answered.
    awaits_reply: bool,
    keep_part: Option<&'a mut dyn FnMut(Vec<u8>)>,
}

#[derive(Default)]
pub(super) struct TaskOptions<'a> {
    /// The ranks are still starting. They hold no state and read no messages, so one exit or interrupt kills them all.
    pub(super) is_joining: bool,
    /// A shutdown waits for the task. Only an interrupt stops it.
    pub(super) delays_shutdown: bool,
    /// The only rank that has the task.
    pub(super) only: Option<usize>,
    /// The ranks whose output is shown, if not all.
    pub(super) shown_ranks: Option<&'a RankSet>,
    pub(super) keep_part: Option<&'a mut dyn FnMut(Vec<u8>)>,
    /// The task may take steps, between which a dashboard's orders can be carried out.
    pub(super) passes_on_orders: bool,
    /// The background training that the task continues.
    pub(super) training: Option<Training>,
    /// This is set if no cell waits for the task, which must then give way to the next cell.
    pub(super) is_cell_waiting: Option<&'a dyn Fn() -> bool>,
}

pub(super) fn supervise(ranks: &mut Ranks, options: TaskOptions<'_>, show: Sink<'_>) -> Outcome {
    let signals = ranks.signals.clone();
    let takes_part = |&rank: &usize| ranks.ranks[rank].exit.is_none() && options.only.is_none_or(|only| only == rank);
    let workers: RankSet = (0..ranks.size()).filter(takes_part).collect();
    let shown_ranks =
        workers.iter().filter(|&rank| options.shown_ranks.is_none_or(|shown_ranks| shown_ranks.contains(rank)));
    let stage = |rank| if workers.contains(rank) { Stage::Working } else { Stage::Done };
    let steps = vec![VecDeque::new(); ranks.size()];
    let mut task = Supervisor {
        stages: (0..ranks.size()).map(stage).collect(),
        outcome: Outcome { had_exits: ranks.has_exits(), steps, ..Outcome::default() },
        output: TaskOutput::new(&workers, shown_ranks.collect()),
        unsent_departures: Vec::new(),
        hang_detector: HangDetector::default(),
        verdict_sent: false,
        interrupted_at: None,
        has_reported_stuck: false,
        unreported_failure: None,
        displays: ProgressDisplays::new(options.training, options.is_cell_waiting.is_some()),
        awaits_reply: false,
        keep_part: options.keep_part.map(|keep| keep as _),
        ranks,
        show,
    };
    task.check_servers();
    let began = Instant::now();
    let mut next_tick = began + TICK;
    while task.stages.iter().any(|&stage| stage != Stage::Done) {
        let rest = next_tick.saturating_duration_since(Instant::now());
        let timeout = if options.is_cell_waiting.is_some() { rest.min(BACKGROUND_POLL) } else { rest };
        if let Ok((rank, event)) = task.ranks.inbox.recv_timeout(timeout) {
            task.on_event(rank, event);
            task.send_verdict();
        }
        match (options.is_cell_waiting, task.ranks.command_queue.first()) {
            (Some(is_cell_waiting), request) if request.is_some() || is_cell_waiting() => {
                task.order(TrainerCommand { run: None, action: Action::Yield })
            }
            (None, Some(order)) if options.passes_on_orders => task.order(order),
            _ => {}
        }
        if options.is_joining && (signals.wants_stop() || task.outcome.has_exits()) {
            task.ranks.ranks.iter().for_each(|rank| rank.kill());
        }
        if Instant::now() >= next_tick {
            task.tick();
            if signals.interrupts() > 0 || signals.is_shutting_down() && !options.delays_shutdown {
                task.stop(&signals);
            }
            next_tick = Instant::now() + if began.elapsed() < LONG_TASK { TICK } else { 3 * TICK };
        }
    }
    // A rank may learn that a server is gone before the kernel does.
    if task.outcome.failures.iter().any(|(_, failure)| failure.kind == FailureKind::PeerFailed) {
        task.ranks.servers.status();
        task.check_servers();
    }
    // The order may be what failed, and then it would fail again.
    if options.passes_on_orders && task.awaits_reply && !task.outcome.succeeded() {
        task.ranks.command_queue.answer(Reply::Refused("the running cell has failed or was interrupted".to_owned()));
    }
    task.outcome.failures.sort_by_key(|(rank, _)| *rank);
    task.hang_detector.witnessed_at_the_end(&task.outcome).into_iter().for_each(|it| task.ranks.recorder.witness(it));
    let cause = task.outcome.first_cause();
    task.ranks.recorder.submit(move |open_runs| open_runs.end_task(cause));
    task.ranks.recorder.flush();
    task.ranks.recorder.notices().for_each(&mut *task.show);
    if let Some(training) = task.displays.finish(task.outcome.training_state(), &task.ranks.recorder, task.show) {
        task.ranks.last_training = Some(training);
    }
    task.outcome.changed_types = task.output.finish(&mut recording(&task.ranks.recorder, task.show));
    task.outcome.halted.iter().for_each(|why| (task.show)(stdout_text(format!("{why}\n"))));
    task.outcome
}

/// What the ranks print is also kept with the run.
fn recording<'a>(recorder: &'a Recorder, show: Sink<'a>) -> impl FnMut(CellOutput) + 'a {
    |shown| {
        if let CellOutput::Text(_, text) = &shown {
            recorder.witness(KernelObservation::Output(text.clone()));
        }
        show(shown)
    }
}

impl Supervisor<'_> {
    fn on_event(&mut self, rank: usize, event: RankEvent) {
        match event {
            RankEvent::Message(message) => self.on_message(rank, message),
            RankEvent::Output(stream, bytes) => self.output.push(rank, stream, &bytes),
            RankEvent::Exit(exit) => {
                self.record_failure(exit.describe(&format!("rank {rank}")));
                self.outcome.lost.push((rank, exit.clone()));
                self.ranks.ranks[rank].exit = Some(exit);
                self.ranks.send_to_all(&ToRank::Departed(vec![(rank, Departure::Lost)]));
                self.stages[rank] = Stage::Done;
            }
            RankEvent::Listening(_) => {}
        }
    }

    fn on_message(&mut self, rank: usize, message: FromRank) {
        match message {
            FromRank::CellEnded => self.leave(rank, Stage::Reached, Departure::Finished),
            FromRank::Done(done) => {
                let departure = if done.failure.is_some() { Departure::Failed } else { Departure::Finished };
                self.leave(rank, Stage::Done, departure);
                if let Some(failure) = &done.failure {
                    self.record_failure(format!(
                        "rank {rank}: {}\n",
                        failure.message.lines().next().unwrap_or_default()
                    ));
                }
                self.outcome.failures.extend(done.failure.map(|failure| (rank, failure)));
                self.outcome.needs_communicator_reset |= done.needs_communicator_reset;
                self.ranks.has_trainer |= done.steps.is_some();
                self.ranks.steps = done.steps.unwrap_or(0);
                self.outcome.draws = self.outcome.draws.max(Some(done.draws));
                self.outcome.has_read_weights |= done.has_read_weights;
            }
            FromRank::Value(value) => drop(self.outcome.values.insert(rank, value)),
            FromRank::Notice(text) => {
                self.catch_up();
                (self.show)(if text.starts_with("warning:") {
                    stderr_text(text + "\n")
                } else {
                    stdout_text(text + "\n")
                });
            }
            FromRank::Reply(reply) => self.on_reply(reply),
            FromRank::Halted { why, is_break } => {
                if is_break {
                    self.displays.set_state(TrainingState::Paused(Pause::AtBreak));
                }
                self.outcome.halted = Some(why);
            }
            FromRank::Journal { journal_entries, trainer_change } => {
                let log = self.outcome.replay_logs.entry(rank).or_default();
                log.journal_entries.extend(journal_entries);
                log.trainer_changes.extend(trainer_change);
            }
            FromRank::StatePart(part) => self.keep_part.as_mut().map_or((), |keep| keep(part)),
            FromRank::Unrestored(lines) => {
                self.ranks.restored += 1;
                self.outcome.unrestored.extend(lines);
            }
            FromRank::Stepped(step) => {
                let steps = &mut self.outcome.steps[rank];
                steps.push_back(step);
                steps.drain(..steps.len().saturating_sub(STEPS_KEPT));
            }
            FromRank::Progress(progress) => self.on_progress(progress),
            FromRank::Waiting { round, wait } => self.hang_detector.on_answer(rank, round, wait),
            FromRank::Status(_) | FromRank::Record(_) | FromRank::Exiting(_) => {}
        }
    }

    /// Passes on an order, but only while every rank would take it at the same step.
    fn order(&mut self, order: TrainerCommand) {
        if !self.awaits_reply && self.interrupted_at.is_none() && self.working().count() == self.stages.len() {
            self.awaits_reply = true;
            self.send(Stage::Working, &ToRank::TrainerCommand(order));
        }
    }

    fn on_reply(&mut self, reply: Reply) {
        if !std::mem::take(&mut self.awaits_reply) {
            self.outcome.reply = Some(reply);
            return;
        }
        match (&reply, self.ranks.command_queue.first().map(|order| order.action)) {
            (Reply::Branched { .. }, _) => self.displays.note_rewind(),
            (Reply::Said(_), Some(Action::Pause)) => self.displays.set_state(TrainingState::Paused(Pause::Requested)),
            (Reply::Said(_), Some(Action::Resume)) => self.displays.resume(),
            _ => {}
        }
        self.catch_up();
        if matches!(reply, Reply::Inspected(..) | Reply::Branched { .. }) {
            (self.show)(stdout_text(reply_text(&reply) + "\n"));
        }
        self.ranks.command_queue.answer(reply);
    }

    fn record_failure(&mut self, text: String) {
        if self.outcome.succeeded() {
            self.unreported_failure = Some((Instant::now(), text));
        }
    }

    fn working(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.stages.len()).filter(|&rank| self.stages[rank] == Stage::Working)
    }

    fn leave(&mut self, rank: usize, stage: Stage, why: Departure) {
        if std::mem::replace(&mut self.stages[rank], stage) == Stage::Working {
            self.unsent_departures.push((rank, why));
        }
    }

    fn send_verdict(&mut self) {
        if !self.verdict_sent && !self.stages.contains(&Stage::Working) {
            self.verdict_sent = true;
            self.send(Stage::Reached, &ToRank::Verdict { keep: self.outcome.succeeded() });
        }
    }

    fn tick(&mut self) {
        self.check_servers();
        self.check_for_hangs();
        // Departures go in batches, since most tasks end on all ranks within a tick and then none need be sent.
        if !self.unsent_departures.is_empty() {
            let departures = std::mem::take(&mut self.unsent_departures);
            self.send(Stage::Working, &ToRank::Departed(departures));
        }
        self.ranks.recorder.notices().for_each(&mut *self.show);
        self.displays.show(&self.ranks.recorder, self.show);
        self.output.show_ready(&mut recording(&self.ranks.recorder, self.show));
        let working: RankSet = self.working().collect();
        if let Some((_, failure)) =
            self.unreported_failure.take_if(|(since, _)| since.elapsed() >= FAILURE_REPORT_DELAY)
            && !working.is_empty()
        {
            (self.show)(stderr_text(format!(
                "{failure}The cell has failed, and will end when it does on {working}.\n"
            )));
        }
    }

    fn check_servers(&mut self) {
        for (server, exit) in self.ranks.servers.take_exits() {
            let who = format!("parameter server {server}");
            self.record_failure(exit.describe(&who));
            let reason = format!("{who} {}", exit.how);
            self.ranks.recorder.submit(move |open_runs| open_runs.record_lost_server(&reason));
            self.outcome.lost_servers.push((server, exit));
        }
    }

    fn check_for_hangs(&mut self) {
        let working: Vec<usize> = self.working().collect();
        let Some(round) = self.hang_detector.next_round(working.iter().copied()) else { return };
        self.unsent_departures
            .extend(self.hang_detector.deadlocked().into_iter().map(|rank| (rank, Departure::Deadlocked)));
        self.hang_detector.witnessed().into_iter().for_each(|witnessed| self.ranks.recorder.witness(witnessed));
        if let Some(notice) = self.hang_detector.long_wait() {
            (self.show)(stderr_text(notice));
        }
        for rank in working {
            if self.hang_detector.may_ask(rank) {
                self.ranks.ranks[rank].send(&ToRank::Probe { round });
            }
        }
    }

    fn stop(&mut self, signals: &Signals) {
        if self.interrupted_at.is_none() {
            self.send(Stage::Working, &ToRank::Interrupt);
        }
        let overdue = self.interrupted_at.get_or_insert_with(Instant::now).elapsed() > INTERRUPT_GRACE;
        let working = self.working().collect::<Vec<_>>().into_iter();
        // A rank that only waits for another is released when that one is killed, and keeps its model.
        let stuck = working.clone().filter(|&rank| !self.hang_detector.is_waiting(rank));
        if signals.is_preempted() && signals.interrupts() == 0 {
            // A preemption kills nothing: a step may be long, and the scheduler has its own limit.
        } else if overdue && signals.is_shutting_down() {
            // The ranks that only wait get a moment more, since they may then save the model.
            if std::mem::replace(&mut self.outcome.killed_on_request, true) || stuck.clone().next().is_none() {
                working.for_each(|rank| self.kill(rank));
            } else {
                stuck.for_each(|rank| self.kill(rank));
                self.interrupted_at = Instant::now().checked_sub(INTERRUPT_GRACE / 2);
            }
        } else if self.has_reported_stuck && signals.interrupts() > 1 {
            // This comes only after the warning below, so that a double click cannot cost the model.
            for rank in stuck {
                if self.hang_detector.is_on_device(rank) {
                    self.ranks.ranks[rank].send(&ToRank::Abort)
                } else {
                    self.kill(rank)
                }
            }
            self.outcome.killed_on_request = true;
            self.has_reported_stuck = false;
            self.interrupted_at = Some(Instant::now());
        } else if overdue && !self.has_reported_stuck && stuck.clone().next().is_some() {
            self.has_reported_stuck = true;
            signals.count_as_one_interrupt();
            let effect = match stuck.clone().all(|rank| self.hang_detector.is_on_device(rank)) {
                true => "abort the collective on the GPU; the model is kept",
                false => "kill what is running there; :recover can then start it again",
            };
            let notice = format!("Still running on {}. Interrupt again to {effect}.\n", stuck.collect::<RankSet>());
            (self.show)(stderr_text(notice));
        }
    }

    fn kill(&self, rank: usize) {
        self.ranks.recorder.submit(move |open_runs| _ = open_runs.killed_on_request.insert(rank));
        self.ranks.ranks[rank].kill();
    }

    fn send(&self, stage: Stage, message: &ToRank) {
        let at_stage = self.ranks.ranks.iter().zip(&self.stages).filter(|(_, at)| **at == stage);
        at_stage.for_each(|(rank, _)| rank.send(message));
    }

    fn on_progress(&mut self, progress: Progress) {
        let is_first = !self.displays.knows(progress.run);
        if is_first {
            self.catch_up();
        }
        self.displays.advance(progress);
        if is_first {
            self.displays.show(&self.ranks.recorder, self.show);
        }
    }

    /// Shows the progress, output and notices that are still buffered, so that the next output appears after them.
    fn catch_up(&mut self) {
        self.displays.show(&self.ranks.recorder, self.show);
        self.output.show_ready(&mut recording(&self.ranks.recorder, self.show));
        self.ranks.recorder.flush();
        self.ranks.recorder.notices().for_each(&mut *self.show);
    }
}
