//! The cell commands, such as `:status`. Each has one file here, with its names, help text, parser and action.
//!
//! Parsing, completion and `:help` all read the list below, so a new command is one new file and one line there.

use std::sync::{Arc, LazyLock};

use rankbook_events::{Action, RankSet, Reply, TrainerCommand};

use super::Session;
use crate::cell_output::{CellError, Sink};
use crate::ranks::reply_text;
use crate::source::mark_command_lines;

/// Declares each module, and lists its `COMMAND`.
macro_rules! register {
    ($($module:ident,)*) => {
        $(pub(super) mod $module;)*
        const COMMANDS: &[Command] = &[$($module::COMMAND),*];
    };
}

// `:help` shows the commands in this order.
register! {
    ranks,
    on,
    status,
    step,
    profile,
    train,
    pause,
    resume,
    wait,
    set,
    breaks,
    skip,
    inspect,
    rewind,
    recover,
    restart,
    clear,
    dep,
    passed_to_evcxr,
    shell,
    help,
}

static HELP: LazyLock<Vec<&str>> = LazyLock::new(|| COMMANDS.iter().flat_map(|command| command.help.lines()).collect());

/// The text to print, which may be empty.
type CommandResult = Result<String, CellError>;
type Run = dyn Fn(&mut Session, Sink<'_>) -> CommandResult + Send + Sync;

struct Command {
    names: &'static [&'static str],
    help: &'static str,
    parse: fn(&Line) -> Result<Call, String>,
    /// Gives the choices for a word, from the arguments so far and the start of that word.
    complete: fn(&[&str], &str) -> &'static [&'static str],
}

impl Command {
    const fn new(names: &'static [&str], help: &'static str, parse: fn(&Line) -> Result<Call, String>) -> Self {
        Self { names, help, parse, complete: |_, _| &[] }
    }
}

struct Line<'a> {
    text: &'a str,
    without_comment: &'a str,
    name: &'a str,
    arguments: Vec<&'a str>,
}

impl<'a> Line<'a> {
    fn new(text: &'a str) -> Self {
        let without_comment = text.split_once(" //").map_or(text, |(command, _)| command);
        let mut words = without_comment.split_whitespace();
        let name = if text.starts_with('!') { "!" } else { words.next().unwrap_or_default() };
        Self { text, without_comment, name, arguments: words.collect() }
    }

    /// Gives `call` if the line has no arguments, and otherwise refuses the last one.
    fn without_arguments(&self, call: Call) -> Result<Call, String> {
        self.arguments.last().map_or(Ok(call), |last| Err(format!("{} does not take {last:?}", self.name)))
    }
}

/// A parsed command, ready to run. It may run twice, since `:recover --continue` repeats the one that lost a rank.
#[derive(Clone)]
pub(crate) struct Call {
    pub(super) run: Arc<Run>,
    pub(crate) role: Role,
}

/// What code outside a command's own file must know of a call. Most calls are `Plain`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    Plain,
    /// The cell's Rust runs only on these ranks.
    On(RankSet),
    /// After a recovery, only the rest of these steps are taken.
    Step(u64),
    /// After a recovery, training is resumed before the call runs again.
    Wait,
    /// The call finishes an earlier cell, so its own cell is never the one to continue.
    ContinueCell,
    /// `rankbook prepare` builds this `:dep` line ahead of time.
    Dependency(String),
}

impl Call {
    fn new(run: impl Fn(&mut Session, Sink<'_>) -> CommandResult + Send + Sync + 'static) -> Self {
        Self { run: Arc::new(run), role: Role::Plain }
    }

    /// A call that has the newest trainer carry out `action`, and prints its reply.
    fn order(action: Action) -> Self {
        Self::new(move |session, show| {
            print_reply(crate::session::orders::run_order(
                session,
                TrainerCommand { run: None, action: action.clone() },
                show,
            )?)
        })
    }

    /// Makes the call end by showing background training in its own cell.
    fn and_show_training(self) -> Self {
        Self::new(move |session, show| (self.run)(session, show).inspect(|_| session.show_training(show)))
    }
}

fn print_reply(reply: Reply) -> CommandResult {
    if let Reply::Refused(why) = reply { Err(CellError::command(why)) } else { Ok(reply_text(&reply) + "\n") }
}

/// Gives the commands before the first line of Rust, and the text with their lines left empty.
///
/// All are parsed before any runs, so a cell with one bad command does nothing.
pub(crate) fn split_commands(text: &str) -> Result<(Vec<Call>, String), String> {
    let mut calls = Vec::new();
    let mut code = String::new();
    for ((line, is_command), number) in mark_command_lines(text).zip(1..) {
        if is_command {
            calls.push(parse(line.trim()).map_err(|problem| format!("line {number}: {problem}"))?);
        }
        code.push_str(if is_command { "\n" } else { line });
    }
    Ok((calls, code))
}

fn parse(text: &str) -> Result<Call, String> {
    let line @ Line { name, .. } = &Line::new(text);
    match find(name) {
        Some(command) => (command.parse)(line),
        None if passed_to_evcxr::REFUSED.contains(name) => Err(format!(
            "evcxr's {name} is not available, because rankbook decides how cells are built and run on the ranks"
        )),
        None => Err(format!("there is no command {name}\nhelp: :help lists them")),
    }
}

fn find(name: &str) -> Option<&'static Command> {
    COMMANDS.iter().find(|command| command.names.contains(&name))
}

