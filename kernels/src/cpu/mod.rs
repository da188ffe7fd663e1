//! The CPU back end. Weights are read where the file maps them, and all other memory is set aside at the start.

/// Runs `$body` compiled for the vector instructions of `$s`.
macro_rules! vectorized {
    ($s:expr, $body:expr) => {
        $s.enter(
            #[inline(always)]
            || $body,
        )
    };
}

/// A closure that is compiled into its caller, and so with the caller's vector instructions.
macro_rules! inlined {
    ($($closure:tt)*) => {
        std::convert::identity(
            #[inline(always)]
            $($closure)*
        )
    };
}

/// A loop that is written out, so that `$index` is a constant however large the body is.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {
        $({
            const $index: usize = $value;
            $body
        })*
    };
}

/// `for $index in 0..$count`, for the innermost code. That is inlined thousands of times before it is simplified, and
/// iterators there are much slower to compile.
macro_rules! count {
    ($index:ident in $count:expr => $body:block) => {{
        let mut $index = 0;
        while $index < $count {
            $body
            $index += 1;
        }
    }};
}

mod attention;
mod backend;
mod check;
mod compressed;
mod cores;
mod elementwise;
mod feed_forward;
mod hyper_connection;
mod kv_cache;
mod linear;
mod matmul;
mod recurrent;
mod region;
pub mod roofline;
mod rope;
mod rowwise;
mod simd;
mod state;
mod thread_pool;
mod tier;

pub use backend::{backend, scratch_bytes};
pub use check::check;
pub use cores::default_threads;
pub use thread_pool::ThreadPool;
pub use tier::Tier;
