use rankbook_events::{FirstFault, Inspection, Role, SuspectRow, series};
use serde_json::{Value, json};

use crate::evaluations::Evaluation;
use crate::findings::{self, Finding, Kind};
use crate::{Entry, Extent, LayerFigure, Name, Note, NoteKind, Run, settings, text};

/// JSON has no NaN or infinity, so those are strings.
pub(crate) fn number(value: f32) -> Value {
    match text::exact(value) {
        name if !value.is_finite() => name.into(),
        _ if value.fract() == 0.0 && value.abs() < 1e18 => (value as i64).into(),
        // The value goes through text, so that 0.1 does not become 0.10000000149011612.
        shortest => shortest.parse::<f64>().ok().into(),
    }
}

/// One object of `rankbook runs --json`.
pub fn entry_json(Entry { header, ending, .. }: &Entry) -> Value {
    json!({
        "id": header.id, "name": header.setup.name, "state": ending.state, "ranks": header.setup.ranks,
        "steps": ending.steps, "parent": header.parent, "precision": header.setup.precision, "started": header.started,
        "settings": object(settings::flattened(&header.setup)),
        "evaluations": Value::from_iter(ending.evaluations().map(|it| (it.name.clone(), evaluation(it)))),
    })
}

pub fn json(run: &Run) -> Value {
    let header = &run.header;
    let steps = run.steps();
    let changes = run.scale_changes_in(1..=steps).iter();
    let changes =
        changes.map(|change| json!({ "step": change.step, "from": number(change.from), "to": number(change.to) }));
    let collectives = run.contents.calls.iter().map(|(op, totals)| {
        let [p50, p99] = [0.5, 0.99].map(|share| totals.durations_us.quantile(share).map(number));
        json!({ "op": op, "calls": totals.calls, "bytes": totals.bytes, "p50_us": p50, "p99_us": p99 })
    });
    let findings = findings::until(run, steps).into_iter().map(|finding| finding_json(run, &finding));
    let evaluations = run.evaluations().into_iter().map(|it| {
        let mut object = evaluation(&it);
        object["best_step"] = json!(run.best_step(&it));
        (it.name, object)
    });
    let (last_step, last) = run.mean_losses().last_in(0..=steps).unzip();
    let by_rank = (0..run.ranks()).map(|rank| run.series(&run.loss_name(), rank).at(last_step?).map(number));
    json!({
        "id": header.id, "name": header.setup.name, "parent": header.parent, "state": run.state, "reason": run.reason,
        "started": header.started, "ranks": run.ranks(), "backend": header.setup.backend,
        "precision": header.setup.precision, "steps": steps, "updates": run.updates_until(steps),
        "loss": {
            "first": run.mean_losses().first_in(0..=steps).map(|(_, loss)| number(loss)),
            "last": last.map(number),
            "last_by_rank": by_rank.collect::<Value>(),
        },
        "scale": { "last": run.scale_after(steps).map(number), "changes": changes.collect::<Value>() },
        "overflows": run.overflows_in(1..=steps),
        "collectives": collectives.collect::<Value>(),
        "fusion": run.plans_at(steps),
        "findings": findings.collect::<Value>(),
        "changes": run.notes().filter_map(|it| Some(json!({ "after_step": it.step, "what": change(it)? }))).collect::<Value>(),
        "inspections": run.inspections().map(inspection).collect::<Value>(),
        "placement": (0..run.ranks()).map(|rank| placement(run, rank)).collect::<Value>(),
        "missing_events": run.missing_events(),
        "settings": object(settings::flattened(&header.setup)), "versions": object(header.setup.versions.clone()),
        "evaluations": Value::from_iter(evaluations),
        "layers": crate::layers::tensors(run).into_iter().map(|tensor| last_sample(run, tensor)).collect::<Value>(),
    })
}

/// One of the `findings` of `rankbook report --json`.
pub fn finding_json(run: &Run, finding: &Finding) -> Value {
    let mut object = json!(finding);
    object["level"] = json!(finding.kind.level());
    if finding.kind == Kind::BadBatch {
        let rows = run.notes().filter_map(|note| match &note.kind {
            NoteKind::Rows { rank, rows } if note.step == finding.steps[0] => {
                Some(json!({ "rank": rank, "rows": rows }))
            }
            _ => None,
        });
        object["rows"] = rows.collect();
    }
    object
}

fn object(pairs: Vec<(String, String)>) -> Value {
    Value::from_iter(pairs)
}

fn evaluation(it: &Evaluation) -> Value {
    json!({ "best": it.best.map(number), "last": it.last.map(number) })
}

fn last_sample(run: &Run, tensor: &str) -> Value {
    let series = |figure| run.series(&Name::Tensor(figure, tensor.to_owned()), 0);
    let step = series(LayerFigure::GradientNorm).last_in(0..=u64::MAX).map(|(step, _)| step);
    let figures =
        LayerFigure::ALL.map(|figure| (figure.name(), json!(step.and_then(|it| series(figure).at(it)).map(number))));
    Value::from_iter([("tensor", json!(tensor)), ("step", json!(step))].into_iter().chain(figures))
}

fn first_fault(FirstFault { role, name, dtype, shape, nans, infinities }: &FirstFault) -> Value {
    let (role, operation, feature) = match role {
        Role::Column => ("column", None, None),
        Role::Feature(feature) => ("column", None, Some(feature)),
        Role::Parameter => ("parameter", None, None),
        Role::Value => ("value", None, None),
        Role::ValueOf(operation) => ("value", Some(operation), None),
        Role::Gradient => ("gradient", None, None),
        Role::GradientThrough(operation) => ("gradient", Some(operation), None),
    };
    json!({
        "role": role, "name": name, "dtype": dtype, "shape": shape, "nans": nans, "infinities": infinities,
        "operation": operation.map(|it| json!({ "name": it.name, "line": it.line })),
        "feature": feature.map(|it| json!({ "index": it.index, "field": it.field })),
    })
}

/// Describes a note that is a change to the run, as a user would have typed it.
pub(crate) fn change(note: &Note) -> Option<String> {
    match note.kind {
        NoteKind::Set => Some(note.text.clone()),
        NoteKind::SkippedByUser => Some(format!(":skip {}", note.step + 1)),
        NoteKind::LossReplaced => Some("set_loss".to_owned()),
        _ => None,
    }
}

fn inspection(it: &Inspection) -> Value {
    let row = |it: &SuspectRow| json!({ "rank": it.rank, "row": it.row, "loss": it.loss.map(number) });
    json!({
        "step": it.step, "verdict": it.verdict, "origin": it.origin, "ranks": it.ranks, "first": it.first.as_ref().map(first_fault),
        "rows": it.rows.iter().map(row).collect::<Value>(), "repeats": it.repeats,
        "finite_at_scale": it.finite_at_scale.map(number), "finite_in_f32": it.finite_in_f32,
        "repeats_on_another_rank": it.repeats_on_another_rank, "text": super::inspection(it).join("\n"),
    })
}

fn placement(run: &Run, rank: usize) -> Value {
    let (host, device) = run.placement(rank).map(|placed| (&placed.host, &placed.device)).unzip();
    let memory = run.series(&Name::ByRank(series::MEMORY_MIB.to_owned()), rank).extent(0..=u64::MAX);
    let peak = Some(memory).filter(Extent::has_finite).map(|extent| number(extent.max));
    json!({ "rank": rank, "host": host, "device": device, "peak_memory_mib": peak })
}
