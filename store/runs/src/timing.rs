//! Where a step's time went, from every rank's own durations.
//!
//! The shortest time that any rank spent in a call is its transfer, since that rank came last. The longest, less
//! that, is the wait. So no clocks need agree.

use std::collections::{BTreeMap, HashMap};

use rankbook_events::{CallId, Collective, CollectiveOp, Step};

use crate::Series;

/// A pause between two steps counts for at most this much in a replay.
const LONGEST_PAUSE_US: u64 = 1_000_000;

#[derive(Clone, Debug, Default)]
pub struct Timing {
    /// The slowest rank's time for each step.
    pub step_us: Series,
    /// The transfer time of each step's collectives together.
    pub transfer_us: Series,
    /// The wait of each step's collectives together.
    pub wait_us: Series,
    pub(crate) by_op: BTreeMap<CollectiveOp, OpTotals>,
    /// Each step that all ranks have reported, and the time at which a replay reaches its end.
    clock: Vec<(u64, u64)>,
    last_ended_us: u64,
    open_steps: BTreeMap<u64, OpenStep>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct OpTotals {
    pub(crate) calls: u64,
    pub(crate) bytes: u64,
    /// One for each rank of each call.
    pub(crate) durations_us: Vec<f32>,
}

#[derive(Clone, Debug, Default)]
struct OpenStep {
    ranks: usize,
    slowest_us: u64,
    ended_us: u64,
    shortest_and_longest_ns: HashMap<CallId, (u64, u64)>,
}

impl Timing {
    /// When a replay at 1× reaches the end of `step`.
    pub fn replay_us(&self, step: u64) -> u64 {
        self.clock[..self.clock.partition_point(|&(known, _)| known <= step)].last().map_or(0, |&(_, time)| time)
    }

    /// The last step that a replay at 1× has reached after this time.
    pub fn step_at(&self, replay_us: u64) -> u64 {
        self.clock[..self.clock.partition_point(|&(_, time)| time <= replay_us)].last().map_or(0, |&(step, _)| step)
    }

    pub(crate) fn add_call(&mut self, call: &Collective) {
        let totals = self.by_op.entry(call.op).or_default();
        totals.durations_us.push(call.duration_ns as f32 / 1e3);
        if call.leader {
            totals.calls += 1;
            totals.bytes = totals.bytes.saturating_add(call.bytes);
        }
        if let Some(step) = call.step {
            let calls = &mut self.open_steps.entry(step).or_default().shortest_and_longest_ns;
            let (shortest, longest) = calls.entry(call.id).or_insert((u64::MAX, 0));
            (*shortest, *longest) = (call.duration_ns.min(*shortest), call.duration_ns.max(*longest));
        }
    }

    pub(crate) fn add_step(&mut self, step: &Step, ranks: usize) {
        let open = self.open_steps.entry(step.step).or_default();
        open.ranks += 1;
        open.slowest_us = open.slowest_us.max(step.duration_us);
        open.ended_us = open.ended_us.max(step.ended_us);
        if open.ranks < ranks {
            return;
        }
        // An earlier step that is still open has lost some rank's events, and stays a gap.
        while let Some(first) = self.open_steps.first_entry().filter(|first| *first.key() <= step.step) {
            let (number, whole) = first.remove_entry();
            if number == step.step {
                self.close(number, &whole);
            }
        }
    }

    fn close(&mut self, step: u64, whole: &OpenStep) {
        let total = |part: fn(&(u64, u64)) -> u64| {
            whole.shortest_and_longest_ns.values().map(part).fold(0, u64::saturating_add) as f32 / 1e3
        };
        self.step_us.push(step, whole.slowest_us as f32);
        self.transfer_us.push(step, total(|(shortest, _)| *shortest));
        self.wait_us.push(step, total(|(shortest, longest)| longest - shortest));

        let since_last = whole.ended_us.saturating_sub(self.last_ended_us);
        let took = since_last.min(whole.slowest_us.saturating_add(LONGEST_PAUSE_US)).max(1);
        self.clock.push((step, self.clock.last().map_or(whole.slowest_us, |&(_, time)| time.saturating_add(took))));
        self.last_ended_us = whole.ended_us;
    }
}

/// The least value with at least this share of all values at or below it.
pub fn quantile(values: &[f32], share: f64) -> Option<f32> {
    let index = ((values.len() as f64 * share).ceil() as usize).max(1) - 1;
    (!values.is_empty()).then(|| *values.to_vec().select_nth_unstable_by(index, f32::total_cmp).1)
}
