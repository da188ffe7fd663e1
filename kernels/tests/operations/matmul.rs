//! The operations that are made of matmuls.

use candor_kernels::{Activation, ExpertPick, Format, Input, Linear, Matrix, Mlp, Output, Router, Routing, Scoring};

use super::*;

/// Rounding activations to bytes costs a 250th of their size on average; the worst of many results is further off.
const ROUNDED: f32 = 0.03;
const EXACT: f32 = 1e-4;

fn linear(rng: &mut SynthRng, format: Format, shape: [usize; 3]) -> Linear {
    Linear {
        weight: rng.matrix(format, shape),
        scale: Some(norm(rng, shape[0]).weight),
        bias: Some(rng.values(shape[0] * shape[1]).into()),
    }
}

/// Activations that no tier's rounding changes, as each is zero or the largest of its block.
fn unroundable(rng: &mut SynthRng, count: usize) -> Vec<f32> {
    let sizes = rng.values(count.div_ceil(256));
    (0..count).map(|index| rng.value().round().clamp(-1.0, 1.0) * sizes[index / 256]).collect()
}

fn project(backend: &mut dyn Backend, linear: &Linear, x: &[f32]) -> Vec<f32> {
    begin(backend, linear.weight.cols(), x);
    backend.matmul(Input(X, None), &[(linear, Output::Set(OUT))]);
    read(backend, OUT)
}

#[test]
fn every_format_at_every_size_of_tile() {
    let mut rng = SynthRng(2);
    for &format in Format::ALL {
        // Wider than a panel and no multiple of it; rows for whole tiles, a lone vector and a remainder.
        let linear = linear(&mut rng, format, [1, 64 + 48 + 3, 2048 + format.block_weights().max(19)]);
        for tokens in [1, 2, 3, 5, 11, 20, 21, 23, 41] {
            let x: Vec<f32> = (0..tokens).flat_map(|_| unroundable(&mut rng, linear.weight.cols())).collect();
            compare(&format!("{format:?} x {tokens}"), &layout(&[]), KvType::F16, EXACT, |backend| {
                project(backend, &linear, &x)
            });
        }
    }
}

/// A copy that ends where memory stops being readable, as a mapped file's last tensor may.
#[cfg(unix)]
fn before_a_guard_page(bytes: &[u8]) -> bytes::Bytes {
    const LARGEST_PAGE: usize = 64 << 10;
    let end = bytes.len().next_multiple_of(LARGEST_PAGE);
    let mut map = memmap2::MmapMut::map_anon(end + LARGEST_PAGE).unwrap();
    map[end - bytes.len()..end].copy_from_slice(bytes);
    // SAFETY: the pages are the map's, and the slice that is returned stops before them.
    assert_eq!(unsafe { libc::mprotect(map[end..].as_mut_ptr().cast(), LARGEST_PAGE, libc::PROT_NONE) }, 0);
    bytes::Bytes::from_owner(map).slice(end - bytes.len()..end)
}

