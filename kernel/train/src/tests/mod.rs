//! The trainer through its public interface, with a thread for each rank.

mod activation_checkpoints;
mod adasum;
mod adjoints;
mod as_in_pytorch;
mod by_hand;
mod checkpoints;
mod collectives;
mod combinations;
mod counts;
#[cfg(feature = "cuda")]
mod cuda;
mod data;
mod embeddings;
mod evaluate;
mod formats;
mod frozen;
mod fused;
mod fusion;
mod inspect;
mod layers;
mod loss_scale;
mod models;
mod monitor;
mod optimizers;
mod overflow;
mod parameters;
mod parity;
mod patches;
mod preprocessor;
mod pretrained;
mod profile;
mod randomness;
mod readers;
mod recovery;
mod resuming;
mod rewind;
mod servers;
mod sharded_parameters;
mod sharding;
mod steering;
mod steps;
mod streams;

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankbook_collective::{Departure, shm};
use rankbook_events::{Action, Event, Reply, RunId, RunSetup, TrainerChange, TrainerCommand};

use crate::core::Context;
use crate::core::recorder::Recorder;
use crate::prelude::*;
use crate::rank::{ParameterServer, ServerConnection};

/// Set where each rank is to have a GPU, in every test with at most `MAX_GPUS` ranks.
const ON_CUDA: &str = "RANKBOOK_TEST_ON_CUDA";
const MAX_GPUS: usize = 8;
const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Tape {
    events: Mutex<Vec<Event>>,
    /// Runs are numbered from 1, as they begin.
    lifecycle: Mutex<Vec<String>>,
    runs: Mutex<Vec<RunId>>,
    notices: Mutex<Vec<String>>,
    journal_entries: Mutex<Vec<u8>>,
    replies: Mutex<Vec<Reply>>,
}

impl Tape {
    fn pick<T>(&self, pick: impl Fn(Event) -> Option<T>) -> Vec<T> {
        self.events.lock().unwrap().iter().cloned().filter_map(pick).collect()
    }

    /// By step.
    fn gauge(&self, wanted: &str) -> Vec<f32> {
        self.pick(
            |event| if let Event::Gauge { name, value, .. } = event { (name == wanted).then_some(value) } else { None },
        )
    }

    /// Only rank 0 hears the reply.
    fn order(&self, action: Action) -> Result<Option<Reply>> {
        crate::api::commands::begin_task();
        crate::api::commands::run_command(TrainerCommand { run: None, action })?;
        Ok(self.replies.lock().unwrap().pop())
    }

    #[track_caller]
    fn obey(&self, action: Action) -> Result<()> {
        let reply = self.order(action)?;
        assert!(!matches!(reply, Some(Reply::Refused(_))), "{reply:?}");
        Ok(())
    }

    #[track_caller]
    fn assert_reply(&self, action: Action, expected: &str) -> Result<()> {
        let reply = format!("{:?}", self.order(action)?);
        assert!(rank() > 0 || reply.contains(expected), "{expected:?} is not in {reply}");
        Ok(())
    }

    fn note(&self, what: &str, run: RunId, detail: &str) {
        let number = self.runs.lock().unwrap().iter().position(|known| *known == run).unwrap() + 1;
        self.lifecycle.lock().unwrap().push(format!("{what} {number}{detail}"));
    }
}

impl Recorder for Tape {
    fn begin(&self, run: RunId, _setup: RunSetup) {
        self.runs.lock().unwrap().push(run);
        self.note("begin", run, "");
    }

    fn event(&self, _run: RunId, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn set_failing_step(&self, run: RunId, step: Option<u64>) {
        self.note("failing", run, &format!(" {}", step.is_some()));
    }

    fn end(&self, run: RunId) {
        self.note("end", run, "");
    }

    fn notice(&self, text: String) {
        self.notices.lock().unwrap().push(text);
    }

    fn reply(&self, reply: Reply) {
        self.replies.lock().unwrap().push(reply);
    }

    fn halted(&self, why: String, _is_break: bool) {
        self.notice(why);
    }

    fn append_journal(&self, journal_entries: Vec<u8>, _trainer_change: Option<TrainerChange>) {
        self.journal_entries.lock().unwrap().extend(journal_entries);
    }
}

/// Runs `job` on each rank, and tells the others when one returns, as the kernel does.
fn on_ranks<T: Send + 'static>(size: usize, job: impl Fn(&Tape) -> Result<T> + Send + Sync + 'static) -> Vec<T> {
    with_servers(size, 0, job)
}

/// A line to a server that lies in this process, with the answer to its last request.
struct Direct(Arc<Mutex<ParameterServer>>, Vec<u8>);

impl ServerConnection for Direct {
    fn send(&mut self, request: &[u8]) -> std::io::Result<()> {
        self.1 = self.0.lock().unwrap().answer(request);
        Ok(())
    }

    fn receive(&mut self) -> std::io::Result<Vec<u8>> {
        Ok(std::mem::take(&mut self.1))
    }
}

fn with_servers<T: Send + 'static>(
    size: usize,
    servers: usize,
    job: impl Fn(&Tape) -> Result<T> + Send + Sync + 'static,
) -> Vec<T> {
    start_ranks(size, servers, std::env::var_os(ON_CUDA).is_some() && size <= MAX_GPUS, job)
}

