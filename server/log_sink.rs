//! Where the log's lines go. A pipe, a socket or a terminal takes them only as fast as it is read, so theirs wait in a
//! queue for a thread to write them. Lines that do not fit are dropped, and counted.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

/// The lines of about 500 replies.
const QUEUE_BYTES: usize = 256 << 10;
const FLUSH_TIME: Duration = Duration::from_secs(1);

static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);

pub(crate) fn dropped_lines() -> u64 {
    DROPPED_LINES.load(Ordering::Relaxed)
}

pub(crate) struct LogSink {
    file: File,
    /// None if lines are written at once.
    queue: Option<Mutex<LineQueue>>,
    changed: Condvar,
}

#[derive(Default)]
struct LineQueue {
    text: Vec<u8>,
    is_writing: bool,
    /// How many lines have been dropped since the log last said so.
    dropped: u64,
}

impl LogSink {
    pub(crate) fn new(file: File, may_drop: bool) -> io::Result<Arc<LogSink>> {
        // On Windows, a console has no metadata.
        let queue = (may_drop && !file.metadata().is_ok_and(|found| found.is_file())).then(Mutex::default);
        let sink = Arc::new(LogSink { file, queue, changed: Condvar::new() });
        if sink.queue.is_some() {
            let sink = Arc::clone(&sink);
            thread::Builder::new().name("log".into()).spawn(move || sink.drain())?;
        }
        Ok(sink)
    }

    fn queue(&self) -> Option<MutexGuard<'_, LineQueue>> {
        self.queue.as_ref().map(|queue| queue.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn drain(&self) {
        while let Some(mut queue) = self.queue() {
            queue.is_writing = false;
            self.changed.notify_all();
            queue =
                self.changed.wait_while(queue, |queue| queue.text.is_empty()).unwrap_or_else(PoisonError::into_inner);
            let (text, dropped) = (mem::take(&mut queue.text), mem::take(&mut queue.dropped));
            queue.is_writing = true;
            drop(queue);
            self.write_lines(&text);
            if dropped > 0 {
                tracing::warn!("{dropped} lines of the log were dropped, because it was not being read");
            }
        }
    }

    fn write_lines(&self, text: &[u8]) {
        if (&self.file).write_all(text).is_err() {
            DROPPED_LINES.fetch_add(text.iter().filter(|&&byte| byte == b'\n').count() as u64, Ordering::Relaxed);
        }
    }
}

/// Each write is one whole entry, and none fails.
impl Write for &LogSink {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        match self.queue() {
            None => self.write_lines(entry),
            Some(mut queue) if queue.text.len() >= QUEUE_BYTES => {
                queue.dropped += 1;
                DROPPED_LINES.fetch_add(1, Ordering::Relaxed);
            }
            Some(mut queue) => {
                queue.text.extend_from_slice(entry);
                self.changed.notify_all();
            }
        }
        Ok(entry.len())
    }

    /// Gives the reader a moment to take what is queued.
    fn flush(&mut self) -> io::Result<()> {
        let is_busy = |queue: &mut LineQueue| queue.is_writing || !queue.text.is_empty();
        drop(self.queue().map(|queue| self.changed.wait_timeout_while(queue, FLUSH_TIME, is_busy)));
        Ok(())
    }
}

#[test]
fn lines_that_nobody_reads_are_dropped_whole_and_counted() {
    use std::io::BufRead;

    let (reader, writer) = io::pipe().unwrap();
    let sink = LogSink::new(std::os::fd::OwnedFd::from(writer).into(), true).unwrap();
    let sent = 100_000;
    (0..sent).for_each(|line| (&*sink).write_all(format!("line {line:20}\n").as_bytes()).unwrap());
    let kept = (sent - dropped_lines()) as usize;
    assert!((QUEUE_BYTES / 26..50_000).contains(&kept), "{kept}");
    let numbers = io::BufReader::new(reader).lines().take(kept).map(|line| line.unwrap()[5..].trim().parse().unwrap());
    assert!(numbers.collect::<Vec<u64>>().is_sorted());
}
