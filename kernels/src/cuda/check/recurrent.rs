//! Cases for the recurrent mixers, through sequences that start, share batches, and go on from copies of their state.

use super::case::{CheckCase, OUT, SPARE, X, Y, Z, chunk, norm, read};
use crate::error::Result;
use crate::{Backend, CacheId, CausalConv, Chunk, Scan, ScanRule, StateSlot, SynthRng};

/// Each step's new tokens in two sequences.
const STEPS: [[usize; 2]; 5] = [[1, 0], [19, 2], [1, 1], [2, 3], [3, 1]];
/// The drafts that follow them, which no later step is to see.
const DRAFTS: [[usize; 2]; 5] = [[0, 0], [0, 9], [2, 0], [1, 3], [0, 0]];
const MOST_TOKENS: usize = 30;

pub(super) fn all() -> Vec<CheckCase> {
    let convs = [(4, false, true), (3, true, false), (8, true, true), (1, false, false)];
    let rules = [(128, 128, Some(true)), (64, 40, Some(false)), (22, 7, Some(true)), (128, 64, None), (22, 7, None)];
    let convs = convs.into_iter().map(|(kernel, has_bias, silu)| conv(kernel, has_bias, silu));
    convs
        .chain(rules.map(|(key_dim, value_dim, tiled)| scan(key_dim, value_dim, tiled)))
        .chain([saved_drafts()])
        .collect()
}

fn saved_drafts() -> CheckCase {
    CheckCase::new("saved drafts".into(), MOST_TOKENS, 0.0, |backend| {
        let drafting = |(sequence, count, drafts)| Chunk { drafts, ..chunk(sequence, 5, count, &[]) };
        backend.begin(&[(2, 4, 3), (1, 2, 0), (0, 6, 5)].map(drafting))?;
        backend.write(X, 7, &SynthRng(1).values(12 * 7));
        backend.write(Y, 40, &SynthRng(2).values(12 * 40));
        backend.save_drafts(CacheId(0), &[X, Y]);
        backend.begin(&[chunk(0, 6, 2, &[]), chunk(2, 6, 3, &[])])?;
        backend.restore_drafts(CacheId(0), &[X, Y]);
        Ok(vec![read(backend, X)?, read(backend, Y)?])
    })
}

/// Runs `operation` on each step, given its rows.
fn steps(
    backend: &mut dyn Backend,
    mut operation: impl FnMut(&mut dyn Backend, usize) -> Result<Vec<f32>>,
) -> Result<Vec<Vec<f32>>> {
    let (mut slots, mut starts, mut results) = ([2, 0], [0, 0], Vec::new());
    for (step, counts) in STEPS.into_iter().enumerate() {
        match step {
            // The first sequence goes through a snapshot to another slot.
            3 => {
                backend.copy_state(StateSlot(slots[0]), StateSlot(4))?;
                backend.copy_state(StateSlot(4), StateSlot(1))?;
                slots[0] = 1;
            }
            // The second starts again, over what it left.
            4 => starts[1] = 0,
            _ => {}
        }
        let drafts = DRAFTS[step];
        let chunk = |n: usize| Chunk { drafts: drafts[n], ..chunk(slots[n], starts[n], counts[n] + drafts[n], &[]) };
        backend.begin(&(0..2).filter(|n| counts[*n] > 0).map(chunk).collect::<Vec<_>>())?;
        results.push(operation(backend, counts.iter().chain(&drafts).sum())?);
        starts = [starts[0] + counts[0], starts[1] + counts[1]];
    }
    Ok(results)
}

pub(super) fn conv(kernel: usize, has_bias: bool, silu: bool) -> CheckCase {
    let (mut rng, channels) = (SynthRng(500), 100);
    let (weight, bias) = (rng.values(channels * kernel).into(), has_bias.then(|| rng.values(channels).into()));
    let conv = CausalConv { id: CacheId(0), weight, kernel, bias, silu };
    let name = format!("a convolution of {kernel} taps, bias {has_bias}, SiLU {silu}");
    CheckCase::new(name, MOST_TOKENS, 1e-4, move |backend| {
        let mut rng = SynthRng(2);
        steps(backend, |backend, rows| {
            backend.write(X, channels, &rng.values(rows * channels));
            backend.causal_conv(&conv, X);
            read(backend, X)
        })
    })
}

/// The delta rule, with whether its heads are `tiled`, or else a selective scan.
pub(super) fn scan(key_dim: usize, value_dim: usize, tiled: Option<bool>) -> CheckCase {
    let (key_heads, heads, mut rng) = (2, 4, SynthRng(501));
    let (a, dt_bias) = (vec![-0.05, -0.3, -2.0, -0.01].into(), rng.values(heads).into());
    let (name, rule, norm) = match tiled {
        Some(tiled) => (format!("the delta rule, tiled {tiled}"), ScanRule::Delta { tiled }, norm(value_dim)),
        None => {
            ("a selective scan".into(), ScanRule::Selective { skip: rng.values(heads).into() }, norm(heads * value_dim))
        }
    };
    let scan = Scan { id: CacheId(0), rule, key_heads, key_dim, value_dim, a, dt_bias, norm };
    let widths = [2 * key_heads * key_dim + heads * value_dim, heads * value_dim, heads, heads];
    CheckCase::new(format!("{name}, {key_dim} and {value_dim} wide"), MOST_TOKENS, 1e-3, move |backend| {
        let (mut rng, inputs) = (SynthRng(2), [X, Y, Z, SPARE]);
        steps(backend, |backend, rows| {
            for (input, width) in inputs.into_iter().zip(widths) {
                backend.write(input, width, &rng.values(rows * width));
            }
            backend.scan(&scan, inputs, OUT);
            read(backend, OUT)
        })
    })
}
