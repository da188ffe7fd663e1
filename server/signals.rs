//! The system's ways of asking a process to stop. Linux drops a signal that a container's first process has no
//! handler for.

use std::{io, process, thread};

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{
    CtrlBreak, CtrlC, CtrlClose, CtrlShutdown, ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown,
};

#[cfg(unix)]
pub(crate) struct StopSignals(Signal, Signal);
#[cfg(windows)]
pub(crate) struct StopSignals(CtrlC, CtrlBreak, CtrlClose, CtrlShutdown);

impl StopSignals {
    /// Call it inside a runtime. From then on, none of them ends the process at once.
    pub(crate) fn catch() -> io::Result<StopSignals> {
        #[cfg(unix)]
        return Ok(StopSignals(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?));
        #[cfg(windows)]
        return Ok(StopSignals(ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?));
    }

    /// Gives the number of SIGINT for Ctrl-C, and that of SIGTERM for the others.
    pub(crate) async fn next(&mut self) -> i32 {
        #[cfg(unix)]
        let other = self.1.recv();
        #[cfg(windows)]
        let other = async {
            tokio::select! { _ = self.1.recv() => {}, _ = self.2.recv() => {}, _ = self.3.recv() => {} }
        };
        tokio::select! {
            _ = self.0.recv() => libc::SIGINT,
            _ = other => libc::SIGTERM,
        }
    }
}

/// Lets a signal end a container's first process as it would any other, with the status that a shell would show.
pub(crate) fn obey_as_first_process() -> io::Result<()> {
    if process::id() == 1 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut signals = runtime.block_on(async { StopSignals::catch() })?;
        thread::spawn(move || process::exit(128 + runtime.block_on(signals.next())));
    }
    Ok(())
}
