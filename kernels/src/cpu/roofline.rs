//! The roofline: the memory bandwidth and the peak arithmetic of this machine, for benchmarks to compare kernels with.

use std::hint::black_box;
use std::time::Instant;

use super::matmul::InputForm;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use super::tier::{Tier, WithSimd};
use crate::Format;

/// Bytes per second when `threads` threads only read `bytes`, each in eight streams.
pub fn read_rate(tier: Tier, threads: usize, bytes: &[u8]) -> Option<f64> {
    struct ReadRate<'a>(usize, &'a [u8]);
    impl WithSimd for ReadRate<'_> {
        type Output = Option<f64>;

        fn with<S: Simd>(self, s: S) -> Option<f64> {
            const STREAMS: usize = 8;
            // No power of two, so that the streams fall in different cache sets.
            const STREAM_BYTES: usize = 257 * 1024;
            let tasks = self.1.len() / (STREAMS * STREAM_BYTES);
            let seconds = time(self.0, tasks, &|task| {
                let floats: &[f32] =
                    bytemuck::cast_slice(&self.1[task * STREAMS * STREAM_BYTES..][..STREAMS * STREAM_BYTES]);
                vectorized!(s, {
                    let mut bits = s.splat_int(0);
                    for line in (0..STREAM_BYTES / 4).step_by(16) {
                        for stream in 0..STREAMS {
                            let at = &floats[stream * STREAM_BYTES / 4 + line..];
                            s.prefetch(at.as_ptr().cast::<u8>().wrapping_add(2048));
                            bits = s.xor(bits, s.float_to_bits(s.get(at)));
                        }
                    }
                    black_box(bits);
                })
            })?;
            Some((tasks * STREAMS * STREAM_BYTES) as f64 / seconds)
        }
    }
    tier.dispatch(ReadRate(threads, bytes))?
}

/// Multiply-adds per second in a bare loop of the instructions that multiply weights of this format.
pub fn multiply_rate(tier: Tier, threads: usize, format: Format) -> Option<f64> {
    struct MultiplyRate(usize, Format);
    impl WithSimd for MultiplyRate {
        type Output = Option<f64>;

        fn with<S: Simd>(self, s: S) -> Option<f64> {
            let (threads, zero) = (self.0, s.splat_int(0));
            let per_lane = match InputForm::of::<S>(self.1) {
                InputForm::Q8 | InputForm::Q8Refined | InputForm::Q8K => {
                    4.0 * repeat(s, threads, zero, inlined!(|sum, a| s.dot_bytes(Some(sum), a, sum)))?
                }
                InputForm::Q12 => 2.0 * repeat(s, threads, zero, inlined!(|sum, a| s.dot_words(Some(sum), a, sum)))?,
                InputForm::Floats => repeat(s, threads, s.splat(0.0), inlined!(|sum, a| s.mul_add(a, a, sum)))?,
            };
            Some(per_lane * S::LANES as f64)
        }
    }
    tier.dispatch(MultiplyRate(threads, format))?
}

/// Calls of `step` per second, in enough independent chains to hide its latency.
fn repeat<S: Simd, V: Copy + Sync>(s: S, threads: usize, zero: V, step: impl Fn(V, V) -> V + Sync) -> Option<f64> {
    const CHAINS: usize = 13;
    const ROUNDS: usize = 200_000;
    let tasks = 16 * threads;
    let seconds = time(threads, tasks, &|_| {
        vectorized!(s, {
            let (mut sums, operand) = (black_box([zero; CHAINS]), black_box(zero));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = step(*sum, operand);
                }
            }
            for sum in sums {
                black_box(sum);
            }
        })
    })?;
    Some((tasks * ROUNDS * CHAINS) as f64 / seconds)
}

/// The best of five runs, in seconds.
fn time(threads: usize, tasks: usize, work: &(dyn Fn(usize) + Sync)) -> Option<f64> {
    let pool = ThreadPool::new(threads).ok()?;
    let once = |_| {
        let start = Instant::now();
        pool.run(tasks, &|task, _| work(task));
        start.elapsed().as_secs_f64()
    };
    (0..5).map(once).reduce(f64::min)
}
