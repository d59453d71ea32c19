//! The open runs of one set of ranks, as the recorder's thread keeps them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::Sender;
use std::time::Duration;

use rankbook_events::{Event, KernelObservation, Progress, RankSet, RunId};
use rankbook_runs::findings::{self, Finding, Kind};
use rankbook_runs::text::{count, escape_controls};
use rankbook_runs::{Run, State, Store, ViewerRequest, Writer, plot};
use rankbook_wire::Record;

use super::inspect_advice::InspectAdvice;
use crate::cell_output::{CellOutput, MimeBundle, plain_text, stderr_text};
use crate::rank_process::RankExit;

/// At most this many findings are shown under one cell.
const SHOWN_FINDINGS: usize = 5;
/// Of the runs that end in one task, the last few can still be plotted.
const ENDED_RUNS: usize = 16;
/// How often a disk that has failed is tried again.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// A run records at most this many of the cells that ran before it.
const EARLIER_CELLS: usize = 200;
const SECRET_WORDS: [&str; 7] = ["token", "key", "apikey", "secret", "password", "credential", "credentials"];

#[derive(Clone)]
pub(crate) struct RecordingOptions {
    pub(crate) store: Store,
    /// The values of `--param`, which every run records.
    pub(crate) parameters: Vec<(String, String)>,
}

pub(super) struct OpenRuns {
    options: RecordingOptions,
    ranks: usize,
    runs: BTreeMap<RunId, OpenRun>,
    /// The runs that have ended during the running task.
    ended: Vec<(RunId, Run)>,
    /// The run that last began or took a step. The kernel's own events are recorded with it.
    active: Option<RunId>,
    /// The running cell's number and text.
    cell: (u64, String),
    /// The cells that these ranks have begun, by number.
    earlier_cells: BTreeMap<u64, String>,
    reported: BTreeSet<(RunId, Kind, u64, Vec<u32>)>,
    pub(super) advice: InspectAdvice,
    exited: BTreeSet<usize>,
    pub(super) killed_on_request: BTreeSet<usize>,
    pub(super) exits_expected: bool,
    notices: Sender<CellOutput>,
    requests: Sender<ViewerRequest>,
}

#[derive(Default)]
struct OpenRun {
    /// `None` if the store refused the run.
    writer: Option<Writer>,
    last_cell: Option<u64>,
    ended_on: BTreeSet<usize>,
    failing_on: BTreeSet<usize>,
    /// The step that has failed in the running task, by rank.
    newly_failing: BTreeMap<usize, u64>,
    /// Why the last step has failed, if that is known.
    failure: Option<String>,
    first_exit: Option<String>,
    preemption: Option<String>,
    /// The step that it was last asked to reach, unless it got there or stopped early.
    unreached_step: Option<u64>,
    warned: bool,
}

impl OpenRuns {
    pub(super) fn new(
        options: RecordingOptions,
        ranks: usize,
        notices: Sender<CellOutput>,
        requests: Sender<ViewerRequest>,
    ) -> Self {
        Self {
            options,
            ranks,
            runs: BTreeMap::new(),
            ended: Vec::new(),
            active: None,
            cell: Default::default(),
            earlier_cells: BTreeMap::new(),
            reported: BTreeSet::new(),
            advice: InspectAdvice::default(),
            exited: BTreeSet::new(),
            killed_on_request: BTreeSet::new(),
            exits_expected: false,
            notices,
            requests,
        }
    }

    pub(super) fn set_running_cell(&mut self, cell: (u64, String)) {
        self.earlier_cells.insert(cell.0, cell.1.clone());
        if self.earlier_cells.len() > EARLIER_CELLS {
            self.earlier_cells.pop_first();
        }
        self.cell = cell;
    }

