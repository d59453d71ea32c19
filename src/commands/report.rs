use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail};
use rankbook_runs::findings::{self, Level};
use rankbook_runs::text::escape_controls;
use rankbook_runs::{Run, State, Store, report};

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
    /// Prints one JSON object, or an array for several runs
    #[arg(long)]
    json: bool,
    /// Also writes one page with plots, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Shows what a lost rank last printed
    #[arg(long)]
    with_cells: bool,
    /// Exits with 1 if a run has failed or crashed, or a finding is an error
    #[arg(long)]
    check: bool,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let mut runs: Vec<Run> = Vec::new();
        for wanted in &self.runs {
            let mut run = store.load_with_ancestry(&store.find(wanted)?)?;
            if !self.with_cells {
                run.forget_cells();
            }
            runs.push(run);
        }
        let text = match (&runs[..], self.json) {
            ([run], true) => format!("{:#}\n", report::json(run)),
            ([run], false) => report::text(run),
            (several, true) => format!("{:#}\n", serde_json::Value::from_iter(several.iter().map(report::json))),
            (several, false) => report::text_of_several(several),
        };
        let page = || if let [run] = &runs[..] { report::html(run) } else { report::html_of_several(&runs) };
        let page = self.html.map(|path| (path, page()));
        runs.iter().try_for_each(Run::check)?;
        if let Some((path, page)) = page {
            super::export::write_file(&runs[0], &path, |mut file| file.write_all(page.as_bytes()))?;
        }
        let printed = stdout().write_all(text.as_bytes());
        runs.iter().filter(|_| self.check).try_for_each(check)?;
        Ok(printed?)
    }
}

fn check(run: &Run) -> Result<()> {
    let id = &run.header.id;
    if let Some(finding) = findings::until(run, run.steps()).iter().find(|it| it.kind.level() == Level::Error) {
        bail!("the run {id} has a finding of error level: {}", finding.kind);
    } else if matches!(run.state, State::Failed | State::Crashed) {
        bail!("the run {id} has {}: {}", run.state, escape_controls(run.reason.as_deref().unwrap_or_default()));
    }
    Ok(())
}
