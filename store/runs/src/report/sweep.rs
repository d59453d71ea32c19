//! The report of several runs, which ranks them by their evaluations and shows the settings that differ.

use rankbook_events::series;

use super::html::{page, table, troubles};
use super::{ReportTable, median_step};
use crate::evaluations::{best_first, metric_names};
use crate::plot::{self, MAX_OVERLAID, safe};
use crate::text::{self, count, number};
use crate::{Ending, Run, diff, findings, settings};

const MAX_METRICS: usize = 12;
const FINDINGS_PER_RUN: usize = 3;

/// The runs, the best first, each with its ending and a short label that no other has.
struct Sweep<'a> {
    runs: Vec<(&'a Run, Ending, String)>,
    metrics: Vec<String>,
}

pub fn text_of_several(runs: &[Run]) -> String {
    let sweep = Sweep::of(runs);
    let tables = [sweep.results(), sweep.settings(), sweep.timings()].into_iter().filter(|table| table.1.len() > 1);
    let tables = Vec::from_iter(tables.map(|ReportTable(alignment, rows, _)| text::table(&alignment, &rows)));
    format!("{}\n\n{}", text::escape_controls(&sweep.headline()), tables.join("\n"))
}

pub fn html_of_several(runs: &[Run]) -> String {
    let sweep = Sweep::of(runs);
    let labelled = Vec::from_iter(sweep.runs.iter().map(|(run, _, label)| (*run, label.clone())));
    let chart = |name: &str| plot::overlay(name, &labelled).map(|chart| chart.html()).unwrap_or_default();
    let mut body = format!("<p>{}</p>{}", safe(&sweep.headline()), table(&sweep.results(), true));
    if runs.len() > MAX_OVERLAID {
        body += &format!("<p>The charts show the first {MAX_OVERLAID} of these runs.</p>");
    }
    let troubled = sweep.runs.iter().filter(|(run, ending, _)| run.reason.is_some() || alarm(ending).is_some());
    let troubled = troubled.map(|(run, _, label)| {
        format!("<p><b>{}</b></p>{}", safe(label), troubles(run, &findings::until(run, run.steps()), FINDINGS_PER_RUN))
    });
    let sections = [
        ("Evaluations", sweep.metrics.iter().map(|name| chart(name)).collect()),
        ("Training", chart(series::LOSS)),
        ("Findings", troubled.collect()),
        ("Settings that differ", table(&sweep.settings(), true)),
        ("Time and memory", table(&sweep.timings(), true)),
    ];
    page(&format!("{} runs", runs.len()), body, sections)
}

fn alarm(ending: &Ending) -> Option<findings::Kind> {
    ending.worst_finding.filter(|kind| kind.level() != findings::Level::Note)
}

impl<'a> Sweep<'a> {
    fn of(runs: &'a [Run]) -> Self {
        let setups = Vec::from_iter(runs.iter().map(|run| &run.header.setup));
        let has_one_name = setups.iter().all(|setup| setup.name == setups[0].name);
        let names = setups.iter().zip(settings::labels(&setups)).map(|(setup, differing)| {
            let is_shared = setups.iter().filter(|other| other.name == setup.name).count() > 1;
            let parts = [Some(setup.name.clone()).filter(|_| !has_one_name), Some(differing).filter(|_| is_shared)];
            Vec::from_iter(parts.into_iter().flatten()).join(" ")
        });
        let names = Vec::from_iter(names);
        let label =
            |run: &Run, name: &String| match name.is_empty() || names.iter().filter(|it| *it == name).count() > 1 {
                true => format!("{name} {:.6}", run.header.id).trim().to_owned(),
                false => name.clone(),
            };
        let mut runs = Vec::from_iter(runs.iter().zip(&names).map(|(run, name)| (run, run.ending(), label(run, name))));
        let metrics = metric_names(runs.iter().flat_map(|(_, ending, _)| ending.evaluations()));
        let metrics = Vec::from_iter(metrics.into_iter().take(MAX_METRICS).map(String::from));
        if let Some(metric) = metrics.first() {
            runs.sort_by(|a, b| best_first(metric, a.1.score(metric), b.1.score(metric)));
        }
        Self { runs, metrics }
    }

    fn headline(&self) -> String {
        let (_, ending, label) = &self.runs[0];
        match self.metrics.first().and_then(|metric| Some((metric, ending.evaluation(metric)?.best?))) {
            Some((metric, best)) => format!("The best {metric} is {}, in the run {label}.", number(best)),
            None => "No run has an evaluation to rank it by. The last training loss is that of one batch.".to_owned(),
        }
    }

    fn table(&self, titles: Vec<String>, alignment: String, row: impl Fn(&Run, &Ending) -> Vec<String>) -> ReportTable {
        let rows = self.runs.iter().map(|(run, ending, label)| [vec![label.clone()], row(run, ending)].concat());
        ReportTable(
            format!("l{alignment}"),
            [[vec!["run".to_owned()], titles].concat()].into_iter().chain(rows).collect(),
            0,
        )
    }

    fn results(&self) -> ReportTable {
        let mut titles =
            Vec::from_iter(self.metrics.iter().flat_map(|name| [format!("best {name}"), "last".to_owned()]));
        let alignment = "r".repeat(titles.len()) + "rrlll";
        titles.extend(["last loss", "steps", "state", "finding", "id"].map(String::from));
        self.table(titles, alignment, |run, ending| {
            let values =
                self.metrics.iter().flat_map(|name| ending.evaluation(name).map_or([None; 2], |it| [it.best, it.last]));
            let finding = alarm(ending).map(|kind| kind.to_string()).unwrap_or_default();
            let loss = ending.last_loss.clone().unwrap_or_default();
            let rest = [loss, count(ending.steps), ending.state.to_string(), finding, run.header.id.clone()];
            values.map(|value| value.map_or("-".to_owned(), number)).chain(rest).collect()
        })
    }

    fn settings(&self) -> ReportTable {
        let differing =
            settings::differences(&Vec::from_iter(self.runs.iter().map(|(run, ..)| diff::settings_of(run))));
        let titles =
            ["setting".to_owned()].into_iter().chain(self.runs.iter().map(|(.., label)| label.clone())).collect();
        let rows = differing.into_iter().map(|(name, values)| {
            [name].into_iter().chain(values.into_iter().map(|value| value.unwrap_or("-".to_owned()))).collect()
        });
        ReportTable("l".repeat(self.runs.len() + 1), [titles].into_iter().chain(rows).collect(), 0)
    }

    fn timings(&self) -> ReportTable {
        self.table(["median step", "peak memory of a rank"].map(String::from).to_vec(), "rr".to_owned(), |run, _| {
            let memory = run.peak_mib(series::GPU_MEMORY_MIB).or(run.peak_mib(series::MEMORY_MIB));
            let cells = [median_step(run).map(text::duration), memory.map(|mib| format!("{mib:.0} MiB"))];
            cells.map(|cell| cell.unwrap_or("-".to_owned())).to_vec()
        })
    }
}
