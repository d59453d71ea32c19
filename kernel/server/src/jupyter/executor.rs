//! The thread that runs cells, and tells the client what they show.
//!
//! Invariant: every request gets one reply and then the idle status, or an editor shows its cell as running for ever.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use serde_json::{Value, json};

use super::between_requests::{self, HeldOutput};
use super::{Outgoing, Request, SharedState, replies};

use crate::cell_output::{CellError, CellOutput, DisplayUpdate, ErrorKind, MimeBundle, Sink, Stream, plain_text};
use crate::session::Session;
use crate::signals::Signals;

/// Cells that a client sent along with one that fails may still be on their way.
const ABORT_WINDOW: Duration = Duration::from_millis(20);

/// The thread ends when the returned sender is dropped. `outbox` closes only after the session has been dropped.
pub(super) fn start(
    session: Session,
    signals: Arc<Signals>,
    shared: Arc<SharedState>,
    outbox: tokio::sync::mpsc::Sender<Outgoing>,
) -> Sender<Request> {
    let (sender, requests) = channel();
    std::thread::spawn(move || {
        Executor { session, signals, shared, outbox, count: 0, held: HeldOutput::default() }.serve(requests)
    });
    sender
}

struct Executor {
    session: Session,
    signals: Arc<Signals>,
    shared: Arc<SharedState>,
    outbox: tokio::sync::mpsc::Sender<Outgoing>,
    count: u64,
    held: HeldOutput,
}

impl Executor {
    fn serve(mut self, requests: Receiver<Request>) {
        self.session.warm_up();
        let mut last = None;
        while let Some(request) = self.next_request(&requests, last.as_ref()) {
            let reply = self.answer(&request, self.signals.is_shutting_down());
            // Queued cells are gathered before the reply, so that a cell sent in answer to the error does run.
            let stops =
                reply["status"] == "error" && request.flag("stop_on_error", true) && !request.flag("silent", false);
            let queued: Vec<_> =
                std::iter::from_fn(|| stops.then(|| requests.recv_timeout(ABORT_WINDOW).ok())?).collect();
            self.send_reply(reply, &request);
            for request in queued {
                let reply = self.answer(&request, true);
                self.send_reply(reply, &request);
            }
            last = Some(request);
        }
        self.shared.has_unsaved_steps.store(!self.session.save_before_exit(), SeqCst);
    }

    /// A display is updated by its id, so any request will do as the update's parent.
    fn next_request(&mut self, requests: &Receiver<Request>, last: Option<&Request>) -> Option<Request> {
        let publish = |output, waiting: Option<&Request>| {
            let (kind, content) = iopub_content(output, self.count);
            if let Some(parent) = waiting.or(last) {
                let _ = self.outbox.blocking_send(Outgoing::IoPub(parent.broadcast(kind, content)));
            }
        };
        between_requests::until_next_request(&mut self.session, requests, &mut self.held, &self.shared, &publish)
    }

    fn answer(&mut self, request: &Request, aborts_cells: bool) -> Value {
        self.send(Outgoing::IoPub(request.status("busy")));
        self.send(Outgoing::WorkingOn(Some(request.status("busy"))));
        if replies::wants_analyzer(request) {
            *self.shared.names.lock() = Arc::new(self.session.names());
            return replies::content_for(request, &self.shared, &mut |query| self.session.analyze(query));
        }
        let reply = match aborts_cells {
            true => json!({ "status": "aborted", "execution_count": self.count }),
            false => self.execute(request),
        };

        *self.shared.names.lock() = Arc::new(self.session.names());
        self.shared.unanswered_cells.fetch_sub(1, SeqCst);
        reply
    }

    fn execute(&mut self, request: &Request) -> Value {
        let is_silent = request.flag("silent", false);
        let is_stored = !is_silent && request.flag("store_history", true);
        if is_stored {
            self.count += 1;
            self.shared.history.lock().add(self.count, request.code());
        }
        let count = self.count;
        let outbox = self.outbox.clone();
        let shared = self.shared.clone();
        let publish = |(kind, content): (&str, Value)| {
            if !is_silent {
                let _ = outbox.blocking_send(Outgoing::IoPub(request.broadcast(kind, content)));
            }
        };
        publish(("execute_input", json!({ "code": request.code(), "execution_count": count })));
        if !is_silent {
            self.held.take().into_iter().for_each(|output| publish(iopub_content(output, count)));
        }
        let outcome = self.run(request.code(), &mut |output| {
            if let (CellOutput::Value(bundle), true) = (&output, is_stored) {
                shared.history.lock().set_last_output(&bundle["text/plain"]);
            }
            publish(iopub_content(output, count))
        });
        let mut reply = match outcome {
            Ok(()) => json!({ "status": "ok", "payload": [], "user_expressions": self.evaluate_expressions(request) }),
            Err(mut error) => {
                publish(("error", error.clone()));
                error["status"] = "error".into();
                error
            }
        };
        reply["execution_count"] = count.into();
        reply
    }

