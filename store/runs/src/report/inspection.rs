//! An inspection, as people read it.

use rankbook_events::{Feature, FirstFault, Hazard, Inspection, Operation, Origin, RankSet, Role, SuspectRow, Verdict};

use crate::findings::UNSTABLE_ADVICE;
use crate::text::{escape_controls, number, power_of_two};

/// Returns the lines of an inspection: a headline, a line for each thing that was tried, and the verdict.
pub fn inspection(it: &Inspection) -> Vec<String> {
    inspection_with_texts(it, &[])
}

/// Like [`inspection`], with the text of each row below it.
pub fn inspection_with_texts(it: &Inspection, texts: &[Option<String>]) -> Vec<String> {
    let step = it.step;
    let ranks = RankSet::from(&it.ranks[..]);
    let headline = match it.origin {
        Some(Origin::Reduce) => format!("Step {step} is finite on each rank, but not in the sum of their gradients."),
        Some(origin) => format!("Step {step} is not finite on {ranks}, in the {origin} pass."),
        None if ranks.is_empty() => format!("Step {step} is finite."),
        None => format!("Step {step} is finite, but its loss has a spike on {ranks}."),
    };
    let mut facts = Vec::from_iter(it.first.as_ref().map(|first| ("first", first_fault(first))));
    for (index, row) in it.rows.iter().enumerate() {
        facts.push(("row", suspect(row)));
        facts.extend(texts.get(index).cloned().flatten().map(|text| ("", text)));
    }
    facts.extend(it.many_rows.then(|| ("rows", "many fail, and none of them stands out".to_owned())));
    facts.extend(it.median_row_loss.map(|loss| ("median", format!("the median row has a loss of {}", number(loss)))));
    facts.extend(scale(it).map(|text| ("scale", text)));
    let in_f32 = |is_finite| if is_finite { "it is finite in f32" } else { "it is not finite in f32 either" };
    facts.extend(it.finite_in_f32.map(|is_finite| ("f32", in_f32(is_finite).to_owned())));
    let elsewhere = it.repeats_on_another_rank.map(|repeats| if repeats { "fail" } else { "are finite" });
    facts.extend(elsewhere.map(|outcome| ("ranks", format!("the same rows {outcome} on another rank"))));
    facts.extend((it.repeats == Some(false)).then(|| ("repeat", "the step does not go as it first did".to_owned())));
    let facts = facts.into_iter().map(|(name, text)| format!("  {name:7} {}", escape_controls(&text)));
    [headline]
        .into_iter()
        .chain(facts)
        .chain([escape_controls(&specific_verdict(it).unwrap_or_else(|| verdict(it)))])
        .collect()
}

fn first_fault(FirstFault { role, name, dtype, shape, nans, infinities }: &FirstFault) -> String {
    let after = name.as_ref().map(|name| format!(", after {name}")).unwrap_or_default();
    let what = match (role, name) {
        (Role::Feature(feature), column) => {
            let (size, rows, all) = (number(feature.magnitude), feature.rows, shape.first().unwrap_or(&0));
            let more = if feature.other_features > 0 {
                format!(", as do {} more features", feature.other_features)
            } else {
                String::new()
            };
            let holds = if feature.magnitude.is_finite() { format!("values up to {size}") } else { size };
            return format!("{} holds {holds} in {rows} of {all} rows{more}", feature_name(feature, column));
        }
        (Role::ValueOf(operation), _) => format!("the result of {}{after}", call(operation)),
        (Role::GradientThrough(operation), Some(name)) => {
            format!("the gradient of {name}, through {}", call(operation))
        }
        (Role::Column, Some(name)) => format!("the batch's column {name:?}"),
        (Role::Parameter, Some(name)) => format!("the parameter {name}"),
        (Role::Gradient, Some(name)) => format!("the gradient of {name}"),
        (_, Some(name)) => format!("a value computed after {name}"),
        (_, None) => "a value that depends on no parameter".to_owned(),
    };
    let counts = [(nans, "nan"), (infinities, "inf")].into_iter().filter(|(count, _)| **count > 0);
    let counts: Vec<_> = counts.map(|(count, kind)| format!("{count} {kind}")).collect();
    format!("{what}: {dtype} {shape:?}, with {}", counts.join(" and "))
}

fn feature_name(Feature { index, field, .. }: &Feature, column: &Option<String>) -> String {
    let field = field.as_ref().map(|field| format!(" ({field:?})")).unwrap_or_default();
    format!("feature {index}{field} of the column {:?}", column.as_deref().unwrap_or_default())
}

fn call(Operation { name, line, .. }: &Operation) -> String {
    line.as_ref().map_or(name.clone(), |line| format!("{name} in {line}"))
}

