//! Products with gates and scalars, norms over runs of a row, and soft-capping.

use candor_kernels::{Factor, Format, GateActivation, Input, KvType, LayerNorm, Linear, Output, SynthRng, Tier};

use crate::{OUT, X, Y, Z, begin, compare, layout, norm, read, tier, tiers};

#[test]
fn gates_scalars_and_norms_of_runs() {
    let (mut rng, rows, width) = (SynthRng(1), 9, 75);
    let [x, gates, shared] = [2 * width, width, 1].map(|width| rng.values(rows * width));
    let (scalar, norm) = (vec![0.7].into(), norm(&mut rng, width / 3));
    for activation in
        [GateActivation::Sigmoid, GateActivation::Softplus, GateActivation::Gelu, GateActivation::Identity]
    {
        compare(&format!("{activation:?}"), &layout(&[]), KvType::F16, 1e-5, |backend| {
            begin(backend, 2 * width, &x);
            backend.write(Y, width, &gates);
            backend.write(Z, 1, &shared);
            backend.multiply(X, width..2 * width, Factor::Gate(Y, activation), Output::Set(OUT));
            backend.multiply(X, 1..width + 1, Factor::Gate(Z, activation), Output::Add(OUT));
            backend.multiply(OUT, 0..width, Factor::Scalar(&scalar), Output::Set(OUT));
            backend.rms_norm(OUT, &norm, Output::Add(Y));
            [read(backend, OUT), read(backend, Y)].concat()
        });
    }
}

#[test]
fn layer_norms_of_rows_far_from_zero() {
    let (mut rng, width) = (SynthRng(4), 75);
    let x: Vec<f32> = rng.values(9 * width).iter().map(|value| value + 20.0).collect();
    let norm = LayerNorm { weight: norm(&mut rng, width).weight, bias: rng.values(width).into(), epsilon: 1e-12 };
    compare("layer norm", &layout(&[]), KvType::F16, 1e-4, |backend| {
        begin(backend, width, &x);
        backend.layer_norm(X, &norm);
        [read(backend, X), backend.hidden_states(Input(X, None), 2..5).unwrap().to_vec()].concat()
    });
}

#[test]
fn a_cap_does_not_hide_logits_that_are_not_finite() {
    let bias = Some(vec![1e9, -1e9, f32::INFINITY, f32::NAN].into());
    let head = Linear { bias, ..SynthRng(1).matrix(Format::F32, [1, 4, 32]).into() };
    for name in tiers() {
        let mut backend = tier(name, 1, &layout(&[]), KvType::F16);
        begin(backend.as_mut(), 32, &[0.0; 32]);
        let logits = backend.logits(Input(X, None), 0..1, &head, Some(30.0)).unwrap();
        assert!(logits[..2] == [30.0, -30.0] && logits[2..].iter().all(|logit| logit.is_nan()), "{name}: {logits:?}");
    }
}

#[test]
fn gathered_rows_are_those_of_the_whole_matrix() {
    let whole = SynthRng(2).matrix(Format::Q8_0, [1, 320, 32]);
    for (runs, is_copied) in [(vec![192..320, 5..69], false), (vec![7..9, 100..170, 0..1], true)] {
        let gathered = whole.gather(runs.clone());
        assert_eq!(gathered.is_deferred(), is_copied);
        let (x, mut backend) = (SynthRng(3).values(32), tier(Tier::best(), 2, &layout(&[]), KvType::F16));
        begin(backend.as_mut(), 32, &x);
        backend.matmul(Input(X, None), &[(&whole.clone().into(), Output::Set(Y)), (&gathered.into(), Output::Set(Z))]);
        let all = read(backend.as_mut(), Y);
        assert_eq!(read(backend.as_mut(), Z), runs.into_iter().flatten().map(|row| all[row]).collect::<Vec<_>>());
    }
}
