//! A run's series as charts, for a notebook and for the HTML report, and its loss as a line of text.

mod axes;
mod chart;

use std::ops::RangeInclusive;

use rankbook_events::{Origin, Scaling, series};

use axes::YAxis;
use chart::{COLOURS, GREY, Line};
pub(crate) use chart::{Chart, safe};

use crate::findings::{self, Finding, Kind};
use crate::{Extent, Name, OfRank, OfRun, Run, Series, text};

pub(crate) const MAX_OVERLAID: usize = COLOURS.len();
const HEIGHT: u32 = 200;
const LOW_HEIGHT: u32 = 90;
const COLUMNS: u64 = 256;
const SPARK_COLUMNS: u64 = 40;
/// Of more ranks than there are colours, this many of the latest get a line in the chart of waits.
const LATEST_RANKS: usize = 3;

/// Draws each rank's loss, the loss scale if there is one, and the waits if a rank straggles. Returns `None` until the
/// run has a step.
pub fn for_notebook(run: &Run) -> Option<String> {
    let findings = findings::until(run, run.steps());
    let plot = Plot::of(run)?;
    let waits = findings.iter().any(|finding| finding.kind == Kind::Straggler).then(|| plot.waits()).flatten();
    Some(chart::picture(&Vec::from_iter([Some(plot.loss(&findings)), plot.scale(), waits].into_iter().flatten())))
}

pub fn sparkline(run: &Run) -> Option<String> {
    let losses = run.mean_losses();
    let own = run.first_step()..=run.steps();
    let means: Vec<_> = columns_of(run, SPARK_COLUMNS).into_iter().map(|steps| losses.extent(steps).mean()).collect();
    let scale = run.scale_after(run.steps()).filter(|_| run.header.setup.scaling != Scaling::Off);
    Some(format!(
        "loss {} {} {} over {}{}, {} skipped",
        text::number(losses.first_in(own.clone())?.1),
        text::bars(&means),
        text::number(losses.last_in(own.clone())?.1),
        text::step_range([*own.start(), *own.end()]),
        scale.map(|scale| format!(", scale {}", text::scale(scale))).unwrap_or_default(),
        text::count(run.skipped_in(own))
    ))
}

pub(crate) fn columns_of(run: &Run, most: u64) -> Vec<RangeInclusive<u64>> {
    let first = if run.is_imported() { 0 } else { run.first_step() };
    let width = run.steps().saturating_add(1).saturating_sub(first).div_ceil(most).max(1);
    (first..=run.steps())
        .step_by(width as usize)
        .map(|start| start..=start.saturating_add(width - 1).min(run.steps()))
        .collect()
}

/// Draws one series of several runs, each with its label.
pub(crate) fn overlay(shown: &str, runs: &[(&Run, String)]) -> Option<Chart> {
    let mut lines = Vec::new();
    for ((run, label), colour) in runs.iter().zip(COLOURS) {
        if let Some((plot, name)) = Plot::of(run).zip(run.find_series(shown)) {
            lines.push(plot.line(label.clone(), colour, &plot.extents(|steps| run.pooled(&name, steps))));
        }
    }
    let steps = [runs.iter().map(|(run, _)| run.inherited().0).min()?, runs.iter().map(|(run, _)| run.steps()).max()?];
    Some(Chart::new(shown, HEIGHT, steps, axis_for(&lines, &[]), lines))
}

/// A run's steps, cut into the columns of a chart.
pub(crate) struct Plot<'a> {
    run: &'a Run,
    columns: Vec<RangeInclusive<u64>>,
}

impl<'a> Plot<'a> {
    pub(crate) fn of(run: &'a Run) -> Option<Self> {
        Some(Self { run, columns: columns_of(run, COLUMNS) }).filter(|plot| !plot.columns.is_empty())
    }

    pub(crate) fn series(&self, name: &Name) -> Chart {
        let (run, by_rank) = (self.run, self.run.all(name));
        let joined = |all: &[&Series]| {
            self.extents(|steps| {
                all.iter().map(|series| series.extent(steps.clone())).fold(Extent::EMPTY, Extent::join)
            })
        };
        // The band spans every value of every rank, so that a spike of one step stays in sight.
        let band = match *name == run.loss_name() && by_rank.len() > COLOURS.len() && !run.is_imported() {
            true => joined(&[OfRun::LowestLoss, OfRun::HighestLoss].map(|edge| run.of_run(edge))),
            false => joined(&Vec::from_iter(by_rank)),
        };
        let lines = if by_rank.len() <= COLOURS.len() {
            let label = |rank| if name.is_by_rank() { format!("rank {rank}") } else { String::new() };
            Vec::from_iter(
                by_rank.iter().enumerate().map(|(rank, it)| self.line(label(rank), COLOURS[rank], &joined(&[it]))),
            )
        } else {
            let label = format!("mean of {} ranks", text::count(by_rank.len() as u64));
            let means = if *name == run.loss_name() { joined(&[run.mean_losses()]) } else { band.clone() };
            vec![self.line(label, COLOURS[0], &means)]
        };
        let spanned = || self.placed(&band).filter(|(_, extent)| extent.has_finite());
        let highs = spanned().map(|(step, extent)| (step, f64::from(extent.max)));
        let outline = highs.chain(spanned().rev().map(|(step, extent)| (step, f64::from(extent.min)))).collect();
        let mut chart = self.chart(name.shown().unwrap_or_default(), HEIGHT, axis_for(&lines, &band), lines);
        chart.band = outline;
        chart
    }

