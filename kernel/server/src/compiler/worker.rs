//! The thread that owns evcxr. evcxr blocks until a cell has run, so it cannot share the session's thread.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Context, Result, anyhow, bail};
use evcxr::{CommandContext, EvalContext};

use super::{BuildFolder, Event, Request, relay};

pub(super) fn work(private_dir: &Path, events: &Sender<Event>, requests: Receiver<Request>) -> Result<()> {
    let folder = BuildFolder::prepare(&mut |progress| events.send(Event::Building(progress)).is_ok())?;
    let mut evcxr = start_evcxr(&folder, private_dir, events.clone())?;
    load_prelude(&mut evcxr, &folder)?;
    let _ = events.send(Event::Ready { runtime: folder.runtime(), cell_dir: folder.cell_dir() });

    for request in requests {
        let result = match request {
            Request::Evaluate(code) => evcxr.execute(&code),
            Request::Check(code) => evcxr.check(&code).and_then(|mut found| {
                found.retain(|diagnostic| diagnostic.level() == "error");
                if found.is_empty() { Ok(Default::default()) } else { Err(evcxr::Error::CompilationErrors(found)) }
            }),
            Request::Clear => {
                let cleared = evcxr.execute(":clear");
                load_prelude(&mut evcxr, &folder)?;
                cleared
            }
        };
        let variables = evcxr.variables_and_types().map(|(name, of)| (name.to_owned(), of.to_owned())).collect();
        let _ = events.send(Event::Finished { result, variables });
    }
    Ok(())
}

fn start_evcxr(folder: &BuildFolder, private_dir: &Path, events: Sender<Event>) -> Result<CommandContext> {
    // evcxr would take that file in place of the one below, and build in a cold folder.
    if Path::new("evcxr.toml").exists() {
        bail!(
            "the notebook's folder holds an evcxr.toml, which would change how the rank runtime is built\n\
             help: move the notebook to another folder, or rename that file"
        );
    }
    let settings = format!("[evcxr]\ntmpdir = {}\n", serde_json::Value::from(folder.cell_dir().to_string_lossy()));
    std::fs::write(private_dir.join("evcxr.toml"), settings)?;

    let socket = private_dir.join("relay.sock");
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket).context("cannot make the relay's socket")?;
    std::thread::spawn(move || relay::listen(listener, |cell| drop(events.send(Event::Compiled(cell)))));

    let mut child = Command::new(crate::own_program());
    child.arg("internal").arg("relay").arg(socket);
    // Its output channels are dropped here: evcxr would wait for them to be drained, and the relay prints nothing.
    let (context, _) =
        EvalContext::with_subprocess_command(child).map_err(|error| anyhow!("evcxr cannot start: {error}"))?;
    Ok(CommandContext::with_eval_context(context))
}

/// The variable is there to make rust-analyzer do its slow first inference now. No rank runs this code.
fn load_prelude(evcxr: &mut CommandContext, folder: &BuildFolder) -> Result<()> {
    let code = format!(
        ":linker system\n:dep {}\n\
         use rankbook::prelude::*;\n\
         let warm = Mlp::new(&[1, 1], Params::new(Precision::F32, 0).builder()).or_fail_cell();",
        folder.dependency()
    );
    evcxr
        .execute(&code)
        .map(drop)
        .map_err(|error| anyhow!("the prelude does not compile in {}: {error}", folder.path().display()))
}
