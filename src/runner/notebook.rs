//! A notebook file. It is kept as JSON, so that whatever rankbook does not know survives a round trip.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rankbook_server::parameters;
use serde::Serialize;
use serde_json::{Value, json};

use crate::UsageError;

pub struct Notebook {
    json: Value,
    /// The places of each display that may be updated, by its id. A place is the index of a cell and of its output.
    displays: HashMap<String, Vec<(usize, usize)>>,
}

pub struct CodeCell {
    /// Its index among all the notebook's cells.
    pub index: usize,
    pub source: String,
    /// It is tagged `raises-exception`.
    pub may_fail: bool,
}

impl Notebook {
    /// Reads and checks a notebook, and clears the outputs of earlier runs.
    pub fn read(path: &Path) -> Result<Self> {
        const HELP: &str = "help: `rankbook new FILE` writes one to start from";
        let name = path.display();
        let text = read_text(path).with_context(|| format!("cannot read {name}"))?;
        let mut json: Value = serde_json::from_str(&text)
            .map_err(|error| anyhow!("{name} is not a Jupyter notebook: {error}\n{HELP}"))?;
        match json["nbformat"].as_u64() {
            Some(4) if json["cells"].is_array() => {}
            None | Some(4) => bail!(
                "{name} is not a Jupyter notebook: it needs a whole number as `nbformat`, and a list of `cells`\n{HELP}"
            ),
            Some(other) => bail!(
                "{name} has version {other} of the notebook format, but rankbook reads version 4\n\
                 help: save it again in Jupyter"
            ),
        }
        let language = json["metadata"]["kernelspec"]["language"].as_str().unwrap_or("rust");
        if !language.trim().eq_ignore_ascii_case("rust") {
            bail!(
                "{name} is a {} notebook, but rankbook runs Rust\n\
                 help: in Jupyter, change its kernel to Rust (rankbook)",
                language.escape_debug()
            );
        }
        for (number, cell) in (1..).zip(json["cells"].as_array_mut().into_iter().flatten()) {
            match cell["cell_type"].as_str() {
                Some("markdown" | "raw") => {}
                Some("code") if has_tag(cell, "skip-execution") => {}
                Some("code") if source_of(cell).is_some() => {
                    cell["outputs"] = json!([]);
                    cell["execution_count"] = Value::Null;
                }
                _ => bail!(
                    "{name} is damaged: entry {number} of `cells` needs a `cell_type` of code, markdown or raw, \
                     and text as its `source`"
                ),
            }
        }
        Ok(Self { json, displays: HashMap::new() })
    }

    /// Lists the cells to run. Empty cells are left out, as Jupyter leaves them out of its count.
    pub fn code_cells(&self) -> Vec<CodeCell> {
        let cells = self.json["cells"].as_array().into_iter().flatten().enumerate();
        let to_run = cells.filter(|(_, cell)| cell["cell_type"] == "code" && !has_tag(cell, "skip-execution"));
        let describe = |(index, cell)| {
            Some(CodeCell { index, source: source_of(cell)?, may_fail: has_tag(cell, "raises-exception") })
        };
        to_run.filter_map(describe).filter(|cell| !cell.source.trim().is_empty()).collect()
    }

    /// Changes the first binding of `name`, in the cells that are tagged `parameters` if there are any.
    pub fn set_parameter(&mut self, name: &str, value: &str) -> Result<(), UsageError> {
        let (tagged, others): (Vec<_>, Vec<_>) =
            self.code_cells().into_iter().partition(|cell| has_tag(&self.json["cells"][cell.index], "parameters"));
        let mut names = Vec::new();
        for cell in if tagged.is_empty() { others } else { tagged } {
            if let Some(changed) = parameters::set(&cell.source, name, value) {
                self.json["cells"][cell.index]["source"] = changed.split_inclusive('\n').collect();
                return Ok(());
            }
            names.extend(parameters::names(&cell.source));
        }
        Err(UsageError(format!(
            "the notebook has no parameter {name}; it has [{}]\n\
             help: a parameter is a `let` or a `const` at the top level of a cell",
            names.join(", ")
        )))
    }

    pub fn check_writable(path: &Path) -> Result<()> {
        if path.is_dir() {
            bail!("cannot write {}: it is a folder", path.display());
        }
        let folder = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        tempfile::tempfile_in(folder).map(drop).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Replaces the file only once the new one is whole, so the output may be the input.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut bytes = Vec::new();
        let one_space = serde_json::ser::PrettyFormatter::with_indent(b" ");
        self.json.serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, one_space))?;
        bytes.push(b'\n');
        rankbook_runs::replace_file(path, |mut file| file.write_all(&bytes))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Adds one message of the kernel's output to a cell. An update redraws its display in whichever cells have it.
    pub fn record(&mut self, cell: Option<usize>, kind: &str, content: &Value) {
        let mut output = content.clone();
        let Some(fields) = output.as_object_mut() else { return };
        let display =
            fields.remove("transient").and_then(|transient| Some(transient["display_id"].as_str()?.to_owned()));
        fields.insert("output_type".to_owned(), kind.trim_start_matches("update_").into());
        for &(cell, index) in display.iter().filter_map(|id| self.displays.get(id)).flatten() {
            self.json["cells"][cell]["outputs"][index] = output.clone();
        }
        let Some(cell) = cell else { return };
        if kind == "execute_input" {
            self.json["cells"][cell]["execution_count"] = content["execution_count"].clone();
        }
        let Some(outputs) = self.json["cells"][cell]["outputs"].as_array_mut() else { return };
        match (kind, outputs.last_mut()) {
            ("stream", Some(last)) if last["output_type"] == kind && last["name"] == content["name"] => {
                if let (Value::String(text), Some(more)) = (&mut last["text"], content["text"].as_str()) {
                    text.push_str(more);
                }
            }
            ("stream" | "display_data" | "execute_result" | "error", _) => {
                display.into_iter().for_each(|id| self.displays.entry(id).or_default().push((cell, outputs.len())));
                outputs.push(output);
            }
            _ => {}
        }
    }
}

fn has_tag(cell: &Value, tag: &str) -> bool {
    cell["metadata"]["tags"].as_array().is_some_and(|tags| tags.contains(&json!(tag)))
}

fn source_of(cell: &Value) -> Option<String> {
    match &cell["source"] {
        Value::Array(lines) => lines.iter().map(Value::as_str).collect(),
        other => other.as_str().map(String::from),
    }
}

/// Notebooks are UTF-8, but Windows editors add a byte-order mark or save as UTF-16.
fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not text in UTF-8, as a notebook must be");
    Ok(text.into_owned())
}