    pub(super) fn record(&mut self, rank: usize, record: Record) {
        let (Record::Begin { run, .. }
        | Record::Events { run, .. }
        | Record::Failing { run, .. }
        | Record::End { run }) = record;
        match (record, self.runs.get_mut(&run)) {
            (Record::Begin { mut setup, .. }, None) => {
                setup.hyperparameters.splice(..0, self.options.parameters.iter().cloned().map(hide_secret));
                let name = setup.name.clone();
                let mut writer = Writer::create(&self.options.store, run, setup);
                writer.iter_mut().for_each(|writer| writer.send_requests_to(run, self.requests.clone()));
                let _ = self.notices.send(match &writer {
                    Ok(_) => CellOutput::RunStarted { id: run.to_string(), name },
                    Err(error) => warning(format!(
                        "this run is not recorded: {error}\nhelp: name another store with --store or RANKBOOK_STORE"
                    )),
                });
                self.runs.insert(run, OpenRun { writer: writer.ok(), ..OpenRun::default() });
                self.active = Some(run);
            }
            (Record::Events { mut events, .. }, Some(open)) => {
                if events.iter().any(|event| matches!(event, Event::Step(_))) {
                    self.active = Some(run);
                    let last = open.last_cell.replace(self.cell.0);
                    if last != Some(self.cell.0) {
                        let is_new = |number: u64| last.is_none_or(|last| number > last) && number < self.cell.0;
                        let earlier = self.earlier_cells.clone().into_iter().filter(|(number, _)| is_new(*number));
                        let earlier = earlier.map(|(number, text)| KernelObservation::EarlierCell { number, text });
                        let (number, text) = self.cell.clone();
                        let cells = earlier.chain([KernelObservation::Cell { number, text }]);
                        events.splice(..0, cells.map(Event::KernelObservation));
                    }
                }
                let is_inspected = events.iter().any(|event| matches!(event, Event::Inspected(_)));
                open.append(rank, events, &self.notices);
                open.writer.iter().filter(|_| is_inspected).for_each(|it| self.advice.record_inspected(it.run()));
            }
            (Record::Failing { step: Some(step), .. }, Some(open)) => {
                open.failing_on.insert(rank);
                open.newly_failing.insert(rank, step);
            }
            (Record::Failing { step: None, .. }, Some(open)) => {
                open.failing_on.remove(&rank);
                open.newly_failing.remove(&rank);
                open.failure = None;
            }
            (Record::End { .. }, Some(open)) => {
                open.ended_on.insert(rank);
                self.seal_ended_runs();
            }
            _ => {}
        }
    }

    pub(super) fn record_progress(&mut self, progress: Progress) {
        if let Some(run) = self.runs.get_mut(&progress.run) {
            run.unreached_step = (!progress.is_done()).then_some(progress.until);
        }
    }

    pub(super) fn record_exit(&mut self, rank: usize, RankExit { how, last_output, .. }: RankExit) {
        self.exited.insert(rank);
        let last_output = last_output.lines().filter(|line| !line.contains("EVCXR_")).collect::<Vec<_>>().join("\n");
        let lost = KernelObservation::Lost {
            how: how.clone(),
            last_output,
            was_asked_for: self.killed_on_request.contains(&rank),
        };
        for run in self.runs.values_mut().filter(|run| !self.exits_expected && !run.ended_on.contains(&rank)) {
            run.first_exit.get_or_insert_with(|| format!("rank {rank} {how}"));
            run.append(rank, vec![Event::KernelObservation(lost.clone())], &self.notices);
        }
        self.seal_ended_runs();
    }

    /// `cause` is the task's first panic or error. It is recorded with each run whose step it has ended.
    pub(super) fn end_task(&mut self, cause: Option<(RankSet, &str, String)>) {
        for run in self.runs.values_mut() {
            let failing = std::mem::take(&mut run.newly_failing);
            if let Some((ranks, verb, headline)) = &cause
                && let Some(&step) = ranks.iter().find_map(|rank| failing.get(&rank))
            {
                run.failure = Some(format!("{ranks} {verb} in step {step}: {headline}"));
                let evidence = format!("{ranks} {verb}: {headline}");
                let ranks = ranks.iter().map(|rank| rank as u32).collect();
                run.append(
                    0,
                    vec![Event::KernelObservation(KernelObservation::StepFailed { step, ranks, evidence })],
                    &self.notices,
                );
            }
        }
        self.retry_writes();
    }

    /// Writes what a full disk has not taken, if there is room by now. The user has been warned already.
    pub(super) fn retry_writes(&mut self) {
        self.runs.values_mut().flat_map(|run| &mut run.writer).for_each(|writer| drop(writer.catch_up()));
    }

    pub(super) fn mark_preempted(&mut self, reason: String) {
        if let Some(run) = self.active.and_then(|run| self.runs.get_mut(&run)) {
            run.preemption = Some(reason);
        }
    }

    pub(super) fn record_lost_server(&mut self, reason: &str) {
        self.runs.values_mut().for_each(|run| _ = run.first_exit.get_or_insert_with(|| reason.to_owned()));
    }

    pub(super) fn witness(&mut self, witnessed: KernelObservation) {
        if let Some(run) = self.active.and_then(|run| self.runs.get_mut(&run)) {
            run.append(0, vec![Event::KernelObservation(witnessed)], &self.notices);
        }
    }

    pub(super) fn plot(&self, run: RunId) -> Option<MimeBundle> {
        let (_, run) = self.readable().find(|(id, _)| *id == run)?;
        let mut bundle = plain_text(plot::sparkline(run)?);
        bundle.extend(plot::for_notebook(run).map(|svg| ("image/svg+xml".to_owned(), svg)));
        Some(bundle)
    }

