//! One round over MPI: every member of a group sends a message to each of the others, and waits for theirs.

use std::time::{Duration, Instant};

use rankbook_events::Lane;

use super::bindings::{Handle, Message, Mpi};
use crate::{Call, Departure, Error, Group, Monitor, Result, header};

/// MPI moves data only while it is polled. So a wait yields between polls for this long, and then sleeps between them.
const YIELD_TIME: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// A wait goes on for this long after a rank has left, because the kernel's notice can overtake that rank's last data.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Exchange<'a, H> {
    pub(super) mpi: &'a Mpi<H>,
    pub(super) lane: Lane,
    pub(super) tag: u16,
    pub(super) group: &'a Group,
    pub(super) call: &'a Call,
    pub(super) monitor: &'a Monitor,
}

/// What each other member sent in a round.
pub(super) struct Received<'a, H: Handle>(Vec<Option<Message<'a, H>>>);

impl<H: Handle> Received<'_, H> {
    /// Returns every member's part in the group's order, with `own` in this rank's place.
    pub(super) fn with_own<'b>(&'b self, own: &'b [u8]) -> Vec<&'b [u8]> {
        self.0.iter().map(|message| message.as_ref().map_or(own, Message::bytes)).collect()
    }

    /// Returns each other member's rank in the group, with its part.
    pub(super) fn others(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.0.iter().enumerate().filter_map(|(member, message)| Some((member, message.as_ref()?.bytes())))
    }
}

impl<'a, H: Handle> Exchange<'a, H> {
    /// Runs the first round of a call. No member can finish the call until this rank has sent its header, so one that
    /// has already left will never come, and gets no grace period.
    pub(super) fn compare_headers(&self) -> Result<()> {
        let own = [&self.group.id().to_le_bytes()[..], &header::encode(self.call)?].concat();
        let received = self.transfer(
            |_| &own,
            |_| own.len(),
            |absent| {
                self.monitor.note_absence(self.lane, absent);
                self.monitor.check(absent, self.call)
            },
        )?;
        if let Some((member, _)) = received.others().find(|(_, theirs)| theirs[..8] != own[..8]) {
            return Err(Error::Backend(format!(
                "rank {} is in a call of another group than this {}\n\
                 help: make the same calls in the same order on every rank",
                self.group.members()[member],
                self.call
            )));
        }
        header::compare(self.group, received.with_own(&own).iter().map(|theirs| &theirs[8..]))
    }

    /// Sends each member `outgoing(member)`, and receives `incoming(member)` bytes from it.
    pub(super) fn round<'b>(
        &self,
        outgoing: impl Fn(usize) -> &'b [u8],
        incoming: impl Fn(usize) -> usize,
    ) -> Result<Received<'a, H>> {
        let mut left_at = None;
        self.transfer(outgoing, incoming, |absent| match self.monitor.check(absent, self.call) {
            Err(Error::PeerLeft { departure, .. })
                if departure != Departure::Lost
                    && left_at.get_or_insert_with(Instant::now).elapsed() < GRACE_PERIOD =>
            {
                Ok(())
            }
            other => other,
        })
    }

    /// Sends and receives. While it waits, it calls `check` with the world rank of the first member that is not done.
    fn transfer<'b>(
        &self,
        outgoing: impl Fn(usize) -> &'b [u8],
        incoming: impl Fn(usize) -> usize,
        mut check: impl FnMut(usize) -> Result<()>,
    ) -> Result<Received<'a, H>> {
        let (members, own) = (self.group.members(), self.group.rank());
        let receive = |member: usize| {
            (member != own).then(|| self.mpi.receive(members[member], self.tag, incoming(member))).transpose()
        };
        let mut received = (0..members.len()).map(receive).collect::<Result<Vec<_>>>()?;
        // Each rank begins with its right-hand neighbour, so that no rank is everyone's first.
        let others = (1..members.len()).map(|distance| (own + distance) % members.len());
        let send = |member: usize| Ok((member, self.mpi.send(members[member], self.tag, outgoing(member))?));
        let mut sent = others.map(send).collect::<Result<Vec<_>>>()?;

        let began = Instant::now();
        let receiving =
            received.iter_mut().enumerate().filter_map(|(member, message)| Some((member, message.as_mut()?)));
        for (member, message) in receiving.chain(sent.iter_mut().map(|(member, message)| (*member, message))) {
            while !message.is_done()? {
                if began.elapsed() < YIELD_TIME {
                    std::thread::yield_now();
                } else {
                    check(members[member])?;
                    std::thread::sleep(POLL_INTERVAL);
                }
            }
        }
        Ok(Received(received))
    }
}
