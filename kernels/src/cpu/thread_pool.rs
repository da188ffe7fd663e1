//! The threads that share an operation's tasks.
//!
//! Each thread starts on its own run of consecutive tasks, so that it reads memory in one stream, and then helps with
//! its neighbours' runs. Only the caller looks at them all, so the traffic between cores grows no faster than their
//! number. The caller waits only for threads that joined in: one that the system has descheduled holds
//! nothing up. Between operations threads spin, and when no more come they sleep.
//!
//! Several back ends may share one pool, from any threads. It runs one operation at a time.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::error::{Result, fail};

/// The state word: the operation's number, whether it may still be joined, and how many threads are inside it.
const NEXT_OPERATION: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

/// Longer than the gaps within a step. After that, a waiting thread offers its core to others.
const SPINS: u32 = 400;
/// Longer than the gaps between steps.
const SLEEP_AFTER: Duration = Duration::from_millis(2);

/// A thread stops helping after so many runs in a row in which it found no task.
const EMPTY_RUNS: usize = 3;

/// Takes a task and the number of the thread that runs it.
type Operation<'a> = dyn Fn(usize, usize) + Sync + 'a;

#[derive(Default)]
#[repr(align(128))]
struct TaskRange {
    next: AtomicUsize,
    end: AtomicUsize,
}

