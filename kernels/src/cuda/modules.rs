//! The modules of kernels that the binary carries as PTX, which `kernels/ptx/build.py` makes. A model loads only those
//! that it uses, and the driver compiles them for the card.

use std::ffi::CStr;

use crate::error::{Result, fail};
use crate::{Format, KvCache};

/// Turing, the first generation with the matrix loads that the kernels use.
pub(super) const LEAST_CAPABILITY: u32 = 75;
/// The CUDA whose compiler made the PTX. No older driver can read it.
pub(super) const LEAST_CUDA: i32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Module {
    Rows,
    Experts,
    Heads,
    Compressed,
    HyperConnection,
    Recurrent,
    Matmul(Format),
    Attention(HeadWidths),
}

impl Module {
    pub fn all() -> impl Iterator<Item = Module> {
        let plain = [
            Module::Rows,
            Module::Experts,
            Module::Heads,
            Module::Compressed,
            Module::HyperConnection,
            Module::Recurrent,
        ];
        let matmuls = Format::ALL.iter().copied().map(Module::Matmul);
        plain.into_iter().chain(matmuls).chain(HeadWidths::ALL.map(Module::Attention))
    }

    fn name(self) -> String {
        match self {
            Module::HyperConnection => "hyper_connection".into(),
            Module::Matmul(format) => format!("matmul_{format:?}"),
            Module::Attention(HeadWidths { key, value, .. }) => format!("attention_{key}_{value}"),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    pub fn kernels(self) -> &'static [&'static str] {
        match self {
            Module::Rows => &[
                "split_blocks",
                "stage",
                "rms_norm",
                "layer_norm",
                "multiply",
                "soft_cap",
                "copy_columns",
                "move_rows",
            ],
            Module::Experts => &["route", "sort_slots", "combine"],
            Module::Heads => &["store_kv", "prepare_queries"],
            Module::Compressed => &["compress", "score_entries", "merge_top_k", "attend_compressed"],
            Module::HyperConnection => &["hc_sinkhorn", "hc_pre", "hc_post"],
            Module::Recurrent => &["causal_conv", "delta_rule", "selective_scan", "gated_norm"],
            Module::Matmul(_) => &["matmul_vec", "matmul_combine", "matmul_mma", "dequantize_panel", "dequantize_rows"],
            Module::Attention(_) => &["attend", "attend_few"],
        }
    }
}

/// The kernels that may take all the shared memory that a card lets a block have.
pub(super) const WIDE_KERNELS: [&str; 2] = ["matmul_vec", "matmul_combine"];

/// Every module's PTX for one generation of cards.
pub(super) struct PtxArchive(Vec<u8>);

impl PtxArchive {
    pub fn unpack(capability: u32) -> PtxArchive {
        let mut packed: &[u8] = match capability {
            ..80 => include_bytes!("../../ptx/compute_75.xz"),
            _ => include_bytes!("../../ptx/compute_80.xz"),
        };
        let mut text = Vec::new();
        lzma_rs::xz_decompress(&mut packed, &mut text).expect("the archive in the binary is whole");
        PtxArchive(text)
    }

    pub fn get(&self, module: Module) -> &CStr {
        let start = format!("// module {}\n", module.name());
        let ptx = self.0.split_inclusive(|byte| *byte == 0).find(|ptx| ptx.starts_with(start.as_bytes()));
        ptx.and_then(|ptx| CStr::from_bytes_with_nul(ptx).ok()).expect("the archive has every module")
    }
}

/// The widest heads that a module of attention takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct HeadWidths {
    pub key: usize,
    pub value: usize,
    /// Whether it takes only latent caches.
    pub latent: bool,
}

impl HeadWidths {
    /// Those of `flash.cuh`, the cheapest first.
    pub const ALL: [HeadWidths; 6] = [
        HeadWidths { key: 64, value: 64, latent: false },
        HeadWidths { key: 128, value: 128, latent: false },
        HeadWidths { key: 256, value: 256, latent: false },
        HeadWidths { key: 320, value: 256, latent: true },
        HeadWidths { key: 576, value: 512, latent: true },
        HeadWidths { key: 512, value: 512, latent: false },
    ];

    pub fn holding(&KvCache { key_dim, value_dim, latent, .. }: &KvCache) -> Result<HeadWidths> {
        let holds = |widths: &HeadWidths| key_dim <= widths.key && value_dim <= widths.value && widths.latent <= latent;
        match HeadWidths::ALL.into_iter().find(holds) {
            Some(widths) => Ok(widths),
            None => fail!("heads with keys of {key_dim} and values of {value_dim} are too wide for the GPU's kernels"),
        }
    }

    /// The queries in a block of `attend`.
    pub fn queries(self) -> usize {
        64 / self.value.div_ceil(128)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_archives_have_every_kernel_and_no_other_module() {
        for (capability, target) in [(75, 75), (80, 80), (120, 80)] {
            let archive = PtxArchive::unpack(capability);
            assert_eq!(archive.0.iter().filter(|byte| **byte == 0).count(), Module::all().count());
            for module in Module::all() {
                let ptx = archive.get(module).to_str().unwrap();
                assert!(ptx.contains(&format!(".version 8.0\n.target sm_{target}\n")), "{module:?}");
                assert_eq!(ptx.matches(".entry ").count(), module.kernels().len(), "{module:?}");
                assert!(module.kernels().iter().all(|name| ptx.contains(&format!(".entry {name}("))), "{module:?}");
            }
        }
    }
}
