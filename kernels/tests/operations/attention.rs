//! Storing and attending, through scattered pages, in prefill and in decode.

use std::sync::Arc;

use candor_kernels::{Attention, PAGE_TOKENS, PageId, Pairing, Rope, Temperature};

use super::*;

fn rope(dims: usize, pairing: Pairing, first: usize) -> Arc<Rope> {
    let frequencies = (0..dims / 2).map(|pair| 1e4f64.powf(-2.0 * pair as f64 / dims as f64)).collect();
    Arc::new(Rope { frequencies, magnitude: 1.2, pairing, first })
}

fn plain(heads: usize, kv_heads: usize, dim: usize) -> Attention {
    Attention {
        heads,
        kv_heads,
        key_dim: dim,
        value_dim: dim,
        latent: false,
        window: None,
        group: 0,
        scale: (dim as f32).powf(-0.5),
        query_norm: None,
        key_norm: None,
        rope: rope(dim, Pairing::Halves, 0),
        temperature: None,
        sinks: None,
        compression: None,
    }
}

/// Sequence `n`'s pages. Those before its window at `start` are not real ones.
fn table(n: usize, start: usize, attention: &Attention) -> [Vec<PageId>; 1] {
    let first = attention.window.map_or(0, |window| (start + 1).saturating_sub(window) / PAGE_TOKENS);
    [(0..PAGES / 2).map(|page| PageId(if page < first { u32::MAX } else { (page * 37 % 64 * 2 + n) as u32 })).collect()]
}

/// Stores a batch and, if `gate_width` is given, attends with it.
fn step(
    backend: &mut dyn Backend,
    attention: &Attention,
    chunks: &[Chunk],
    gate_width: Option<usize>,
    noise: &mut Noise,
) -> Vec<f32> {
    let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
    let mut fill = |backend: &mut dyn Backend, buffer, width| backend.write(buffer, width, &noise.values(rows * width));
    backend.begin(chunks);
    fill(backend, Y, attention.kv_heads * attention.key_dim);
    fill(backend, Z, attention.kv_heads * attention.value_dim);
    backend.store(chunks, 0, Y, Z);
    let Some(gate_width) = gate_width else { return Vec::new() };
    fill(backend, X, attention.heads * attention.key_dim);
    fill(backend, Z, gate_width.max(1));
    backend.attend(chunks, 0, X, (gate_width > 0).then_some(Z), OUT);
    read(backend, OUT)
}

fn check(what: &str, attention: Attention, gate_width: usize) {
    let layout = Layout { attention: vec![attention.clone()], ..layout() };
    // Each step has two sequences' new tokens. The long ones are only stored, to spare the reference.
    let steps = [[1, 0], [45, 3], [1, 70], [250, 0], [250, 6], [255, 0], [1, 0], [1, 1], [19, 2]];
    for (kv, tolerance) in [(KvType::F16, 0.01), (KvType::Q8_0, 0.15)] {
        compare(&format!("{what}, {kv}"), &layout, kv, tolerance, |backend| {
            let (mut noise, mut starts, mut results) = (Noise(9), [0, 0], Vec::new());
            for counts in steps {
                let tables = [0, 1].map(|n| table(n, starts[n], &attention));
                let chunk = |n: usize| Chunk {
                    tokens: &[0; MOST_TOKENS][..counts[n]],
                    start: starts[n],
                    pages: &tables[n],
                    outputs: 0,
                };
                let chunks: Vec<_> = (0..2).filter(|n| counts[*n] > 0).map(chunk).collect();
                let found = step(backend, &attention, &chunks, (counts[0] < 200).then_some(gate_width), &mut noise);
                // Deep contexts give small averages, which must count as much as the early large ones.
                let size = (found.iter().map(|value| value * value).sum::<f32>() / found.len() as f32).sqrt();
                results.extend(found.iter().map(|value| value / size).chain((!found.is_empty()).then_some(size)));
                starts = [starts[0] + counts[0], starts[1] + counts[1]];
            }
            results
        });
    }
}

#[test]
fn groups_of_every_size() {
    for (heads, kv_heads) in [(2, 2), (4, 2), (3, 1), (8, 2), (5, 1), (7, 1)] {
        check(&format!("{heads} heads on {kv_heads}"), plain(heads, kv_heads, 64), 0);
    }
}

#[test]
fn heads_that_do_not_fill_their_tiles() {
    check("8 wide", plain(2, 1, 8), 0);
    check("100 and 48 wide", Attention { value_dim: 48, rope: rope(100, Pairing::Adjacent, 0), ..plain(2, 1, 100) }, 0);
}

#[test]
fn windows_and_sinks() {
    for window in [1, 32, 50, 600] {
        let sinks = Some(vec![3.0, -1.0, 0.5, 200.0].into());
        check(&format!("window {window}"), Attention { window: Some(window), sinks, ..plain(4, 2, 32) }, 0);
    }
}

#[test]
fn norms_gates_temperature_and_partial_rotation() {
    let mut noise = Noise(10);
    let attention = Attention {
        query_norm: Some(norm(&mut noise, 128)),
        key_norm: Some(norm(&mut noise, 128)),
        rope: rope(64, Pairing::Halves, 0),
        temperature: Some(Temperature { beta: 0.1, length: 40 }),
        ..plain(3, 1, 128)
    };
    check("a gate for each head", attention.clone(), 3);
    check("a gate for each output", attention, 3 * 128);
}

#[test]
fn latent_attention() {
    let (key_norm, rope) = (Some(norm(&mut Noise(11), 64)), rope(32, Pairing::Adjacent, 64));
    check("latent", Attention { latent: true, value_dim: 64, key_norm, rope, ..plain(10, 1, 96) }, 0);
}

#[test]
fn a_copied_page_continues_alone_whatever_its_other_slots_held() {
    let attention = plain(2, 1, 64);
    let layout = Layout { attention: vec![attention.clone()], ..layout() };
    for (kv, tolerance) in [(KvType::F16, 0.01), (KvType::Q8_0, 0.1)] {
        compare("copy_page", &layout, kv, tolerance, |backend| {
            let (mut noise, [first, second]) = (Noise(12), [3, 5].map(|page| [vec![PageId(page)]]));
            let chunk = |count, start, pages| [Chunk { tokens: &[0; 32][..count], start, pages, outputs: 0 }];
            backend.begin(&chunk(32, 0, &first));
            backend.write(Y, 64, &[f32::NAN, f32::INFINITY].repeat(32 * 32));
            backend.store(&chunk(32, 0, &first), 0, Y, Y);
            step(backend, &attention, &chunk(20, 0, &first), None, &mut noise);
            backend.copy_page(0, PageId(3), PageId(5));
            let branched = step(backend, &attention, &chunk(2, 10, &second), Some(0), &mut noise);
            [branched, step(backend, &attention, &chunk(1, 20, &first), Some(0), &mut noise)].concat()
        });
    }
}
