//! The online softmax: scores become weights a block at a time, and what is summed so far is rescaled to match.

use std::ops::Range;

use crate::cpu::rowwise::{add_scaled, scale};
use crate::cpu::simd::Simd;

/// A query's softmax so far, in powers of two: its weights are `2^(score - peak)`, and add up to `total`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct OnlineSoftmax {
    pub peak: f32,
    pub total: f32,
}

impl OnlineSoftmax {
    pub const EMPTY: OnlineSoftmax = OnlineSoftmax { peak: -1e30, total: 0.0 };

    /// Makes room for scores up to `peak`, and rescales the weighted sum of values to match.
    #[inline(always)]
    fn raise(&mut self, peak: f32, sum: &mut [f32]) {
        if peak > self.peak {
            if self.total != 0.0 {
                let factor = (self.peak - peak).exp2();
                scale(sum, factor);
                self.total *= factor;
            }
            self.peak = peak;
        }
    }
}

/// Takes each query's softmax over some more tokens, with its weighted sum of values, into those so far.
#[inline(never)]
pub(super) fn merge<S: Simd>(s: S, so_far: (&mut [OnlineSoftmax], &mut [f32]), more: (&[OnlineSoftmax], &[f32])) {
    let width = more.1.len() / more.0.len();
    vectorized!(s, {
        for (query, (softmax, other)) in so_far.0.iter_mut().zip(more.0).enumerate() {
            let sum = &mut so_far.1[query * width..][..width];
            softmax.raise(other.peak, sum);
            let factor = if other.peak == softmax.peak { 1.0 } else { (other.peak - softmax.peak).exp2() };
            softmax.total += factor * other.total;
            add_scaled(sum, factor, &more.1[query * width..][..width]);
        }
    })
}

/// Turns one query's scores into weights, which are zero outside `visible`.
#[inline(always)]
pub(super) fn weigh<S: Simd>(
    s: S,
    scores: &mut [f32],
    visible: Range<usize>,
    softmax: &mut OnlineSoftmax,
    sum: &mut [f32],
) {
    let masked = visible.len() < scores.len();
    if masked {
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..].fill(f32::NEG_INFINITY);
    }
    let mut peaks = s.splat(f32::NEG_INFINITY);
    for scores in scores.chunks_exact(S::LANES) {
        peaks = s.max(s.get(scores), peaks);
    }
    softmax.raise(s.greatest(peaks), sum);
    let (peak, mut totals) = (s.splat(softmax.peak), s.splat(0.0));
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = s.exp2(s.sub(s.get(scores), peak));
        totals = s.add(totals, weights);
        s.set(scores, weights);
    }
    if masked {
        // `exp2` stops at 2^-60, which would let what else is in a page into the last bit.
        scores[..visible.start].fill(0.0);
        scores[visible.end..].fill(0.0);
        totals = s.splat(0.0);
        for weights in scores.chunks_exact(S::LANES) {
            totals = s.add(totals, s.get(weights));
        }
    }
    softmax.total += s.sum(totals);
}
