use std::io::{Write, stdout};

use anyhow::{Result, bail};
use rankbook_runs::diff::Diff;
use rankbook_runs::{Run, State, Store, text};

#[derive(clap::Args)]
pub struct Args {
    a: String,
    b: String,
    /// The greatest difference between two losses that still counts as agreement
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = parse_tolerance, allow_negative_numbers = true)]
    tolerance: f32,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
    /// Shows the lines of cells that differ, and not only their numbers
    #[arg(long)]
    with_cells: bool,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let open = |wanted: &str| -> Result<Run> {
            let mut run = store.open(&store.find(wanted)?)?;
            store.add_ancestry(&mut run)?;
            Ok(run)
        };
        let (a, b) = (open(&self.a)?, open(&self.b)?);
        let diff = Diff::new([&a, &b], self.tolerance);
        let shown = if self.json { format!("{:#}\n", diff.json(self.with_cells)) } else { diff.text(self.with_cells) };
        a.check().and(b.check())?;
        if diff.compared_steps == 0 {
            bail!(
                "the runs {} and {} have no step in common, so their losses cannot be compared",
                a.header.id,
                b.header.id
            );
        } else if a.header.id == b.header.id {
            eprintln!(
                "note: both are the run {}. A name stands for its newest run, and `rankbook runs` lists the ids.",
                a.header.id
            );
        }
        let printed = stdout().write_all(shown.as_bytes());
        match diff.parting {
            Some(parting) => bail!("the losses differ at step {}", text::count(parting.step)),
            None => match [&a, &b].into_iter().find(|run| {
                matches!(run.state, State::Failed | State::Crashed) && run.steps() < a.steps().max(b.steps())
            }) {
                Some(run) => bail!(
                    "the run {} has {} after step {}, before the other one's end",
                    run.header.id,
                    run.state,
                    text::count(run.steps())
                ),
                None => Ok(printed?),
            },
        }
    }
}

fn parse_tolerance(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|tolerance: &f32| *tolerance >= 0.0).ok_or("it must be a number of 0 or more, as in 1e-5")
}
