//! The orders of dashboards, which are carried out one at a time.

use std::sync::mpsc::Receiver;

use rankbook_events::{Order, Reply};
use rankbook_runs::{Plea, report};

pub(crate) struct Desk {
    pleas: Receiver<Plea>,
    /// It stays until it is answered, since a task may end without taking a step.
    first: Option<Plea>,
}

impl Desk {
    pub(super) fn new(pleas: Receiver<Plea>) -> Self {
        Self { pleas, first: None }
    }

    pub(crate) fn first(&mut self) -> Option<Order> {
        self.first = self.first.take().or_else(|| self.pleas.try_recv().ok());
        self.first.as_ref().map(|plea| plea.order.clone())
    }

    pub(crate) fn answer(&mut self, reply: Reply) {
        self.first.take().into_iter().for_each(|plea| drop(plea.reply.send(reply.clone())));
    }
}

pub(crate) fn text_of(reply: &Reply) -> String {
    match reply {
        Reply::Inspected(inspection) => report::inspection(inspection).join("\n"),
        Reply::Said(text) | Reply::Refused(text) | Reply::Branched { text, .. } => text.clone(),
    }
}
