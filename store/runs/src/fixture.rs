//! Made-up runs for tests and benchmarks, here and in the crates that show runs.

use std::rc::Rc;

use rankbook_events::layers::{self, TensorSample};
use rankbook_events::{
    CallId, Collective, CollectiveOp, Decision, Event, GradientRange, Lane, Origin, Overflow, Phases, Placement,
    RunSetup, ScaleChange, Scaling, Step, series,
};

use crate::aggregator::Aggregator;
use crate::{Header, Run, State, Update};

/// A change to the events, which is given a step, a rank and that rank's events.
type Edit = Rc<dyn Fn(u64, usize, &mut Vec<Event>)>;

/// A run in f16 whose loss falls smoothly, and whose scale starts at 2^16 and halves at each overflow.
///
/// Every step takes 2 ms, with one all-reduce of 1,000 bytes in which rank r spends 40 + 10r µs.
#[derive(Clone)]
pub struct Fixture {
    pub setup: RunSetup,
    steps: u64,
    overflows: Vec<Overflow>,
    edits: Vec<Edit>,
}

impl Fixture {
    pub fn healthy(ranks: u32, steps: u64) -> Self {
        let setup = RunSetup {
            name: "digits".to_owned(),
            ranks,
            backend: "shm".to_owned(),
            precision: "f16".to_owned(),
            scaling: Scaling::Dynamic,
            settings: vec![("seed".into(), "7".into())],
            ..RunSetup::default()
        };
        Self { setup, steps, overflows: Vec::new(), edits: Vec::new() }
    }

    pub fn scaling(mut self, scaling: Scaling) -> Self {
        self.setup.scaling = scaling;
        self
    }

    pub fn edit(mut self, edit: impl Fn(u64, usize, &mut Vec<Event>) + 'static) -> Self {
        self.edits.push(Rc::new(edit));
        self
    }

    pub fn edit_steps(self, edit: impl Fn(usize, &mut Step) + 'static) -> Self {
        self.edit(move |_, rank, events| {
            events.iter_mut().for_each(|event| {
                if let Event::Step(step) = event {
                    edit(rank, step)
                }
            });
        })
    }

    pub fn loss_at(self, step: u64, rank: usize, loss: f32) -> Self {
        self.edit_steps(move |own, it| it.loss = if (it.step, own) == (step, rank) { loss } else { it.loss })
    }

    /// Adds samples of these tensors. `norms` is given a step and a tensor's index, and returns the norms of its
    /// weights, its gradient and its update.
    pub fn layers(
        self,
        tensors: impl IntoIterator<Item = impl ToString>,
        norms: impl Fn(u64, usize) -> [f64; 3] + 'static,
    ) -> Self {
        let tensors = Vec::from_iter(tensors.into_iter().map(|name| name.to_string()));
        self.edit(move |step, rank, events| {
            let sample = |(index, tensor): (usize, &String)| {
                let [weights, gradient_squares, update] = norms(step, index).map(|norm| norm * norm);
                let (tensor, depth) = (tensor.clone(), index as u32);
                TensorSample {
                    tensor,
                    depth,
                    lr: 3e-3,
                    gradient_squares,
                    weight_and_update_squares: Some([weights, update]),
                }
            };
            if rank == 0 && (step == 1 || layers::is_due(step)) {
                events.insert(0, Event::Layers { step, tensors: tensors.iter().enumerate().map(sample).collect() });
            }
        })
    }

    /// With the origin `Forward`, those ranks' losses are NaN.
    pub fn overflow(mut self, steps: impl IntoIterator<Item = u64>, origin: Origin, ranks: &[u32]) -> Self {
        let tensors = vec!["layers.1.bias".to_owned(), "layers.1.weight".to_owned()];
        let overflow = |step| Overflow { step, ranks: ranks.to_vec(), tensors: tensors.clone(), origin };
        self.overflows.extend(steps.into_iter().map(overflow));
        self
    }

    /// Each rank's events, step by step.
    pub fn events(&self) -> impl Iterator<Item = (u32, Vec<Event>)> + '_ {
        let mut scale = 65_536.0_f32;
        (1..=self.steps).flat_map(move |step| {
            let overflow = self.overflows.iter().find(|overflow| overflow.step == step);
            let (updated, grad_norm) = if overflow.is_some() { (false, f32::NAN) } else { (true, 1.0 / step as f32) };
            let mut decided = vec![Event::Decision(Decision { step, updated, loss_scale: scale, lr: 3e-3, grad_norm })];
            decided.extend(overflow.cloned().map(Event::Overflow));
            if overflow.is_some() && self.setup.scaling == Scaling::Dynamic && scale > 1.0 {
                decided.push(Event::ScaleChange(ScaleChange { step, from: scale, to: scale / 2.0 }));
                scale /= 2.0;
            }
            (0..self.setup.ranks).map(move |rank| {
                let is_nan = overflow.is_some_and(|it| it.origin == Origin::Forward && it.ranks.contains(&rank));
                let mut events = std::mem::take(&mut decided);
                self.add_own_events(step, rank, is_nan, &mut events);
                self.edits.iter().for_each(|edit| edit(step, rank as usize, &mut events));
                (rank, events)
            })
        })
    }

    pub fn updates(&self) -> impl Iterator<Item = Update> + '_ {
        let mut aggregator = Aggregator::new(&self.setup);
        self.events().map(move |(rank, events)| aggregator.add_events(rank, events))
    }

    pub fn run(&self, state: State) -> Run {
        let id = "7f3a9c015d2e".to_owned();
        let started = chrono::DateTime::UNIX_EPOCH;
        let mut run = Run { state, ..Run::new(Header { id, parent: None, started, setup: self.setup.clone() }) };
        self.updates().for_each(|update| run.apply(update));
        run
    }

    fn add_own_events(&self, step: u64, rank: u32, is_nan: bool, events: &mut Vec<Event>) {
        let progress = step as f32 / self.steps as f32;
        if step == 1 {
            events.push(Event::Placed(Placement { host: format!("node{:03}", rank / 8), device: "cpu".to_owned() }));
            events.push(Event::Gauge { step, name: series::MEMORY_MIB.to_owned(), value: 120.0 });
        }
        if step == 1 || step.is_multiple_of(10) {
            let range = |tensor: &str, max: f32| GradientRange {
                tensor: tensor.to_owned(),
                max: max / (1.0 + 9.0 * progress),
                underflow: progress / 50.0,
            };
            events.push(Event::Gradients {
                step,
                ranges: vec![range("layers.1.bias", 5120.0), range("layers.1.weight", 40_000.0)],
            });
        }
        let id = CallId { group: 0, lane: Lane::Buckets, sequence: step };
        let duration_ns = 40_000 + 10_000 * u64::from(rank % 8);
        let op = CollectiveOp::AllReduce;
        let leader = rank == 0;
        let blocked = duration_ns as f32 / 1e6;
        let loss =
            if is_nan { f32::NAN } else { (2.0 + rank as f32 / self.setup.ranks as f32) / (1.0 + 39.0 * progress) };
        let wall = [0.1, 0.6, 1.1 - blocked, 0.2, blocked];
        let phases = Phases { wall, net: Some(wall) };
        events.extend([
            Event::Collective(Collective { step: Some(step), op, id, tag: 0, leader, bytes: 1000, duration_ns }),
            Event::Logged { step, name: "accuracy".to_owned(), value: progress, weight: None },
            Event::Step(Step {
                step,
                loss,
                weight: 1.0,
                tokens: 0,
                has_perplexity: false,
                ended_us: 2000 * step,
                duration_us: 2000,
                phases,
            }),
        ]);
    }
}