    pub(super) fn new_findings(&mut self, is_task_over: bool) -> String {
        let all = self.readable().flat_map(|(id, run)| {
            findings::until(run, run.steps()).into_iter().map(move |finding| {
                let is_about_all = matches!(finding.kind, Kind::RoutineOverflow | Kind::ScaleCollapse);
                let ranks = if is_about_all { Vec::new() } else { finding.ranks.clone() };
                ((id, finding.kind, finding.steps[0], ranks), finding)
            })
        });
        // The cell's own error says more about a failed step.
        let is_new = |(key, finding): &(_, Finding)| finding.kind != Kind::StepFailed && !self.reported.contains(key);
        let (keys, new): (Vec<_>, Vec<_>) = all.filter(is_new).unzip();
        // A finding is shown under the last bar, so one of another run must name it.
        let describe = |((id, ..), finding): (&(RunId, _, _, _), &Finding)| {
            let other = self.readable().find(|(own, _)| own == id && self.active != Some(*id));
            let name = other.map(|(_, run)| format!("In the run {}:\n", escape_controls(&run.header.setup.name)));
            format!("{}{finding}", name.unwrap_or_default())
        };
        let shown = Vec::from_iter(keys.iter().zip(&new).take(SHOWN_FINDINGS).map(describe));
        if is_task_over {
            self.runs.values().flat_map(|run| &run.writer).for_each(|writer| self.advice.record_run(writer.run()));
            keys.iter().zip(&new).for_each(|((id, ..), finding)| self.advice.record_shown(id.to_string(), finding));
            self.reported.extend(keys);
            self.reported.retain(|(run, ..)| self.runs.contains_key(run));
            self.ended.clear();
        }
        let more = Some(new.len().saturating_sub(SHOWN_FINDINGS)).filter(|more| *more > 0);
        let more = more.map(|more| format!("and {more} more, which `rankbook report` lists"));
        shown.into_iter().chain(more).collect::<Vec<_>>().join("\n")
    }

    pub(super) fn seal_all(&mut self) {
        self.exited.extend(0..self.ranks);
        self.seal_ended_runs();
    }

    fn readable(&self) -> impl Iterator<Item = (RunId, &Run)> {
        let open = self.runs.iter().filter_map(|(id, open)| Some((*id, open.writer.as_ref()?.run())));
        self.ended.iter().map(|(id, run)| (*id, run)).chain(open)
    }

    fn seal_ended_runs(&mut self) {
        let over = self.runs.extract_if(.., |_, run| run.ended_on.union(&self.exited).count() == self.ranks);
        for (id, OpenRun { writer, failing_on, failure, first_exit, preemption, unreached_step, .. }) in over {
            let Some(mut writer) = writer else { continue };
            let failing: RankSet = failing_on.into_iter().collect();
            let failure =
                failure.or_else(|| (!failing.is_empty()).then(|| format!("its last step failed on {failing}")));
            let reason = first_exit.or(failure);
            self.advice.record_run(writer.run());
            self.ended.push((id, writer.run().clone()));
            let steps = writer.run().steps();
            let (state, reason) = match (preemption, reason, unreached_step.filter(|until| steps < *until)) {
                (Some(reason), ..) => (State::Preempted, Some(reason)),
                (None, Some(reason), _) => (State::Failed, Some(reason)),
                (None, None, Some(until)) => (
                    State::Interrupted,
                    Some(format!("it was cut short after step {} of {}", count(steps), count(until))),
                ),
                (None, None, None) => (State::Finished, None),
            };
            if let Err(error) = writer.seal(state, reason.clone()) {
                let _ = self.notices.send(warning(format!("{error}\nThe run will be sealed once there is room.")));
                // The retries get their own thread, because they must outlast these ranks.
                std::thread::spawn(move || {
                    while writer.seal(state, reason.clone()).is_err() {
                        std::thread::sleep(RETRY_INTERVAL);
                    }
                });
            }
        }
        self.ended.drain(..self.ended.len().saturating_sub(ENDED_RUNS));
    }
}

impl OpenRun {
    fn append(&mut self, rank: usize, events: Vec<Event>, notices: &Sender<CellOutput>) {
        if let Some(Err(error)) = self.writer.as_mut().map(|writer| writer.append(rank as u32, events))
            && !std::mem::replace(&mut self.warned, true)
        {
            let _ = notices.send(warning(format!(
                "{error}\nTraining goes on. The run waits in memory until there is room, and counts any events that do not fit."
            )));
        }
    }
}

fn warning(text: String) -> CellOutput {
    stderr_text(format!("warning: {text}\n"))
}

/// Reports show a run's parameters and are sent to others, so one that is named like a credential is not recorded.
fn hide_secret((name, value): (String, String)) -> (String, String) {
    let is_secret = |word: &str| SECRET_WORDS.contains(&word.to_lowercase().as_str());
    let value = if name.split('_').any(is_secret) { "(hidden)".to_owned() } else { value };
    (name, value)
}
