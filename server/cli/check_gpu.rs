//! `candor check-gpu`: every CUDA kernel against the CPU reference, on each GPU.

use std::error::Error;
use std::io::{self, Write};

use candor_kernels::cuda;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct CheckGpuArgs {
    /// Only compile the kernels, for these compute capabilities, such as 75,80,90. This needs NVRTC and no GPU
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    compile_for: Vec<u32>,
}

pub(super) fn run(args: CheckGpuArgs) -> Result<(), Box<dyn Error>> {
    let mut out = io::stdout();
    for capability in &args.compile_for {
        writeln!(out, "sm_{capability}: compiled {} modules", cuda::compile_all(*capability)?)?;
    }
    if !args.compile_for.is_empty() {
        return Ok(());
    }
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
