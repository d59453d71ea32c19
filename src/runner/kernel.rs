//! Starts a kernel, sends it cells, and stops it. They talk through sockets in a private folder, so no port is open.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jupyter_protocol::{
    ConnectionInfo, ExecuteRequest, InterruptRequest, JupyterMessage, KernelInfoRequest, ShutdownRequest,
};
use jupyter_zmq_client as zmq;
use rankbook_runs::Store;
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStderr, Command};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::Presenter;

/// A kernel exits with this code if it could not save its last steps. It is `EX_IOERR` of sysexits.h.
pub const UNSAVED_EXIT_CODE: i32 = 74;
/// After a cell's reply, the rest of its output is taken to be lost if none arrives for this long.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Reply {
    Ok,
    Failed,
    /// The cell failed because a rank or a parameter server is gone.
    RankLost,
    Interrupted,
    /// The system has asked this program to end.
    Preempted,
}

impl Reply {
    fn from_error(content: &Value) -> Self {
        if content["ename"] == "RankLost" { Self::RankLost } else { Self::Failed }
    }
}

pub struct Kernel {
    process: Child,
    /// The kernel's standard error is read here, since it would otherwise be written over the dashboard.
    log: Lines<BufReader<ChildStderr>>,
    shell: zmq::ClientShellConnection,
    control: zmq::ClientControlConnection,
    iopub: zmq::ClientIoPubConnection,
    interrupt: Signal,
    terminate: Signal,
    preemption_warning: Signal,
    _sockets: tempfile::TempDir,
}

impl Kernel {
    /// The kernel works in the notebook's folder, as it does under Jupyter.
    pub async fn start(
        notebook: &Path,
        store: &Store,
        ranks: Option<usize>,
        parameters: &[(String, String)],
    ) -> Result<Self> {
        let terminate = signal(SignalKind::terminate())?;
        let preemption_warning = signal(SignalKind::user_defined1())?;
        let sockets = tempfile::Builder::new().prefix("run-").tempdir_in(rankbook_runs::socket_dir()?)?;
        let connection = json!({
            "transport": "ipc", "ip": sockets.path().join("kernel"), "key": uuid::Uuid::new_v4(),
            "signature_scheme": "hmac-sha256",
            "shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5,
        });
        let file = sockets.path().join("connection.json");
        std::fs::write(&file, connection.to_string())?;

        let mut command = Command::new(std::env::current_exe()?);
        command.arg("kernel").arg(&file).arg("--store").arg(store.path());
        command.args(ranks.map(|ranks| format!("--ranks={ranks}")));
        command.args(parameters.iter().map(|(name, value)| format!("--param={name}={value}")));
        command.current_dir(std::path::absolute(notebook)?.parent().context("the notebook is in no folder")?);
        if let Some(cache) = std::env::var_os("RANKBOOK_CACHE").filter(|path| !path.is_empty()) {
            command.env("RANKBOOK_CACHE", std::path::absolute(cache)?);
        }
        // The kernel gets its own process group, so that Ctrl-C reaches only this process, which sends a message.
        command.env("JPY_PARENT_PID", std::process::id().to_string()).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = command.spawn().context("cannot start the kernel")?;
        // The kernel creates the heartbeat's socket last, so the others are ready once that exists.
        while !sockets.path().join("kernel-5").exists() {
            if process.try_wait()?.is_some() {
                let stderr = process.wait_with_output().await?.stderr;
                bail!("the kernel did not start\n{}", String::from_utf8_lossy(&stderr).trim());
            }
            sleep(Duration::from_millis(5)).await;
        }

        let info: ConnectionInfo = serde_json::from_value(connection)?;
        let session = uuid::Uuid::new_v4().to_string();
        let identity = zmq::peer_identity_for_session(&session)?;
        let mut kernel = Self {
            log: BufReader::new(process.stderr.take().context("the kernel has no standard error")?).lines(),
            process,
            shell: zmq::create_client_shell_connection_with_identity(&info, &session, identity).await?,
            control: zmq::create_client_control_connection(&info, &session).await?,
            iopub: zmq::create_client_iopub_connection(&info, "", &session).await?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate,
            preemption_warning,
            _sockets: sockets,
        };
        // Output is lost until the kernel has the iopub subscription, so ask for its info until some output arrives.
        loop {
            if let Some(status) = kernel.process.try_wait()? {
                bail!("the kernel died as it started ({status})");
            }
            kernel.shell.send(KernelInfoRequest {}.into()).await?;
            if timeout(Duration::from_millis(100), kernel.iopub.read()).await.is_ok() {
                return Ok(kernel);
            }
        }
    }

