//! One rank's output in a task: takes evcxr's marks out of it, and holds it to its share.

use std::time::Instant;

use crate::compiler::{CHANGED_TYPE, PANICKED};
use crate::shown::Stream;

/// What one rank and all ranks together may print in a task. A client that is flooded loses the message that says the
/// cell has ended.
const TEXT_BYTES: (usize, usize) = (1 << 20, 8 << 20);
const RICH_BYTES: (usize, usize) = (16 << 20, 64 << 20);
/// The least that a line and a display count for, since each costs memory and a label.
const LEAST_BYTES: (usize, usize) = (32, 16 << 10);

const MARK: &[u8] = b"EVCXR_";
const USER_ERROR: &str = "EVCXR_ERROR_OCCURRED";
pub(super) const BEGIN_RICH: &str = "EVCXR_BEGIN_CONTENT ";
pub(super) const END_RICH: &str = "EVCXR_END_CONTENT";

#[derive(Default)]
pub(super) struct Printer {
    /// By stream: a line that has not ended, and since when.
    pub(super) unfinished: [(Vec<u8>, Option<Instant>); 2],
    text_room: usize,
    rich_room: usize,
    pub(super) is_cut: bool,
    /// MIME types and contents, which evcxr's convention puts between two marks on standard output.
    pub(super) rich: Vec<(String, String)>,
    in_rich: bool,
}

impl Printer {
    pub(super) fn one_of(speakers: usize) -> Self {
        let share = |(own, all): (usize, usize)| own.min(all / speakers.max(1));
        Self { text_room: share(TEXT_BYTES), rich_room: share(RICH_BYTES), ..Self::default() }
    }

    /// As much of the unfinished line as is text and has room.
    pub(super) fn take_line(&mut self, stream: Stream, changed_types: &mut Vec<String>) -> String {
        let (bytes, _) = std::mem::take(&mut self.unfinished[stream as usize]);
        let whole = String::from_utf8_lossy(&bytes);
        let line = if stream == Stream::Stdout { self.without_marks(&whole, changed_types) } else { &whole };
        if line.is_empty() {
            return String::new();
        }
        let fits = line.floor_char_boundary(self.text_room);
        self.is_cut |= fits < line.len();
        self.text_room = self.text_room.saturating_sub(line.len().max(LEAST_BYTES.0));
        line[..fits].to_owned()
    }

    /// Once its output is cut, only evcxr's marks matter, and a flood need not be taken apart into lines.
    pub(super) fn skips(&mut self, stream: Stream, bytes: &[u8]) -> bool {
        let (begun, _) = &mut self.unfinished[stream as usize];
        let has_mark = || [&begun[..], bytes].concat().windows(MARK.len()).any(|window| window == MARK);
        let skips = self.is_cut && self.text_room == 0 && !self.in_rich && bytes.len() >= MARK.len() && !has_mark();
        if skips {
            *begun = bytes[bytes.len() - MARK.len()..].to_vec();
        }
        skips
    }

    /// evcxr's generated code speaks through standard output. Its marks may follow text that has no newline.
    fn without_marks<'a>(&mut self, line: &'a str, changed_types: &mut Vec<String>) -> &'a str {
        let bare = line.trim_end_matches('\n');
        if let Some(before) = bare.strip_suffix(PANICKED).or_else(|| bare.strip_suffix(USER_ERROR)) {
            before
        } else if let Some((before, name)) = bare.split_once(CHANGED_TYPE) {
            changed_types.push(name.to_owned());
            before
        } else if let Some((before, mime)) = bare.split_once(BEGIN_RICH) {
            self.in_rich = true;
            if self.afford_rich(mime.len().max(LEAST_BYTES.1)) {
                self.rich.push((mime.trim().to_owned(), String::new()));
            }
            before
        } else if self.in_rich {
            self.in_rich = bare != END_RICH;
            if self.in_rich && self.rich_room > 0 {
                match (self.afford_rich(line.len()), self.rich.last_mut()) {
                    (true, Some((_, content))) => content.push_str(line),
                    // Half of a picture is none.
                    _ => drop(self.rich.pop()),
                }
            }
            ""
        } else {
            line
        }
    }

    fn afford_rich(&mut self, bytes: usize) -> bool {
        self.rich_room = self.rich_room.saturating_sub(bytes);
        self.is_cut |= self.rich_room == 0;
        self.rich_room > 0
    }
}
