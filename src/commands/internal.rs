//! The hidden subcommands that rankbook starts as child processes. They may change in any release.

use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    #[cfg(feature = "kernel")]
    Rank { runtime: PathBuf },
    #[cfg(feature = "kernel")]
    Relay { socket: PathBuf },
    #[cfg(feature = "kernel")]
    Agent { kernel_host: String, addresses: Vec<std::net::SocketAddr> },
    #[cfg(feature = "kernel")]
    Gpus,
    /// Compiles a notebook's cells for the GPU kit.
    #[cfg(feature = "kernel")]
    Precompile { notebook: PathBuf, list: PathBuf, capability: u32 },
    /// Prints, as JSON, the path of the first of these files that a model on the hub has.
    #[cfg(feature = "kernel")]
    Fetch {
        #[arg(long)]
        optional: bool,
        model: String,
        revision: String,
        names: Vec<String>,
    },
    /// Seals what a crash has left in a live run's folder.
    Salvage { folder: PathBuf },
    /// Serves this host's store to a `watch --via` on another host.
    Serve,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            #[cfg(feature = "kernel")]
            Self::Rank { runtime } => rankbook_server::become_rank(&runtime),
            #[cfg(feature = "kernel")]
            Self::Relay { socket } => Ok(rankbook_server::relay(&socket)?),
            #[cfg(feature = "kernel")]
            Self::Agent { kernel_host, addresses } => rankbook_server::agent(&kernel_host, &addresses),
            #[cfg(feature = "kernel")]
            Self::Gpus => rankbook_server::print_visible_gpus(),
            #[cfg(feature = "kernel")]
            Self::Precompile { notebook, list, capability } => {
                let notebook = crate::runner::Notebook::read(&notebook)?;
                let cells: Vec<_> = notebook.code_cells().into_iter().map(|cell| cell.source).collect();
                let devices = rankbook_server::Devices::Cuda(Some(capability));
                let mut printer = crate::runner::Printer::default();
                rankbook_server::precompile(&cells, &list, devices, &mut |line, done| printer.progress(line, done))
            }
            #[cfg(feature = "kernel")]
            Self::Fetch { optional, model, revision, names } => {
                let path = rankbook_server::hub::fetch(&model, &revision, &names, optional)?;
                Ok(serde_json::to_writer(std::io::stdout(), &path)?)
            }
            Self::Serve => {
                Ok(rankbook_runs::serve_viewer(|path| crate::open_store(path).map_err(|error| format!("{error:#}")))?)
            }
            Self::Salvage { folder } => Ok(rankbook_runs::salvage(&folder)?),
        }
    }
}
