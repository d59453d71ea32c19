//! Turns a finished step into the events that the run records.

use std::sync::atomic::Ordering::SeqCst;

use rankbook_events::{Decision, Event, Operation, ScaleChange, spike};

use super::means::PooledMean;
use super::{Step, StepOutcome};
use crate::core::user_calls;

/// A rank records its rows when its loss rises by this much, so that they are there if the store finds a bad batch.
const SUSPECT_JUMP: f64 = spike::MIN_JUMP as f64 / 2.0;

pub(super) fn record(finished: &mut Step<'_>, outcome: &StepOutcome, logged: &[(String, PooledMean)]) {
    let recording = &finished.trainer.recording;
    let step = outcome.step;
    for (name, pooled) in logged {
        let weight = pooled.has_count.then_some(pooled.weight as f32);
        recording.for_this_rank(Event::Logged { step, name: name.clone(), value: pooled.mean() as f32, weight });
    }
    if !finished.findings.ranges.is_empty() {
        recording.for_this_rank(Event::Gradients { step, ranges: std::mem::take(&mut finished.findings.ranges) });
    }
    if !finished.rows.is_empty()
        && (!outcome.loss.is_finite() || outcome.loss > finished.cache.last_finite_loss + SUSPECT_JUMP)
    {
        recording.for_this_rank(Event::Rows { step, rows: finished.rows.concat() });
    }
    if outcome.mean_loss.is_finite() {
        finished.cache.last_finite_loss = outcome.mean_loss;
    }
    record_health(finished, outcome);
    let gauges = finished.trainer.context.costs.lock().gauges();
    gauges.into_iter().for_each(|(name, value)| recording.for_this_rank(Event::Gauge { step, name, value }));

    let (from, to) = (outcome.loss_scale as f32, outcome.next_loss_scale as f32);
    let grad_norm = outcome.grad_norm as f32;
    let decision = Decision { step, updated: !outcome.skipped, loss_scale: from, lr: outcome.lr as f32, grad_norm };
    recording.for_whole_run(Event::Decision(decision));
    outcome.overflow.iter().for_each(|overflow| recording.for_whole_run(Event::Overflow(overflow.clone())));
    if from != to {
        recording.for_whole_run(Event::ScaleChange(ScaleChange { step, from, to }));
    }
}

/// Records what shows why a run does not learn, though its values are finite.
fn record_health(finished: &mut Step<'_>, outcome: &StepOutcome) {
    let (context, recording) = (&finished.trainer.context, &finished.trainer.recording);
    let step = outcome.step;
    if let Some(sample) = finished.findings.layers.take().filter(|_| !outcome.skipped) {
        finished.cache.sampled_lr = Some(outcome.lr);
        // The step has been committed, so an error of the device is left for the next one to meet.
        let tensors = sample.read(context).ok().filter(|tensors| !tensors.is_empty());
        tensors.into_iter().for_each(|tensors| recording.for_this_rank(Event::Layers { step, tensors }));
    }
    if !finished.findings.gradient_jumps.is_empty() {
        let jumps = std::mem::take(&mut finished.findings.gradient_jumps);
        recording.for_this_rank(Event::GradientJumps { step, jumps });
    }
    if finished.compares_inputs() {
        // A collective in the model may give every rank the same loss on purpose.
        let loss_hash = (!context.has_backward_collectives.load(SeqCst)).then_some(outcome.loss.to_bits());
        recording.for_this_rank(Event::Inputs { step, rows_hash: finished.findings.rows_hash, loss_hash });
    }
    for found in user_calls::take_broadcasts() {
        let is_of_the_batch = finished.rows.is_empty() || finished.rows.iter().any(|rows| rows.len() == found.rows);
        if is_of_the_batch && !finished.cache.reported_broadcasts.contains(&found) {
            finished.cache.reported_broadcasts.push(found);
            let line = context.recorder.describe_line(found.caller);
            let operation = Operation { name: found.name.to_owned(), line, hazard: None };
            recording.for_whole_run(Event::Broadcast { step, rows: found.rows as u64, operation });
        }
    }
    finished.cache.recorded_steps += 1;
}
