//! Turns what the ranks print during a task into what the cell shows.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rankbook_events::RankSet;

use super::merge::Merge;
use crate::compiler::{CHANGED_TYPE, PANICKED};
use crate::shown::{Forms, Shown, Sink, Stream, plain};

/// How long a line waits for the other ranks to print it too.
const PATIENCE: Duration = Duration::from_secs(1);
/// Of each rank, in one task. A client that is flooded loses the message that says the cell has ended.
const LIMIT_BYTES: usize = 1 << 20;
const RICH_LIMIT_BYTES: usize = 16 << 20;

const USER_ERROR: &str = "EVCXR_ERROR_OCCURRED";
const BEGIN_RICH: &str = "EVCXR_BEGIN_CONTENT ";
const END_RICH: &str = "EVCXR_END_CONTENT";

pub(super) struct Output {
    /// By stream.
    merges: [Merge; 2],
    printers: BTreeMap<usize, Printer>,
    changed_types: Vec<String>,
}

#[derive(Default)]
struct Printer {
    /// By stream: a line that has not ended, and since when.
    unfinished: [(Vec<u8>, Option<Instant>); 2],
    printed_bytes: usize,
    /// MIME types and contents, which evcxr's convention puts between two marks on standard output.
    rich: Vec<(String, String)>,
    in_rich: bool,
}

impl Output {
    pub(super) fn new(ranks: &[usize]) -> Self {
        let printers = ranks.iter().map(|&rank| (rank, Printer::default())).collect();
        Self { merges: [Merge::new(ranks), Merge::new(ranks)], printers, changed_types: Vec::new() }
    }

    pub(super) fn push(&mut self, rank: usize, stream: Stream, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let Some(printer) = self.printers.get_mut(&rank) else { return };
            let (line, since) = &mut printer.unfinished[stream as usize];
            line.extend(piece);
            since.get_or_insert_with(Instant::now);
            if matches!(line.last(), Some(b'\n' | b'\r')) || line.len() > LIMIT_BYTES {
                self.release(rank, stream, Instant::now());
            }
        }
    }

    pub(super) fn show_ready(&mut self, show: Sink<'_>) {
        self.show_older_than(Instant::now() - PATIENCE, show);
    }

    /// Shows the rest, and gives the variables that evcxr's code said have changed type.
    pub(super) fn finish(mut self, show: Sink<'_>) -> Vec<String> {
        self.show_older_than(Instant::now(), show);
        let flooded: RankSet = self
            .printers
            .iter()
            .filter(|(_, printer)| printer.printed_bytes > LIMIT_BYTES)
            .map(|(&rank, _)| rank)
            .collect();
        if !flooded.is_empty() {
            show(Shown::Text(
                Stream::Stderr,
                format!("The output of {flooded} was cut at 1 MiB. Write long output to a file.\n"),
            ));
        }
        let groups = RankSet::group(self.printers.iter().map(|(&rank, printer)| (rank, &printer.rich)));
        for (ranks, rich) in groups.iter().filter(|(_, rich)| !rich.is_empty()) {
            if groups.len() > 1 {
                show(Shown::Display(plain(format!("[{ranks}]"))));
            }
            // A type that comes again begins the next thing.
            let mut forms = Forms::new();
            for (mime, content) in rich.iter() {
                if forms.contains_key(mime) {
                    show(Shown::Display(std::mem::take(&mut forms)));
                }
                forms.insert(mime.clone(), content.trim_end_matches('\n').to_owned());
            }
            show(Shown::Display(forms));
        }
        self.changed_types.sort();
        self.changed_types.dedup();
        self.changed_types
    }

    fn show_older_than(&mut self, cutoff: Instant, show: Sink<'_>) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let begun = self
                .printers
                .iter()
                .filter_map(|(&rank, printer)| Some((rank, printer.unfinished[stream as usize].1?)));
            let begun: Vec<_> = begun.collect();
            if begun.iter().any(|(_, since)| *since <= cutoff) {
                begun.into_iter().for_each(|(rank, since)| self.release(rank, stream, since));
            }
            let text = self.merges[stream as usize].take(cutoff);
            if !text.is_empty() {
                show(Shown::Text(stream, text));
            }
        }
    }

    fn release(&mut self, rank: usize, stream: Stream, printed_at: Instant) {
        let Some(printer) = self.printers.get_mut(&rank) else { return };
        let (bytes, _) = std::mem::take(&mut printer.unfinished[stream as usize]);
        let whole = String::from_utf8_lossy(&bytes);
        let line =
            if stream == Stream::Stdout { printer.without_marks(&whole, &mut self.changed_types) } else { &whole };
        if !line.is_empty() && printer.printed_bytes < LIMIT_BYTES {
            self.merges[stream as usize].push(rank, line.to_owned(), printed_at);
        }
        printer.printed_bytes += line.len();
    }
}

impl Printer {
    /// evcxr's generated code speaks through standard output. Its marks may follow text that has no newline.
    fn without_marks<'a>(&mut self, line: &'a str, changed_types: &mut Vec<String>) -> &'a str {
        let bare = line.trim_end_matches('\n');
        if let Some(before) = bare.strip_suffix(PANICKED).or_else(|| bare.strip_suffix(USER_ERROR)) {
            before
        } else if let Some((before, name)) = bare.split_once(CHANGED_TYPE) {
            changed_types.push(name.to_owned());
            before
        } else if let Some((before, mime)) = bare.split_once(BEGIN_RICH) {
            self.rich.push((mime.trim().to_owned(), String::new()));
            self.in_rich = true;
            before
        } else if self.in_rich {
            self.in_rich = bare != END_RICH;
            if self.rich.iter().map(|(mime, content)| mime.len() + content.len()).sum::<usize>() > RICH_LIMIT_BYTES {
                self.printed_bytes = self.printed_bytes.max(LIMIT_BYTES + 1);
            } else if let Some((_, content)) = self.rich.last_mut().filter(|_| bare != END_RICH) {
                content.push_str(line);
            }
            ""
        } else {
            line
        }
    }
}
