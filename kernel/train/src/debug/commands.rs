//! Handles breaks, pauses and trainer commands between two steps.

use rankbook_events::{Action, Event, Reply, TrainerCommand};

use super::bad_rows;
use super::{CommandError, CommandResult, Debugger, breaks, inspect, rewind};
use crate::Result;
use crate::train::trainer::StepOutcome;
use crate::train::training_loop::Flow;

impl Debugger {
    #[track_caller]
    pub(crate) fn handle_commands(&self, outcome: &StepOutcome) -> Result<Flow> {
        let trainer = &*self.trainer;
        if outcome.control_flags.stop {
            return Err(self.interruption());
        } else if let Some(why) = breaks::triggered_break(self, outcome)? {
            self.controls.halted_after.set(Some(outcome.step));
            self.note_pause();
            if trainer.context.rank() == 0 {
                trainer.context.recorder.halted(why, true);
            }
            return Ok(Flow::Halted);
        }
        let pause_notice = |step| format!("The dashboard has paused training after step {step}. There, r resumes it.");
        let mut is_paused = outcome.control_flags.pause;
        if is_paused {
            self.note_pause();
            trainer.context.notice(pause_notice(outcome.step));
        } else if !outcome.control_flags.has_commands {
            return Ok(Flow::Continue);
        }
        while let Some(command) = trainer.context.command_queue.wait() {
            if command.action == Action::Yield {
                return Ok(Flow::Halted);
            }
            let was_paused = is_paused;
            match command.action {
                _ if !self.run_command(&command)? => {}
                Action::Pause | Action::Rewind { .. } => is_paused = true,
                Action::Resume => is_paused = false,
                Action::Step => {
                    self.controls.pause_after_step.set(true);
                    is_paused = false;
                }
                _ => {}
            }
            if !is_paused {
                return Ok(Flow::Resumed);
            } else if !was_paused {
                trainer.context.notice(pause_notice(trainer.steps()));
            }
        }
        // The queue was closed. If that is because a rank has left, the next step reports it.
        if trainer.context.wants_stop() { Err(self.interruption()) } else { Ok(Flow::Resumed) }
    }

    /// Runs a command and sends the reply. It returns false if the command was refused.
    #[track_caller]
    pub(crate) fn run_command(&self, command: &TrainerCommand) -> Result<bool> {
        let trainer = &*self.trainer;
        // `:inspect` and `:rewind` call the loss again, which may change each `SavedState`, so those are restored.
        let states = trainer.closures.borrow().encode()?;
        let outcome = self.execute(command);
        trainer.closures.borrow().decode(&states);
        let reply = match outcome {
            Ok(reply) => reply,
            Err(CommandError::Refused(why)) => Reply::Refused(why),
            Err(CommandError::Failed(error)) => return Err(error),
        };
        let is_done = !matches!(reply, Reply::Refused(_));
        if trainer.context.rank() == 0 {
            trainer.context.recorder.reply(reply);
        }
        Ok(is_done)
    }

    #[track_caller]
    fn execute(&self, TrainerCommand { run, action }: &TrainerCommand) -> CommandResult<Reply> {
        let trainer = &*self.trainer;
        if run.is_some_and(|run| run != trainer.recording.id()) {
            let current = trainer.recording.id();
            return Err(CommandError::Refused(format!(
                "the kernel has gone on to the run {current}, so this one cannot be steered"
            )));
        }
        let steps = trainer.steps();
        Ok(match action {
            Action::Pause => {
                self.note_pause();
                Reply::Said(format!("Paused after step {steps}."))
            }
            Action::Resume => Reply::Said(format!("Training goes on after step {steps}.")),
            Action::Step => Reply::Said(format!("Taking step {}.", steps + 1)),
            Action::Inspect(step) => {
                let inspection = Box::new(inspect::inspect(self, *step)?);
                trainer.recording.for_whole_run(Event::Inspected(inspection.clone()));
                let texts = bad_rows::texts_of(trainer, &inspection.rows)?;
                Reply::Inspected(inspection, texts)
            }
            Action::Rewind { step, redo } => {
                let mut text = rewind::rewind(self, *step, *redo)?;
                let states = Vec::from_iter(trainer.closures.borrow().encode()?.into_keys()).join(", ");
                text.extend(
                    (!states.is_empty())
                        .then(|| format!("\nNot rewound, since no hook runs again: the state {states}.")),
                );
                self.note_pause();
                Reply::Branched { run: trainer.recording.id(), text }
            }
            Action::SetLr { lr, optimizer } => Reply::Said(self.set_lr(*lr, optimizer.as_deref())?),
            Action::SetLossScale(scale) => Reply::Said(self.set_loss_scale(*scale)?),
            Action::Skip(step) => Reply::Said(self.skip(*step)?),
            Action::Yield | Action::Breaks(_) => Reply::Refused("only the kernel gives that order".to_owned()),
        })
    }

    fn note_pause(&self) {
        self.trainer.recording.for_whole_run(Event::Paused { after_step: self.trainer.steps() });
    }

    #[track_caller]
    fn interruption(&self) -> candle_core::Error {
        self.trainer.context.interrupted(format!("interrupted after step {}", self.trainer.steps()))
    }
}
