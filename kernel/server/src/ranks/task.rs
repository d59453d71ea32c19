//! Sees one task through on all ranks.
//!
//! Invariant: a rank that has left the task is soon named to the others, so none waits for it for ever.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankbook_events::Progress;
use rankbook_runs::text;
use rankbook_wire::{Departure, Failure, FromRank, Stepped, ToRank};

use super::Ranks;
use super::output::Output;
use super::process::{Heard, Loss};
use super::waits::Waits;
use crate::shown::{ProgressLine, Shown, Sink, Stream, bar};
use crate::signals::Signals;

const TICK: Duration = Duration::from_millis(50);
/// How long after an interrupt the ranks that go on are named, or at shutdown killed.
const GRACE: Duration = Duration::from_secs(2);
/// How many of the last steps of a `:step` are kept.
const STEPS_KEPT: usize = 20;

#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) failures: Vec<(usize, Failure)>,
    /// The ranks that were lost during the task, or since the last one.
    pub(crate) lost: Vec<(usize, Loss)>,
    pub(crate) values: Vec<(usize, String)>,
    /// By rank.
    pub(crate) steps: Vec<VecDeque<Stepped>>,
    /// The variables that evcxr's own check found to have another type.
    pub(crate) changed_types: Vec<String>,
    pub(crate) killed_on_request: bool,
    pub(super) needs_regroup: bool,
}

impl Outcome {
    pub(crate) fn succeeded(&self) -> bool {
        self.failures.is_empty() && self.lost.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Working,
    /// Past the cell's last statement, and waiting for the verdict.
    Reached,
    Done,
}

struct Supervision<'a> {
    ranks: &'a mut Ranks,
    show: Sink<'a>,
    stages: Vec<Stage>,
    outcome: Outcome,
    output: Output,
    untold_departures: Vec<(usize, Departure)>,
    waits: Waits,
    verdict_sent: bool,
    interrupted_at: Option<Instant>,
    stuck_named: bool,
    /// The step from which a call of `run` began, and its bar.
    bar: Option<(u64, ProgressLine)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The ranks hold nothing yet and hear nothing, so one loss or one interrupt ends them all.
    Joining,
    Working,
}

pub(super) fn supervise(ranks: &mut Ranks, phase: Phase, signals: &Signals, show: Sink<'_>) -> Outcome {
    let alive: Vec<usize> = (0..ranks.size()).filter(|&rank| ranks.ranks[rank].loss.is_none()).collect();
    let mut task = Supervision {
        stages: (0..ranks.size())
            .map(|rank| if alive.contains(&rank) { Stage::Working } else { Stage::Done })
            .collect(),
        outcome: Outcome { steps: vec![VecDeque::new(); ranks.size()], ..Outcome::default() },
        output: Output::new(&alive),
        untold_departures: Vec::new(),
        waits: Waits::default(),
        verdict_sent: false,
        interrupted_at: None,
        stuck_named: false,
        bar: None,
        ranks,
        show,
    };
    let mut next_tick = Instant::now() + TICK;
    while task.stages.iter().any(|&stage| stage != Stage::Done) {
        if let Ok((rank, heard)) = task.ranks.inbox.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
            task.hear(rank, heard);
            task.send_verdict();
        }
        if phase == Phase::Joining && (signals.wants_stop() || !task.outcome.lost.is_empty()) {
            task.ranks.ranks.iter().for_each(|rank| rank.kill());
        }
        if Instant::now() >= next_tick {
            task.tick(signals);
            next_tick = Instant::now() + TICK;
        }
    }
    task.ranks.recorder.settle();
    task.ranks.recorder.notices().for_each(&mut *task.show);
    task.outcome.changed_types = task.output.finish(task.show);
    task.outcome.failures.sort_by_key(|(rank, _)| *rank);
    task.outcome.values.sort();
    task.outcome
}

