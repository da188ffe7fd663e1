//! The engine thread: it takes jobs in, runs the scheduler's steps on the model and hands logits to the replies.

use std::error::Error;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};

use candor_kernels::{Chunk, Limits};
use candor_models::Model;
use tokio::sync::mpsc::UnboundedSender;

use super::cache::PageCopy;
use super::job::{Event, Job};
use super::layout::Layout;
use super::load::Load;
use super::reply::{Reply, Vocabulary};
use super::scheduler::{Scheduler, Step, Work};

pub(super) type Submission = (Job, UnboundedSender<Event>);

/// Something after which the model's state cannot be trusted.
pub(super) type Fault = Box<dyn Error>;

/// What the engine needs of a model.
pub(super) trait Forward {
    fn run(&mut self, copies: &[PageCopy], chunks: &[Chunk]) -> Result<(), Fault>;
    /// One row for each of these outputs of the last run, which are numbered across its chunks.
    fn rows(&mut self, outputs: Range<usize>) -> Result<&mut [f32], Fault>;
}

impl Forward for Model {
    fn run(&mut self, copies: &[PageCopy], chunks: &[Chunk]) -> Result<(), Fault> {
        for copy in copies {
            self.copy_page(copy.group, copy.from, copy.to)?;
        }
        Ok(self.forward(chunks)?)
    }

    fn rows(&mut self, outputs: Range<usize>) -> Result<&mut [f32], Fault> {
        Ok(self.logits(outputs)?)
    }
}

pub(super) struct Worker<M, V> {
    pub model: M,
    pub scheduler: Scheduler<Reply>,
    pub load: Arc<Mutex<Load>>,
    vocabulary: Arc<V>,
    logit_rows: usize,
}

impl<M: Forward, V: Vocabulary> Worker<M, V> {
    pub fn new(model: M, vocabulary: Arc<V>, layout: &Layout, limits: Limits) -> Self {
        let scheduler = Scheduler::new(layout, limits);
        let worker = Self { model, scheduler, load: Arc::default(), vocabulary, logit_rows: limits.logit_rows };
        worker.publish(&[]);
        worker
    }

    /// Serves until every sender is gone. After a fault it fails every job, present and future, so that none hangs.
    pub fn run(mut self, inbox: &Receiver<Submission>, healthy: &AtomicBool) {
        let cause = match catch_unwind(AssertUnwindSafe(|| self.serve(inbox))) {
            Ok(Ok(())) => return,
            Ok(Err(fault)) => fault.to_string(),
            Err(_) => "an internal error, which the log describes".to_owned(),
        };
        healthy.store(false, Ordering::Release);
        let message = format!("the engine has stopped: {cause}; restart the server");
        tracing::error!("{message}");
        self.scheduler.replies().for_each(|reply| reply.fail(message.clone()));
        for (_, events) in inbox {
            _ = events.send(Event::Failed(message.clone()));
        }
    }

    fn serve(&mut self, inbox: &Receiver<Submission>) -> Result<(), Fault> {
        while let Ok(first) = inbox.recv() {
            self.add(first);
            while !self.scheduler.is_idle() {
                inbox.try_iter().for_each(|submission| self.add(submission));
                self.step()?;
            }
        }
        Ok(())
    }

    pub fn add(&mut self, (job, events): Submission) {
        self.scheduler.add(Reply::sequence(job, events));
    }

    /// Drops the jobs that are over, and runs one forward pass if any remain.
    pub fn step(&mut self) -> Result<(), Fault> {
        self.scheduler.retire(Reply::is_over);
        if self.scheduler.is_idle() {
            self.publish(&[]);
            return Ok(());
        }
        let step = self.scheduler.schedule();
        self.publish(&step.work);
        for work in &step.work {
            self.scheduler.sequence(work).reply.computing_from(work.positions.start);
        }
        let chunks: Vec<Chunk> = step.work.iter().map(|work| self.scheduler.chunk(work)).collect();
        self.model.run(&step.copies, &chunks)?;
        self.scheduler.complete(&step);
        self.deliver(&step)
    }

    /// Shows the present state, and counts the work that is about to run.
    fn publish(&self, work: &[Work]) {
        let mut load = self.load.lock().unwrap_or_else(PoisonError::into_inner);
        self.scheduler.describe(&mut load);
        load.steps += u64::from(!work.is_empty());
        load.jobs_stepped += work.len() as u64;
        for work in work {
            match work.positions.len() {
                1 => load.decoded += 1,
                tokens => load.prefilled += tokens as u64,
            }
        }
    }

    fn deliver(&mut self, step: &Step) -> Result<(), Fault> {
        let outputs: Vec<_> =
            step.work.iter().flat_map(|work| work.outputs.clone().map(move |at| (work, at))).collect();
        for (first, batch) in (0..).step_by(self.logit_rows).zip(outputs.chunks(self.logit_rows)) {
            let rows = self.model.rows(first..first + batch.len())?;
            let width = rows.len() / batch.len();
            for (row, &(work, position)) in rows.chunks_exact_mut(width).zip(batch) {
                let sequence = self.scheduler.sequence(work);
                sequence.reply.accept(row, position, &mut sequence.tokens, &*self.vocabulary);
            }
        }
        step.work.iter().for_each(|work| self.scheduler.sequence(work).reply.send_scores());
        Ok(())
    }
}
