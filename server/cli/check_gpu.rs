//! `candor check-gpu`: every CUDA kernel against the CPU reference, on each GPU.

use std::error::Error;
use std::io::{self, Write};

use candor_kernels::cuda;

pub(super) fn run() -> Result<(), Box<dyn Error>> {
    let mut out = io::stdout();
    let (mut cases, mut failed) = (0, 0);
    for gpu in cuda::gpus()? {
        writeln!(out, "{gpu}")?;
        for outcome in gpu.check_all()? {
            let outcome = outcome?;
            writeln!(out, "  {:8}{outcome}", if outcome.passed() { "ok" } else { "FAILED" })?;
            (cases, failed) = (cases + 1, failed + usize::from(!outcome.passed()));
        }
    }
    if failed > 0 {
        return Err(
            format!("{failed} of {cases} cases disagree with the CPU reference; serve with --device cpu").into()
        );
    }
    Ok(writeln!(out, "all {cases} cases agree with the CPU reference")?)
}
