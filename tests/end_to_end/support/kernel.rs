//! A Jupyter client over TCP. Each receive has a deadline.

use std::net::TcpListener;
use std::process::Child;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jupyter_protocol::{ConnectionInfo, ExecuteRequest, InterruptRequest, JupyterMessage, KernelInfoRequest};
use jupyter_zmq_client as zmq;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::{DEADLINE, Sandbox};

pub struct Kernel {
    pub process: Child,
    pub sandbox: Sandbox,
    info: ConnectionInfo,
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
    pub displays: Vec<Value>,
    /// Each error's name, and its lines with `cell 7` as `cell N` if that is the running cell.
    pub errors: Vec<(String, String)>,
    pub reply: Value,
}

/// The shared kernel, on new ranks.
pub fn shared_kernel(ranks: usize) -> MutexGuard<'static, Kernel> {
    static SHARED: LazyLock<Mutex<Kernel>> = LazyLock::new(|| Mutex::new(Kernel::start()));
    let mut kernel = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    kernel.ok(&format!(":ranks {ranks}\n:restart"));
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
        Self { process, sandbox, info, shell, control, iopub, runtime }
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
            .map(|line| line.split_whitespace().nth(2).unwrap().parse().unwrap())
            .collect()
    }

    pub fn submit(&mut self, code: &str) -> String {
        self.send(
            ExecuteRequest { store_history: true, stop_on_error: true, ..ExecuteRequest::new(code.to_owned()) }.into(),
        )
    }

    /// Sends a cell as a client that has the wrong key.
    pub fn forge(&mut self, code: &str) -> impl Sized + use<> {
        self.runtime.block_on(async {
            let mut shell =
                connect_shell(&ConnectionInfo { key: "guess".to_owned(), ..self.info.clone() }, "forger").await;
            shell.send(ExecuteRequest::new(code.to_owned()).into()).await.unwrap();
            shell
        })
    }

    pub fn interrupt(&mut self) {
        self.runtime.block_on(self.control.send(InterruptRequest {}.into())).unwrap();
    }

    pub fn kernel_info(&mut self) -> Value {
        let id = self.send(KernelInfoRequest {}.into());
        self.reply_to(&id)
    }

    /// Gathers a cell's output until it is idle. `meanwhile` sees the text of each piece as it comes.
    pub fn collect(&mut self, id: &str, mut meanwhile: impl FnMut(&mut Self, &str)) -> Ran {
        let (mut ran, mut cell) = (Ran::default(), String::new());
        loop {
            let message = self
                .runtime
                .block_on(async { timeout(DEADLINE, self.iopub.read()).await })
                .expect("the cell hangs")
                .unwrap();
            if message.parent_header.is_none_or(|parent| parent.msg_id != id) {
                continue;
            }
            let content = serde_json::to_value(&message.content).unwrap();
            let text =
                content["text"].as_str().or(content["data"]["text/plain"].as_str()).unwrap_or_default().to_owned();
            match message.header.msg_type.as_str() {
                "status" if content["execution_state"] == "idle" => break,
                "execute_input" => cell = format!("cell {},", content["execution_count"]),
                "stream" if content["name"] == "stdout" => ran.stdout += &text,
                "stream" => ran.stderr += &text,
                "execute_result" => ran.value = Some(text.clone()),
                "display_data" => ran.displays.push(content["data"].clone()),
                "error" => {
                    let lines: Vec<String> = serde_json::from_value(content["traceback"].clone()).unwrap();
                    ran.errors.push((
                        content["ename"].as_str().unwrap().to_owned(),
                        lines.join("\n").replace(&cell, "cell N,"),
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
