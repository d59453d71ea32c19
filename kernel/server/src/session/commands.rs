//! Carries out cell commands.

use rankbook_wire::Task;

use super::{Session, failure, shell, tables};
use crate::compiler::{Evaluated, Request};
use crate::shown::{CellError, Shown, Sink, Stream};
use crate::source::{Command, HELP, History};

impl Session {
    pub(super) fn obey(&mut self, command: Command, show: Sink<'_>) -> Result<(), CellError> {
        let text = match command {
            Command::Ranks(layout) => self.choose_ranks(layout, show)?,
            Command::Status => tables::status(&self.ranks(show)?.status()),
            Command::Step(count) => return self.step(count, show),
            Command::Restart => self.restart(show)?,
            Command::Clear => {
                self.ready_compiler(show)?;
                let dropped = self.stop_ranks()?;
                (self.history, self.dependencies) = (History::default(), Vec::new());
                as_command(self.compiler.ask_without_ranks(Request::Clear))?;
                self.start_ranks(show)? + &dropped + "Functions, types and dependencies are forgotten.\n"
            }
            Command::Shell(command) => return shell::run(&command, &self.signals, show),
            Command::Help => format!("{HELP}\n"),
            Command::Dependency(line) => self.add_dependency(line, show)?,
            Command::Evcxr(line) => {
                self.ready_compiler(show)?;
                as_command(self.compiler.ask_without_ranks(Request::Evaluate(line)))?
            }
        };
        if !text.is_empty() {
            show(Shown::Text(Stream::Stdout, text));
        }
        Ok(())
    }

    fn step(&mut self, count: u64, show: Sink<'_>) -> Result<(), CellError> {
        self.require_survivors(show)?;
        let Some(ranks) = self.ranks.as_mut().filter(|ranks| ranks.has_trainer) else {
            return Err(CellError::command(
                "there is no trainer to step\nhelp: build one with Trainer::builder(&params)",
            ));
        };
        let outcome = ranks.run(Task::Step { count }, &self.signals, show);
        if let Some(table) = tables::steps(&outcome.steps, count) {
            show(Shown::Text(Stream::Stdout, table));
        }
        if outcome.succeeded() {
            return Ok(());
        }
        let mut error = failure::explain(&outcome, &self.history);
        error.text += &failure::what_survives(&Default::default(), self.ranks.as_ref());
        Err(error)
    }

    /// A crate may turn on a feature of one that the runtime uses. cargo then builds the runtime again, and cells no
    /// longer fit the one that the ranks have loaded.
    fn add_dependency(&mut self, line: String, show: Sink<'_>) -> Result<String, CellError> {
        if self.dependencies.contains(&line) {
            return Ok(String::new());
        }
        if self.ranks.as_ref().is_some_and(|ranks| ranks.has_trainer) {
            return Err(CellError::command(
                "a new :dep may rebuild the ranks' runtime, which would lose the model\n\
                 help: save it with Trainer::latest()?.params().save(path)?, run :restart, and add the :dep first",
            ));
        }
        let library = self.ready_compiler(show)?.library;
        let built_at = || library.metadata().and_then(|file| file.modified()).ok();
        let before = built_at();
        if let Err(error) = as_command(self.compiler.ask_without_ranks(Request::Evaluate(line.clone()))) {
            // Puts the runtime back as it was.
            let _ = self.compiler.ask_without_ranks(Request::Evaluate("();".to_owned()));
            return Err(error);
        }
        self.dependencies.push(line);
        if self.ranks.is_none() || built_at() == before {
            return Ok(String::new());
        }
        Ok("That crate changes a part of the ranks' runtime. ".to_owned() + &self.restart(show)?)
    }
}

pub(super) fn as_command(evaluated: Evaluated) -> Result<String, CellError> {
    let outputs = evaluated.map_err(|error| CellError::command(error.to_string()))?;
    Ok(outputs.get("text/plain").unwrap_or_default().trim_end().lines().map(|line| format!("{line}\n")).collect())
}
