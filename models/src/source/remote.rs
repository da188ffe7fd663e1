//! A hub file as a stream of bytes, which goes on through any number of connections while they bring something.

use std::io::{self, Read};
use std::thread;

use reqwest::blocking::Response;

use super::hub::{Backoff, HubClient, HubFailure, RemoteFile};

/// The hub's file store gives at most 50 GB in one answer.
pub(super) const LONGEST_RANGE: u64 = 1 << 30;

pub(super) struct RemoteReader<'a> {
    hub: &'a HubClient,
    file: &'a RemoteFile,
    position: u64,
    /// What the next request asks for. It doubles each time. None, once the server has shown that it gets ranges wrong.
    span: Option<u64>,
    body: Option<Response>,
}

impl<'a> RemoteReader<'a> {
    pub fn new(hub: &'a HubClient, file: &'a RemoteFile, position: u64, first_span: u64) -> RemoteReader<'a> {
        RemoteReader { hub, file, position, span: Some(first_span), body: None }
    }

    /// Gives a body whose next byte is the reader's.
    fn connect(&mut self) -> Result<Response, HubFailure> {
        let range = self.span.map(|span| self.position..self.file.size.min(self.position + span));
        self.span = self.span.map(|span| LONGEST_RANGE.min(2 * span));
        let (start, mut body) = self.hub.read(self.file, range.as_ref())?;
        let passing = |why: String| HubFailure { why, is_passing: true };
        // An answer that starts early also ends early, unless it is the whole file.
        let Some(start) = start.filter(|start| [0, self.position].contains(start)) else {
            self.span = None;
            return Err(passing("the answer holds another part of the file than was asked for".to_owned()));
        };
        match io::copy(&mut body.by_ref().take(self.position - start), &mut io::sink()) {
            Ok(skipped) if start + skipped == self.position => Ok(body),
            _ => Err(passing("the server starts each answer at the file's first byte, and breaks off".to_owned())),
        }
    }

    /// Reads from the open body, or else from a new one.
    fn read_some(&mut self, buffer: &mut [u8]) -> Result<usize, HubFailure> {
        if let Some(Ok(read @ 1..)) = self.body.as_mut().map(|body| body.read(buffer)) {
            return Ok(read);
        }
        self.body = None;
        let mut body = self.connect()?;
        let Ok(read @ 1..) = body.read(buffer) else {
            return Err(HubFailure { why: "the answer broke off".to_owned(), is_passing: true });
        };
        self.body = Some(body);
        Ok(read)
    }
}

impl Read for RemoteReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (wanted, mut backoff) =
            ((self.file.size - self.position).min(buffer.len() as u64) as usize, Backoff::default());
        if wanted == 0 {
            return Ok(0);
        }
        loop {
            let failure = match self.read_some(&mut buffer[..wanted]) {
                Ok(read) => {
                    self.position += read as u64;
                    return Ok(read);
                }
                Err(failure) => failure,
            };
            match backoff.next().filter(|_| failure.is_passing) {
                Some(wait) => thread::sleep(wait),
                None => {
                    let (at, size, why) = (self.position, self.file.size, failure.why);
                    return Err(io::Error::other(format!("the download stopped at {at} of {size} bytes: {why}")));
                }
            }
        }
    }
}
