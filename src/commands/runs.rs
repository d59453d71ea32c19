use std::io::{Write, stdout};

use anyhow::Result;
use rankbook_events::series;
use rankbook_runs::evaluations::{best_first, metric_names};
use rankbook_runs::{Entry, Listing, Store, report, settings, text};

use crate::UsageError;

#[derive(clap::Args)]
pub struct Args {
    /// Lists only the runs whose names hold this text
    name: Option<String>,
    /// Puts the best run first, by an evaluation such as eval/accuracy, or by `loss` for the last training loss
    #[arg(long, value_name = "METRIC")]
    sort: Option<String>,
    /// Prints a JSON array
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let Listing { mut runs, unreadable } = store.list()?;
        unreadable.iter().for_each(|error| eprintln!("warning: {error}"));
        runs.retain(|entry| self.name.as_ref().is_none_or(|name| entry.header.setup.name.contains(name)));
        let known = metric_names(runs.iter().flat_map(|entry| entry.ending.evaluations()));
        let metric = match self.sort.as_ref().filter(|_| !runs.is_empty()) {
            Some(wanted) => Some(find_metric(wanted, &known)?),
            None => known.first().map(|name| name.to_string()),
        };
        if let Some(metric) = metric.as_ref().filter(|_| self.sort.is_some()) {
            runs.sort_by(|a, b| best_first(metric, a.ending.score(metric), b.ending.score(metric)));
        }
        let text = if self.json {
            format!("{:#}\n", runs.iter().map(report::entry_json).collect::<serde_json::Value>())
        } else if runs.is_empty() {
            let named = self.name.map(|name| format!(" with {name:?} in their names")).unwrap_or_default();
            format!("There are no runs{named} in {}.\n", store.path().display())
        } else {
            table(&runs, metric.as_deref())
        };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

/// `accuracy` also finds `eval/accuracy`.
fn find_metric(wanted: &str, known: &[&str]) -> Result<String, UsageError> {
    let all = [known, &[series::LOSS]].concat();
    let names = [wanted.to_owned(), format!("{}{wanted}", series::EVALUATIONS)];
    names.into_iter().find(|name| all.contains(&name.as_str())).ok_or_else(|| {
        UsageError(text::escape_controls(&format!("no run has the metric {wanted}; they have {}", all.join(", "))))
    })
}

fn table(runs: &[Entry], metric: Option<&str>) -> String {
    let labels = settings::labels(&Vec::from_iter(runs.iter().map(|entry| &entry.header.setup)));
    let mut titles = ["id", "name", "state", "ranks", "type", "steps", "started"].map(String::from).to_vec();
    titles.extend(match metric {
        Some(series::LOSS) => vec!["last loss".to_owned()],
        Some(metric) => vec![format!("best {metric}"), "last".to_owned()],
        None => Vec::new(),
    });
    let alignment = format!("lllrlrl{}l", "r".repeat(titles.len() - 7));
    titles.extend(labels.iter().any(|label| !label.is_empty()).then(|| "settings that differ".to_owned()));
    let row = |(Entry { header, ending, .. }, label): (&Entry, String)| {
        let setup = &header.setup;
        let values = match metric {
            Some(series::LOSS) => vec![ending.score(series::LOSS)],
            Some(metric) => ending.evaluation(metric).map_or([None; 2], |it| [it.best, it.last]).to_vec(),
            None => Vec::new(),
        };
        let (steps, started) = (text::count(ending.steps), text::local_time(header.started));
        let facts = [
            header.id.clone(),
            setup.name.clone(),
            ending.state.to_string(),
            setup.ranks.to_string(),
            setup.precision.clone(),
            steps,
            started,
        ];
        facts
            .into_iter()
            .chain(values.into_iter().map(|it| it.map_or("-".to_owned(), text::number)))
            .chain([label])
            .collect()
    };
    text::table(&alignment, &Vec::from_iter([titles].into_iter().chain(runs.iter().zip(labels).map(row))))
}
