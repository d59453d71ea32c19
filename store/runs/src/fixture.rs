//! Made-up runs for tests, here and in the crates that show runs.

use rankbook_events::{
    CallId, Collective, CollectiveOp, Decision, Event, Lane, Origin, Overflow, RunSetup, ScaleChange, Scaling, Step,
};

use crate::{Ending, Header, Run, State, Update};

/// A run in f16 whose loss falls smoothly, and whose scale starts at 2^16 and halves at each overflow.
///
/// Every step takes 2 ms, with one all-reduce of 1,000 bytes in which rank r spends 40 + 10r µs.
#[derive(Clone)]
pub struct Fixture {
    pub setup: RunSetup,
    steps: u64,
    losses: Vec<(u64, usize, f32)>,
    overflows: Vec<Overflow>,
}

impl Fixture {
    pub fn healthy(ranks: u32, steps: u64) -> Self {
        let (name, backend, precision) = ("digits".to_owned(), "shm".to_owned(), "f16".to_owned());
        let setup = RunSetup {
            name,
            ranks,
            backend,
            precision,
            scaling: Scaling::Dynamic,
            settings: vec![("seed".into(), "7".into())],
        };
        Self { setup, steps, losses: Vec::new(), overflows: Vec::new() }
    }

    pub fn scaling(mut self, scaling: Scaling) -> Self {
        self.setup.scaling = scaling;
        self
    }

    pub fn loss_at(mut self, step: u64, rank: usize, loss: f32) -> Self {
        self.losses.push((step, rank, loss));
        self
    }

    /// With the origin `Forward`, those ranks' losses are NaN.
    pub fn overflow(mut self, steps: impl IntoIterator<Item = u64>, origin: Origin, ranks: &[u32]) -> Self {
        for step in steps {
            let tensors = vec!["layers.1.bias".to_owned(), "layers.1.weight".to_owned()];
            self.overflows.push(Overflow { step, ranks: ranks.to_vec(), tensors, origin });
            self.losses.extend(
                ranks.iter().filter(|_| origin == Origin::Forward).map(|&rank| (step, rank as usize, f32::NAN)),
            );
        }
        self
    }

    /// Each rank's events, step by step.
    pub fn updates(&self) -> impl Iterator<Item = (usize, Vec<Event>)> + '_ {
        let mut scale = 65_536.0_f32;
        (1..=self.steps).flat_map(move |step| {
            let overflow = self.overflows.iter().find(|overflow| overflow.step == step);
            let grad_norm = if overflow.is_some() { f32::NAN } else { 1.0 / step as f32 };
            let mut decided = vec![Event::Decision(Decision {
                step,
                updated: overflow.is_none(),
                loss_scale: scale,
                lr: 3e-3,
                grad_norm,
            })];
            decided.extend(overflow.cloned().map(Event::Overflow));
            if overflow.is_some() && self.setup.scaling == Scaling::Dynamic && scale > 1.0 {
                decided.push(Event::ScaleChange(ScaleChange { step, from: scale, to: scale / 2.0 }));
                scale /= 2.0;
            }
            (0..self.setup.ranks as usize)
                .map(move |rank| (rank, [std::mem::take(&mut decided), self.own_events(step, rank)].concat()))
        })
    }

    pub fn run(&self, state: State) -> Run {
        let started = chrono::DateTime::UNIX_EPOCH;
        let mut run =
            Run::new(Header { id: "7f3a9c015d2e".to_owned(), parent: None, started, setup: self.setup.clone() });
        self.updates().for_each(|(rank, events)| run.apply(Update::Events { rank, events }));
        run.apply(Update::CaughtUp(Ending { state, ..Ending::of_new_run() }));
        run
    }

    fn own_events(&self, step: u64, rank: usize) -> Vec<Event> {
        let planted = self.losses.iter().find(|planted| (planted.0, planted.1) == (step, rank));
        let smooth = (2.0 + rank as f32 / self.setup.ranks as f32) / (1.0 + 39.0 * step as f32 / self.steps as f32);
        let id = CallId { group: 0, lane: Lane::Buckets, sequence: step };
        let duration_ns = 40_000 + 10_000 * rank as u64;
        vec![
            Event::Collective(Collective {
                step: Some(step),
                op: CollectiveOp::AllReduce,
                id,
                leader: rank == 0,
                bytes: 1000,
                duration_ns,
            }),
            Event::Logged { step, name: "accuracy".to_owned(), value: step as f32 / self.steps as f32 },
            Event::Step(Step {
                step,
                loss: planted.map_or(smooth, |planted| planted.2),
                ended_us: 2000 * step,
                duration_us: 2000,
            }),
        ]
    }
}
