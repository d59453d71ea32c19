//! A Jupyter client over TCP. Each receive has a deadline.

use std::net::TcpListener;
use std::process::Child;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jupyter_protocol::{
    CompleteRequest, ConnectionInfo, ExecuteRequest, InterruptRequest, JupyterMessage, KernelInfoRequest,
};
use jupyter_zmq_client as zmq;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::{DEADLINE, Sandbox};

pub struct Kernel {
    pub process: Child,
    pub sandbox: Sandbox,
    shell: zmq::ClientShellConnection,
    control: zmq::ClientControlConnection,
    iopub: zmq::ClientIoPubConnection,
    runtime: Runtime,
}

#[derive(Debug, Default)]
pub struct Ran {
    pub stdout: String,
    pub stderr: String,
    pub value: Option<String>,
    pub value_html: Option<String>,
    /// Each as it stands after its last update.
    pub displays: Vec<Value>,
    pub updates: usize,
    /// The id of each display, and the last status that the kernel gave in answer to any request before the cell ended.
    pub display_ids: Vec<Value>,
    pub status_before_idle: Value,
    /// Each error's name, and its lines with `cell 7` as `cell N` if that is the running cell, and with no host.
    pub errors: Vec<(String, String)>,
    pub reply: Value,
}

impl Ran {
    /// The plain form of every display.
    pub fn displayed(&self) -> String {
        self.displays.iter().filter_map(|data| data["text/plain"].as_str()).map(|text| format!("{text}\n")).collect()
    }
}

/// Set where the tests are to start their ranks through mpirun.
pub const OVER_MPI: &str = "RANKBOOK_TEST_OVER_MPI";

pub fn ranks_command(ranks: usize) -> String {
    with_servers(ranks, 0)
}

pub fn with_servers(ranks: usize, servers: usize) -> String {
    let launcher =
        std::env::var_os(OVER_MPI).map(|_| format!(" --launcher \"mpirun -np {} --oversubscribe\"", ranks + servers));
    format!(":ranks {ranks} --servers {servers}{}", launcher.unwrap_or_default())
}

/// The shared kernel, on new ranks.
pub fn shared_kernel(ranks: usize) -> MutexGuard<'static, Kernel> {
    static SHARED: LazyLock<Mutex<Kernel>> = LazyLock::new(|| Mutex::new(Kernel::start()));
    let mut kernel = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if !kernel.ok(&ranks_command(ranks)).stdout.starts_with("Started") {
        kernel.ok(":restart");
    }
    kernel
}

impl Kernel {
    pub fn start() -> Self {
        Self::start_with(Sandbox::new(), &[])
    }

