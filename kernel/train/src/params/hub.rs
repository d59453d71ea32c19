//! A pretrained model's files, from a folder or from the Hugging Face hub.
//!
//! curl fetches them, since an HTTPS client would lengthen everyone's first build.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use crate::context::Context;
use crate::{Result, refuse};

/// The path of one file of a pretrained model, such as `config.json`. From the hub it is fetched once, and then kept.
///
/// ```
/// # use rankbook_train::prelude::*;
/// assert!(pretrained_file("reference/stock/bert", "config.json")?.exists());
/// # Result::<()>::Ok(())
/// ```
pub fn pretrained_file(source: &str, name: &str) -> Result<PathBuf> {
    match find(source, &[name])? {
        Some(path) => Ok(path),
        None => refuse!("{source} has no {name}"),
    }
}

/// The first of these files that it has.
pub(super) fn find(source: &str, names: &[&str]) -> Result<Option<PathBuf>> {
    if let Some(name) = names.iter().find(|name| !is_plain(name)) {
        refuse!("{name:?} is not the name of a file in {source}");
    }
    let is_folder = Path::new(source).is_dir();
    if !is_folder && (!is_plain(source) || source.matches('/').count() > 1) {
        refuse!("{source} is no folder, and no name on the hub such as google-bert/bert-base-uncased");
    }
    let folder = if is_folder { source.into() } else { cache()?.join(source.replace('/', "--")) };
    let present = names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
    if is_folder || present.is_some() {
        return Ok(present);
    }
    fs::create_dir_all(&folder)?;
    // The ranks of a host fetch it once between them.
    let turn = File::create(folder.join(".lock"))?;
    let _ = turn.lock();
    for name in names {
        if folder.join(name).is_file() || fetch(source, name, &folder.join(name))? {
            return Ok(Some(folder.join(name)));
        }
    }
    Ok(None)
}

fn is_plain(name: &str) -> bool {
    name.chars().all(|symbol| symbol.is_ascii_alphanumeric() || "-_./".contains(symbol))
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn cache() -> Result<PathBuf> {
    let general =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    match variable("RANKBOOK_CACHE").map(PathBuf::from).or_else(|| Some(general()?.join("rankbook"))) {
        Some(cache) => Ok(cache.join("hub")),
        None => refuse!("there is no home folder to keep a model in\nhelp: set RANKBOOK_CACHE"),
    }
}

/// Says whether the hub has it.
fn fetch(source: &str, name: &str, path: &Path) -> Result<bool> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
    let (url, partial) = (format!("{endpoint}/{source}/resolve/main/{name}"), path.with_added_extension("partial"));
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--location", "--create-dirs", "--retry", "2", "--speed-time", "300"]);
    curl.args(["--write-out", "%{http_code}", "--header", "@-", "--output"]).arg(&partial).args(["--url", &url]);
    let Ok(mut curl) = curl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() else {
        refuse!("{source} is no folder, and fetching it needs curl\nhelp: install curl, or download it into a folder");
    };
    // So that the token is on no command line.
    if let Some((mut headers, token)) = curl.stdin.take().zip(variable("HF_TOKEN")) {
        writeln!(headers, "Authorization: Bearer {token}")?;
    }
    let output = curl.wait_with_output()?;
    if output.status.success() && output.stdout == b"200" {
        fs::rename(partial, path)?;
        Context::current().recorder.notice(format!("Fetched {name} of {source}."));
        return Ok(true);
    }
    let _ = fs::remove_file(partial);
    match (str::from_utf8(&output.stdout).unwrap_or_default(), String::from_utf8_lossy(&output.stderr)) {
        ("404", _) => Ok(false),
        ("401" | "403", _) => {
            refuse!("{source} is no folder, and the hub refuses it\nhelp: check its name, or set HF_TOKEN")
        }
        (status, said) => {
            refuse!("{source} is no folder, and {url} cannot be fetched: status {status} {}", said.trim())
        }
    }
}
