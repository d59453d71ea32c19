//! The thread that runs cells, and tells the client what they show.
//!
//! Invariant: every request gets one reply and then the idle status, or an editor shows its cell as running for ever.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use jupyter_protocol::{ExecuteRequest, JupyterMessage, JupyterMessageContent as Content};
use serde_json::{Value, json};

use super::{Outgoing, broadcast, message, status};
use crate::session::Session;
use crate::shown::{CellError, Forms, Shown, Stream, plain};
use crate::signals::Signals;

/// Cells that a client sent along with one that fails may still be on their way.
const ABORT_WINDOW: Duration = Duration::from_millis(20);

/// The thread ends when the sender is dropped, and `outbox` closes once the session has been.
pub(super) fn start(
    session: Session,
    signals: Arc<Signals>,
    outbox: tokio::sync::mpsc::Sender<Outgoing>,
) -> Sender<JupyterMessage> {
    let (sender, requests) = channel();
    std::thread::spawn(move || Executor { session, signals, outbox, count: 0 }.serve(requests));
    sender
}

struct Executor {
    session: Session,
    signals: Arc<Signals>,
    outbox: tokio::sync::mpsc::Sender<Outgoing>,
    count: u64,
}

impl Executor {
    fn serve(mut self, requests: Receiver<JupyterMessage>) {
        self.session.warm_up();
        while let Ok(request) = requests.recv() {
            let Content::ExecuteRequest(cell) = &request.content else { continue };
            self.send(Outgoing::IoPub(status("busy", &request)));
            let reply = if self.signals.is_shutting_down() { self.aborted() } else { self.execute(cell, &request) };
            // Gathered before the reply, so that a cell sent in answer to the error does run.
            let stops = reply["status"] == "error" && cell.stop_on_error && !cell.silent;
            let queued: Vec<_> =
                std::iter::from_fn(|| stops.then(|| requests.recv_timeout(ABORT_WINDOW).ok())?).collect();
            self.conclude(reply, &request);
            for request in queued {
                self.send(Outgoing::IoPub(status("busy", &request)));
                self.conclude(self.aborted(), &request);
            }
        }
    }

    fn execute(&mut self, cell: &ExecuteRequest, request: &JupyterMessage) -> Value {
        self.count += u64::from(cell.store_history && !cell.silent);
        let (count, outbox) = (self.count, self.outbox.clone());
        let publish = |(kind, content): (&str, Value)| {
            if !cell.silent {
                let _ = outbox.blocking_send(Outgoing::IoPub(broadcast(kind, content, request)));
            }
        };
        publish(("execute_input", json!({ "code": cell.code, "execution_count": count })));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.session.execute(&cell.code, count, &mut |shown| publish(output(shown, count)))
        }));
        let bug = |_| Err(CellError::new("KernelError", "the kernel has a bug; its log has the details"));
        let Err(CellError { kind, text }) = outcome.unwrap_or_else(bug) else {
            return json!({ "status": "ok", "execution_count": count, "payload": [], "user_expressions": {} });
        };
        let (headline, lines) = (text.lines().next().unwrap_or_default(), text.lines().collect::<Vec<_>>());
        publish(("error", json!({ "ename": kind, "evalue": headline, "traceback": lines })));
        json!({ "status": "error", "execution_count": count, "ename": kind, "evalue": headline, "traceback": lines })
    }

    fn aborted(&self) -> Value {
        json!({ "status": "aborted", "execution_count": self.count })
    }

    fn conclude(&self, reply: Value, request: &JupyterMessage) {
        self.send(Outgoing::Shell(message("execute_reply", reply, request)));
        self.send(Outgoing::IoPub(status("idle", request)));
    }

    fn send(&self, outgoing: Outgoing) {
        let _ = self.outbox.blocking_send(outgoing);
    }
}

/// The `rankbook` key of the metadata tells `rankbook run` what a display is.
fn output(shown: Shown, count: u64) -> (&'static str, Value) {
    match shown {
        Shown::Text(stream, text) => {
            ("stream", json!({ "name": if stream == Stream::Stdout { "stdout" } else { "stderr" }, "text": text }))
        }
        Shown::Display(forms) => ("display_data", json!({ "data": bundle(forms), "metadata": {} })),
        Shown::Value(forms) => {
            ("execute_result", json!({ "data": bundle(forms), "metadata": {}, "execution_count": count }))
        }
        Shown::Progress { id, first, line, complete } => (
            if first { "display_data" } else { "update_display_data" },
            json!({
                "data": plain(line), "metadata": { "rankbook": { "complete": complete } },
                "transient": { "display_id": id },
            }),
        ),
        Shown::RunStarted { id, name } => {
            let line =
                format!("Recording the run {}. To see it: rankbook watch {id}", rankbook_runs::text::inert(&name));
            ("display_data", json!({ "data": plain(line), "metadata": { "rankbook": { "run": id } } }))
        }
    }
}

/// The protocol wants JSON types as JSON, not as text.
fn bundle(forms: Forms) -> Value {
    let form = |(mime, text): (String, String)| {
        let parsed = serde_json::from_str(&text).ok().filter(|_| mime.ends_with("json"));
        (mime, parsed.unwrap_or(Value::String(text)))
    };
    Value::Object(forms.into_iter().map(form).collect())
}