/// The choices for `word`, which is the end of a command's `line` so far.
pub(crate) fn choices(line: &str, word: &str) -> Vec<&'static str> {
    let all = COMMANDS.iter().flat_map(|command| command.names).copied();
    match &line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, arguments @ ..] if word != line => {
            find(name).map_or(&[][..], |it| (it.complete)(arguments, word)).into()
        }
        _ => all.filter(|name| name.starts_with(':')).collect(),
    }
}

/// The first line of `:help` that mentions `name`, with the indented lines after it.
pub(crate) fn help_for(name: &str) -> Option<String> {
    let first = HELP.iter().position(|line| line.split_whitespace().any(|word| word == name))?;
    let indented = HELP[first + 1..].iter().take_while(|line| line.starts_with(' ')).count();
    Some(HELP[first..=first + indented].join("\n"))
}

/// The dashboard writes 40,000 and Rust writes 40_000, so both are accepted.
fn parse_count(command: &str, what: &str, text: &str, least: u64) -> Result<u64, String> {
    let number = text.replace(['_', ','], "").parse().ok().filter(|number| *number >= least);
    let number = number.filter(|number| !text.contains(',') || rankbook_runs::text::count(*number) == text);
    number.ok_or(format!("{command} takes {what} from {least}, not {text:?}"))
}

/// The dashboard writes a scale as 2^16, so that form is accepted too.
fn parse_real(command: &str, text: &str) -> Result<f64, String> {
    let number = match text.strip_prefix("2^") {
        Some(power) => power.parse().ok().map(f64::exp2),
        None => text.replace('_', "").parse().ok(),
    };
    number.filter(|number: &f64| number.is_finite()).ok_or(format!("{command} takes a finite number, not {text:?}"))
}

#[cfg(test)]
mod tests {
    use rankbook_events::Break;

    use super::*;
    use crate::ranks::LaunchConfig;

    #[test]
    fn commands_end_at_the_first_line_of_rust() {
        let (calls, code) = split_commands("// two\n :ranks 2 // why\r\n\n:step\n::std::f();\n:step").unwrap();
        assert_eq!(Vec::from_iter(calls.into_iter().map(|call| call.role)), [Role::Plain, Role::Step(1)]);
        assert_eq!(code, "// two\n\n\n\n::std::f();\n:step");
        assert_eq!(
            ranks::parse_config(&Line::new(":ranks 2 // why")),
            Ok(LaunchConfig { size: 2, ..LaunchConfig::default() })
        );
    }

    #[test]
    fn numbers_are_taken_as_the_dashboard_writes_them() {
        assert_eq!(rewind::parse_action(&["40,000", "--redo"]), Ok(Action::Rewind { step: 40_000, redo: true }));
        assert_eq!(set::parse_action(&["loss_scale", "2^10"]), Ok(Action::SetLossScale(1024.0)));
        let when = Break::When { series: "eval/top 5".to_owned(), is_above: false, limit: 0.5 };
        assert_eq!(breaks::parse_break(&["when", "eval/top", "5<5e-1"]), Ok(when));
    }

    #[test]
    fn a_bad_command_names_its_line_and_its_rule() {
        for (text, expected) in [
            ("\n:ranks 0", "line 2: :ranks takes a number from 1 to 256, not \"0\""),
            (":step -1", "line 1: :step takes a number of steps from 1, not \"-1\""),
            (
                ":ranks 2 --backend=mpi",
                r#"line 1: --backend mpi needs a launcher, as in `:ranks 8 --launcher "mpirun -np 8 --hostfile hosts"`"#,
            ),
            (":ranks 2 --launcher \"srun", "line 1: :ranks has a quote that is not closed"),
            (":ranks 2 --launcher", "line 1: --launcher needs a value"),
            (":ranks 2 --servers x", "line 1: --servers takes a number from 0 to 64, not \"x\""),
            (":on 3-1", "line 1: :on takes ranks and rising ranges, as in `:on 0,2-3`, not \"3-1\""),
            (":on", "line 1: :on takes ranks and rising ranges, as in `:on 0,2-3`, not \"\""),
            (":status now", "line 1: :status does not take \"now\""),
            (":stpe", "line 1: there is no command :stpe\nhelp: :help lists them"),
        ] {
            assert_eq!(split_commands(text).err().unwrap(), expected);
        }
        assert!(split_commands(":opt 0").err().unwrap().contains("not available"));
    }

    #[test]
    fn a_bad_argument_is_named() {
        for (line, expected) in [
            (":set lr nan", "not \"nan\""),
            (":set lr -1", "at least 0"),
            (":set momentum 1", "`lr X`"),
            (":inspect 0", "a step from 1, not \"0\""),
            (":rewind", "as in `:rewind 140`"),
            (":break when > 3", "when SERIES > X"),
            (":break when loss >= 3", "not \"= 3\""),
            (":skip 3,4", "could be several"),
            (":skip 100,200", "could be several"),
            (":rewind 3,4", "not \"3,4\""),
            (":train 10,00", "not \"10,00\""),
            (":train 0", "from 1"),
            (":wait 3", "does not take \"3\""),
        ] {
            assert!(parse(line).err().unwrap().contains(expected), "{line}");
        }
    }
}
