//! The answers of `:status` and `:step`.

use std::collections::VecDeque;

use rankbook_events::RankSet;
use rankbook_runs::text;
use rankbook_wire::{Status, Stepped};

/// With more ranks than this, a step's losses wrap onto further lines.
const RANKS_PER_LINE: usize = 8;

pub(super) fn status(ranks: &[Result<Status, String>]) -> String {
    let mut rows = vec![["rank", "host", "pid", "device", "memory", "step", "now"].map(String::from).to_vec()];
    rows.extend(ranks.iter().enumerate().map(|(rank, status)| match status {
        Ok(status) => vec![
            rank.to_string(),
            status.host.clone(),
            status.pid.to_string(),
            status.device.clone(),
            text::bytes(status.resident_bytes)
                + &status.gpu_bytes.map(|bytes| format!(", GPU {}", text::bytes(bytes))).unwrap_or_default(),
            status.steps.map_or("-".to_owned(), text::count),
            status.collective.clone().unwrap_or("idle".to_owned()),
        ],
        Err(why) => [&rank.to_string(), "-", "-", "-", "-", "-", why].map(String::from).to_vec(),
    }));
    text::table("rlrlrrl", &rows)
}

/// `by_rank` has the last steps of each rank, out of `asked`.
pub(super) fn steps(by_rank: &[VecDeque<Stepped>], asked: u64) -> Option<String> {
    let steps = by_rank.iter().max_by_key(|steps| steps.len()).filter(|steps| !steps.is_empty())?;
    let ranks: Vec<usize> = (0..by_rank.len()).collect();
    let tables = ranks.chunks(RANKS_PER_LINE).map(|ranks| {
        let line =
            |first: String, middle: Vec<String>, last: [String; 2]| [vec![first], middle, last.to_vec()].concat();
        let titles = ranks.iter().map(|rank| format!("rank {rank} loss")).collect();
        let mut rows = vec![line("step".to_owned(), titles, ["scale".to_owned(), "update".to_owned()])];
        rows.extend(steps.iter().map(|step| {
            let loss = |&rank: &usize| {
                by_rank[rank]
                    .iter()
                    .find(|own| own.step == step.step)
                    .map_or("-".to_owned(), |own| text::number(own.loss))
            };
            line(text::count(step.step), ranks.iter().map(loss).collect(), [scale(step), update(step)])
        }));
        text::table(&("r".repeat(ranks.len() + 2) + "l"), &rows)
    });
    let omitted = if asked > steps.len() as u64 { format!("The last {} steps:\n", steps.len()) } else { String::new() };
    Some(omitted + &tables.collect::<Vec<_>>().join("\n"))
}

fn scale(step: &Stepped) -> String {
    match step.scales {
        (used, next) if used == next => text::scale(used),
        (used, next) => format!("{} -> {}", text::scale(used), text::scale(next)),
    }
}

fn update(step: &Stepped) -> String {
    step.overflow.as_ref().map_or("applied".to_owned(), |overflow| {
        format!(
            "skipped: overflow in {} on {}, {}",
            overflow.origin,
            RankSet::from(&overflow.ranks[..]),
            overflow.tensors_in_brief()
        )
    })
}
