//! SIGTERM and Ctrl-C. The kernel drops a signal that a container's first process has no handler for.

use std::{io, process, thread};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub(crate) struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    /// Call it inside a runtime. From then on, neither signal ends the process.
    pub(crate) fn catch() -> io::Result<StopSignals> {
        Ok(StopSignals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub(crate) async fn next(&mut self) -> SignalKind {
        tokio::select! {
            _ = self.terminate.recv() => SignalKind::terminate(),
            _ = self.interrupt.recv() => SignalKind::interrupt(),
        }
    }
}

/// Lets a signal end a container's first process as it would any other, with the status that a shell would show.
pub(crate) fn obey_as_first_process() -> io::Result<()> {
    if process::id() == 1 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut signals = runtime.block_on(async { StopSignals::catch() })?;
        thread::spawn(move || process::exit(128 + runtime.block_on(signals.next()).as_raw_value()));
    }
    Ok(())
}
