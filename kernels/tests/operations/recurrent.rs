//! Convolutions and scans, through sequences that start, share batches, and go on from copies of their state.

use candor_kernels::{
    Backend, BackendLayout, Buffer, CacheId, CausalConv, Chunk, KvType, Scan, ScanRule, StateSlot, SynthRng, Tier,
};

use crate::{OUT, X, Y, Z, chunk, compare, layout, norm, read, tier};

const ALPHA: Buffer = Buffer(4);

/// Gives `operation` the rows of each step. Two steps end in drafts, which the later ones are not to see.
fn steps(backend: &mut dyn Backend, mut operation: impl FnMut(&mut dyn Backend, usize) -> Vec<f32>) -> Vec<f32> {
    let (mut slots, mut starts, mut results) = ([5, 0], [0, 0], Vec::new());
    for (step, counts) in [[1, 0], [70, 2], [1, 1], [33, 32], [2, 1]].into_iter().enumerate() {
        if step == 3 {
            backend.copy_state(StateSlot(5), StateSlot(9)).unwrap();
            backend.copy_state(StateSlot(9), StateSlot(1)).unwrap();
            (slots[0], starts[1]) = (1, 0);
        }
        let drafts = [[0, 0], [3, 0], [1, 40], [0, 0], [0, 0]][step];
        let chunk = |n: usize| Chunk { drafts: drafts[n], ..chunk(slots[n], starts[n], counts[n] + drafts[n], &[]) };
        backend.begin(&(0..2).filter(|n| counts[*n] > 0).map(chunk).collect::<Vec<_>>()).unwrap();
        results.extend(operation(backend, counts.iter().chain(&drafts).sum()));
        starts = [starts[0] + counts[0], starts[1] + counts[1]];
    }
    results
}

#[test]
fn convolutions_of_every_length() {
    for (kernel, channels) in [(1, 20), (2, 256), (3, 300), (4, 531), (8, 7)] {
        let mut rng = SynthRng(1);
        let (weight, bias) = (rng.values(channels * kernel).into(), (kernel > 2).then(|| rng.values(channels).into()));
        let conv = CausalConv { id: CacheId(0), weight, kernel, bias, silu: kernel % 2 == 0 };
        let layout = BackendLayout { states: vec![conv.state()], ..layout(&[]) };
        compare(&format!("{kernel} taps"), &layout, KvType::F16, 1e-5, |backend| {
            let mut rng = SynthRng(2);
            steps(backend, |backend, rows| {
                backend.write(X, channels, &rng.values(rows * channels));
                backend.causal_conv(&conv, X);
                read(backend, X)
            })
        });
    }
}

#[test]
fn both_scans_with_heads_of_any_width_and_order() {
    for (key_dim, value_dim, tiled) in
        [(128, 128, Some(true)), (64, 40, Some(false)), (22, 7, Some(true)), (128, 64, None), (22, 7, None)]
    {
        let mut rng = SynthRng(3);
        let (a, dt_bias) = (vec![-0.05, -0.3, -2.0, -0.001, -300.0, -0.1].into(), rng.values(6).into());
        let (rule, norm) = match tiled {
            Some(tiled) => (ScanRule::Delta { tiled }, norm(&mut rng, value_dim)),
            None => (ScanRule::Selective { skip: rng.values(6).into() }, norm(&mut rng, 6 * value_dim)),
        };
        let scan = Scan { id: CacheId(0), rule, key_heads: 2, key_dim, value_dim, a, dt_bias, norm };
        let (buffers, states) = (vec![3072; 5], vec![scan.state()]);
        let layout = BackendLayout { buffers, states, recurrent_dim: key_dim, ..layout(&[]) };
        compare(&format!("{key_dim} by {value_dim}"), &layout, KvType::F16, 1e-3, |backend| {
            let (mut rng, inputs) = (SynthRng(4), [X, Y, Z, ALPHA]);
            steps(backend, |backend, rows| {
                for (input, width) in inputs.into_iter().zip([4 * key_dim + 6 * value_dim, 6 * value_dim, 6, 6]) {
                    backend.write(input, width, &rng.values(rows * width));
                }
                backend.scan(&scan, inputs, OUT);
                read(backend, OUT)
            })
        });
    }
}

#[test]
fn a_slot_that_was_not_planned_is_refused() {
    let refusal = tier(Tier::best(), 1, &layout(&[]), KvType::F16).copy_state(StateSlot(0), StateSlot(10)).unwrap_err();
    assert!(refusal.to_string().contains("slot 10 is not among the 10"), "{refusal}");
}