/// Returns the verdict on a feature or on an operation, if the first fault is one.
fn specific_verdict(it: &Inspection) -> Option<String> {
    let first = it.first.as_ref()?;
    let (operation, is_slope) = match &first.role {
        Role::Feature(feature) if feature.magnitude.is_finite() => {
            let feature = feature_name(feature, &first.name);
            return Some(format!(
                "The data is at fault: {feature} is too large for f16. Subtract its mean, and divide by its standard deviation."
            ));
        }
        Role::Feature(feature) => {
            let feature = feature_name(feature, &first.name);
            return Some(format!(
                "The data is at fault: {feature} is not finite. Fill it in, or leave it out. A constant feature becomes nan \
                 when it is divided by its standard deviation."
            ));
        }
        Role::ValueOf(operation) if it.verdict == Verdict::Model => (operation, false),
        Role::GradientThrough(operation) if it.verdict == Verdict::Model => (operation, true),
        _ => return None,
    };
    let (what, cure) = match operation.hazard? {
        Hazard::ZeroProbability => (
            "is given a probability that has rounded to 0",
            "Give the logits to binary_cross_entropy or cross_entropy, which never compute it.",
        ),
        Hazard::Zero if is_slope => ("has no finite slope at 0", "Add a small number, such as 1e-4, to its input."),
        Hazard::Zero if operation.name == "log" => ("is given 0", "Add a small number, such as 1e-4, to its input."),
        Hazard::Zero => ("divides by 0", "Add a small number, such as 1e-4, to the divisor."),
        Hazard::Negative => ("is given a negative number", "Keep its input above 0, as with .maximum(1e-4)."),
        Hazard::LargeExponent => (
            "overflows",
            "If it is part of a sigmoid or a softmax, give the logits to binary_cross_entropy or cross_entropy. \
             Otherwise limit its input, as with .minimum(10.0).",
        ),
    };
    Some(format!("The model is at fault: {} {what}. {cure}", call(operation)))
}

fn suspect(SuspectRow { rank, row, loss, oddity }: &SuspectRow) -> String {
    let loss = loss.map(|loss| format!(", has a loss of {}", number(loss)));
    let oddity = oddity.as_ref().map(|(column, size)| format!("; its {column:?} holds {}", number(*size)));
    format!("{row} of the data set, on rank {rank}{}{}", loss.unwrap_or_default(), oddity.unwrap_or_default())
}

fn scale(it: &Inspection) -> Option<String> {
    Some(match (it.origin?, it.finite_at_scale) {
        _ if it.loss_scale <= 1.0 => return None,
        (Origin::Reduce, _) => return None,
        (Origin::Forward, _) => "no lower scale can help, since the loss is not finite before scaling".to_owned(),
        (_, Some(lower)) => {
            format!("it is finite at {}, where the step used {}", power_of_two(lower), power_of_two(it.loss_scale))
        }
        (_, None) => "it is not finite at any lower scale".to_owned(),
    })
}

fn verdict(it: &Inspection) -> String {
    let step = it.step;
    let before = it.step.saturating_sub(1);
    let text = match it.verdict {
        Verdict::Nothing => "Nothing is at fault.",
        Verdict::Data => {
            return format!("The data is at fault. Mend or drop those rows, or run :rewind {before} and :skip {step}.");
        }
        Verdict::Precision if it.finite_at_scale.is_some() || it.origin == Some(Origin::Reduce) => {
            "The precision is at fault: the loss scale is too high. A dynamic one falls by itself."
        }
        // bf16 cures only what has left the range of f16.
        Verdict::Precision if it.first.as_ref().is_none_or(|first| first.dtype != "f16") => {
            "The precision is at fault. Compute that layer in f32."
        }
        Verdict::Precision => "The precision is at fault. Compute that layer in f32, or train in bf16.",
        Verdict::Unstable => return format!("The optimizer is at fault. {UNSTABLE_ADVICE}"),
        Verdict::Model if it.median_row_loss.is_some() => {
            "The model is at fault, since most rows have a high loss. Rewind to before it rose, and lower lr."
        }
        Verdict::Model => {
            "The model is at fault. Look at that layer's arithmetic, and at how large its weights have grown."
        }
        Verdict::PrecisionOrModel => {
            "The precision or the model is at fault. With .loss_with on the trainer, a run in f32 tells which."
        }
        Verdict::Device => "One device is at fault, or else code that depends on rank().",
        Verdict::Unknown => {
            "The cause is not known. The loss may keep state or draw unseeded random numbers, \
             or a device may have erred once."
        }
    };
    text.to_owned()
}
