//! The `rankbook` program: one file for each subcommand.

mod commands;
mod finding_hook;
#[cfg(feature = "kernel")]
mod runner;
mod watcher;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use rankbook_runs::Store;

/// A Jupyter kernel that runs each Rust cell on N training ranks, and a dashboard over what they record.
#[derive(Parser)]
#[command(version, after_help = "RUN is an id, the start of one, a name, `latest`, or the path of a sealed run.")]
struct Cli {
    /// The folder of runs [default: RANKBOOK_STORE, or rankbook/runs in your data folder]
    #[arg(long, global = true, value_name = "DIR")]
    store: Option<PathBuf>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a notebook through the kernel and prints its output
    #[cfg(feature = "kernel")]
    Run(commands::run::Args),
    /// Fetches and builds what a notebook needs, so that its job needs no network
    #[cfg(feature = "kernel")]
    Prepare(commands::prepare::Args),
    /// Registers the kernel with Jupyter and builds the rank runtime
    #[cfg(feature = "kernel")]
    Install(commands::install::Args),
    /// The kernel, as Jupyter starts it
    #[cfg(feature = "kernel")]
    Kernel(commands::kernel::Args),
    /// Runs a PyTorch job, and records it for the dashboard
    Record(commands::record::Args),
    /// Writes an example notebook
    New(commands::new::Args),
    /// Shows a run live; with no RUN, follows the newest
    Watch(commands::watch::Args),
    /// Plays a run back in the dashboard
    Replay(commands::replay::Args),
    /// Replays a recorded run that has a bad batch and a straggler
    Demo(commands::demo::Args),
    /// Lists the runs
    Runs(commands::runs::Args),
    /// Sums up a run, or compares several
    Report(commands::report::Args),
    /// Says how two runs differ, and exits with 1 if their losses do
    Diff(commands::diff::Args),
    /// Writes a run for another program, or as one file
    Export(commands::export::Args),
    /// Adds a run from TensorBoard's event files, CSV or a sealed file, and prints its id
    Import(commands::import::Args),
    /// Gives a run another name
    Rename(commands::manage_runs::Rename),
    /// Deletes runs that have ended
    Delete(commands::manage_runs::Delete),
    /// Deletes old runs, but no parent of one that is kept
    Prune(commands::manage_runs::Prune),
    /// Checks this machine, and says how to mend what is missing
    Doctor,
    /// Prints a shell's completions
    Completions(commands::completions::Args),
    #[command(hide = true, subcommand)]
    Internal(commands::internal::Command),
}

/// A mistake in how the program was called. The program exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UsageError(String);

/// The job was signalled to end, and can be run again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Preempted(String);

/// This is `EX_TEMPFAIL` of sysexits.h, which tells a scheduler to try again.
const PREEMPTED_EXIT_CODE: u8 = 75;

fn main() -> ExitCode {
    let Err(error) = dispatch(Cli::parse()) else { return ExitCode::SUCCESS };
    // A broken pipe means that the reader, such as `head`, has all that it wants.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    // `eprintln!` would panic if the terminal is gone.
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    ExitCode::from(if error.is::<Preempted>() { PREEMPTED_EXIT_CODE } else { 1 + u8::from(error.is::<UsageError>()) })
}

fn open_store(named: Option<PathBuf>) -> Result<Store> {
    let path = named.or_else(|| std::env::var_os("RANKBOOK_STORE").filter(|path| !path.is_empty()).map(PathBuf::from));
    Ok(Store::at(path)?.salvaging_with(vec![std::env::current_exe()?.into(), "internal".into(), "salvage".into()]))
}

fn dispatch(cli: Cli) -> Result<()> {
    let store = || open_store(cli.store.clone());
    match cli.command {
        #[cfg(feature = "kernel")]
        Command::Run(args) => args.run(&store()?),
        #[cfg(feature = "kernel")]
        Command::Install(args) => args.run(cli.store.as_deref()),
        #[cfg(feature = "kernel")]
        Command::Kernel(args) => args.run(store()?),
        #[cfg(feature = "kernel")]
        Command::Prepare(args) => args.run(),
        Command::Record(args) => args.run(store()),
        Command::New(args) => args.run(),
        Command::Watch(args) => args.run(cli.store.as_deref(), store),
        Command::Demo(args) => args.run(),
        Command::Completions(args) => args.run(),
        Command::Replay(args) => args.run(&store()?),
        Command::Runs(args) => args.run(&store()?),
        Command::Report(args) => args.run(&store()?),
        Command::Diff(args) => args.run(&store()?),
        Command::Export(args) => args.run(&store()?),
        Command::Import(args) => args.run(&store()?),
        Command::Rename(args) => args.run(&store()?),
        Command::Delete(args) => args.run(&store()?),
        Command::Prune(args) => args.run(&store()?),
        Command::Doctor => commands::doctor::run(store()),
        Command::Internal(command) => command.run(),
    }
}