#[cfg(unix)]
#[test]
fn reading_ahead_stops_at_the_last_weight() {
    let mut rng = SynthRng(14);
    for (&format, rows) in Format::ALL.iter().flat_map(|format| [3, 32, 70, 128].map(|rows| (format, rows))) {
        let cols = format.block_weights().max(96).next_multiple_of(format.block_weights());
        let whole = Matrix::new(format, [1, rows, cols], before_a_guard_page(&rng.blocks(format, rows * cols, 0.02)));
        let gathered = (rows == 128).then(|| whole.gather(vec![64..128, 0..64]));
        for linear in [whole].into_iter().chain(gathered).map(Linear::from) {
            let x = [1, 3].map(|tokens| Vec::from_iter((0..tokens).flat_map(|_| unroundable(&mut rng, cols))));
            compare(&format!("{rows} rows of {format:?}"), &layout(&[]), KvType::F16, EXACT, |backend| {
                x.each_ref().map(|x| project(backend, &linear, x)).concat()
            });
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for &format in Format::ALL.iter().filter(|format| format.block_weights() > 1) {
        // Bytes of 0xff would make the units NaN, so the two kinds of block differ only where the units are.
        let (a, b) = (SynthRng(1).blocks(format, 256, 0.0), SynthRng(2).blocks(format, 256, 0.0));
        let is_unit = |at: usize| {
            let at = at % format.block_bytes();
            let zero = |bytes: &[u8]| {
                bytes
                    .chunks(format.block_bytes())
                    .all(|block| block[at & !1] == 0 && block.get(at | 1).is_some_and(|high| high & 127 == 0))
            };
            match format {
                Format::MXFP4 => at == 0,
                Format::NVFP4 => at < 4,
                // Its unit is the top nibbles of four words.
                Format::IQ1_M => at >= 48,
                _ => zero(&a) && zero(&b),
            }
        };
        for code in [0xff, 0x80, 0x77, 0x00] {
            let unit = if format == Format::MXFP4 { 127 } else { 0x3c };
            let row: Vec<u8> = (0..a.len()).map(|at| if is_unit(at) { unit } else { code }).collect();
            let linear = Linear {
                weight: Matrix::new(format, [1, 32, 256], row.repeat(32).into()),
                scale: None,
                bias: Some(vec![1.0; 32].into()),
            };
            for tokens in [2, 10, 25] {
                let x: Vec<f32> =
                    (0..tokens * 256).map(|index| if index / 256 % 2 == 0 { 1.0 } else { -1.0 }).collect();
                compare(&format!("{format:?} of {code:#x}"), &layout(&[]), KvType::F16, 1e-3, |backend| {
                    project(backend, &linear, &x)
                });
            }
        }
    }
}

#[test]
fn a_tokens_result_does_not_depend_on_its_batch() {
    let mut rng = SynthRng(3);
    for (name, &format) in tiers().flat_map(|name| Format::ALL.iter().map(move |format| (name, format))) {
        let (linear, x) = (linear(&mut rng, format, [1, 70, 1280]), rng.values(71 * 1280));
        let mut backend = tier(name, 2, &layout(&[]), KvType::F16);
        let alone: Vec<f32> = x.chunks(1280).flat_map(|row| project(backend.as_mut(), &linear, row)).collect();
        // In pairs with one left over, and through a panel, whose larger batches fetch their activations ahead.
        for tokens in [9, 23, 71] {
            let together = project(backend.as_mut(), &linear, &x[..tokens * 1280]);
            assert!(together == alone[..tokens * 70], "{format:?} x {tokens}, {name}");
        }
    }
}

#[test]
fn several_projections_share_a_normalized_input() {
    let mut rng = SynthRng(4);
    let [a, b, c] = [(Format::Q4_K, 256), (Format::Q8_0, 100), (Format::BF16, 3)]
        .map(|(format, rows)| linear(&mut rng, format, [1, rows, 256]));
    let (norm, x) = (norm(&mut rng, 256), rng.values(200 * 256));
    compare("matmul", &layout(&[]), KvType::F16, ROUNDED, |backend| {
        begin(backend, 256, &x);
        backend.matmul(Input(X, Some(&norm)), &[(&a, Output::Add(X)), (&b, Output::Set(Y)), (&c, Output::Set(Z))]);
        [X, Y, Z].map(|buffer| read(backend, buffer)).concat()
    });
}

#[test]
fn each_head_has_its_own_projection() {
    let mut rng = SynthRng(5);
    for (format, tokens, rest) in [(Format::Q5_0, 1, 16), (Format::Q8_0, 11, 0), (Format::F16, 11, 32)] {
        let stack = rng.matrix(format, [1, 3 * 100, 64]).split(3).slice(20..100);
        let x = rng.values(tokens * 3 * (64 + rest));
        compare("matmul_heads", &layout(&[]), KvType::F16, ROUNDED, |backend| {
            begin(backend, 3 * (64 + rest), &x);
            backend.matmul_heads(X, &stack, OUT);
            read(backend, OUT)
        });
    }
}

fn mlp(rng: &mut SynthRng, formats: [Format; 3], [parts, hidden]: [usize; 2], activation: Activation) -> Mlp {
    let [gate, up] = [formats[0], formats[1]].map(|format| linear(rng, format, [parts, hidden, 256]));
    let gate = activation.has_gate().then_some(gate);
    Mlp { gate, up, down: linear(rng, formats[2], [parts, 256, hidden]), activation }
}

#[test]
fn every_activation_over_a_wide_range() {
    let mut rng = SynthRng(6);
    use Activation::*;
    for activation in [Silu, Gelu, ClampedSilu, BoundedSilu(0.5), SquaredRelu, ErfGelu] {
        for size in [1.0, 6.0, 300.0] {
            let dense = mlp(&mut rng, [Format::F32; 3], [1, 172], activation);
            let x: Vec<f32> = rng.values(3 * 256).iter().map(|value| size * value).collect();
            compare(&format!("{activation:?}"), &layout(&[]), KvType::F16, 3.0 * EXACT, |backend| {
                begin(backend, 256, &x);
                backend.feed_forward(Input(X, None), Some(&dense), None, Output::Set(OUT));
                read(backend, OUT)
            });
        }
    }
}

/// For 3 of 12 experts.
fn router(rng: &mut SynthRng) -> Router {
    let routing = Routing { scale: 2.5, ..Routing::plain(3, Scoring::Softmax) };
    Router { logits: linear(rng, Format::F32, [1, 12, 256]), routing }
}

#[test]
fn experts_with_and_without_a_shared_one() {
    let mut rng = SynthRng(7);
    for (tokens, shared, formats) in [
        (1, true, [Format::Q4_K, Format::Q6_K, Format::Q8_0]),
        (4, false, [Format::MXFP4; 3]),
        (150, true, [Format::IQ4_XS, Format::F16, Format::Q5_1]),
    ] {
        let experts = mlp(&mut rng, formats, [12, 96], Activation::Silu);
        let dense = shared.then(|| mlp(&mut rng, formats, [1, 160], Activation::Silu));
        let router = router(&mut rng);
        let (norm, x) = (norm(&mut rng, 256), rng.values(tokens * 256));
        compare("experts", &layout(&[]), KvType::F16, 3.0 * ROUNDED, |backend| {
            begin(backend, 256, &x);
            backend.route(Input(X, Some(&norm)), &router);
            backend.feed_forward(Input(X, Some(&norm)), dense.as_ref(), Some(&experts), Output::Add(X));
            read(backend, X)
        });
    }
}

#[test]
fn experts_may_run_on_another_back_end_than_their_router() {
    let mut rng = SynthRng(13);
    let (router, experts) = (router(&mut rng), mlp(&mut rng, [Format::Q8_0; 3], [12, 96], Activation::Silu));
    let (x, input) = (rng.values(5 * 256), Input(X, None));
    let [mut routing, mut other] = [1, 2].map(|threads| tier(Tier::best(), threads, &layout(&[]), KvType::F16));
    begin(routing.as_mut(), 256, &x);
    routing.route(input, &router);
    let picks = routing.read_picks().unwrap().to_vec();
    assert_eq!(picks.len(), 5 * 3);
    routing.feed_forward(input, None, Some(&experts), Output::Set(OUT));

    let with_picks = |backend: &mut dyn Backend| {
        begin(backend, 256, &x);
        backend.write_picks(&picks, 12).unwrap();
        backend.feed_forward(input, None, Some(&experts), Output::Set(OUT));
        read(backend, OUT)
    };
    assert!(with_picks(other.as_mut()) == read(routing.as_mut(), OUT));
    compare("written picks", &layout(&[]), KvType::F16, 3.0 * ROUNDED, with_picks);

    let refusal = |other: &mut dyn Backend, picks: &[ExpertPick]| other.write_picks(picks, 12).unwrap_err().to_string();
    assert!(refusal(other.as_mut(), &picks[1..]).contains("for each of 5 rows"));
    for expert in [12, picks[4].expert] {
        let mut faulty = picks.clone();
        faulty[3].expert = expert;
        assert!(refusal(other.as_mut(), &faulty).contains("row 1 are not distinct experts below 12"));
    }
}

#[test]
fn from_tokens_to_the_logits_and_hidden_states_of_those_that_are_kept() {
    let mut rng = SynthRng(8);
    let (table, head) = (rng.matrix(Format::Q6_K, [1, 50, 256]), linear(&mut rng, Format::F16, [1, 250, 256]));
    let norm = norm(&mut rng, 256);
    let chunks = [(0, &[7, 49, 0][..], 1), (1, &[3, 3], 0), (2, &[9, 1, 2, 5, 8], 4)]
        .map(|(sequence, tokens, outputs)| Chunk { tokens, outputs, ..chunk(sequence, 40, 0, &[]) });
    compare("logits", &layout(&[]), KvType::F16, EXACT, |backend| {
        backend.begin(&chunks).unwrap();
        backend.embed(&table, 16.0, X);
        backend.rms_norm(X, &norm, Output::Set(Y));
        backend.rms_norm(Y, &norm, Output::Add(X));
        backend.keep_outputs(&chunks, &[X, Y]);
        let logits = [(X, 0..2, None), (Y, 2..5, Some(2.0))]
            .map(|(x, rows, cap)| backend.logits(Input(x, Some(&norm)), rows, &head, cap).unwrap().to_vec());
        assert!(
            backend.hidden_states(Input(X, Some(&norm)), 4..6).unwrap_err().to_string().contains("the batch has 5")
        );
        [&logits.concat()[..], backend.hidden_states(Input(X, Some(&norm)), 1..5).unwrap()].concat()
    });
}

#[test]
fn an_outlier_does_not_coarsen_its_block_for_eight_bit_weights() {
    let (rows, cols) = (70, 1120);
    // The outliers' own weights are zero, so all that they can do is spoil their neighbours.
    let mut bytes = SynthRng(1).blocks(Format::Q8_0, rows * cols, 0.02);
    bytes.chunks_mut(Format::Q8_0.block_bytes()).for_each(|block| block[2] = 0);
    let linear = Linear::from(Matrix::new(Format::Q8_0, [1, rows, cols], bytes.into()));
    let mut inputs = SynthRng(2).values(30 * cols);
    for (token, row) in inputs.chunks_mut(cols).enumerate() {
        (row[32 * 33], row[32 * (token % 7)]) = (90.0, -60.0);
    }
    let run = |backend: &mut dyn Backend, tokens: usize| {
        begin(backend, cols, &inputs[..tokens * cols]);
        backend.matmul(Input(X, None), &[(&linear, Output::Set(OUT))]);
        read(backend, OUT)
    };
    compare("outliers", &layout(&[]), KvType::F16, 0.03, |backend| run(backend, 30));
    for name in tiers() {
        let [few, many] = [(3, 1), (30, 9)]
            .map(|(tokens, threads)| run(&mut *tier(name, threads, &layout(&[]), KvType::F16), tokens));
        assert_eq!(few, many[..few.len()], "{name}");
    }
}