    /// Runs one cell, and passes the type and content of each output to `record` and to the presenter.
    /// Only a notebook's own cells set `is_numbered`, which makes the kernel count them.
    pub async fn execute(
        &mut self,
        code: &str,
        is_numbered: bool,
        presenter: &mut Presenter,
        record: &mut dyn FnMut(&str, &Value),
    ) -> Result<Reply> {
        let request = JupyterMessage::from(ExecuteRequest {
            store_history: is_numbered,
            stop_on_error: false,
            ..ExecuteRequest::new(code.to_owned())
        });
        let id = request.header.msg_id.clone();
        self.shell.send(request).await?;
        let mut outcome = Reply::Ok;
        let mut stop = None;
        let mut quiet_since = None::<Instant>;
        loop {
            tokio::select! {
                // Signals come first: a scheduler signals the kernel too, and its exit must not look like a crash.
                biased;
                _ = self.terminate.recv() => stop = self.preempt(),
                _ = self.preemption_warning.recv() => stop = self.preempt(),
                _ = self.interrupt.recv() => {
                    stop = stop.or(Some(Reply::Interrupted));
                    self.control.send(InterruptRequest {}.into()).await?;
                }
                Ok(message) = self.iopub.read() => {
                    let kind = message.header.msg_type.as_str();
                    // Background training redraws its bar in the name of an earlier cell.
                    if kind != "update_display_data" && message.parent_header.as_ref().is_none_or(|it| it.msg_id != id) {
                        continue;
                    }
                    let content = serde_json::to_value(&message.content)?;
                    if content["execution_state"] == "idle" {
                        return Ok(stop.unwrap_or(outcome));
                    } else if kind == "error" {
                        outcome = Reply::from_error(&content);
                    }
                    record(kind, &content);
                    presenter.present(kind, content);
                    quiet_since = quiet_since.map(|_| Instant::now());
                }
                // The reply matters only if the kernel has dropped output, because nobody was reading this program's.
                Ok(reply) = self.shell.read() => if reply.parent_header.is_some_and(|parent| parent.msg_id == id) {
                    let content = serde_json::to_value(&reply.content)?;
                    outcome = if content["status"] == "error" { Reply::from_error(&content) } else { outcome };
                    quiet_since = Some(Instant::now());
                },
                Ok(Some(line)) = self.log.next_line() => presenter.log(&line),
                status = self.process.wait() => match stop {
                    Some(Reply::Preempted) => return Ok(Reply::Preempted),
                    _ => bail!("the kernel died ({})", status?),
                },
                () = sleep(Duration::from_millis(200)) => presenter.catch_up(),
            }
            if quiet_since.is_some_and(|since| since.elapsed() > OUTPUT_TIMEOUT) {
                presenter.log("Some of the cell's output is lost, because it was not read in time.");
                return Ok(stop.unwrap_or(outcome));
            }
        }
    }

    fn preempt(&self) -> Option<Reply> {
        let kernel = self.process.id().and_then(|pid| Pid::from_raw(pid as i32));
        let _ = kernel.map(|kernel| kill_process(kernel, rustix::process::Signal::USR1));
        Some(Reply::Preempted)
    }

    /// Returns once the kernel has sealed its runs and exited. An interrupt meanwhile kills it.
    pub async fn stop(mut self, presenter: &mut Presenter) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            let _ = self.control.send(ShutdownRequest { restart: false }.into()).await;
        }
        loop {
            tokio::select! {
                biased;
                Ok(Some(line)) = self.log.next_line() => presenter.log(&line),
                status = self.process.wait() => match status? {
                    status if status.success() => return Ok(()),
                    status if status.code() == Some(UNSAVED_EXIT_CODE) => {
                        bail!("the last steps of training are not saved")
                    }
                    status => bail!("the kernel died as it stopped ({status}), so its runs may open as crashed"),
                },
                _ = self.interrupt.recv() => self.process.start_kill()?,
                Ok(_) = self.iopub.read() => {}
            }
        }
    }
}