impl Supervision<'_> {
    fn hear(&mut self, rank: usize, heard: Heard) {
        match heard {
            Heard::Output(stream, bytes) => self.output.push(rank, stream, &bytes),
            Heard::Exit(loss) => {
                self.outcome.lost.push((rank, loss.clone()));
                self.ranks.note_loss(rank, loss);
                self.stages[rank] = Stage::Done;
            }
            Heard::Message(FromRank::Reached) => self.leave(rank, Stage::Reached, Departure::Finished),
            Heard::Message(FromRank::Done(done)) => {
                self.leave(
                    rank,
                    Stage::Done,
                    if done.failure.is_some() { Departure::Failed } else { Departure::Finished },
                );
                self.outcome.failures.extend(done.failure.map(|failure| (rank, failure)));
                self.outcome.needs_regroup |= done.needs_regroup;
                self.ranks.has_trainer |= done.has_trainer;
            }
            Heard::Message(FromRank::Value(value)) => self.outcome.values.push((rank, value)),
            Heard::Message(FromRank::Stepped(step)) => {
                let steps = &mut self.outcome.steps[rank];
                steps.push_back(step);
                steps.drain(..steps.len().saturating_sub(STEPS_KEPT));
            }
            Heard::Message(FromRank::Progress(progress)) => self.show_progress(&progress),
            Heard::Message(FromRank::Waiting { round, wait }) => self.waits.hear(rank, round, wait),
            Heard::Message(FromRank::Status(_) | FromRank::Record(_)) => {}
        }
    }

    fn leave(&mut self, rank: usize, stage: Stage, why: Departure) {
        if std::mem::replace(&mut self.stages[rank], stage) == Stage::Working {
            self.untold_departures.push((rank, why));
        }
    }

    fn send_verdict(&mut self) {
        if !self.verdict_sent && !self.stages.contains(&Stage::Working) {
            self.verdict_sent = true;
            self.tell(Stage::Reached, &ToRank::Verdict { keep: self.outcome.succeeded() });
        }
    }

    fn tick(&mut self, signals: &Signals) {
        self.look_for_hangs();
        // Told in batches, since most tasks end on all ranks within a tick and then nobody needs telling.
        if !self.untold_departures.is_empty() {
            let departures = std::mem::take(&mut self.untold_departures);
            self.tell(Stage::Working, &ToRank::Departed(departures));
        }
        self.ranks.recorder.notices().for_each(&mut *self.show);
        self.output.show_ready(self.show);
        if signals.wants_stop() {
            self.stop(signals);
        }
    }

    fn look_for_hangs(&mut self) {
        let working = (0..self.stages.len()).filter(|&rank| self.stages[rank] == Stage::Working);
        let Some(round) = self.waits.next_round(working) else { return };
        self.untold_departures.extend(self.waits.deadlocked().into_iter().map(|rank| (rank, Departure::Deadlocked)));
        if let Some(notice) = self.waits.long_wait() {
            (self.show)(Shown::Text(Stream::Stderr, notice));
        }
        for rank in (0..self.stages.len()).filter(|&rank| self.stages[rank] == Stage::Working) {
            if self.waits.may_ask(rank) {
                self.ranks.ranks[rank].tell(&ToRank::Probe { round });
            }
        }
    }

    fn stop(&mut self, signals: &Signals) {
        if self.interrupted_at.is_none() {
            self.tell(Stage::Working, &ToRank::Interrupt);
        }
        let overdue = self.interrupted_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
        let working = (0..self.stages.len()).filter(|&rank| self.stages[rank] == Stage::Working);
        // A rank that only waits for another is released when that one is killed, and keeps its model.
        let stuck = working.clone().filter(|&rank| !self.waits.is_waiting(rank));
        if overdue && signals.is_shutting_down() {
            self.outcome.killed_on_request = true;
            working.for_each(|rank| self.ranks.ranks[rank].kill());
        } else if self.stuck_named && signals.interrupts() > 1 {
            // Only once the user has been told the price, so that a double click cannot cost the model.
            for rank in stuck {
                let process = &self.ranks.ranks[rank];
                if self.waits.is_on_device(rank) { process.tell(&ToRank::Abort) } else { process.kill() }
            }
            (self.outcome.killed_on_request, self.stuck_named, self.interrupted_at) =
                (true, false, Some(Instant::now()));
        } else if overdue && !self.stuck_named && stuck.clone().next().is_some() {
            self.stuck_named = true;
            signals.count_as_one_interrupt();
            let cure = match stuck.clone().all(|rank| self.waits.is_on_device(rank)) {
                true => "abort the collective on the GPU; the model is kept",
                false => "kill what is running there",
            };
            let notice = format!(
                "Still running on {}. Interrupt again to {cure}.\n",
                stuck.collect::<rankbook_events::RankSet>()
            );
            (self.show)(Shown::Text(Stream::Stderr, notice));
        }
    }

    fn tell(&self, stage: Stage, message: &ToRank) {
        self.ranks
            .ranks
            .iter()
            .zip(&self.stages)
            .filter(|(_, at)| **at == stage)
            .for_each(|(rank, _)| rank.tell(message));
    }

    fn show_progress(&mut self, progress: &Progress) {
        if self.bar.as_ref().is_none_or(|(from, _)| *from != progress.from) {
            self.bar = Some((progress.from, ProgressLine::default()));
            self.output.show_ready(self.show);
            self.ranks.recorder.settle();
            self.ranks.recorder.notices().for_each(&mut *self.show);
        }
        if let Some((_, bar)) = &mut self.bar {
            (self.show)(bar.update(describe(progress), progress.step == progress.until));
        }
        self.bar.take_if(|_| progress.step == progress.until);
    }
}

fn describe(progress: &Progress) -> String {
    let rate = (progress.step - progress.from) as f64 / (progress.elapsed_us.max(1) as f64 / 1e6);
    let mut parts = vec![
        format!(
            "{} step {}/{}",
            bar(progress.step - progress.from, progress.until - progress.from),
            text::count(progress.step),
            text::count(progress.until)
        ),
        format!("{} updates", text::count(progress.updates)),
        format!("loss {}", text::number(progress.loss)),
    ];
    parts.extend(progress.loss_scale.map(|scale| format!("scale {}", text::scale(scale))));
    parts.push(format!("{rate:.precision$} steps/s", precision = if rate < 10.0 { 2 } else { 0 }));
    if progress.step < progress.until {
        let seconds = ((progress.until - progress.step) as f64 / rate) as u64;
        parts.push(format!("{}:{:02}:{:02} left", seconds / 3600, seconds / 60 % 60, seconds % 60));
    }
    parts.join("  ")
}