fn start_ranks<T: Send + 'static>(
    size: usize,
    servers: usize,
    on_cuda: bool,
    job: impl Fn(&Tape) -> Result<T> + Send + Sync + 'static,
) -> Vec<T> {
    #[cfg(feature = "cuda")]
    let _turn = on_cuda.then(|| cuda::GPUS_IN_USE.lock());
    let servers: Vec<Arc<Mutex<ParameterServer>>> = (0..servers).map(|_| Arc::default()).collect();
    let (memory, job) = (shm::create_memory().unwrap(), Arc::new(job));
    let (sender, results) = channel();
    let start = |rank| {
        let tape = Arc::new(Tape::default());
        let host = shm::connect(&memory, rank, size).unwrap();
        let (communicator, device) = match on_cuda {
            false => (host, Device::Cpu),
            #[cfg(feature = "cuda")]
            true => crate::core::gpu::open(rank, host).unwrap(),
            #[cfg(not(feature = "cuda"))]
            true => panic!("{ON_CUDA} needs the feature `cuda`"),
        };
        let context = crate::rank::new_context(communicator, device, tape.clone());
        servers.iter().for_each(|server| context.servers.add(Box::new(Direct(server.clone(), Vec::new()))));
        let (own, job, sender) = (context.clone(), job.clone(), sender.clone());
        std::thread::spawn(move || {
            own.install_for_thread();
            let _ = sender.send((rank, std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job(&tape)))));
        });
        context
    };
    let contexts: Vec<_> = (0..size).map(start).collect();
    #[cfg(feature = "cuda")]
    let _gpus = cuda::OpenGpus(&contexts);
    let monitors = || contexts.iter().map(|context| context.communicator.monitor());
    let mut values: Vec<_> = (0..size)
        .map(|_| {
            let Ok((rank, result)) = results.recv_timeout(DEADLINE) else {
                panic!("the ranks hang in {:?}", monitors().map(|monitor| monitor.open_call()).collect::<Vec<_>>());
            };
            monitors().for_each(|monitor| monitor.note_departure(rank, Departure::Finished));
            let result = result.unwrap_or_else(|_| panic!("rank {rank} panicked"));
            (rank, result.unwrap_or_else(|error| panic!("rank {rank} failed: {error}")))
        })
        .collect();
    values.sort_by_key(|(rank, _)| *rank);
    values.into_iter().map(|(_, value)| value).collect()
}

fn assert_all_equal<T: PartialEq + std::fmt::Debug>(values: &[T]) {
    assert!(values.iter().all(|value| *value == values[0]), "{values:?}");
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("no error, where {expected:?} was expected") };
    assert!(error.to_string().contains(expected), "{expected:?} is not in {:?}", error.to_string());
}

/// The digits classifier. `spoil` may change a batch's pixels.
fn digits_trainer(params: &Params, spoil: impl Fn(&Batch) -> Result<Tensor> + 'static) -> Result<TrainerBuilder> {
    let model = Mlp::new(&[64, 128, 10], params.builder())?;
    let data = Loader::new(datasets::digits()?.split_at(1500).0).global_batch(48);
    Ok(Trainer::builder(params).data(data).optimizer(AdamW::new(3e-3)).loss(move |batch| {
        let logits = model.forward(&spoil(batch)?)?;
        batch.log("accuracy", &accuracy(&logits, &batch["y"])?);
        cross_entropy(&logits, &batch["y"])
    }))
}

fn unspoiled(batch: &Batch) -> Result<Tensor> {
    Ok(batch["x"].clone())
}

/// Rows that hold 0, 1, 2 and so on, in the column `x`.
fn counting(rows: usize) -> Result<Dataset> {
    Dataset::new([("x", Tensor::arange(0_f32, rows as f32, &device())?)])
}

/// Trains the one number `w`, from 1, with plain SGD at a rate of 1 and one row for each rank.
fn scalar_trainer(
    params: &Params,
    mut loss: impl FnMut(&Tensor, &Batch) -> Result<Tensor> + 'static,
) -> Result<TrainerBuilder> {
    let w = params.builder().get_with_hints((), "w", candle_nn::init::ONE)?;
    let data = Loader::new(counting(24)?).global_batch(world_size());
    Ok(Trainer::builder(params).data(data).optimizer(Sgd::new(1.0)).loss(move |batch| loss(&w, batch)))
}

const REFERENCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/reference");

fn reference(name: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(format!("{REFERENCE}/{name}.json")).unwrap()).unwrap()
}

fn parsed<T: serde::de::DeserializeOwned>(value: &serde_json::Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().and_then(|flat| flat.to_dtype(DType::F32)?.to_vec1()).unwrap()
}

/// Within this share of the greatest expected size.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], share: f32) {
    let limit = share * expected.iter().fold(0.0, |most, value| value.abs().max(most));
    let is_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit);
    assert!(is_close, "{found:?}\nis not\n{expected:?}");
}

/// Numbers between -1 and 1 that are all apart, and differ with `seed`.
fn wavy(shape: &[usize], seed: usize) -> Result<Tensor> {
    let count: usize = shape.iter().product();
    let spread = (0..count).map(|index| ((index * 37 + seed * 11) % 101) as f32 / 51.0 - 0.99);
    Tensor::from_iter(spread, &device())?.reshape(shape)
}

fn calls(tape: &Tape, op: rankbook_events::CollectiveOp) -> Vec<rankbook_events::Collective> {
    tape.pick(|event| if let Event::Collective(call) = event { (call.op == op).then_some(call) } else { None })
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