    pub fn start_with(sandbox: Sandbox, environment: &[(&str, &std::ffi::OsStr)]) -> Self {
        let ports = [(); 5]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|listener| listener.local_addr().unwrap().port());
        let connection = json!({
            "transport": "tcp", "ip": "127.0.0.1", "key": "secret",
            "signature_scheme": "hmac-sha256", "shell_port": ports[0],
            "iopub_port": ports[1], "stdin_port": ports[2], "control_port": ports[3], "hb_port": ports[4],
        });
        std::fs::write(sandbox.path("connection.json"), connection.to_string()).unwrap();
        let mut command = sandbox.command(&["kernel", "connection.json"]);
        let process = command
            .env("JPY_PARENT_PID", std::process::id().to_string())
            .envs(environment.iter().copied())
            .spawn()
            .unwrap();

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let info: ConnectionInfo = serde_json::from_value(connection).unwrap();
        let (shell, control, iopub) = runtime.block_on(async {
            let mut shell = connect_shell(&info, "test").await;
            let control = zmq::create_client_control_connection(&info, "test").await.unwrap();
            let mut iopub = zmq::create_client_iopub_connection(&info, "", "test").await.unwrap();
            while timeout(Duration::from_millis(100), iopub.read()).await.is_err() {
                shell.send(KernelInfoRequest {}.into()).await.unwrap();
            }
            (shell, control, iopub)
        });
        Self { process, sandbox, shell, control, iopub, runtime }
    }

    pub fn run(&mut self, code: &str) -> Ran {
        let id = self.submit(code);
        self.collect(&id, |_, _| {})
    }

    #[track_caller]
    pub fn ok(&mut self, code: &str) -> Ran {
        let ran = self.run(code);
        assert!(ran.errors.is_empty() && ran.reply["status"] == "ok", "{code}\n{ran:#?}");
        ran
    }

    #[track_caller]
    pub fn value(&mut self, code: &str) -> String {
        self.ok(code).value.expect("the cell has no value")
    }

    /// The text of the cell's one error, which must have this name.
    #[track_caller]
    pub fn error(&mut self, code: &str, name: &str) -> String {
        let mut ran = self.run(code);
        assert!(ran.errors.len() == 1 && ran.errors[0].0 == name && ran.reply["status"] == "error", "{code}\n{ran:#?}");
        ran.errors.remove(0).1
    }

    pub fn rank_pids(&mut self) -> Vec<u32> {
        self.ok(":status")
            .stdout
            .lines()
            .skip(1)
            .filter(|line| !line.starts_with("Training"))
            .map(|line| line.split_whitespace().nth(2).unwrap().parse().unwrap())
            .collect()
    }

    pub fn submit(&mut self, code: &str) -> String {
        self.send(
            ExecuteRequest { store_history: true, stop_on_error: true, ..ExecuteRequest::new(code.to_owned()) }.into(),
        )
    }

    pub fn interrupt(&mut self) {
        self.runtime.block_on(self.control.send(InterruptRequest {}.into())).unwrap();
    }

    /// Asks the kernel to exit, as Jupyter does when it restarts one, and waits until it has.
    pub fn shut_down(&mut self) {
        self.runtime.block_on(self.control.send(jupyter_protocol::ShutdownRequest { restart: true }.into())).unwrap();
        assert!(self.process.wait().unwrap().success());
    }

    pub fn kernel_info(&mut self) -> Value {
        let id = self.send(KernelInfoRequest {}.into());
        self.reply_to(&id)
    }

    /// Presses Tab at the end of `code`.
    pub fn complete(&mut self, code: &str) -> Vec<String> {
        let id = self.send(CompleteRequest { code: code.to_owned(), cursor_pos: code.chars().count() }.into());
        serde_json::from_value(self.reply_to(&id)["matches"].take()).unwrap()
    }

    /// Waits, with no cell running, until a display is redrawn with `cue` in it, and returns its text.
    pub fn redrawn_with(&mut self, display_id: &Value, cue: &str) -> String {
        loop {
            let message =
                self.runtime.block_on(async { timeout(DEADLINE, self.iopub.read()).await }).expect("it is not redrawn");
            let content = serde_json::to_value(message.unwrap().content).unwrap();
            let text = content["data"]["text/plain"].as_str().unwrap_or_default();
            if content["transient"]["display_id"] == *display_id && text.contains(cue) {
                return text.to_owned();
            }
        }
    }

    pub fn resident_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Runs a cell, and does `act` once, when its output first has `cue`.
    pub fn run_with_cue(&mut self, code: &str, cue: &str, act: impl FnOnce(&mut Self)) -> Ran {
        let (id, mut act) = (self.submit(code), Some(act));
        self.collect(&id, |kernel, text| act.take_if(|_| text.contains(cue)).map_or((), |act| act(kernel)))
    }

    /// Gathers a cell's output until it is idle. `meanwhile` sees the text of each piece as it comes.
    pub fn collect(&mut self, id: &str, mut meanwhile: impl FnMut(&mut Self, &str)) -> Ran {
        let (mut ran, mut cell) = (Ran::default(), String::new());
        let on_this_host = format!(" on {} ", rankbook_runs::host_name());
        loop {
            let message = self
                .runtime
                .block_on(async { timeout(DEADLINE, self.iopub.read()).await })
                .expect("the cell hangs")
                .unwrap();
            let content = serde_json::to_value(&message.content).unwrap();
            let is_own = message.parent_header.is_some_and(|parent| parent.msg_id == id);
            if message.header.msg_type == "status" && !(is_own && content["execution_state"] == "idle") {
                ran.status_before_idle = content["execution_state"].clone();
            }
            if !is_own {
                continue;
            }
            let text =
                content["text"].as_str().or(content["data"]["text/plain"].as_str()).unwrap_or_default().to_owned();
            match message.header.msg_type.as_str() {
                "status" if content["execution_state"] == "idle" => break,
                "execute_input" => cell = format!("cell {},", content["execution_count"]),
                "stream" if content["name"] == "stdout" => ran.stdout += &text,
                "stream" => ran.stderr += &text.replace(&on_this_host, " "),
                "execute_result" => {
                    (ran.value, ran.value_html) =
                        (Some(text.clone()), content["data"]["text/html"].as_str().map(Into::into));
                }
                "display_data" => {
                    ran.display_ids.push(content["transient"]["display_id"].clone());
                    ran.displays.push(content["data"].clone());
                }
                "update_display_data" => {
                    // Training in the background updates the display of an earlier cell.
                    if let Some(index) = ran.display_ids.iter().position(|id| *id == content["transient"]["display_id"])
                    {
                        (ran.displays[index], ran.updates) = (content["data"].clone(), ran.updates + 1);
                    }
                }
                "error" => {
                    let lines: Vec<String> = serde_json::from_value(content["traceback"].clone()).unwrap();
                    ran.errors.push((
                        content["ename"].as_str().unwrap().to_owned(),
                        lines.join("\n").replace(&cell, "cell N,").replace(&on_this_host, " "),
                    ));
                }
                _ => {}
            }
            meanwhile(self, &text);
        }
        ran.reply = self.reply_to(id);
        ran
    }

    fn send(&mut self, message: JupyterMessage) -> String {
        let id = message.header.msg_id.clone();
        self.runtime.block_on(self.shell.send(message)).unwrap();
        id
    }

    fn reply_to(&mut self, id: &str) -> Value {
        loop {
            let reply = self
                .runtime
                .block_on(async { timeout(DEADLINE, self.shell.read()).await })
                .expect("no reply came")
                .unwrap();
            if reply.parent_header.is_some_and(|parent| parent.msg_id == id) {
                return serde_json::to_value(&reply.content).unwrap();
            }
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if self.process.try_wait().is_ok_and(|status| status.is_none()) {
            super::signal(self.process.id(), rustix::process::Signal::TERM);
            let _ = self.process.wait();
        }
    }
}

async fn connect_shell(info: &ConnectionInfo, name: &str) -> zmq::ClientShellConnection {
    zmq::create_client_shell_connection_with_identity(info, name, zmq::peer_identity_for_session(name).unwrap())
        .await
        .unwrap()
}
