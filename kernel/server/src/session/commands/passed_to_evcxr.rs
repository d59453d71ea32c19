use super::*;
use crate::compiler::Request;

pub(super) const COMMAND: Command = Command::new(NAMES, HELP, parse);
const NAMES: &[&str] = &[":vars", ":type", ":t", ":doc", ":explain", ":show_deps", ":offline", ":version"];
const HELP: &str = "\
:vars            list the variables; :type NAME shows one's type
:doc NAME        show documentation, and a type's methods
:explain         explain the last compile error";

/// evcxr's commands that would change how the runtime is built, or how the kernel reads a cell's result.
pub(super) const REFUSED: [&str; 19] = [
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

fn parse(line: &Line) -> Result<Call, String> {
    let text = line.text.to_owned();
    let documented = line.arguments.first().filter(|_| line.name == ":doc").map(|name| name.to_string());
    Ok(Call::new(move |session, show| {
        session.ready_compiler(show)?;
        if let Some(text) = documented.as_ref().and_then(|name| session.names().describe_type(name)) {
            return Ok(text);
        }
        session.compiler.run_without_ranks(Request::Evaluate(text.clone()))
    }))
}
