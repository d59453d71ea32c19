//! A survivor's state, kept while the ranks are replaced. The kernel never looks inside its parts.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};

use anyhow::{Context, Result, bail};
use rankbook_wire::{self as wire, Task, ToRank};

use super::Ranks;
use super::task::{Terms, supervise};
use crate::compiler::cache_dir;
use crate::shown::Sink;
use crate::signals::Signals;

pub(crate) struct Rescue {
    /// It has no name, so it goes when the kernel does. It is in the cache, since /tmp is often memory.
    file: File,
}

impl Ranks {
    /// The state of the survivor that has come furthest, or `None` if every rank is lost. No rank is changed.
    pub(crate) fn rescue(&mut self, signals: &Signals, show: Sink<'_>) -> Result<Option<Rescue>> {
        let statuses = self.status().into_iter().enumerate().rev();
        let answered = statuses.filter_map(|(rank, status)| Some((status.ok()?.steps, rank)));
        let Some((_, from)) = answered.max_by_key(|(steps, _)| *steps) else {
            if self.lost().count() < self.size() {
                bail!("no rank answers\nhelp: run :recover again once one does; :restart gives up their state");
            }
            return Ok(None);
        };
        let cache = cache_dir()?;
        let unwritable =
            || format!("cannot keep it in {}\nhelp: make room there, and run :recover again\ncause", cache.display());
        let (file, mut written) = (tempfile::tempfile_in(&cache).with_context(unwritable)?, Ok(()));
        let keep_part = &mut |part: Vec<u8>| {
            if written.is_ok() {
                written = wire::send(&file, &part);
            }
        };
        self.ranks[from].tell(&ToRank::Do(Task::Rescue));
        let terms = Terms { only: Some(from), keep_part: Some(keep_part), ..Terms::default() };
        let outcome = supervise(self, terms, signals, show);
        if let Some(loss) = &self.ranks[from].loss {
            bail!("rank {from} {} meanwhile\nhelp: run :recover again", loss.how);
        } else if let Some((_, failure)) = outcome.failures.first() {
            bail!("rank {from}: {}", failure.message);
        }
        written.with_context(unwritable)?;
        Ok(Some(Rescue { file }))
    }
}

impl Rescue {
    pub(crate) fn parts(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
        let mut file = BufReader::new(&self.file);
        file.rewind()?;
        Ok(std::iter::from_fn(move || {
            let is_at_end = file.fill_buf().is_ok_and(<[u8]>::is_empty);
            (!is_at_end).then(|| wire::receive(&mut file).context("cannot read the saved state"))
        }))
    }
}
