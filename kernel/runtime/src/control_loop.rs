//! Starts a rank, and listens to the kernel while the cells' thread works.

use std::error::Error;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use rankbook_collective::{Monitor, Stall, mpi, shm};
use rankbook_train::prelude::Device;
use rankbook_train::rank::Context;
use rankbook_wire::{
    FromRank, Status, ToRank, Transport, Wait, {self as wire},
};

use crate::kernel_link::Link;
use crate::{cell_thread, machine, native, parameter_server};

/// candle's backward pass recurses over the graph. Pages that are never touched cost nothing.
const CELL_STACK_BYTES: usize = 512 << 20;
/// A rank whose kernel is gone may go on writing a last checkpoint for this long.
const SAVE_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) fn serve() -> Result<(), Box<dyn Error>> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let (rank, size, transport, gpu) = match wire::receive(&socket)? {
        ToRank::Join { rank, size, transport, gpu } => (rank, size, transport, gpu),
        ToRank::Serve { transport } => return parameter_server::serve(&socket, transport),
        _ => return Err("the kernel said neither Join nor Serve first".into()),
    };
    let communicator = match transport {
        Transport::SharedMemory => shm::connect(wire::receive_descriptor(&socket)?, rank, size)?,
        Transport::Mpi => mpi::connect(size)?,
    };

    let (communicator, device) = match gpu {
        None => (communicator, Device::Cpu),
        #[cfg(feature = "cuda")]
        Some(ordinal) => rankbook_train::rank::gpu::open(ordinal, communicator)?,
        #[cfg(not(feature = "cuda"))]
        Some(_) => return Err("this runtime was built without CUDA".into()),
    };
    let link = Link::open(socket.try_clone()?, machine::placement(&device))?;
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        crate::gpu::load_kernels(&device, rank, &link)?;
    }
    let context = rankbook_train::rank::new_context(communicator, device, link.clone());
    context.install_for_process();
    let ((new_tasks, tasks), (new_verdicts, verdicts)) = (channel(), channel());
    let worker = (context.clone(), link.clone());
    let run_tasks = move || cell_thread::run_tasks(worker.0, worker.1, tasks, verdicts);
    std::thread::Builder::new().name(format!("rank {rank}")).stack_size(CELL_STACK_BYTES).spawn(run_tasks)?;

    let monitor = context.communicator.monitor();
    // When the kernel exits, the socket closes, and the rank must exit too to free its memory.
    while let Ok(message) = wire::receive(&socket) {
        match message {
            ToRank::Do(task) => {
                monitor.begin_cell();
                context.set_stop(false);
                context.command_queue.reopen();
                new_tasks.send(task)?;
            }
            ToRank::Verdict { keep } => new_verdicts.send(keep)?,
            ToRank::Departed(ranks) => {
                ranks.into_iter().for_each(|(rank, why)| monitor.note_departure(rank, why));
                context.command_queue.close();
            }
            ToRank::TrainerCommand(command) => context.command_queue.push(command),
            ToRank::Interrupt => context.set_stop(true),
            ToRank::Abort => monitor.abort(),
            ToRank::Probe { round } => link.send(&FromRank::Waiting { round, wait: wait(monitor) }),
            ToRank::Status => link.send(&FromRank::Status(status(&context))),
            ToRank::ServerSocket => {
                context.servers.add(Box::new(parameter_server::Socket(wire::receive_descriptor(&socket)?.into())))
            }
            ToRank::Join { .. } | ToRank::Serve { .. } => return Err("the kernel has begun twice".into()),
        }
    }
    // Jupyter kills a kernel some seconds after it has asked it to stop, which may be too soon for a large checkpoint.
    let deadline = Instant::now() + SAVE_TIMEOUT;
    while crate::cell_thread::is_saving() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(50));
    }
    native::exit_at_once()
}

fn wait(monitor: &Monitor) -> Option<Wait> {
    if let Some(Stall { call, since, serial, absent: Some((rank, looks)) }) = monitor.stall() {
        return Some(Wait {
            call: call.to_string(),
            serial,
            for_rank: Some(rank),
            looks,
            seconds: since.elapsed().as_secs(),
        });
    }
    let (call, since) = monitor.on_device()?;
    Some(Wait { call: call.to_string(), serial: 0, for_rank: None, looks: 0, seconds: since.elapsed().as_secs() })
}

fn status(context: &Context) -> Status {
    Status {
        steps: context.newest_trainer_steps(),
        collective: context.communicator.monitor().open_call().map(|call| call.to_string()),
        ..machine::status(&context.device)
    }
}
