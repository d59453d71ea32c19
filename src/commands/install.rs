use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rankbook_server::{BuildFolder, BuildProgress};
use serde_json::json;

use crate::runner::Printer;

#[derive(clap::Args)]
pub struct Args {
    /// Installs under DIR/share/jupyter, such as a virtual environment's, and not for this user
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
}

impl Args {
    /// If `store` is given, it becomes a part of the command line with which Jupyter starts the kernel.
    pub fn run(self, store: Option<&Path>) -> Result<()> {
        let jupyter = self.prefix.map(|prefix| prefix.join("share/jupyter"));
        let jupyter =
            jupyter.or_else(|| std::env::var_os("JUPYTER_DATA_DIR").filter(|path| !path.is_empty()).map(PathBuf::from));
        let jupyter = jupyter.or_else(|| Some(dirs::data_dir()?.join("jupyter")));
        let folder = jupyter.context("there is no home folder\nhelp: give --prefix DIR")?.join("kernels/rankbook");

        let mut argv = vec![std::env::current_exe()?, "kernel".into(), "{connection_file}".into()];
        if let Some(store) = store {
            argv.extend(["--store".into(), std::path::absolute(store)?]);
        }
        let argv = serde_json::to_value(argv).context("Jupyter needs paths in UTF-8")?;
        // Jupyter must interrupt by message, because a signal would reach cargo too.
        let spec =
            json!({ "argv": argv, "display_name": "Rust (rankbook)", "language": "rust", "interrupt_mode": "message" });
        let written = std::fs::create_dir_all(&folder)
            .and_then(|()| std::fs::write(folder.join("kernel.json"), format!("{spec:#}\n")));
        written.with_context(|| format!("cannot write the kernel into {}", folder.display()))?;
        println!("Registered the kernel `rankbook` in {}.", folder.display());

        let mut printer = Printer::default();
        let built = BuildFolder::prepare(&mut |progress| {
            let is_building = matches!(progress, BuildProgress::Crates { done, total, .. } if done < total);
            printer.progress(&progress.to_string(), !is_building);
            true
        });
        printer.clear_progress();
        println!("The rank runtime is ready in {}.", built?.path().display());
        Ok(())
    }
}
