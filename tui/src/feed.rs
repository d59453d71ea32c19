//! Reads a run on a thread of its own, so that keys work while it loads or waits.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use rankbook_runs::{Entry, Run, State, Store, Stream, Update};

pub(crate) enum News {
    Loaded(Box<Run>),
    Update(Update),
    Failed(rankbook_runs::Error),
}

/// The thread ends with the run, or at its next news once the receiver is dropped.
pub(crate) fn open(store: Store, entry: Entry) -> Receiver<News> {
    let (sender, news) = sync_channel(1024);
    std::thread::spawn(move || {
        read(&store, &entry, &sender).unwrap_or_else(|error| drop(sender.send(News::Failed(error))))
    });
    news
}

fn read(store: &Store, entry: &Entry, sender: &SyncSender<News>) -> rankbook_runs::Result<()> {
    let mut stream = Stream::open(store, entry)?;
    let run = stream.catch_up()?;
    let mut goes_on = run.state == State::Live;
    goes_on &= sender.send(News::Loaded(Box::new(run))).is_ok();
    while goes_on {
        let update = stream.read()?;
        goes_on = !matches!(&update, Update::CaughtUp(ending) if ending.state != State::Live);
        goes_on &= sender.send(News::Update(update)).is_ok();
    }
    Ok(())
}
