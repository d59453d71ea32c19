//! Jupyter's messaging protocol. The sockets are served on one thread, and cells run on another, so the kernel
//! answers while a cell trains. A message with a wrong signature or form is dropped.

mod execution;
mod replies;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jupyter_protocol::{ConnectionInfo, JupyterMessage, JupyterMessageContent as Content, UnknownMessage};
use jupyter_zmq_client as zmq;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::session::Session;
use crate::signals::Signals;

/// Time for the last replies to leave their sockets.
const LINGER: Duration = Duration::from_millis(50);

enum Outgoing {
    Shell(JupyterMessage),
    IoPub(JupyterMessage),
}

/// Typed replies would add keys that the protocol does not have, so contents are written as JSON.
fn message(kind: &str, content: Value, parent: &JupyterMessage) -> JupyterMessage {
    JupyterMessage::new(UnknownMessage { msg_type: kind.to_owned(), content }, Some(parent))
}

fn broadcast(kind: &str, content: Value, parent: &JupyterMessage) -> JupyterMessage {
    message(kind, content, parent).with_zmq_identities(vec![kind.to_owned().into()])
}

fn status(state: &str, parent: &JupyterMessage) -> JupyterMessage {
    broadcast("status", json!({ "execution_state": state }), parent)
}

pub(crate) fn serve(connection_file: &Path, session: Session, signals: Arc<Signals>) -> Result<()> {
    let unreadable = || format!("cannot read the connection file {}", connection_file.display());
    let info =
        serde_json::from_slice(&std::fs::read(connection_file).with_context(unreadable)?).with_context(unreadable)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(info, session, signals))
}

async fn run(info: ConnectionInfo, session: Session, signals: Arc<Signals>) -> Result<()> {
    let id = uuid::Uuid::new_v4().to_string();
    let taken = "cannot listen on the ports of the connection file";
    let mut shell = zmq::create_kernel_shell_connection(&info, &id).await.context(taken)?;
    let mut control = zmq::create_kernel_control_connection(&info, &id).await.context(taken)?;
    let mut iopub = zmq::create_kernel_iopub_xpub_connection(&info, &id).await.context(taken)?;
    let _stdin = zmq::create_kernel_stdin_connection(&info, &id).await.context(taken)?;
    let mut heartbeat = zmq::create_kernel_heartbeat_connection(&info).await.context(taken)?;
    tokio::spawn(async move {
        loop {
            if heartbeat.single_heartbeat().await.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    });

    let (outbox, mut outgoing) = mpsc::channel(64);
    let mut cells = Some(execution::start(session, signals.clone(), outbox));
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (parent, mut second) = (watched_parent(), tokio::time::interval(Duration::from_secs(1)));
    // A failed send means that its client has gone, which is no reason to stop.
    loop {
        tokio::select! {
            request = control.read() => if let Ok(request) = request {
                answer(&request, &mut control, &mut iopub, &signals).await;
            },
            request = shell.read() => match request {
                Ok(request) if matches!(request.content, Content::ExecuteRequest(_)) => {
                    if let Some(cells) = &cells {
                        let _ = cells.send(request);
                    }
                }
                Ok(request) => answer(&request, &mut shell, &mut iopub, &signals).await,
                Err(_) => {}
            },
            next = outgoing.recv() => match next {
                Some(Outgoing::Shell(reply)) => drop(shell.send(reply).await),
                Some(Outgoing::IoPub(output)) => drop(iopub.send(output).await),
                // The session has stopped its ranks and sealed its runs.
                None => break,
            },
            _ = iopub.recv_subscription() => {}
            _ = interrupt.recv() => signals.interrupt(),
            _ = terminate.recv() => signals.shut_down(),
            _ = second.tick() => if parent.is_some_and(|parent| parent != std::os::unix::process::parent_id()) {
                signals.shut_down();
            },
        }
        cells.take_if(|_| signals.is_shutting_down());
    }
    tokio::time::sleep(LINGER).await;
    Ok(())
}

async fn answer(
    request: &JupyterMessage,
    socket: &mut zmq::KernelShellConnection,
    iopub: &mut zmq::KernelIoPubXPubConnection,
    signals: &Signals,
) {
    match request.content {
        Content::InterruptRequest(_) => signals.interrupt(),
        Content::ShutdownRequest(_) => signals.shut_down(),
        _ => {}
    }
    let _ = iopub.send(status("busy", request)).await;
    if let Some(kind) = request.header.msg_type.strip_suffix("_request") {
        let _ = socket.send(message(&format!("{kind}_reply"), replies::content_for(request), request)).await;
    }
    let _ = iopub.send(status("idle", request)).await;
}

/// A client that sets `JPY_PARENT_PID` wants the kernel to go when it does.
fn watched_parent() -> Option<u32> {
    std::env::var_os("JPY_PARENT_PID").map(|_| std::os::unix::process::parent_id())
}
