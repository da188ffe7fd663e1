//! The engine's thread: it takes sequences in, and runs steps for as long as any is left.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use tokio::sync::watch;

use super::forward::Fault;
use super::scheduler::{Scheduler, Sequence};
use crate::output::GRAMMAR_STACK_BYTES;

/// How often the engine looks again while every job is paused.
const PAUSE: Duration = Duration::from_millis(2);

/// It takes the sequences of one request at a time. The thread ends when the last is dropped.
pub(super) type Inbox<W> = Sender<Vec<Sequence<W>>>;

/// What stopped the thread, once a model error or a panic has.
pub(super) type FaultWatch = watch::Receiver<Option<String>>;

/// What runs a model's steps: for replies, or for embeddings.
pub(super) trait Stepper: Sized + Send + 'static {
    /// What it keeps with each sequence.
    type Work: Send;

    fn scheduler(&mut self) -> &mut Scheduler<Self::Work>;
    /// Drops the sequences that are over, and runs one forward pass if any other can go on. Says whether it did.
    fn advance(&mut self) -> Result<bool, Fault>;
    fn fail(work: &mut Self::Work, message: String);
}

pub(super) fn spawn<S: Stepper>(stepper: S) -> io::Result<(Inbox<S::Work>, FaultWatch)> {
    let ((inbox, submitted), (report, fault)) = (mpsc::channel(), watch::channel(None));
    let thread = thread::Builder::new().name("engine".into()).stack_size(GRAMMAR_STACK_BYTES);
    thread.spawn(move || run(stepper, &submitted, &report))?;
    Ok((inbox, fault))
}

/// After a fault it fails every job, present and future, so that none hangs.
fn run<S: Stepper>(mut stepper: S, inbox: &Receiver<Vec<Sequence<S::Work>>>, fault: &watch::Sender<Option<String>>) {
    let cause = match catch_unwind(AssertUnwindSafe(|| serve(&mut stepper, inbox))) {
        Ok(Ok(())) => return,
        Ok(Err(fault)) => fault.to_string(),
        Err(_) => "an internal error, which the log describes".to_owned(),
    };
    let message = format!("the engine has stopped: {cause}");
    fault.send_replace(Some(message.clone()));
    stepper.scheduler().sequences().for_each(|sequence| S::fail(&mut sequence.generation, message.clone()));
    drop(stepper);
    inbox.iter().flatten().for_each(|mut sequence| S::fail(&mut sequence.generation, message.clone()));
}

fn serve<S: Stepper>(stepper: &mut S, inbox: &Receiver<Vec<Sequence<S::Work>>>) -> Result<(), Fault> {
    while let Ok(first) = inbox.recv() {
        stepper.scheduler().add(first);
        while !stepper.scheduler().is_idle() {
            inbox.try_iter().for_each(|submission| stepper.scheduler().add(submission));
            if !stepper.advance()?
                && let Ok(submission) = inbox.recv_timeout(PAUSE)
            {
                stepper.scheduler().add(submission);
            }
        }
    }
    Ok(())
}
