//! Completes one partial file from the hub, and checks it. What comes out is the hub's file, or an error.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::checksum::{Checksum, sha256};
use super::error::{SourceError, at};
use super::hub::{HubClient, RemoteFile};
use super::remote::{LONGEST_RANGE, RemoteReader};

pub(super) struct Download<'a> {
    pub hub: &'a HubClient,
    pub remote: &'a RemoteFile,
    /// What to call the file in messages.
    pub name: String,
    pub partial: &'a Path,
}

/// How a transfer ended, if the disk did not fail.
enum Transfer {
    /// The file is complete, and `resumed` if some of it was there before.
    Complete {
        resumed: bool,
    },
    Broken(String),
}

impl Download<'_> {
    pub fn run(&self) -> Result<(), SourceError> {
        self.complete().map_err(at(self.partial))?.map_err(|why| SourceError::Hub { what: self.name.clone(), why })
    }

    /// The outer error is the disk's; the inner one is the network's.
    fn complete(&self) -> io::Result<Result<(), String>> {
        tracing::info!("downloading {} ({})", self.name, HumanBytes(self.remote.size));
        let checksum = Checksum::from_etag(&self.remote.etag);
        // Windows does not let a file that is open for appending be cut.
        let mut out = File::options().write(true).create(true).truncate(false).open(self.partial)?;
        if checksum.is_none() {
            self.discard_unless_as_left(&out)?;
        }
        let mut may_start_over = true;
        loop {
            let resumed = match self.transfer(&mut out)? {
                Transfer::Complete { resumed } => resumed,
                Transfer::Broken(why) => {
                    if checksum.is_none() {
                        fs::write(self.receipt(), sha256(self.partial)?)?;
                    }
                    return Ok(Err(format!("{why}; start again to carry on from there")));
                }
            };
            out.sync_all()?;
            if checksum.map_or(Ok(true), |checksum| checksum.matches(self.partial))? {
                return Ok(Ok(()));
            }
            if !(resumed && may_start_over) {
                fs::remove_file(self.partial)?;
                return Ok(Err(format!(
                    "what arrived does not have the hash {} that the hub states, and was discarded; try again, and if \
                     it happens again check HF_ENDPOINT, any proxy, and the disk",
                    self.remote.etag
                )));
            }
            tracing::warn!("the resumed download of {} does not match its hash; fetching it from the start", self.name);
            out.set_len(0)?;
            may_start_over = false;
        }
    }

    /// Where the hub states no hash, this file holds that of the part which a broken download left.
    fn receipt(&self) -> PathBuf {
        self.partial.with_added_extension("sha256")
    }

    fn discard_unless_as_left(&self, out: &File) -> io::Result<()> {
        tracing::warn!("the hub states no hash for {}, so only its size can be checked", self.name);
        let as_left = match fs::read_to_string(self.receipt()) {
            Ok(left) => fs::remove_file(self.receipt()).and_then(|()| sha256(self.partial))? == left,
            Err(_) => false,
        };
        if as_left { Ok(()) } else { out.set_len(0) }
    }

    fn transfer(&self, out: &mut File) -> io::Result<Transfer> {
        let (size, have) = (self.remote.size, out.metadata()?.len());
        let have = if have <= size { have } else { 0 };
        out.set_len(have)?;
        out.seek(SeekFrom::Start(have))?;
        let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = ProgressBar::new(size).with_style(style.expect("the template is valid")).with_position(have);
        let (mut body, mut buffer) = (RemoteReader::new(self.hub, self.remote, have, LONGEST_RANGE), vec![0; 1 << 16]);
        loop {
            match body.read(&mut buffer) {
                Ok(0) => return Ok(Transfer::Complete { resumed: have > 0 }),
                Ok(read) => out.write_all(&buffer[..read]).map(|()| bar.inc(read as u64))?,
                Err(why) => return Ok(Transfer::Broken(why.to_string())),
            }
        }
    }
}
