//! A comparison of two runs, as text and as JSON. The text of cells is shown only if `with_cells` asks for it.

use std::fmt::Write;

use rankbook_events::RankSet;
use serde_json::{Value, json};

use super::cells::ChangedCell;
use super::{Diff, LayerDifference, Parting};
use crate::report::json_number;
use crate::settings::Difference;
use crate::text::{self, count, escape_controls, exact};

const SIDES: [&str; 2] = ["A", "B"];
const MAX_LINES_PER_CELL: usize = 10;

impl Diff<'_> {
    pub fn text(&self, with_cells: bool) -> String {
        let describe = |(side, run): (&str, &crate::Run)| {
            let steps = format!("{} steps", count(run.steps()));
            vec![side.to_owned(), run.header.id.clone(), run.header.setup.name.clone(), steps, run.state.to_string()]
        };
        let mut out = text::table("lllrl", &Vec::from_iter(SIDES.into_iter().zip(self.runs).map(describe)));
        let _ = write!(out, "\n{}\n", self.verdict());
        if let Some(LayerDifference { step, tensor, figure, values: [a, b] }) = &self.first_layer {
            let (tensor, figure) = (escape_controls(tensor), figure.title());
            let (step, a, b) = (count(*step), exact(*a), exact(*b));
            let _ = writeln!(
                out,
                "The first sample of the layers to differ is at step {step}, most in {tensor}: its {figure} is {a} against {b}."
            );
        }
        out += &section("setting", self.settings.clone());
        out += &section("version", self.versions.clone());
        out += &self.changed_cells(with_cells);
        out += &figures("last value", self.metrics(), text::number);
        out += &figures("mean time", self.times(), |ms| text::duration(ms * 1e3));
        out + &figures("peak memory", self.peak_memory(), |mib| format!("{mib:.0} MiB"))
    }

    pub fn json(&self, with_cells: bool) -> Value {
        let pairs =
            |all: &[Difference]| Value::from_iter(all.iter().map(|(name, values)| (name.clone(), json!(values))));
        let cells = SIDES.into_iter().zip(&self.cells).flat_map(|(side, cells)| {
            cells.iter().map(move |ChangedCell { number, lines }| {
                let (lines, texts): (Vec<_>, Vec<_>) = lines.iter().cloned().unzip();
                json!({ "run": side, "cell": number, "lines": lines, "text": with_cells.then_some(texts) })
            })
        });
        let layer = |it: &LayerDifference| json!({ "step": it.step, "tensor": it.tensor, "figure": it.figure.name(), "values": it.values.map(json_number) });
        let parting = self.parting.as_ref();
        json!({
            "runs": self.runs.map(|run| &run.header.id), "steps": self.runs.map(|run| run.steps()),
            "tolerance": json_number(self.tolerance), "first_step": parting.map(|it| it.step),
            "ranks": parting.map_or(&[][..], |it| &it.ranks), "losses": parting.map(|it| it.losses.map(json_number)),
            "first_layer": self.first_layer.as_ref().map(layer),
            "settings": pairs(&self.settings), "versions": pairs(&self.versions), "cells": Value::from_iter(cells),
            "metrics": json_figures(self.metrics()), "time_ms": json_figures(self.times()),
            "peak_memory_mib": json_figures(self.peak_memory()),
        })
    }

    fn verdict(&self) -> String {
        let Some(Parting { step, losses: [a, b], ranks }) = &self.parting else {
            let within =
                if self.tolerance > 0.0 { format!(" within {}", exact(self.tolerance)) } else { String::new() };
            let which = if self.runs[0].steps() == self.runs[1].steps() { "" } else { " that both runs have" };
            return format!("The losses agree{within} in all {} steps{which}.", count(self.compared_steps));
        };
        let ranks = if ranks.is_empty() { String::new() } else { format!(", on {}", RankSet::from(&ranks[..])) };
        format!("The losses part at step {}{ranks}. Their means are {} against {}.", count(*step), exact(*a), exact(*b))
    }

    fn changed_cells(&self, with_cells: bool) -> String {
        let mut out = String::new();
        for (side, ChangedCell { number, lines }) in
            SIDES.into_iter().zip(&self.cells).flat_map(|(side, all)| all.iter().map(move |it| (side, it)))
        {
            let numbers: RankSet = lines.iter().map(|(number, _)| *number).collect();
            let new = match lines.len() {
                0 => String::new(),
                1 => format!(", whose line {} is new", numbers.numbers()),
                _ => format!(", whose lines {} are new", numbers.numbers()),
            };
            let _ = writeln!(out, "Only {side} ran its cell {number}{new}.");
            for (number, line) in lines.iter().take(if with_cells { MAX_LINES_PER_CELL } else { 0 }) {
                let _ = writeln!(out, "{number:>5} | {}", escape_controls(line));
            }
        }
        match out.is_empty() {
            true => out,
            false => format!("\n{out}{}", if with_cells { "" } else { "--with-cells shows those lines.\n" }),
        }
    }
}

fn section(title: &str, rows: Vec<Difference>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let row = |(name, values): Difference| {
        [name].into_iter().chain(values.into_iter().map(|it| it.unwrap_or("-".to_owned()))).collect()
    };
    let titles = [title, SIDES[0], SIDES[1]].map(String::from).to_vec();
    format!("\n{}", text::table("lll", &Vec::from_iter([titles].into_iter().chain(rows.into_iter().map(row)))))
}

fn figures(
    title: &str,
    rows: impl IntoIterator<Item = (impl ToString, [Option<f32>; 2])>,
    show: fn(f32) -> String,
) -> String {
    let known = rows.into_iter().filter(|(_, values)| values.iter().any(Option::is_some));
    section(
        title,
        known.map(|(name, values)| (name.to_string(), values.map(|value| value.map(show)).to_vec())).collect(),
    )
}

fn json_figures(rows: impl IntoIterator<Item = (impl Into<String>, [Option<f32>; 2])>) -> Value {
    Value::from_iter(rows.into_iter().map(|(name, values)| (name, json!(values.map(|value| value.map(json_number))))))
}
