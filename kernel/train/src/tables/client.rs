//! A rank's lines to the parameter servers.

use std::io;
use std::path::Path;
use std::sync::Mutex;

use candle_core::Error;
use serde::de::DeserializeOwned;

use super::protocol::Request;
use crate::context::{Cause, Context};
use crate::stopwatch::while_blocked;
use crate::{Result, lock, refuse};

/// Carries requests to one [`Server`](super::Server), and its answers back in order.
pub trait Line: Send {
    fn send(&mut self, request: &[u8]) -> io::Result<()>;
    fn receive(&mut self) -> io::Result<Vec<u8>>;
}

#[derive(Default)]
pub struct Servers(Mutex<Vec<Box<dyn Line>>>);

impl Servers {
    /// The next server, before any cell has run.
    pub fn add(&self, line: Box<dyn Line>) {
        lock(&self.0).push(line);
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// Whether each sees a file that rank 0 has made.
    pub(crate) fn see(&self, path: &Path) -> Result<Vec<bool>> {
        self.ask(|_| Ok(Request::Sees(path.to_owned())))
    }

    /// Each server is asked before any answer is awaited.
    #[track_caller]
    pub(super) fn ask<T: DeserializeOwned>(&self, mut request: impl FnMut(usize) -> Result<Request>) -> Result<Vec<T>> {
        let encoded = (0..self.count()).map(|server| postcard::to_stdvec(&request(server)?).map_err(Error::wrap));
        let mut answers = Vec::new();
        for (server, answer) in self.exchange(&encoded.collect::<Result<Vec<_>>>()?).into_iter().enumerate() {
            let Ok(answer) = answer else {
                return Err(
                    Context::current().raise(Cause::Released, format!("cannot reach parameter server {server}"))
                );
            };
            match postcard::from_bytes::<Result<T, String>>(&answer).map_err(Error::wrap)? {
                Ok(answer) => answers.push(answer),
                Err(why) => refuse!("on parameter server {server}: {why}"),
            }
        }
        Ok(answers)
    }

    /// For a destructor, which can do nothing about a server that is lost.
    pub(super) fn tell(&self, request: &Request) {
        self.exchange(&vec![postcard::to_stdvec(request).unwrap_or_default(); self.count()]);
    }

    /// Every answer is read, whatever has failed, so that none is taken for a later request's.
    fn exchange(&self, requests: &[Vec<u8>]) -> Vec<io::Result<Vec<u8>>> {
        let mut lines = lock(&self.0);
        while_blocked(|| {
            let sent: Vec<_> = lines.iter_mut().zip(requests).map(|(line, request)| line.send(request)).collect();
            lines.iter_mut().zip(sent).map(|(line, sent)| sent.and_then(|()| line.receive())).collect()
        })
    }
}