    fn evaluate_expressions(&mut self, request: &Request) -> Value {
        let expressions = request.content["user_expressions"].as_object().into_iter().flatten();
        let results = expressions.map(|(name, code)| {
            let mut value = plain_text("()");
            let outcome = self.run(code.as_str().unwrap_or_default(), &mut |output| {
                if let CellOutput::Value(bundle) = output {
                    value = bundle;
                }
            });
            let status = if outcome.is_ok() { "ok" } else { "error" };
            let mut result = outcome.err().unwrap_or_else(|| json!({ "data": bundle_json(value), "metadata": {} }));
            result["status"] = status.into();
            (name.clone(), result)
        });
        Value::Object(results.collect())
    }

    /// Gives an error as the JSON that the protocol wants.
    fn run(&mut self, code: &str, show: Sink<'_>) -> Result<(), Value> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.session.execute(code, self.count, show)));
        let bug = |_| Err(CellError::new(ErrorKind::KernelError, "the kernel has a bug; its log has the details"));
        outcome.unwrap_or_else(bug).map_err(|CellError { kind, text }| {
            let headline = text.lines().next().unwrap_or_default();
            let lines = text.lines().collect::<Vec<_>>();
            json!({ "ename": kind, "evalue": headline, "traceback": lines })
        })
    }

    fn send_reply(&self, reply: Value, request: &Request) {
        self.send(Outgoing::WorkingOn(None));
        self.send(Outgoing::Shell(request.reply(reply)));
        self.send(Outgoing::IoPub(request.status("idle")));
    }

    fn send(&self, outgoing: Outgoing) {
        let _ = self.outbox.blocking_send(outgoing);
    }
}

/// The `rankbook` key of the metadata tells `rankbook run` what a display is.
fn iopub_content(output: CellOutput, count: u64) -> (&'static str, Value) {
    match output {
        CellOutput::Text(stream, text) => {
            ("stream", json!({ "name": if stream == Stream::Stdout { "stdout" } else { "stderr" }, "text": text }))
        }
        CellOutput::Display(bundle) => ("display_data", json!({ "data": bundle_json(bundle), "metadata": {} })),
        CellOutput::Value(bundle) => {
            ("execute_result", json!({ "data": bundle_json(bundle), "metadata": {}, "execution_count": count }))
        }
        CellOutput::Progress(update, line, is_complete) => {
            in_place(update, wrapped_at_words(line), json!({ "complete": is_complete }))
        }
        CellOutput::Plot(update, bundle) => in_place(update, bundle, json!({ "plot": true })),
        CellOutput::RunStarted { id, name } => {
            let line = format!(
                "Recording the run {}. To see it: rankbook watch {id}",
                rankbook_runs::text::escape_controls(&name)
            );
            ("display_data", json!({ "data": wrapped_at_words(line), "metadata": { "rankbook": { "run": id } } }))
        }
    }
}

/// JupyterLab breaks lines of output in the middle of a word. This style stops that, for this notebook's messages too.
fn wrapped_at_words(text: String) -> MimeBundle {
    let html = format!(
        "<style>.jp-Notebook:has(.rankbook) .jp-OutputArea-output pre {{ word-break: normal; overflow-wrap: anywhere }}</style>\
         <div class=\"rankbook jp-RenderedText\"><pre style=\"white-space: pre-wrap; margin: 0; font-size: var(--jp-code-font-size)\">{}</pre></div>",
        rankbook_runs::text::escaped(&text)
    );
    MimeBundle::from([("text/plain".to_owned(), text), ("text/html".to_owned(), html)])
}

fn in_place(
    DisplayUpdate { id, is_first }: DisplayUpdate,
    bundle: MimeBundle,
    metadata: Value,
) -> (&'static str, Value) {
    let content = json!({ "data": bundle, "metadata": { "rankbook": metadata }, "transient": { "display_id": id } });
    (if is_first { "display_data" } else { "update_display_data" }, content)
}

/// The protocol wants JSON types as JSON, not as text.
fn bundle_json(bundle: MimeBundle) -> Value {
    let form = |(mime, text): (String, String)| {
        let parsed = serde_json::from_str(&text).ok().filter(|_| mime.ends_with("json"));
        (mime, parsed.unwrap_or(Value::String(text)))
    };
    Value::Object(bundle.into_iter().map(form).collect())
}
