//! The tensors whose entries divide the frequencies: Llama 3's and Gemma 4's `rope_freqs`, and LongRoPE's two sets.

use candor_kernels::Vector;

use super::rules::Rules;
use super::scaling::{RopeScaling, Scaling};
use crate::error::{Result, refuse};
use crate::spec::{ANY, Tensors};

/// Converters write proportional RoPE as divisors of 1e30 for the pairs that do not turn.
const STOPPING_DIVISOR: f32 = 1e20;
const LONG: &str = "rope_factors_long";
const SHORT: &str = "rope_factors_short";

pub(super) struct Divisors {
    name: &'static str,
    values: Vector,
    /// Why it was chosen, if there was a choice.
    choice: Option<String>,
}

impl Divisors {
    /// Cached keys cannot be turned again, so one set of LongRoPE's factors serves every request: the short one only
    /// if a `window` was asked for that never passes the original one.
    pub fn read(
        tensors: &mut Tensors,
        rules: &Rules,
        scaling: &Scaling,
        window: Option<usize>,
    ) -> Result<Option<Self>> {
        let original = scaling.original_context.filter(|_| scaling.kind.value == RopeScaling::LongRope);
        let (name, choice) = match original.map(|original| original.value) {
            Some(original) if window.is_some_and(|window| window <= original) => (
                SHORT,
                Some(format!("LongRoPE has its short factors, as the window is within the original {original}")),
            ),
            Some(original) => (
                LONG,
                Some(format!(
                    "LongRoPE has its long factors at every position; --ctx {original} or less chooses the short ones"
                )),
            ),
            None => ("rope_freqs", None),
        };
        let full_name = format!("{name}.weight");
        let is_wanted = choice.is_some() || rules.proportional || tensors.has(&full_name);
        let values = is_wanted.then(|| tensors.vector(&full_name, 1, ANY)).transpose()?;
        if choice.is_some() || rules.long_rope && scaling.kind.source == "flag" {
            [LONG, SHORT].iter().for_each(|name| tensors.set_aside(&format!("{name}.weight")));
        }
        Ok(values.map(|values| Divisors { name, values, choice }))
    }

    /// Gives the notes for the layer's report.
    pub fn apply(&self, frequencies: &mut [f64]) -> Result<Vec<String>> {
        let Divisors { name, values, choice } = self;
        if values.len() != frequencies.len() || !values.iter().all(|divisor| *divisor > 0.0) {
            refuse!("{name}.weight must hold {} positive numbers; the file needs converting again", frequencies.len());
        }
        frequencies.iter_mut().zip(values.iter()).for_each(|(frequency, by)| *frequency /= f64::from(*by));
        let (stopped, turning): (Vec<f32>, Vec<f32>) = values.iter().partition(|by| **by >= STOPPING_DIVISOR);
        let (most, mut notes) = (turning.into_iter().fold(0.0, f32::max), Vec::from_iter(choice.clone()));
        if most != 1.0 || stopped.is_empty() {
            notes.push(format!("the file's {name} tensor divides the frequencies by up to {most}"));
        }
        if !stopped.is_empty() {
            notes.push(format!(
                "the file's {name} tensor leaves {} of {} pairs unrotated",
                stopped.len(),
                values.len()
            ));
        }
        Ok(notes)
    }
}
