//! How cached keys and values are stored.

use std::fmt;
use std::str::FromStr;

use crate::{KvCache, PAGE_TOKENS};

/// The numbers are those of `cache.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvFormat {
    F16 = 0,
    Bf16 = 1,
    /// Bytes, with an `f16` scale for each 32 values of a token.
    Q8_0 = 2,
    /// The same with half bytes.
    Q4_0 = 3,
}

impl KvFormat {
    pub(crate) const ALL: [KvFormat; 4] = [KvFormat::F16, KvFormat::Bf16, KvFormat::Q8_0, KvFormat::Q4_0];

    pub(crate) const fn bits(self) -> usize {
        [16, 16, 8, 4][self as usize]
    }

    /// Of 32 values of each token in a page.
    pub const fn tile_bytes(self) -> usize {
        PAGE_TOKENS * (4 * self.bits() + if self.bits() < 16 { 2 } else { 0 })
    }

    fn name(self) -> &'static str {
        ["f16", "bf16", "q8_0", "q4_0"][self as usize]
    }
}

/// A latent cache has only keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvType {
    pub keys: KvFormat,
    pub values: KvFormat,
}

impl KvType {
    pub const F16: KvType = KvType::both(KvFormat::F16);
    pub const BF16: KvType = KvType::both(KvFormat::Bf16);
    pub const Q8_0: KvType = KvType::both(KvFormat::Q8_0);
    pub const Q4_0: KvType = KvType::both(KvFormat::Q4_0);
    /// Keys lose more to rounding than values do.
    pub const Q8_0_Q4_0: KvType = KvType { keys: KvFormat::Q8_0, values: KvFormat::Q4_0 };

    const fn both(format: KvFormat) -> KvType {
        KvType { keys: format, values: format }
    }

    /// Whether each 32 values of a key, and so of a query, go through a Hadamard transform. That changes no product, and
    /// spreads out the few large channels that would take all of four bits' range.
    pub(crate) fn spreads_keys(self, cache: &KvCache) -> bool {
        self.keys == KvFormat::Q4_0 && !cache.latent
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (keys, values) = (self.keys.name(), self.values.name());
        f.pad(&if keys == values { keys.to_owned() } else { format!("{keys}/{values}") })
    }
}

impl FromStr for KvType {
    type Err = String;

    fn from_str(text: &str) -> Result<KvType, String> {
        let format = |name: &str| KvFormat::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name));
        let (keys, values) = text.split_once('/').unwrap_or((text, text));
        let known = format(keys).zip(format(values)).map(|(keys, values)| KvType { keys, values });
        known.ok_or_else(|| "the cache types are f16, bf16, q8_0 and q4_0, or two of them as KEYS/VALUES".to_owned())
    }
}
