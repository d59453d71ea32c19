//! Jupyter's messaging protocol. The sockets are served on one thread, and cells run on another, so the kernel
//! answers while a cell trains. A message with a wrong signature or form is dropped.

mod between_requests;
mod client_buffer;
mod executor;
mod history;
mod replies;
mod request;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};
use jupyter_protocol::{ConnectionInfo, JupyterMessage};
use jupyter_zmq_client as zmq;
use parking_lot::Mutex;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use zeromq::{SocketRecv, SocketSend};

use crate::LastSteps;
use crate::names::Names;
use crate::session::Session;
use crate::signals::Signals;
use history::History;
use request::Request;

/// The kernel waits this long before it exits, so that the last replies can leave their sockets.
const LINGER: Duration = Duration::from_millis(50);
/// How long a preempted kernel whose parent is gone waits for its step and its checkpoint.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);

enum Outgoing {
    Shell(JupyterMessage),
    IoPub(JupyterMessage),
    /// Holds the `busy` status of the request that the executor now works on, if any.
    WorkingOn(Option<JupyterMessage>),
}

/// The executor's thread writes this state, so that the sockets' thread can answer requests while a cell runs.
#[derive(Default)]
struct SharedState {
    /// Counts the cells that are running or queued.
    unanswered_cells: AtomicUsize,
    /// While this is set, completions skip rust-analyzer, so that they do not stop training.
    is_training: AtomicBool,
    /// The kernel has ended with steps that it should have saved and could not.
    has_unsaved_steps: AtomicBool,
    names: Mutex<Arc<Names>>,
    history: Mutex<History>,
}

pub(crate) fn serve(
    connection_file: &Path,
    private_dir: &Path,
    session: Session,
    signals: Arc<Signals>,
) -> Result<LastSteps> {
    let unreadable = || format!("cannot read the connection file {}", connection_file.display());
    let info =
        serde_json::from_slice(&std::fs::read(connection_file).with_context(unreadable)?).with_context(unreadable)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run(info, private_dir, session, signals))
}

async fn run(public: ConnectionInfo, private_dir: &Path, session: Session, signals: Arc<Signals>) -> Result<LastSteps> {
    let info = client_buffer::private_endpoints(&public, private_dir);
    let id = uuid::Uuid::new_v4().to_string();
    let cannot_listen = "cannot listen on the ports of the connection file";
    let mut shell = zmq::create_kernel_shell_connection(&info, &id).await.context(cannot_listen)?;
    let mut control = zmq::create_kernel_control_connection(&info, &id).await.context(cannot_listen)?;
    let mut iopub = zmq::create_kernel_iopub_xpub_connection(&info, &id).await.context(cannot_listen)?;
    let _stdin = zmq::create_kernel_stdin_connection(&info, &id).await.context(cannot_listen)?;
    let mut heartbeat = zmq::create_kernel_heartbeat_connection(&info).await.context(cannot_listen)?;
    client_buffer::listen(&public, &info).await.context(cannot_listen)?;
    tokio::spawn(async move {
        loop {
            let echoed = match heartbeat.socket.recv().await {
                Ok(ping) => heartbeat.socket.send(ping).await,
                Err(error) => Err(error),
            };
            if echoed.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    });

    let (outbox, mut outgoing) = mpsc::channel(64);
    let shared = Arc::new(SharedState::default());
    let mut cells = Some(executor::start(session, signals.clone(), shared.clone(), outbox));
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut preemption = signal(SignalKind::user_defined1())?;
    // A client that sets `JPY_PARENT_PID` wants the kernel to end when the client does.
    let parent = std::env::var_os("JPY_PARENT_PID").map(|_| std::os::unix::process::parent_id());
    let mut second = tokio::time::interval(Duration::from_secs(1));
    let mut orphaned_at = None;
    let mut busy = None;
    // A failed send means that its client has gone, which is no reason to stop.
    loop {
        tokio::select! {
            request = Request::read(&mut control) => if let Some(request) = request {
                answer(&request, &mut control, &mut iopub, &signals, &shared, &busy).await;
            },
            request = Request::read(&mut shell) => if let Some(request) = request {
                let is_cell = request.kind() == "execute_request";
                let earlier_cells = shared.unanswered_cells.fetch_add(is_cell.into(), SeqCst);
                let is_idle = earlier_cells == 0 && !shared.is_training.load(SeqCst);
                match &cells {
                    Some(cells) if is_cell || is_idle && replies::wants_analyzer(&request) => drop(cells.send(request)),
                    _ => answer(&request, &mut shell, &mut iopub, &signals, &shared, &busy).await,
                }
            },
            next = outgoing.recv() => match next {
                Some(Outgoing::Shell(reply)) => drop(shell.send(reply).await),
                Some(Outgoing::IoPub(output)) => drop(iopub.send(output).await),
                Some(Outgoing::WorkingOn(status)) => busy = status,
                // The session has stopped its ranks and sealed its runs.
                None => break,
            },
            _ = iopub.recv_subscription() => {}
            _ = interrupt.recv() => signals.interrupt(),
            _ = preemption.recv() => signals.preempt(),
            _ = terminate.recv() => match shared.unanswered_cells.load(SeqCst) > 0 || shared.is_training.load(SeqCst) {
                true => signals.preempt(),
                false => signals.shut_down(),
            },
            _ = second.tick() => if parent.is_some_and(|parent| parent != std::os::unix::process::parent_id()) {
                signals.shut_down();
                if orphaned_at.get_or_insert_with(std::time::Instant::now).elapsed() > ORPHAN_TIMEOUT {
                    signals.interrupt();
                }
            },
        }
        cells.take_if(|_| signals.is_shutting_down());
    }
    tokio::time::sleep(LINGER).await;
    Ok(if shared.has_unsaved_steps.load(SeqCst) { LastSteps::Unsaved } else { LastSteps::Saved })
}

async fn answer(
    request: &Request,
    socket: &mut zmq::KernelShellConnection,
    iopub: &mut zmq::KernelIoPubXPubConnection,
    signals: &Signals,
    shared: &SharedState,
    busy: &Option<JupyterMessage>,
) {
    let _ = iopub.send(request.status("busy")).await;
    match request.kind() {
        "interrupt_request" => signals.interrupt(),
        "shutdown_request" => signals.shut_down(),
        // The kernel has no comm targets, and the protocol then requires a `comm_close`.
        "comm_open" => {
            let close = json!({ "comm_id": request.content["comm_id"], "data": {} });
            let _ = iopub.send(request.broadcast("comm_close", close)).await;
        }
        _ => {}
    }
    if request.kind().ends_with("_request") {
        let _ = socket.send(request.reply(replies::content_for(request, shared, &mut |_| None))).await;
    }
    let _ = iopub.send(request.status("idle")).await;
    // JupyterLab shows the last status of any request, so it must be told again that a cell is running.
    if let Some(mut busy) = busy.clone() {
        busy.header.msg_id = uuid::Uuid::new_v4().to_string();
        let _ = iopub.send(busy).await;
    }
}