struct PoolState {
    state: AtomicU64,
    operation: UnsafeCell<Option<&'static Operation<'static>>>,
    runs: Box<[TaskRange]>,
    started: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `operation` is written only while the state is closed and all who came while it was open have left.
// Only those read it.
unsafe impl Sync for PoolState {}

/// A handle to compute threads, which end when the last handle and back end are gone.
#[derive(Clone)]
pub struct ThreadPool(Arc<PoolThreads>);

struct PoolThreads {
    state: Arc<PoolState>,
    spawned: Vec<JoinHandle<()>>,
    /// Held for the length of an operation.
    turn: Mutex<()>,
    /// For [`ThreadPool::count_tasks`].
    is_counting: AtomicBool,
    counts: Mutex<Vec<usize>>,
}

impl ThreadPool {
    /// At least one thread. The first is whichever thread runs an operation.
    pub fn new(threads: usize) -> Result<ThreadPool> {
        let state = Arc::new(PoolState {
            state: AtomicU64::new(0),
            operation: UnsafeCell::new(None),
            runs: (0..threads.max(1)).map(|_| TaskRange::default()).collect(),
            started: AtomicUsize::new(0),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let mut pool = PoolThreads {
            state,
            spawned: Vec::new(),
            turn: Mutex::new(()),
            is_counting: AtomicBool::new(false),
            counts: Mutex::default(),
        };
        for number in 1..threads {
            let state = pool.state.clone();
            match thread::Builder::new().name(format!("compute-{number}")).spawn(move || state.serve(number)) {
                Ok(thread) => pool.spawned.push(thread),
                Err(error) => fail!("cannot start {threads} threads: {error}; lower --threads"),
            }
        }
        // A thread allocates as it starts, which must not be left until the first operation.
        while pool.state.started.load(Acquire) < pool.spawned.len() {
            thread::yield_now();
        }
        Ok(ThreadPool(Arc::new(pool)))
    }

    pub fn threads(&self) -> usize {
        self.0.state.runs.len()
    }

    /// The tasks in each operation that `work` runs, which shows how many threads it could keep busy.
    pub fn count_tasks(&self, work: impl FnOnce()) -> Vec<usize> {
        self.0.is_counting.store(true, Relaxed);
        work();
        self.0.is_counting.store(false, Relaxed);
        std::mem::take(&mut self.0.counts.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Calls `operation` once for each task, and returns when all calls have.
    pub(super) fn run(&self, tasks: usize, operation: &Operation) {
        if self.0.is_counting.load(Relaxed) && tasks > 0 {
            self.0.counts.lock().unwrap_or_else(PoisonError::into_inner).push(tasks);
        }
        if tasks <= 1 || self.0.spawned.is_empty() {
            return (0..tasks).for_each(|task| operation(task, 0));
        }
        let _turn = self.0.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.state.share(tasks, operation, &self.0.spawned);
    }
}

/// One user's view of a pool, in which each thread has an `L` to itself.
pub(super) struct PoolWorkers<L> {
    pool: ThreadPool,
    locals: Vec<ThreadLocal<L>>,
}

struct ThreadLocal<L>(UnsafeCell<L>);

// SAFETY: only the thread with a local's number reaches it.
unsafe impl<L: Send> Sync for ThreadLocal<L> {}

impl<L: Send> PoolWorkers<L> {
    pub fn new(pool: &ThreadPool, make: impl Fn() -> Result<L>) -> Result<PoolWorkers<L>> {
        let locals = (0..pool.threads()).map(|_| Ok(ThreadLocal(UnsafeCell::new(make()?))));
        Ok(PoolWorkers { pool: pool.clone(), locals: locals.collect::<Result<_>>()? })
    }

    pub fn threads(&self) -> usize {
        self.locals.len()
    }

    /// Calls `work` once for each task, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, work: &(dyn Fn(usize, &mut L) + Sync)) {
        let locals = &self.locals;
        // SAFETY: threads have distinct numbers and run one task at a time, and `self` is borrowed exclusively.
        self.pool.run(tasks, &|task, number| work(task, unsafe { &mut *locals[number].0.get() }));
    }
}

impl PoolState {
    /// The caller holds the turn.
    fn share(&self, tasks: usize, operation: &Operation, workers: &[JoinHandle<()>]) {
        for (number, run) in self.runs.iter().enumerate() {
            run.next.store(tasks * number / self.runs.len(), Relaxed);
            run.end.store(tasks * (number + 1) / self.runs.len(), Relaxed);
        }
        // SAFETY: nobody is inside, no other caller has the turn, and this function outlives every use of the
        // operation: it waits below until all have left, and `work` does not unwind.
        unsafe {
            *self.operation.get() = Some(std::mem::transmute::<&Operation, &'static Operation<'static>>(operation))
        };
        self.state.fetch_add(NEXT_OPERATION | OPEN, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            workers.iter().for_each(|worker| worker.thread().unpark());
        }
        self.work(operation, 0);
        self.state.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while self.state.load(Acquire) & INSIDE != 0 {
            spins += 1;
            if spins < SPINS { spin_loop() } else { thread::yield_now() }
        }
        assert!(!self.panicked.swap(false, Relaxed), "a compute task panicked");
    }

    fn work(&self, operation: &Operation, number: usize) {
        let finished = catch_unwind(AssertUnwindSafe(|| {
            let mut empty_runs = 0;
            for run in self.runs[number..].iter().chain(&self.runs[..number]) {
                if empty_runs == EMPTY_RUNS && number > 0 {
                    break;
                }
                let end = run.end.load(Relaxed);
                empty_runs += 1;
                while run.next.load(Relaxed) < end {
                    empty_runs = 0;
                    let task = run.next.fetch_add(1, Relaxed);
                    if task < end {
                        operation(task, number);
                    }
                }
            }
        }));
        if finished.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn serve(&self, number: usize) {
        self.started.fetch_add(1, Release);
        let mut done = 0;
        while self.wait(done).is_some() {
            // An addition never has to be tried again, however many threads come at once.
            let state = self.state.fetch_add(1, Acquire);
            // SAFETY: this thread came inside while it was open, so the operation is neither replaced nor dropped.
            if let Some(operation) = (state & OPEN != 0).then(|| unsafe { *self.operation.get() }).flatten() {
                self.work(operation, number);
            }
            self.state.fetch_sub(1, Release);
            done = state / NEXT_OPERATION;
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

impl Drop for PoolThreads {
    fn drop(&mut self) {
        self.state.stop.store(true, Release);
        for worker in self.spawned.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_each_task_runs_once(pool: &ThreadPool) {
        for tasks in (0..300).map(|round| round * 7 % 53) {
            let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|task, _| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn every_task_runs_once_however_many_threads_there_are() {
        [1, 2, 3, 17].into_iter().for_each(|threads| assert_each_task_runs_once(&ThreadPool::new(threads).unwrap()));
    }

    #[test]
    fn callers_on_several_threads_take_turns() {
        let pool = ThreadPool::new(3).unwrap();
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| assert_each_task_runs_once(&pool))));
    }

    /// Whether `condition` came to hold. The limit only turns a hang into a failure.
    fn eventually(condition: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while !condition() && start.elapsed() < Duration::from_secs(60) {
            thread::sleep(SLEEP_AFTER);
        }
        condition()
    }

    #[test]
    fn idle_threads_sleep_and_are_woken() {
        let pool = ThreadPool::new(3).unwrap();
        for _ in 0..2 {
            assert!(eventually(|| pool.0.state.sleepers.load(SeqCst) == 2), "idle threads do not sleep");
            // No task ends before all have begun, so the caller cannot take over those of the sleepers.
            let joined = [false; 3].map(AtomicBool::new);
            let all_joined = || joined.iter().all(|joined| joined.load(SeqCst));
            pool.run(3, &|_, number| {
                joined[number].store(true, SeqCst);
                eventually(all_joined);
            });
            assert!(all_joined(), "sleeping threads are not woken");
        }
    }

    #[test]
    fn a_panic_reaches_its_caller_and_spares_the_next() {
        let pool = ThreadPool::new(2).unwrap();
        let panic = catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 7)))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"a compute task panicked"));
        assert_each_task_runs_once(&pool);
    }
}
