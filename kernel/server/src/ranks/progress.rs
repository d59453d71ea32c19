//! One bar and one plot for each run that trains in a task, however often `run` is called, and then the findings.

use std::time::{Duration, Instant};

use rankbook_events::{Progress, RunId};

use super::recorder::Recorder;
use super::training::{Pause, Training, TrainingState};
use crate::cell_output::{DisplayHandle, Sink, plain_text, stderr_text};

/// Drawing takes time from the ranks that share the kernel's cores, so a running bar is redrawn only this often.
const BAR_INTERVAL: Duration = Duration::from_millis(500);
/// A plot is redrawn after a quarter of the time so far, within these bounds.
const MIN_PLOT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PLOT_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct ProgressDisplays {
    /// The display that last took a step is the last.
    displays: Vec<Display>,
    /// The display of the findings, and the text that it now shows.
    findings: (DisplayHandle, String),
    /// No cell is running, so the findings wait for the next.
    is_unattended: bool,
}

struct Display {
    /// Background training has no run before its first step, and a rewind gives it another.
    run: Option<RunId>,
    training: Training,
    is_bar_stale: bool,
    bar_drawn: Option<Instant>,
    began: Instant,
    plotted: Instant,
    is_plot_stale: bool,
}

impl Display {
    fn new(training: Training) -> Self {
        let (began, plotted) = (Instant::now(), Instant::now() - MIN_PLOT_INTERVAL);
        Self { run: None, training, is_bar_stale: false, bar_drawn: None, began, plotted, is_plot_stale: false }
    }
}

impl ProgressDisplays {
    pub(super) fn new(background: Option<Training>, is_unattended: bool) -> Self {
        Self { displays: Vec::from_iter(background.map(Display::new)), findings: Default::default(), is_unattended }
    }

    pub(super) fn knows(&self, run: RunId) -> bool {
        self.displays.iter().any(|display| display.run == Some(run))
    }

    pub(super) fn advance(&mut self, progress: Progress) {
        let known = self.displays.iter().position(|it| it.run == Some(progress.run) || it.training.is_background);
        let mut display =
            known.map_or_else(|| Display::new(Training::in_cell(&progress)), |at| self.displays.remove(at));
        display.training.advance(progress);
        (display.run, display.is_bar_stale, display.is_plot_stale) = (Some(progress.run), true, true);
        self.displays.push(display);
    }

    /// Sets the state of the training that last took a step.
    pub(super) fn set_state(&mut self, state: TrainingState) {
        if let Some(display) = self.displays.last_mut() {
            (display.training.state, display.is_bar_stale, display.bar_drawn) = (state, true, None);
        }
    }

    pub(super) fn resume(&mut self) {
        if self.displays.last().is_some_and(|display| matches!(display.training.state, TrainingState::Paused(_))) {
            self.set_state(TrainingState::Running);
        }
    }

    /// A rewind pauses background training. In a cell, the new run gets a bar of its own.
    pub(super) fn note_rewind(&mut self) {
        self.set_state(match self.displays.last().is_some_and(|display| display.training.is_background) {
            true => TrainingState::Paused(Pause::Requested),
            false => TrainingState::Replaced("it was rewound"),
        });
    }

    /// Draws everything once more, as the notebook will keep it, and returns the training that last took a step.
    ///
    /// `failure` is the state in which the task's failure leaves any training that was under way.
    pub(super) fn finish(
        mut self,
        failure: Option<TrainingState>,
        recorder: &Recorder,
        show: Sink<'_>,
    ) -> Option<Training> {
        for Display { training, is_bar_stale, .. } in &mut self.displays {
            // A cell may also have caught the error of its `run`.
            let ending = failure.clone().or((!training.is_background).then_some(TrainingState::Interrupted));
            if let (TrainingState::Running | TrainingState::Paused(Pause::Requested), Some(ending)) =
                (&training.state, ending)
            {
                (training.state, *is_bar_stale) = (ending, true);
            }
        }
        self.draw(recorder, true, show);
        self.displays.pop().map(|display| display.training)
    }

    pub(super) fn show(&mut self, recorder: &Recorder, show: Sink<'_>) {
        self.draw(recorder, false, show);
    }

    fn draw(&mut self, recorder: &Recorder, is_last: bool, show: Sink<'_>) {
        let mut wants_findings = is_last;
        for display in &mut self.displays {
            // The session knows more about how background training has ended, and draws that itself.
            let has_ended =
                !matches!(display.training.state, TrainingState::Running | TrainingState::Paused(Pause::Requested));
            let may_wait = display.training.state == TrainingState::Running
                && !is_last
                && display.bar_drawn.is_some_and(|at| at.elapsed() < BAR_INTERVAL);
            if !may_wait && std::mem::take(&mut display.is_bar_stale) && !(has_ended && display.training.is_background)
            {
                display.bar_drawn = Some(Instant::now());
                show(display.training.draw_bar());
            }
            let interval = (display.began.elapsed() / 4).clamp(MIN_PLOT_INTERVAL, MAX_PLOT_INTERVAL);
            let is_due = is_last || display.is_plot_stale && display.plotted.elapsed() >= interval;
            if let Some(bundle) =
                display.run.filter(|_| is_due).and_then(|run| recorder.ask(move |runs| runs.plot(run))?)
            {
                (display.plotted, display.is_plot_stale) = (Instant::now(), false);
                show(display.training.plot.plot(bundle));
                wants_findings = true;
            }
        }
        let (handle, shown) = &mut self.findings;
        match wants_findings.then(|| recorder.ask(move |runs| runs.new_findings(is_last))).flatten() {
            Some(text) if self.is_unattended && is_last && !text.is_empty() => show(stderr_text(text + "\n")),
            Some(_) if self.is_unattended => {}
            Some(text) if is_last && !(text.is_empty() && shown.is_empty()) => show(handle.progress(text, true)),
            Some(text) if text != *shown => {
                shown.clone_from(&text);
                show(handle.plot(plain_text(text)));
            }
            _ => {}
        }
    }
}
