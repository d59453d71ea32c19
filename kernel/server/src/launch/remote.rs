//! The kernel's end of the link to one agent.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};

use rankbook_link::{Incoming, Link};
use rankbook_wire::{self as wire, Task, ToRank};

use super::{FromAgent, HEARTBEAT, Hello, SILENCE_TIMEOUT, ToAgent, VERSION};
use crate::compiler::Runtime;
use crate::gpus::VisibleGpus;
use crate::rank_process::{OnEvent, RankEvent, RankExit};

enum Delivery {
    Message(ToAgent),
    /// The file is read only when its turn comes, so that the kernel holds few copies at once.
    File(PathBuf),
}

pub(crate) struct Remote {
    pub(super) hello: Hello,
    pub(crate) gpus: VisibleGpus,
    /// A thread does the writing, so that a dead link never holds up the kernel.
    outbox: Sender<Delivery>,
    incoming: Option<Incoming>,
    socket: TcpStream,
}

impl Remote {
    pub(super) fn greet((mut incoming, mut outgoing): Link) -> std::io::Result<Self> {
        let hello: Hello = wire::receive(&mut incoming)?;
        let (outbox, deliveries) = channel();
        // If the agent has another version, only its greeting can be decoded.
        let gpus = if hello.version == *VERSION { wire::receive(&mut incoming)? } else { Ok(Vec::new()) };
        let (socket, writers) = (incoming.socket.try_clone()?, incoming.socket.try_clone()?);
        std::thread::spawn(move || {
            let next = || match deliveries.recv_timeout(HEARTBEAT) {
                Ok(Delivery::Message(message)) => Some(message),
                Ok(Delivery::File(path)) => {
                    Some(ToAgent::File { name: file_name(&path), bytes: std::fs::read(path).ok()? })
                }
                Err(RecvTimeoutError::Timeout) => Some(ToAgent::Heartbeat),
                Err(RecvTimeoutError::Disconnected) => None,
            };
            while next().is_some_and(|message| rankbook_wire::send(&mut outgoing, &message).is_ok()) {}
            writers.shutdown(Shutdown::Both)
        });
        Ok(Self { hello, gpus, outbox, incoming: Some(incoming), socket })
    }

    pub(crate) fn host(&self) -> &str {
        &self.hello.host
    }

    /// Sends the runtime and starts the rank. The last event is always an exit, also when the link is lost.
    pub(crate) fn start(
        mut self,
        runtime: &Runtime,
        ranks: usize,
        ranks_on_host: usize,
        gpu: Option<usize>,
        mut on_event: OnEvent,
    ) -> Self {
        runtime.files().for_each(|file| self.deliver(Delivery::File(file)));
        let (runtime, library_dirs) = (file_name(&runtime.library), runtime.other_library_dirs.clone());
        let mpi_library = crate::programs::path_variable(rankbook_mpi_job::LIBRARY_VARIABLE);
        let start = ToAgent::Start { runtime, library_dirs, mpi_library, ranks, ranks_on_host, gpu };
        self.deliver(Delivery::Message(start));
        let (Some(mut incoming), host) = (self.incoming.take(), self.host().to_owned()) else { return self };
        std::thread::spawn(move || {
            let lost = |how: String| RankExit { how, ..RankExit::default() };
            let exit = loop {
                match wire::receive(&mut incoming) {
                    Ok(FromAgent::Heartbeat) => {}
                    Ok(FromAgent::RankEvent(RankEvent::Exit(exit))) => break exit,
                    Ok(FromAgent::RankEvent(event)) => on_event(event),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        break lost(format!("is lost: its host has been silent for {} s", SILENCE_TIMEOUT.as_secs()));
                    }
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                        break lost(format!("is lost: {error}"));
                    }
                    Err(_) => break lost("is lost: its link was closed".to_owned()),
                }
            };
            on_event(RankEvent::Exit(RankExit { how: format!("on {host} {}", exit.how), ..exit }));
        });
        self
    }

    pub(crate) fn send(&self, message: &ToRank) {
        if let ToRank::Do(Task::Cell { library, .. }) = message {
            self.deliver(Delivery::File(library.clone()));
        }
        self.deliver(Delivery::Message(ToAgent::Forward(message.clone())));
    }

    /// Makes this parameter server listen. It binds a single address if all these ranks can reach that one.
    pub(crate) fn listen_for(&self, ranks: &[&Self]) {
        let first = self.address_for(ranks[0]);
        let is_one = ranks.iter().all(|rank| self.address_for(rank) == first);
        let address = if is_one { first } else { Ipv4Addr::UNSPECIFIED.into() };
        self.deliver(Delivery::Message(ToAgent::Listen(address, ranks.len())));
    }

    /// Makes this rank connect to each parameter server, at the port that comes with it.
    pub(crate) fn dial(&self, servers: &[(&Self, u16)]) {
        let addresses = servers.iter().map(|(server, port)| SocketAddr::new(server.address_for(self), *port));
        self.deliver(Delivery::Message(ToAgent::Dial(addresses.collect())));
    }

    /// An agent that came over loopback is on the kernel's host, so `other` uses the address it has for the kernel.
    fn address_for(&self, other: &Self) -> IpAddr {
        let own = self.socket.peer_addr().ok().filter(|own| !own.ip().is_loopback());
        own.or(other.socket.local_addr().ok()).map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip())
    }

    pub(crate) fn kill(&self) {
        self.deliver(Delivery::Message(ToAgent::Kill));
    }

    fn deliver(&self, delivery: Delivery) {
        let _ = self.outbox.send(delivery);
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
