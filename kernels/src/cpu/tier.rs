//! Choosing vector instructions at run time.

use std::fmt;
use std::str::FromStr;

use super::simd::Simd;
#[cfg(target_arch = "aarch64")]
use super::simd::neon::Neon;
use super::simd::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::simd::{avx2::Avx2, avx512::Avx512};

/// A set of vector instructions, from the fastest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// AVX-512 with VNNI.
    Avx512,
    AvxVnni,
    Avx2,
    NeonI8mm,
    /// NEON with `sdot`.
    Neon,
    Portable,
}

/// Work that is written once for all tiers.
pub(super) trait WithSimd {
    type Output;

    fn with<S: Simd>(self, s: S) -> Self::Output;
}

impl Tier {
    const ALL: [Tier; 6] = [Tier::Avx512, Tier::AvxVnni, Tier::Avx2, Tier::NeonI8mm, Tier::Neon, Tier::Portable];

    /// The tiers that this CPU has, from the fastest down.
    pub fn available() -> impl Iterator<Item = Tier> {
        struct Nothing;
        impl WithSimd for Nothing {
            type Output = ();
            fn with<S: Simd>(self, _: S) {}
        }
        Tier::ALL.into_iter().filter(|tier| tier.dispatch(Nothing).is_some())
    }

    pub fn best() -> Tier {
        Tier::available().next().unwrap_or(Tier::Portable)
    }

    /// `None` if this CPU lacks the tier.
    pub(super) fn dispatch<W: WithSimd>(self, work: W) -> Option<W::Output> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512 => Avx512::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "x86_64")]
            Tier::AvxVnni => Avx2::<true>::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2 => Avx2::<false>::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "aarch64")]
            Tier::NeonI8mm => Neon::<true>::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "aarch64")]
            Tier::Neon => Neon::<false>::detect().map(|s| work.with(s)),
            _ => (self == Tier::Portable).then(|| work.with(Portable)),
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Tier::Avx512 => "avx512",
            Tier::AvxVnni => "avx-vnni",
            Tier::Avx2 => "avx2",
            Tier::NeonI8mm => "neon-i8mm",
            Tier::Neon => "neon",
            Tier::Portable => "portable",
        })
    }
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(name: &str) -> Result<Tier, String> {
        Tier::available().find(|tier| tier.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Tier::available().map(|tier| tier.to_string()).collect();
            format!("the tiers that this CPU has are {}", names.join(", "))
        })
    }
}
