//! The flags that replace a file's RoPE keys.

use super::scaling::RopeScaling;
use crate::error::{Result, refuse};

#[derive(Clone, Copy, Debug, Default)]
pub struct RopeOverrides {
    pub scaling: Option<RopeScaling>,
    pub scale: Option<f64>,
    pub original_context: Option<usize>,
    pub base: Option<f64>,
    pub magnitude: Option<f64>,
    /// These four are YaRN's. The first multiplies the magnitude.
    pub attn_factor: Option<f64>,
    pub beta_fast: Option<f64>,
    pub beta_slow: Option<f64>,
    pub ext_factor: Option<f64>,
    /// The window that was asked for, which chooses between LongRoPE's factors.
    pub window: Option<usize>,
    pub allow_unknown_keys: bool,
}

impl RopeOverrides {
    pub(super) fn check(&self) -> Result<()> {
        for (flag, value, floor) in [
            ("--rope-scale", self.scale, 0.0),
            ("--rope-freq-base", self.base, 1.0),
            ("--rope-magnitude", self.magnitude, 0.0),
            ("--yarn-attn-factor", self.attn_factor, 0.0),
            ("--yarn-beta-fast", self.beta_fast, 0.0),
            ("--yarn-beta-slow", self.beta_slow, 0.0),
            ("--yarn-orig-ctx", self.original_context.map(|tokens| tokens as f64), 0.0),
        ] {
            if value.is_some_and(|value| !(value.is_finite() && value > floor)) {
                refuse!("{flag} must be a number above {floor}");
            }
        }
        if self.ext_factor.is_some_and(|weight| !(0.0..=1.0).contains(&weight)) {
            refuse!("--yarn-ext-factor must be a weight from 0 to 1");
        }
        Ok(())
    }

    /// The first flag given that only YaRN reads.
    pub(super) fn of_yarn(&self) -> Option<&'static str> {
        let flags = [
            ("--yarn-orig-ctx", self.original_context.is_some()),
            ("--yarn-attn-factor", self.attn_factor.is_some()),
            ("--yarn-beta-fast", self.beta_fast.is_some()),
            ("--yarn-beta-slow", self.beta_slow.is_some()),
            ("--yarn-ext-factor", self.ext_factor.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// Whether the flags, and not the file, say how long the window is.
    pub(super) fn rescale(&self) -> bool {
        self.scaling.is_some() || self.scale.is_some() || self.original_context.is_some()
    }
}
