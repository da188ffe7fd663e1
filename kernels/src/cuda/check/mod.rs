//! Compares the kernels with the reference back end, on the card itself and with made-up weights.
//!
//! Every start runs the cases for the kernels that its model uses. `candor check-gpu` runs them all.

mod attention;
mod case;
mod compressed;
mod matmul;
mod recurrent;

use std::collections::HashSet;
use std::time::Instant;

use super::gpu::Gpu;
use super::modules::{HeadWidths, Module};
use super::recurrent::check_width;
use crate::error::{Result, fail};
use crate::recorder::KernelUse;
use crate::{BackendNeeds, Format, KvType};
pub use case::CheckOutcome;

impl Gpu {
    /// Loads and checks the kernels that a model's operations call for.
    pub fn check_model(&self, model: &BackendNeeds, kv: KvType) -> Result<()> {
        let (mut modules, mut cases) = (vec![Module::Rows, Module::Heads], vec![matmul::products()]);
        let mut formats: Vec<_> = model.weights.matrices.iter().map(|matrix| matrix.format()).collect();
        // What surrounds a matmul is checked with the format that most matrices have.
        let usual = Format::ALL.iter().max_by_key(|format| formats.iter().filter(|own| own == format).count());
        cases.extend(usual.into_iter().flat_map(|format| matmul::fused(*format)));
        for kernel in &model.kernels {
            match kernel {
                KernelUse::Embed(format) => formats.push(*format),
                KernelUse::LayerNorm => cases.push(matmul::layer_norm()),
                KernelUse::Attend(attention, cache) => {
                    modules.push(Module::Attention(HeadWidths::holding(cache).map_err(|error| self.blame(error))?));
                    cases.push(attention::like(attention, cache, kv));
                }
                KernelUse::AttendCompressed(dim, entries) => {
                    modules.push(Module::Compressed);
                    cases.push(compressed::case(
                        *dim,
                        entries.map(|(ratio, indexed)| (ratio.clamp(4, 128), indexed)),
                        kv,
                    ));
                }
                KernelUse::Route(routing, experts) => {
                    modules.extend([Module::Experts, Module::Matmul(Format::F32)]);
                    cases.push(matmul::experts(routing, *experts, [Format::F32; 3]));
                }
                KernelUse::CausalConv(conv) => {
                    modules.push(Module::Recurrent);
                    cases.push(recurrent::conv(conv.kernel, conv.bias.is_some(), conv.silu));
                }
                KernelUse::Mlp(activation) if !activation.has_gate() => {
                    modules.extend([Module::Experts, Module::Matmul(Format::F32)]);
                    cases.push(matmul::without_gates(Format::F32, *activation));
                }
                KernelUse::Mlp(_) => {}
                KernelUse::Scan(scan) => {
                    check_width(scan).map_err(|error| self.blame(error))?;
                    modules.push(Module::Recurrent);
                    cases.push(recurrent::scan(
                        scan.key_dim,
                        scan.value_dim,
                        scan.skip().is_none().then(|| scan.is_tiled()),
                    ));
                }
                KernelUse::HyperConnection(hc_mult) => {
                    modules.push(Module::HyperConnection);
                    cases.extend([false, true].map(|last| compressed::hyper_connection(*hc_mult, last)));
                }
            }
        }
        for format in Format::ALL.iter().filter(|format| formats.contains(format)) {
            modules.push(Module::Matmul(*format));
            cases.extend(matmul::format(*format));
        }
        let mut names = HashSet::new();
        cases.retain(|case| names.insert(case.name.clone()));

        let start = Instant::now();
        self.load_modules(modules).map_err(|error| self.blame(error))?;
        let (loading, start, count) = (start.elapsed().as_secs_f32(), Instant::now(), cases.len());
        for case in cases {
            let outcome = case.judge(self)?;
            if !outcome.passed() {
                fail!("{}: a kernel disagrees with the CPU reference ({outcome})", self.name());
            }
        }
        let (name, checking) = (self.name(), start.elapsed().as_secs_f32());
        tracing::info!(
            "{name}: kernels ready in {loading:.2} s; {count} checks against the CPU passed in {checking:.2} s"
        );
        Ok(())
    }

    /// Checks every kernel, one case for each item that is taken.
    pub fn check_all(&self) -> Result<impl Iterator<Item = Result<CheckOutcome>>> {
        self.load_modules(Module::all()).map_err(|error| self.blame(error))?;
        let cases = [matmul::all(), attention::all(), compressed::all(), recurrent::all()];
        Ok(cases.into_iter().flatten().map(|case| case.judge(self)))
    }
}