    /// Marks the loss in red where a finding is about it, and in grey where the loss scale has skipped a step in its
    /// normal search.
    pub(crate) fn loss(&self, findings: &[Finding]) -> Chart {
        let run = self.run;
        let about_the_loss = Vec::from_iter(findings.iter().filter(|finding| finding.kind.spoils_steps()));
        let is_covered =
            |steps: &RangeInclusive<u64>, [first, last]: [u64; 2]| *steps.start() <= last && first <= *steps.end();
        let mut chart = self.series(&run.loss_name());
        let (mut kinds, mut routine) = (std::collections::BTreeSet::new(), 0);
        for steps in &self.columns {
            let skipped = run.skipped_in(steps.clone());
            // A long finding is marked where it begins and where it skips steps, so that the curve stays in sight.
            let marked = |it: &Finding| if skipped > 0 { it.steps } else { [it.steps[0]; 2] };
            let found = about_the_loss.iter().find(|it| is_covered(steps, marked(it))).map(|it| it.kind.to_string());
            let is_not_finite = run.worst_origin_in(steps.clone()) == Some(Origin::Forward)
                || run.mean_losses().extent(steps.clone()).not_finite > 0;
            if let Some(kind) = found.or(is_not_finite.then(|| "not finite".to_owned())) {
                kinds.insert(kind);
                chart.trouble.0.push(middle(steps));
            } else if skipped > 0 {
                routine += skipped;
                chart.routine.0.push(middle(steps));
            }
        }
        chart.trouble.1 = Vec::from_iter(kinds).join(", ");
        chart.routine.1 = format!("{} routine skips", text::count(routine));
        chart
    }

    pub(crate) fn scale(&self) -> Option<Chart> {
        let scales =
            Some(self.run.whole(series::LOSS_SCALE)).filter(|_| self.run.header.setup.scaling != Scaling::Off)?;
        let scales = self.extents(|steps| scales.extent(steps));
        // Where the scale moved within a column, the line goes first to the end that is nearer its last value.
        let mut points: Vec<(f64, f64)> = Vec::new();
        for (step, scale) in self.placed(&scales).filter(|(_, scale)| scale.has_finite()) {
            let mut ends = [scale.max, scale.min].map(f64::from);
            let last = points.last().map_or(ends[0], |(_, last)| *last);
            ends.sort_by(|a, b| (a / last).ln().abs().total_cmp(&(b / last).ln().abs()));
            points.extend([(step, last), (step, ends[0]), (step, ends[1])]);
        }
        points.dedup();
        let axis = YAxis::powers_of_two(scales.into_iter().fold(Extent::EMPTY, Extent::join));
        Some(self.chart("loss scale", LOW_HEIGHT, axis, vec![Line { label: String::new(), colour: GREY, points }]))
    }

    /// Draws how long the first rank to arrive waits for each rank. The ranks' step times cannot show that, since all
    /// end together.
    pub(crate) fn waits(&self) -> Option<Chart> {
        let by_rank = Some(self.run.all(&Name::OfRank(OfRank::Wait))).filter(|all| all.len() > 1)?;
        let waits = Vec::from_iter(by_rank.iter().map(|series| self.extents(|steps| series.extent(steps))));
        let longest = |column: usize| waits.iter().filter_map(|own| own[column].mean()).fold(0.0, f32::max);
        let longest = Vec::from_iter((0..self.columns.len()).map(longest));
        let lateness = |own: &Vec<Extent>| {
            let columns = own.iter().zip(&longest);
            Vec::from_iter(
                columns.map(|(own, longest)| own.mean().map_or(Extent::EMPTY, |own| Extent::of(longest - own))),
            )
        };
        let mut late = Vec::from_iter(waits.iter().map(lateness).enumerate());
        if late.len() > COLOURS.len() {
            let total = |extents: &[Extent]| extents.iter().map(|extent| extent.sum).sum::<f64>();
            late.sort_by(|a, b| total(&b.1).total_cmp(&total(&a.1)));
            late.truncate(LATEST_RANKS);
        }
        let lines =
            late.iter().zip(COLOURS).map(|((rank, own), colour)| self.line(format!("rank {rank}"), colour, own));
        // The axis reaches a whole step, so that a wait that does not matter looks small.
        let step_ms = self.run.of_run(OfRun::StepUs).extent(0..=u64::MAX).mean().unwrap_or(0.0) / 1e3;
        let axis = YAxis::linear(0.0, longest.iter().copied().fold(step_ms, f32::max).into());
        Some(self.chart("ms a step that the others wait for", LOW_HEIGHT, axis, lines.collect()))
    }

