//! Shows a notebook's output as text. With `--watch` the dashboard opens at the first run, and the text is held back
//! until it closes.

use anyhow::Result;
use rankbook_tui::Direction;
use serde_json::{Value, json};

use super::Printer;
use crate::watcher::Watcher;

pub struct Presenter {
    watcher: Watcher,
    printer: Printer,
    held_back: Vec<(String, Value)>,
    last_run: Option<String>,
}

impl Presenter {
    pub fn new(watcher: Watcher) -> Self {
        Self { watcher, printer: Printer::default(), held_back: Vec::new(), last_run: None }
    }

    pub fn present(&mut self, kind: &str, content: Value) {
        let about = &content["metadata"]["rankbook"];
        let run = about["run"].as_str().map(String::from);
        if about["plot"] == true || about["complete"] == false && self.watcher.has_the_terminal() {
            return;
        }
        self.held_back.push((kind.to_owned(), content));
        self.catch_up();
        if let Some(id) = run {
            self.printer.clear_progress();
            self.watcher.add_run(&id);
            self.last_run = Some(id);
        }
    }

    /// Shows a line on standard error, such as one of the kernel's own log.
    pub fn log(&mut self, line: &str) {
        self.present("stream", json!({ "name": "stderr", "text": format!("{line}\n") }));
    }

    /// Prints what has been held back, unless the dashboard is open.
    pub fn catch_up(&mut self) {
        if !self.watcher.has_the_terminal() {
            std::mem::take(&mut self.held_back).iter().for_each(|(kind, content)| self.print(kind, content));
            self.watcher
                .take_warnings()
                .iter()
                .for_each(|text| self.printer.print_stderr(&format!("warning: {text}\n")));
        }
    }

    /// After a failure the dashboard closes at once, so that the message is seen.
    pub fn finish(mut self, succeeded: bool) -> Result<()> {
        let watched = self.watcher.finish(if succeeded { Direction::CloseSoon } else { Direction::Close });
        self.catch_up();
        self.printer.clear_progress();
        if let Some(id) = &self.last_run {
            self.printer.print_stderr(&format!("To see the run again: rankbook replay {id}\n"));
        }
        watched
    }

    fn print(&mut self, kind: &str, content: &Value) {
        let plain = content["data"]["text/plain"].as_str();
        let text = content["text"].as_str().unwrap_or_default();
        match (kind, content["metadata"]["rankbook"]["complete"].as_bool()) {
            (_, Some(complete)) => self.printer.progress(plain.unwrap_or_default(), complete),
            ("stream", _) if content["name"] == "stdout" => self.printer.print(text),
            ("stream", _) => self.printer.print_stderr(text),
            ("display_data" | "execute_result", _) => {
                let mime_types = content["data"].as_object().into_iter().flat_map(|data| data.keys().cloned());
                let placeholder = || format!("<{}>", mime_types.collect::<Vec<_>>().join(", "));
                self.printer.println(&plain.map_or_else(placeholder, String::from));
            }
            ("error", _) => {
                let lines = content["traceback"].as_array().into_iter().flatten().filter_map(Value::as_str);
                self.printer.end_line();
                self.printer.print_stderr(&lines.map(|line| format!("{line}\n")).collect::<String>());
            }
            ("execute_input", _) => self.printer.end_line(),
            _ => {}
        }
    }
}
