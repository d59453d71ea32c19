//! The commands at the top of a cell.

use crate::MAX_RANKS;

#[derive(Debug, PartialEq)]
pub(crate) enum Command {
    Ranks(usize),
    Status,
    Step(u64),
    Restart,
    Clear,
    Help,
    /// The whole line, for evcxr.
    Dependency(String),
    /// The whole line, for evcxr.
    Evcxr(String),
}

pub(crate) const HELP: &str = "\
:ranks N         start N ranks; with another N, restart them and drop all variables
:status          show each rank's host, pid, device, memory and step
:step [N]        take N steps of the newest trainer, and show each rank's loss
:restart         restart the ranks and drop all variables
:clear           the same, and also forget functions, types and dependencies
:dep NAME = ...  add a crate; :show_deps lists them, and :offline 1 keeps cargo off the network
:vars            list the variables; :type NAME shows one's type
:doc NAME        show documentation
:explain         explain the last compile error
!COMMAND         run a shell command once, in the kernel";

const PASSED_ON: [&str; 8] = [":vars", ":type", ":t", ":doc", ":explain", ":show_deps", ":offline", ":version"];

/// evcxr's commands that would change how the runtime is built, or how the kernel reads a cell's result.
const REFUSED: [&str; 19] = [
    ":opt",
    ":toolchain",
    ":linker",
    ":sccache",
    ":cache",
    ":clear_cache",
    ":codegen_backend",
    ":allow_static_linking",
    ":build_env",
    ":time_passes",
    ":preserve_vars_on_panic",
    ":load_config",
    ":env",
    ":fmt",
    ":efmt",
    ":types",
    ":timing",
    ":internal_debug",
    ":quit",
];

/// The commands before the first line of Rust, and the text with their lines left empty.
///
/// Nothing runs unless every command is sound.
pub(crate) fn split_commands(text: &str) -> Result<(Vec<Command>, String), String> {
    let (mut commands, mut code, mut in_code) = (Vec::new(), String::new(), false);
    for (line, number) in text.split_inclusive('\n').zip(1..) {
        let words = line.trim();
        if !in_code && (line.starts_with('!') || words.starts_with(':') && !words.starts_with("::")) {
            commands.push(parse(words).map_err(|problem| format!("line {number}: {problem}"))?);
            code.push('\n');
        } else {
            in_code |= !words.is_empty() && !words.starts_with("//");
            code.push_str(line);
        }
    }
    Ok((commands, code))
}

fn parse(line: &str) -> Result<Command, String> {
    let without_comment = line.split_once(" //").map_or(line, |(command, _)| command);
    let words: Vec<&str> = without_comment.split_whitespace().collect();
    match words.as_slice() {
        [":ranks", count, options @ ..] => parse_ranks(count, options),
        [":ranks"] => Err(":ranks needs a number, as in `:ranks 2`".to_owned()),
        [":status"] => Ok(Command::Status),
        [":step"] => Ok(Command::Step(1)),
        [":step", count] => match count.replace('_', "").parse() {
            Ok(count @ 1..) => Ok(Command::Step(count)),
            _ => Err(format!(":step takes a number of steps from 1, not {count:?}")),
        },
        [":restart"] => Ok(Command::Restart),
        [":clear"] => Ok(Command::Clear),
        [":help"] => Ok(Command::Help),
        [name @ (":status" | ":step" | ":restart" | ":clear" | ":help"), .., last] => {
            Err(format!("{name} does not take {last:?}"))
        }
        [":dep", ..] => Ok(Command::Dependency(without_comment.trim_end().to_owned())),
        [name, ..] if PASSED_ON.contains(name) || name.starts_with('!') => Ok(Command::Evcxr(line.to_owned())),
        [name, ..] if REFUSED.contains(name) => Err(format!(
            "evcxr's {name} is not available, because rankbook decides how cells are built and run on the ranks"
        )),
        _ => Err(format!("there is no command {}\nhelp: :help lists them", words.first().unwrap_or(&line))),
    }
}

fn parse_ranks(count: &str, options: &[&str]) -> Result<Command, String> {
    let Ok(count @ 1..=MAX_RANKS) = count.parse() else {
        return Err(format!(":ranks takes a number from 1 to {MAX_RANKS}, not {count:?}"));
    };
    match options {
        [] | ["--backend", "shm"] | ["--backend=shm"] => Ok(Command::Ranks(count)),
        _ => Err(format!(
            ":ranks does not take `{}`: ranks run on this host's CPU, with `--backend shm`",
            options.join(" ")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_end_at_the_first_line_of_rust() {
        let (commands, code) = split_commands("// two\n :ranks 2 // why\r\n\n:step\n::std::f();\n:step").unwrap();
        assert_eq!(commands, [Command::Ranks(2), Command::Step(1)]);
        assert_eq!(code, "// two\n\n\n\n::std::f();\n:step");
    }

    #[test]
    fn a_bad_command_names_its_line_and_its_rule() {
        for (text, expected) in [
            ("\n:ranks 0", "line 2: :ranks takes a number from 1 to 256, not \"0\""),
            (":step -1", "line 1: :step takes a number of steps from 1, not \"-1\""),
            (":status now", "line 1: :status does not take \"now\""),
            (":stpe", "line 1: there is no command :stpe\nhelp: :help lists them"),
        ] {
            assert_eq!(split_commands(text).unwrap_err(), expected);
        }
        assert!(split_commands(":opt 0").unwrap_err().contains("not available"));
    }
}