    fn chart(&self, title: &str, height: u32, axis: YAxis, lines: Vec<Line>) -> Chart {
        Chart::new(title, height, [self.run.inherited().0, self.run.steps().max(1)], axis, lines)
    }

    fn extents(&self, of: impl Fn(RangeInclusive<u64>) -> Extent) -> Vec<Extent> {
        self.columns.iter().cloned().map(of).collect()
    }

    /// Pairs each column's middle step with its extent.
    fn placed<'b>(&'b self, extents: &'b [Extent]) -> impl DoubleEndedIterator<Item = (f64, &'b Extent)> {
        self.columns.iter().map(middle).zip(extents)
    }

    fn line(&self, label: String, colour: &'static str, extents: &[Extent]) -> Line {
        let points = self.placed(extents).filter_map(|(step, extent)| Some((step, extent.mean()?.into())));
        Line { label, colour, points: points.collect() }
    }
}

fn middle(steps: &RangeInclusive<u64>) -> f64 {
    (*steps.start() as f64).midpoint(*steps.end() as f64)
}

fn axis_for(lines: &[Line], band: &[Extent]) -> YAxis {
    let means = Vec::from_iter(lines.iter().flat_map(|line| &line.points).map(|(_, value)| *value as f32));
    let all = means.iter().copied().map(Extent::of).chain(band.iter().copied()).fold(Extent::EMPTY, Extent::join);
    YAxis::fitting(&means, all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::State;
    use crate::fixture::Fixture;

    #[test]
    fn the_text_has_the_losses_the_scale_and_the_skips() {
        let losses = [(1, 8.0), (2, 4.0), (4, 1.0)].into_iter();
        let fixture = losses.fold(Fixture::healthy(1, 4), |fixture, (step, loss)| fixture.loss_at(step, 0, loss));
        assert_eq!(
            sparkline(&fixture.overflow([3], Origin::Forward, &[0]).run(State::Live)).unwrap(),
            "loss 8.000 █▄ ▁ 1.000 over steps 1-4, scale 32768, 1 skipped"
        );
    }

    #[test]
    fn any_run_has_a_picture() {
        for (fixture, expected) in [
            (Fixture::healthy(1, 1).loss_at(1, 0, 0.0), "rank 0"),
            (Fixture::healthy(2, 9).overflow(1..=9, Origin::Forward, &[0, 1]), "not finite"),
            (Fixture::healthy(2, 9).loss_at(2, 0, f32::MAX).loss_at(3, 0, 1e-45), "rank 1"),
            (Fixture::healthy(2, 9).loss_at(2, 0, f32::MAX).loss_at(3, 0, f32::MIN), "rank 1"),
            (Fixture::healthy(1000, 3).scaling(Scaling::Off), "mean of 1,000 ranks"),
            (Fixture::healthy(2, 14_000).loss_at(9_001, 1, 20_000.0), "10000"),
        ] {
            let svg = for_notebook(&fixture.run(State::Live)).unwrap();
            assert!(svg.contains(expected) && svg.len() < 100_000, "{svg}");
        }
    }

    #[test]
    fn only_trouble_is_red() {
        let picture = |fixture: &Fixture| for_notebook(&fixture.run(State::Live)).unwrap();
        let red_lines = |svg: &str| {
            svg.split('<').find(|tag| tag.starts_with("path") && tag.contains(chart::RED)).unwrap().matches('V').count()
        };
        let few = Fixture::healthy(2, 3000).overflow([100, 200, 300], Origin::Backward, &[0]);
        assert!(picture(&few).contains("3 routine skips") && red_lines(&picture(&few)) == 0);
        let spoiled = picture(&few.overflow([1550], Origin::Forward, &[1]));
        assert!(spoiled.contains("bad-batch") && spoiled.contains("3 routine skips") && red_lines(&spoiled) == 1);
    }
}
