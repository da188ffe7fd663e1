//! What an architecture knows about RoPE that its files do not say.

use candor_kernels::RopeStyle;

use super::scaling::RopeScaling;
use crate::error::Result;
use crate::keys::Keys;

/// A scaling type, perhaps with its factor, that holds though no key states it.
pub(crate) type Implied = Option<(RopeScaling, Option<f64>)>;

/// Which layers have no position embedding, in a file that does not list them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Nope {
    NoLayer,
    /// The last of each so many layers.
    LastOf(usize),
    EveryLayer,
    /// No layer has RoPE, because each position has an embedding of its own.
    Learned,
    /// Every layer, if `rope.scaling.finetuned` is false.
    UnlessFinetuned,
}

#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub style: RopeStyle,
    pub nope: Nope,
    pub base: f64,
    /// The base of sliding layers, if not that of the others.
    pub sliding_base: Option<f64>,
    /// The keys of the two bases.
    pub base_keys: [&'static str; 2],
    pub scale_sliding_layers: bool,
    /// Whether full layers have proportional RoPE, which files give as a `rope_freqs` tensor for those layers alone.
    pub proportional: bool,
    /// Whether a file that declares more than its original window has LongRoPE, though no key says so.
    pub long_rope: bool,
    /// Whether files have M-RoPE's sections, which give pairs to the axes of images.
    pub multimodal: bool,
    /// Whether the rotated values are a head's last, and not its first.
    pub rotates_end: bool,
    /// Whether YaRN's magnitude grows with the factor, unless a key says otherwise.
    pub yarn_grows: bool,
    /// Whether the ends of YaRN's ramp are rounded outwards to whole pairs.
    pub round_ramp: bool,
    pub implied: fn(Keys) -> Result<Implied>,
    /// Whether a `yarn_attn_factor` of 1 is a multiplier, and not the magnitude.
    pub unit_attn_factor_is_neutral: bool,
    /// Whether, in a file with these keys, `attn_factor` is the magnitude, and not a multiplier.
    pub attn_factor_is_final: fn(Keys) -> bool,
    /// Latent attention stores a tenth of `mscale_all_dim`, and applies it to the logits.
    pub latent: bool,
    /// The beta of query scaling; zero for none.
    pub temperature: f64,
}

impl Rules {
    pub const fn paired(style: RopeStyle) -> Rules {
        Rules {
            style,
            nope: Nope::NoLayer,
            base: 1e4,
            sliding_base: None,
            base_keys: ["rope.freq_base", "rope.freq_base_swa"],
            scale_sliding_layers: true,
            proportional: false,
            long_rope: false,
            multimodal: false,
            rotates_end: false,
            yarn_grows: true,
            round_ramp: true,
            implied: |_| Ok(None),
            unit_attn_factor_is_neutral: false,
            attn_factor_is_final: |_| false,
            latent: false,
            temperature: 0.0,
        }
    }
}
