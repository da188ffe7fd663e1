//! The threads that share an operation's tasks.
//!
//! Each thread starts on its own run of consecutive tasks, so that it reads memory in one stream, and then helps with
//! the others' runs. The caller waits only for threads that joined in: one that the system has descheduled holds
//! nothing up. Between operations threads spin, and when no more come they sleep.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The state word: the operation's number, whether it may still be joined, and how many threads are inside it.
const NEXT_OPERATION: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

/// Longer than the gaps within a step. After that, a waiting thread offers its core to others.
const SPINS: u32 = 400;
/// Longer than the gaps between steps.
const SLEEP_AFTER: Duration = Duration::from_millis(2);

/// Takes a task and the number of the thread that runs it.
type Job<'a> = dyn Fn(usize, usize) + Sync + 'a;

#[derive(Default)]
#[repr(align(128))]
struct Run {
    next: AtomicUsize,
    end: AtomicUsize,
}

struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Option<&'static Job<'static>>>,
    runs: Box<[Run]>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `job` is written only while the state is closed with nobody inside, and read only from inside.
unsafe impl Sync for Shared {}

/// `L` is what each thread has to itself.
pub(super) struct Pool<L> {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    locals: Vec<Local<L>>,
}

struct Local<L>(UnsafeCell<L>);

// SAFETY: only the thread with a local's number reaches it.
unsafe impl<L: Send> Sync for Local<L> {}

impl<L: Send> Pool<L> {
    /// A thread for each local, of which the first is whichever calls [`Pool::run`].
    pub fn new(locals: Vec<L>) -> std::io::Result<Pool<L>> {
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(None),
            runs: locals.iter().map(|_| Run::default()).collect(),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let locals = locals.into_iter().map(|local| Local(UnsafeCell::new(local))).collect();
        let mut pool = Pool { shared, workers: Vec::new(), locals };
        for number in 1..pool.threads() {
            let shared = pool.shared.clone();
            pool.workers
                .push(thread::Builder::new().name(format!("compute-{number}")).spawn(move || shared.serve(number))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.locals.len()
    }

    /// Calls `work` once for each task, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, &mut L) + Sync) {
        let locals = &self.locals;
        // SAFETY: threads have distinct numbers and run one task at a time.
        let job = |task: usize, number: usize| work(task, unsafe { &mut *locals[number].0.get() });
        if tasks <= 1 || self.workers.is_empty() {
            (0..tasks).for_each(|task| job(task, 0));
        } else {
            self.shared.share(tasks, &job, &self.workers);
        }
    }
}

impl Shared {
    fn share(&self, tasks: usize, job: &Job, workers: &[JoinHandle<()>]) {
        for (number, run) in self.runs.iter().enumerate() {
            run.next.store(tasks * number / self.runs.len(), Relaxed);
            run.end.store(tasks * (number + 1) / self.runs.len(), Relaxed);
        }
        // SAFETY: nobody is inside, and this function outlives every use of the job: it waits below until all have
        // left, and `work` does not unwind.
        unsafe { *self.job.get() = Some(std::mem::transmute::<&Job, &'static Job<'static>>(job)) };
        self.state.fetch_add(NEXT_OPERATION | OPEN, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            workers.iter().for_each(|worker| worker.thread().unpark());
        }
        self.work(job, 0);
        self.state.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while self.state.load(Acquire) & INSIDE != 0 {
            spins += 1;
            if spins < SPINS { spin_loop() } else { thread::yield_now() }
        }
        assert!(!self.panicked.swap(false, Relaxed), "a compute task panicked");
    }

    fn work(&self, job: &Job, number: usize) {
        let finished = catch_unwind(AssertUnwindSafe(|| {
            for run in self.runs[number..].iter().chain(&self.runs[..number]) {
                let end = run.end.load(Relaxed);
                while run.next.load(Relaxed) < end {
                    let task = run.next.fetch_add(1, Relaxed);
                    if task < end {
                        job(task, number);
                    }
                }
            }
        }));
        if finished.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn serve(&self, number: usize) {
        let mut done = 0;
        while let Some(state) = self.wait(done) {
            if self.state.compare_exchange(state, state + 1, Acquire, Relaxed).is_ok() {
                // SAFETY: this thread is inside, so the job is neither replaced nor dropped.
                if let Some(job) = unsafe { *self.job.get() } {
                    self.work(job, number);
                }
                self.state.fetch_sub(1, Release);
                done = state / NEXT_OPERATION;
            }
        }
    }

    /// The state, once an operation other than `done` is open. `None` when the pool is dropped.
    fn wait(&self, done: u64) -> Option<u64> {
        let fresh =
            || Some(self.state.load(SeqCst)).filter(|state| state & OPEN != 0 && state / NEXT_OPERATION != done);
        while !self.stop.load(Acquire) {
            for _ in 0..SPINS {
                match fresh() {
                    None => spin_loop(),
                    state => return state,
                }
            }
            let since = Instant::now();
            while fresh().is_none() && since.elapsed() < SLEEP_AFTER {
                thread::yield_now();
            }
            if let Some(state) = fresh() {
                return Some(state);
            }
            self.sleepers.fetch_add(1, SeqCst);
            if fresh().is_none() {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
        None
    }
}

impl<L> Drop for Pool<L> {
    fn drop(&mut self) {
        self.shared.stop.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_however_many_threads_there_are() {
        for threads in [1, 2, 3, 17] {
            let mut pool = Pool::new(vec![(); threads]).unwrap();
            for tasks in (0..300).map(|round| round * 7 % 53) {
                let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, |task, _| _ = counts[task].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn idle_threads_sleep_and_are_woken() {
        let mut pool = Pool::new(vec![(); 3]).unwrap();
        while pool.shared.sleepers.load(SeqCst) < 2 {
            thread::sleep(SLEEP_AFTER);
        }
        let all_three = std::sync::Barrier::new(3);
        pool.run(3, |_, _| _ = all_three.wait());
    }

    #[test]
    #[should_panic(expected = "a compute task panicked")]
    fn a_panic_reaches_the_caller() {
        Pool::new(vec![(); 2]).unwrap().run(8, |task, _| assert_ne!(task, 7));
    }
}
