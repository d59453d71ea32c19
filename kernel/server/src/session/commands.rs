//! Carries out cell commands.

use rankbook_wire::Task;

use super::{State, failure, shell, tables};
use crate::compiler::{Compiler, Evaluated, Request};
use crate::ranks::Layout;
use crate::shown::{CellError, Shown, Sink, Stream};
use crate::source::{Command, HELP, History};

impl State {
    pub(super) fn obey(&mut self, command: Command, compiler: &mut Compiler, show: Sink<'_>) -> Result<(), CellError> {
        let text = match command {
            Command::Ranks(layout) => self.choose_ranks(layout, compiler, show)?,
            Command::Status => tables::status(&self.ranks(compiler, show)?.status()),
            Command::Step(count) => return self.step(count, compiler, show),
            Command::Restart => self.restart(compiler, show)?,
            Command::Clear => {
                let restarted = self.restart(compiler, show)?;
                (self.history, self.dependencies) = (History::default(), Default::default());
                as_command(compiler.ask_without_ranks(Request::Clear))?;
                // Without the dependencies the runtime may have been built again.
                self.ranks = None;
                restarted + "Functions, types and dependencies are forgotten.\n"
            }
            Command::Shell(command) => return shell::run(&command, &self.signals, show),
            Command::Help => format!("{HELP}\n"),
            Command::Dependency(line) => self.add_dependency(line, compiler, show)?,
            Command::Evcxr(line) => as_command(compiler.ask_without_ranks(Request::Evaluate(line)))?,
        };
        if !text.is_empty() {
            show(Shown::Text(Stream::Stdout, text));
        }
        Ok(())
    }

    fn choose_ranks(&mut self, layout: Layout, compiler: &mut Compiler, show: Sink<'_>) -> Result<String, CellError> {
        let (size, before) = (layout.size, self.chosen.replace(layout));
        let actual = self.layout()?;
        if self.ranks.as_ref().is_some_and(|ranks| ranks.layout == actual && ranks.lost().next().is_none()) {
            return Ok(String::new());
        }
        if actual.size != size {
            show(Shown::Text(Stream::Stdout, format!("--ranks {} overrides `:ranks {size}`.\n", actual.size)));
        }
        // Settings that do not work must not be tried again by every later cell.
        self.restart(compiler, show).inspect_err(|_| self.chosen = before)
    }

    fn restart(&mut self, compiler: &mut Compiler, show: Sink<'_>) -> Result<String, CellError> {
        let mut dropped: Vec<String> = compiler.variables.keys().cloned().collect();
        as_command(compiler.forget_variables())?;
        if self.ranks.take().is_some_and(|ranks| ranks.has_trainer) {
            dropped.push("Trainer::latest()".to_owned());
        }
        let dropped = if dropped.is_empty() { String::new() } else { format!(" Dropped: {}.", dropped.join(", ")) };
        let ranks = self
            .ranks(compiler, show)
            .map_err(|error| CellError { text: format!("{}\n{}", error.text, dropped.trim_start()), ..error })?;
        let hosts: Vec<_> = ranks.hosts.iter().map(|(ranks, host)| format!("{ranks} on {host}")).collect();
        let over = if hosts.is_empty() { "shared memory".to_owned() } else { format!("MPI: {}", hosts.join("; ")) };
        let count = if ranks.size() == 1 { "1 rank".to_owned() } else { format!("{} ranks", ranks.size()) };
        Ok(format!("Started {count} on the CPU, over {over}.{dropped}\n"))
    }

    fn step(&mut self, count: u64, compiler: &Compiler, show: Sink<'_>) -> Result<(), CellError> {
        self.require_survivors(compiler, show)?;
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
    fn add_dependency(&mut self, line: String, compiler: &mut Compiler, show: Sink<'_>) -> Result<String, CellError> {
        if self.dependencies.contains(&line) {
            return Ok(String::new());
        }
        if self.ranks.as_ref().is_some_and(|ranks| ranks.has_trainer) {
            return Err(CellError::command(
                "a new :dep may rebuild the ranks' runtime, which would lose the model\n\
                 help: save it with Trainer::latest()?.params().save(path)?, run :restart, and add the :dep first",
            ));
        }
        let built_at = |compiler: &Compiler| compiler.runtime.library.metadata().and_then(|file| file.modified()).ok();
        let before = built_at(compiler);
        if let Err(error) = as_command(compiler.ask_without_ranks(Request::Evaluate(line.clone()))) {
            // Puts the runtime back as it was.
            let _ = compiler.ask_without_ranks(Request::Evaluate("();".to_owned()));
            return Err(error);
        }
        self.dependencies.insert(line);
        if self.ranks.is_none() || built_at(compiler) == before {
            return Ok(String::new());
        }
        Ok("That crate changes a part of the ranks' runtime. ".to_owned() + &self.restart(compiler, show)?)
    }
}

fn as_command(evaluated: Evaluated) -> Result<String, CellError> {
    let outputs = evaluated.map_err(|error| CellError::command(error.to_string()))?;
    Ok(outputs.get("text/plain").unwrap_or_default().trim_end().lines().map(|line| format!("{line}\n")).collect())
}
