use std::path::PathBuf;

use anyhow::Result;
use rankbook_server::Devices;

use crate::runner::{Notebook, Printer};

#[derive(clap::Args)]
pub struct Args {
    notebook: PathBuf,
    /// Builds for GPUs: this host's, or those of a compute capability such as 90
    #[arg(long, value_name = "CAPABILITY", require_equals = true, value_parser = parse_capability)]
    cuda: Option<Option<u32>>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let cells: Vec<_> = Notebook::read(&self.notebook)?.code_cells().into_iter().map(|cell| cell.source).collect();
        let devices = self.cuda.map_or(Devices::LikeThisHost, Devices::Cuda);
        let mut printer = Printer::default();
        let prepared =
            rankbook_server::prepare(&self.notebook, &cells, devices, &mut |line, done| printer.progress(line, done));
        printer.clear_progress();
        prepared.map(|()| println!("{} is ready to run with no network.", self.notebook.display()))
    }
}

fn parse_capability(text: &str) -> Result<u32, &'static str> {
    text.replace('.', "").parse().ok().filter(|number| (10..1000).contains(number)).ok_or("it must be like 90 or 9.0")
}
