//! Event files, alone or in a folder. A folder under it prefixes its tags, unless it is named like `rank-0`.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use super::{Points, Refusal};
use crate::text::inert;
use crate::tfevents;

const MAX_DEPTH: usize = 8;
const MAX_FILES: usize = 10_000;
const MAX_BYTES: u64 = 16 << 30;

pub(super) fn is_event_file(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.to_string_lossy().contains("tfevents") && !name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn begins_a_record(start: &[u8]) -> bool {
    start.len() == 12 && tfevents::read(&mut &start[..]).is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof)
}

pub(super) fn read(path: &Path, points: &mut Points) -> Refusal {
    let mut files = Vec::new();
    if path.is_dir() {
        find(path, 0, &mut files)?
    } else {
        files.push(path.to_owned())
    }
    if files.is_empty() {
        return Err(
            "the folder holds no file with `tfevents` in its name\nhelp: name a CSV or a sealed run by its own path"
                .into(),
        );
    } else if files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>() > MAX_BYTES {
        return Err("it has more than 16 GiB of event files, which is the limit".into());
    }
    files.sort();
    // Folders that all the files share say nothing.
    let root =
        files[0].ancestors().skip(1).find(|folder| files.iter().all(|file| file.starts_with(folder))).unwrap_or(path);
    let mut passed_over = BTreeSet::new();
    for file in &files {
        let folders = file.parent().and_then(|folder| folder.strip_prefix(root).ok()).into_iter().flatten();
        let (mut prefix, mut rank) = (String::new(), None);
        for folder in folders.map(|folder| folder.to_string_lossy()) {
            match folder.strip_prefix("rank").and_then(|number| number.trim_start_matches(['-', '_']).parse().ok()) {
                Some(number) => rank = Some(number),
                None => prefix += &format!("{folder}/"),
            }
        }
        let name = inert(&file.strip_prefix(root).unwrap_or(file).to_string_lossy());
        let is_whole =
            read_file(file, &prefix, rank, points, &mut passed_over).map_err(|why| format!("{name}: {why}"))?;
        points
            .remarks
            .extend((!is_whole).then(|| format!("{name} ends in the middle of a record; all before that is read")));
    }
    if let Some(example) = passed_over.first() {
        points.remarks.push(format!(
            "{} tags are not scalars, and are left out, such as {}",
            passed_over.len(),
            inert(example)
        ));
    }
    Ok(())
}

fn find(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Refusal {
    for entry in std::fs::read_dir(folder).map_err(|error| format!("{}: {error}", folder.display()))?.flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && depth < MAX_DEPTH {
            find(&entry.path(), depth + 1, files)?;
        } else if is_event_file(&entry.path()) && entry.path().is_file() {
            files.push(entry.path());
        }
        if files.len() > MAX_FILES {
            return Err("it has more than 10,000 event files, which is the limit".into());
        }
    }
    Ok(())
}

/// Says whether the file ends with a whole record, as one that is still being written may not.
fn read_file(
    path: &Path,
    prefix: &str,
    rank: Option<u32>,
    points: &mut Points,
    passed_over: &mut BTreeSet<String>,
) -> Refusal<bool> {
    let mut file = BufReader::new(File::open(path).map_err(|error| error.to_string())?);
    // Within a file the order decides, even if its clock went back.
    let (mut is_scalar_by_tag, mut time) = (HashMap::new(), f64::MIN);
    loop {
        let event = match tfevents::read(&mut file) {
            Ok(Some(event)) => event,
            Ok(None) => return Ok(true),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
            Err(error) => return Err(format!("it is damaged, or no event file: {error}")),
        };
        time = time.max(event.wall_time);
        for value in event.summary.into_iter().flat_map(|summary| summary.values) {
            if let Some(plugin) = value.metadata.and_then(|metadata| metadata.plugin) {
                is_scalar_by_tag.insert(value.tag.clone(), plugin.name == "scalars");
            }
            let tensor = value.tensor.filter(|_| is_scalar_by_tag.get(&value.tag) == Some(&true));
            match (value.simple_value.or_else(|| tensor?.scalar()), u64::try_from(event.step)) {
                (Some(scalar), Ok(step)) => points.add(&format!("{prefix}{}", value.tag), rank, step, time, scalar)?,
                (Some(_), Err(_)) => {
                    return Err(format!("{} has the step {}, which is below 0", inert(&value.tag), event.step));
                }
                (None, _) => drop(passed_over.insert(value.tag)),
            }
        }
    }
}
