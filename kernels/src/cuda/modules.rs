//! The kernels' sources, and the variants that are compiled from them. A model compiles only those that it uses.

use super::blocks::{DeviceBlocks, padded};
use crate::error::{Result, fail};
use crate::format::{IQ4_LEVELS, MXFP4_LEVELS};
use crate::{Format, KvCache, KvType, MAX_HC_MULT, PAGE_TOKENS};

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!("kernels/", $name)))
    };
}

pub(super) const HEADERS: [(&str, &str); 5] =
    [source!("ptx.cuh"), source!("basics.cuh"), source!("formats.cuh"), source!("cache.cuh"), source!("heads.cuh")];

/// What any block may use without asking for more.
const USUAL_SHARED_BYTES: usize = 48 << 10;

/// The widths of key and value in published models, and whether the cache is latent.
pub(super) const KNOWN_HEADS: [(usize, usize, bool); 5] =
    [(64, 64, false), (128, 128, false), (256, 256, false), (320, 256, true), (576, 512, true)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Module {
    Rows,
    Experts,
    Heads,
    Compressed,
    HyperConnection,
    Matmul(Format),
    Attention(Tiling),
}

impl Module {
    /// Every variant that a card with this much shared memory runs for a published model.
    pub fn all(shared_bytes: usize) -> Result<Vec<Module>> {
        let mut all = vec![Module::Rows, Module::Experts, Module::Heads, Module::Compressed, Module::HyperConnection];
        all.extend(Format::ALL.iter().map(|format| Module::Matmul(*format)));
        for (heads, q8) in KNOWN_HEADS.into_iter().flat_map(|heads| [(heads, false), (heads, true)]) {
            all.push(Module::Attention(Tiling::fit(heads, q8, shared_bytes)?));
        }
        Ok(all)
    }

    /// The file's name and text.
    pub fn source(self) -> (&'static str, &'static str) {
        match self {
            Module::Rows => source!("rows.cu"),
            Module::Experts => source!("experts.cu"),
            Module::Heads => source!("heads.cu"),
            Module::Compressed => source!("compressed.cu"),
            Module::HyperConnection => source!("hyper_connection.cu"),
            Module::Matmul(_) => source!("matmul.cu"),
            Module::Attention(_) => source!("attention.cu"),
        }
    }

    pub fn kernels(self) -> &'static [&'static str] {
        match self {
            Module::Rows => &["split_blocks", "stage_few", "stage_many", "rms_norm", "copy_columns", "move_rows"],
            Module::Experts => &["route", "sort_slots", "combine"],
            Module::Heads => &["store_kv", "prepare_queries"],
            Module::Compressed => &["compress", "score_entries", "merge_top_k", "attend_compressed"],
            Module::HyperConnection => &["hc_sinkhorn", "hc_pre", "hc_post"],
            Module::Matmul(_) => &["matmul_vec1", "matmul_vec4", "matmul_mma", "dequantize_panel", "dequantize_rows"],
            Module::Attention(_) => &["attend", "merge"],
        }
    }

    pub fn shared_bytes(self) -> usize {
        match self {
            Module::Attention(tiling) => tiling.shared_bytes(),
            _ => USUAL_SHARED_BYTES,
        }
    }

    /// The compiler's options that choose this variant.
    pub fn definitions(self) -> Vec<String> {
        let define = |(name, value): (&str, usize)| format!("-D{name}={value}");
        match self {
            Module::Rows | Module::Experts | Module::Heads | Module::Compressed => Vec::new(),
            Module::HyperConnection => vec![define(("MAX_HC_MULT", MAX_HC_MULT))],
            Module::Matmul(format) => {
                let DeviceBlocks { weights, body, rest, .. } = DeviceBlocks::of(format);
                let levels = if format == Format::MXFP4 { MXFP4_LEVELS } else { IQ4_LEVELS }.map(|level| level as u8);
                let words = levels.as_chunks().0.iter().map(|four| u32::from_le_bytes(*four)).enumerate();
                let sizes = [("BLOCK_WEIGHTS", weights), ("BODY_BYTES", body), ("REST_BYTES", rest)].map(define);
                let levels = words.map(|(index, word)| format!("-DLEVELS_{index}={word}u"));
                levels.chain(sizes).chain([format!("-DFORMAT_{format:?}=1")]).collect()
            }
            Module::Attention(Tiling { key, value, latent, q8, sharing, stages }) => {
                let cache = [("KEY", key), ("VALUE", value), ("LATENT", latent.into()), ("Q8", q8.into())];
                cache.into_iter().chain([("SHARING", sharing), ("STAGES", stages)]).map(define).collect()
            }
        }
    }
}

/// How attention is laid out in a block. `attention.cu` explains the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub key: usize,
    pub value: usize,
    latent: bool,
    pub q8: bool,
    sharing: usize,
    stages: usize,
}

impl Tiling {
    /// The most queries in a block.
    pub const MOST_QUERIES: usize = 64;
    /// The widest value whose sums fit in one warp's registers.
    const WARP_VALUES: usize = 256;

    pub fn of(cache: &KvCache, kv: KvType, shared_bytes: usize) -> Result<Tiling> {
        Tiling::fit((cache.key_dim, cache.value_dim, cache.latent), kv == KvType::Q8_0, shared_bytes)
    }

    /// The fastest tiling that the shared memory allows.
    fn fit((key, value, latent): (usize, usize, bool), q8: bool, shared_bytes: usize) -> Result<Tiling> {
        let tiling = |sharing, stages| Tiling { key: padded(key), value: padded(value), latent, q8, sharing, stages };
        let mut tilings = [1, 2, 4].into_iter().flat_map(|sharing| [2, 1].map(|stages| tiling(sharing, stages)));
        match tilings.find(|t| t.value <= t.sharing * Tiling::WARP_VALUES && t.shared_bytes() <= shared_bytes) {
            Some(tiling) => Ok(tiling),
            None => fail!("heads with keys of {key} and values of {value} are too wide for this GPU"),
        }
    }

    pub fn queries(self) -> usize {
        Tiling::MOST_QUERIES / self.sharing
    }

    /// The values that a token has in the cache, for one head.
    pub fn width(self) -> usize {
        self.key + if self.latent { 0 } else { self.value }
    }

    pub fn shared_bytes(self) -> usize {
        2 * (self.queries() * (self.key + 8) + self.stages * PAGE_TOKENS * (self.width() + 8))
    }
}
