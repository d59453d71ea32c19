//! The replies that need no cell to run.

use jupyter_protocol::{JupyterMessage, JupyterMessageContent as Content};
use serde_json::{Value, json};

pub(super) fn content_for(request: &JupyterMessage) -> Value {
    match &request.content {
        Content::KernelInfoRequest(_) => json!({
            "status": "ok",
            "protocol_version": "5.3",
            "implementation": "rankbook",
            "implementation_version": env!("CARGO_PKG_VERSION"),
            "language_info": {
                "name": "rust",
                "version": env!("CARGO_PKG_RUST_VERSION"),
                "mimetype": "text/rust",
                "file_extension": ".rs",
                "pygments_lexer": "rust",
                "codemirror_mode": "rust",
            },
            "banner": "rankbook runs each Rust cell on every training rank. :help lists its commands.",
            "help_links": [],
            "debugger": false,
        }),
        Content::InterruptRequest(_) => json!({ "status": "ok" }),
        Content::ShutdownRequest(request) => json!({ "status": "ok", "restart": request.restart }),
        Content::CommInfoRequest(_) => json!({ "status": "ok", "comms": {} }),
        // The protocol's ways of saying that a kernel has nothing to offer.
        Content::CompleteRequest(request) => {
            json!({
                "status": "ok", "matches": [], "cursor_start": request.cursor_pos,
                "cursor_end": request.cursor_pos, "metadata": {},
            })
        }
        Content::InspectRequest(_) => json!({ "status": "ok", "found": false, "data": {}, "metadata": {} }),
        Content::HistoryRequest(_) => json!({ "status": "ok", "history": [] }),
        Content::IsCompleteRequest(_) => json!({ "status": "unknown" }),
        _ => json!({
            "status": "error",
            "ename": "Unsupported",
            "evalue": format!("rankbook does not support {}", request.header.msg_type),
            "traceback": [],
        }),
    }
}
