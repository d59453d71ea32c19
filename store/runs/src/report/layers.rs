//! The report's heat maps of layers by steps.

use std::fmt::Write;

use crate::layers::HeatScale;
use crate::plot::{columns_of, safe};
use crate::text::{number, step_range};
use crate::{LayerFigure, Name, Run};

/// A model with more tensors than this is shown by its blocks, and at most this many of those.
const MAX_TENSORS: usize = 24;
const MAX_BLOCKS: usize = 150;
const COLUMNS: u64 = 64;

pub(super) fn heat_maps(run: &Run) -> String {
    let (tensors, blocks) = (crate::layers::tensors(run), crate::layers::blocks(run));
    let by_block = tensors.len() > MAX_TENSORS && !blocks.is_empty();
    let (names, key): (_, fn(_, _) -> Name) = if by_block { (blocks, Name::Block) } else { (tensors, Name::Tensor) };
    let columns = columns_of(run, COLUMNS);
    let Some(first) = columns.first().filter(|_| !names.is_empty()) else { return String::new() };
    let mut html = format!(
        "<p class=\"quiet\">Each row goes through {}, from left to right. A red cell is exactly 0, or not finite.</p>",
        step_range([*first.start(), run.steps()])
    );
    for figure in LayerFigure::ALL {
        let rows = names.iter().take(MAX_BLOCKS).map(|name| (name, run.series(&key(figure, name.to_string()), 0)));
        let scale = HeatScale::new(figure, rows.clone().map(|(_, series)| series.extent(0..=u64::MAX)));
        let keys = scale.legend().map(|(level, label)| {
            format!(r#" <span><i style="background:{}"></i>{label}</span>"#, colour(Some(level)))
        });
        let _ = write!(
            html,
            r#"<figure><figcaption><b>{}</b>{}</figcaption><table class="layers">"#,
            figure.title(),
            String::from_iter(keys)
        );
        for (name, series) in rows {
            let values =
                columns.iter().enumerate().filter_map(|(x, steps)| Some((x, series.sample_for(steps.clone())?)));
            let cells = Vec::from_iter(values.map(|(x, value)| (x, scale.level(value))));
            let stretches = cells.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1);
            let rects = stretches.map(|it| {
                format!(r#"<rect x="{}" width="{}" height="1" fill="{}"/>"#, it[0].0, it.len(), colour(it[0].1))
            });
            let _ = writeln!(
                html,
                r#"<tr><td>{}</td><td><svg viewBox="0 0 {} 1" preserveAspectRatio="none" shape-rendering="crispEdges">{}</svg></td><td class="r">{}</td></tr>"#,
                safe(name).replace('.', ".<wbr>"),
                columns.len(),
                String::from_iter(rects),
                series.last_in(0..=u64::MAX).map(|(_, value)| number(value)).unwrap_or_default()
            );
        }
        html += "</table></figure>";
    }
    html.extend(
        names.len().checked_sub(MAX_BLOCKS + 1).map(|more| format!("<p>{} more are in the CSV export.</p>", more + 1)),
    );
    html
}

fn colour(level: Option<usize>) -> String {
    let [red, green, blue] = level.map_or([0xe5, 0x48, 0x4d], |level| HeatScale::COLOURS[level]);
    format!("#{red:02x}{green:02x}{blue:02x}")
}
