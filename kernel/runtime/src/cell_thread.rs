//! The cells' thread, which runs the kernel's tasks one after another.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;

use rankbook_events::Reply;
use rankbook_train::prelude::Result;
use rankbook_train::rank::{self, Context, Restorer, commands, export_state, journal, preloaded, versions};
use rankbook_wire::{Done, FromRank, Replay, SaveReason, Stepped, Task};

use crate::kernel_link::Link;
use crate::native::Variables;
use crate::{cell, failure, native, source_map};

pub(crate) fn run_tasks(context: Arc<Context>, link: Arc<Link>, tasks: Receiver<Task>, verdicts: Receiver<bool>) {
    failure::catch_panics_of_this_thread();
    cell::attach(link.clone(), verdicts);
    let mut variables = Variables::new();
    let mut restorer = Restorer::default();
    let report = |succeeded: bool| {
        let failure = Some(failure::take(&context)).filter(|_| !succeeded);
        // Work still queued on a GPU may fail, which decides whether the communicator is reset and the rank lives.
        let _ = context.communicator.wait_for_device();
        let _ = std::io::stdout().flush();
        link.flush();
        #[cfg(feature = "cuda")]
        crate::gpu::exit_if_dead(&context.device, &link);
        #[cfg(feature = "cuda")]
        rankbook_train::rank::gpu::release_freed_memory(&context.device);
        link.send(&FromRank::Done(Done {
            failure,
            needs_communicator_reset: context.communicator.monitor().is_broken(),
            steps: context.newest_trainer_steps(),
            draws: rank::draws(),
            has_read_weights: versions::take_has_read(),
        }));
    };
    report(true);
    for task in tasks {
        commands::begin_task();
        report(match task {
            Task::Cell { library, function, lines, serial, randomness, replay } => {
                source_map::add(&library, lines);
                let replay = replay.map(|Replay { journal_entries, stop_after, goes_on, has_trainer_changes }| {
                    journal::Replay { journal_entries, stop_after, goes_on, has_trainer_changes }
                });
                rank::set_draws(randomness.draws);
                journal::begin_cell(serial, randomness.seed, replay);
                let reached_its_end =
                    run_catching(|| variables.run_cell(&library, &function)) && cell::take_reached_end();
                native::release_freed_memory();
                journal::end_cell() || reached_its_end
            }
            Task::ExportState => run_catching(|| export_state(&mut |part| link.send(&FromRank::StatePart(part)))),
            Task::PreloadState(part) => run_catching(|| preloaded::add(part)),
            Task::Restore(part) => run_catching(|| restorer.take_part(&part)),
            Task::FinishRecovery => run_catching(|| std::mem::take(&mut restorer).finish().map(drop)),
            Task::Step { count } => run_catching(|| step(&link, count)),
            Task::Profile { count } => {
                run_catching(|| commands::profile(count).map(|text| link.send(&FromRank::Reply(Reply::Said(text)))))
            }
            Task::Train { from, until } => run_catching(|| commands::train(from, until)),
            Task::RunCommand(command) => run_catching(|| commands::run_command(command)),
            Task::Save { reason, is_alone } => {
                IS_SAVING.store(true, SeqCst);
                let is_saved = run_catching(|| save(&link, reason, is_alone));
                IS_SAVING.store(false, SeqCst);
                is_saved
            }
            Task::ResetCommunicator => run_catching(|| context.communicator.reset()),
            Task::Exit => {
                link.flush();
                std::process::exit(0)
            }
        });
    }
}

fn run_catching<E: std::fmt::Display>(task: impl FnOnce() -> Result<(), E>) -> bool {
    catch_unwind(AssertUnwindSafe(task))
        .is_ok_and(|outcome| outcome.map_err(|error| failure::note_error(error.to_string(), None)).is_ok())
}

static IS_SAVING: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_saving() -> bool {
    IS_SAVING.load(SeqCst)
}

fn save(link: &Link, reason: SaveReason, is_alone: bool) -> Result<()> {
    let saved = commands::save_last_steps(reason == SaveReason::Preemption, is_alone);
    if reason == SaveReason::Recovery {
        commands::save_sharded_state(is_alone);
    }
    saved.map(|lines| link.send(&FromRank::Reply(Reply::Said(lines.join("\n")))))
}

fn step(link: &Link, count: u64) -> Result<()> {
    commands::step(count, |outcome, overflow| {
        let scales = (outcome.loss_scale as f32, outcome.next_loss_scale as f32);
        link.send(&FromRank::Stepped(Stepped {
            step: outcome.step,
            loss: outcome.loss as f32,
            scales,
            overflow: overflow.cloned(),
            is_skipped: outcome.skipped,
        }));
    })
}
