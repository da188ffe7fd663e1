//! Cases for storing and attending, through scattered pages, in prefill and in decode.

use std::sync::Arc;

use super::{Case, OUT, X, Y, Z, norm, read};
use crate::cuda::modules::KNOWN_HEADS;
use crate::{Attention, Chunk, KvType, Noise, PAGE_TOKENS, PageId, Pairing, Rope, Temperature};

pub(super) const PAGES: usize = 17;
/// Each step's new tokens in two sequences. The long step is only stored, to spare the reference.
const STEPS: [[usize; 2]; 5] = [[1, 0], [36, 3], [LONG, 0], [1, 1], [3, 2]];
const LONG: usize = 100;
/// Where the second sequence starts if it has a window: angles must be exact that far out.
const FAR: usize = 1_000_000;

pub(super) fn all() -> Vec<Case> {
    let mut layers = Vec::new();
    for (index, (key_dim, value_dim, latent)) in
        KNOWN_HEADS.into_iter().chain([(100, 48, false), (8, 8, false)]).enumerate()
    {
        let (pairs, odd) = (key_dim.min(64) / 2, index % 2 == 1);
        let frequencies = (0..pairs).map(|pair| 1e4f64.powf(-(pair as f64) / pairs as f64)).collect();
        let (pairing, first) = if latent { (Pairing::Adjacent, value_dim) } else { (Pairing::Halves, 0) };
        layers.push(Attention {
            heads: [16, 2, 3, 5, 20, 6, 1][index],
            kv_heads: [2, 2, 1, 1, 1, 2, 1][index],
            key_dim,
            value_dim,
            latent,
            window: [Some(50), None, Some(32), None, None, None, Some(1)][index],
            group: 0,
            scale: 1.0,
            query_norm: odd.then(|| norm(key_dim)),
            key_norm: (odd || latent).then(|| norm(value_dim)),
            rope: Arc::new(Rope { frequencies, magnitude: 1.0, pairing, first }),
            temperature: odd.then_some(Temperature { beta: 0.1, length: 1 }),
            sinks: (!odd).then(|| vec![].into()),
            compression: None,
        });
    }
    layers.iter().flat_map(|layer| [KvType::F16, KvType::Q8_0].map(|kv| like(layer, kv))).collect()
}

/// A case with the layer's shape and features. Its numbers are made up, so that the tolerance suits any model.
pub(super) fn like(layer: &Attention, kv: KvType) -> Case {
    let (kv_heads, group) = (layer.kv_heads.min(2), (layer.heads / layer.kv_heads).min(20));
    let (heads, key_dim, value_dim) = (kv_heads * group, layer.key_dim, layer.value_dim);
    let layer = Attention {
        heads,
        kv_heads,
        window: layer.window.map(|window| window.min(50)),
        group: 0,
        scale: (key_dim as f32).powf(-0.5),
        query_norm: layer.query_norm.as_ref().map(|real| norm(real.weight.len())),
        key_norm: layer.key_norm.as_ref().map(|real| norm(real.weight.len())),
        rope: Arc::new(Rope { magnitude: 1.1, ..Rope::clone(&layer.rope) }),
        temperature: layer.temperature.map(|_| Temperature { beta: 0.1, length: 30 }),
        sinks: layer.sinks.as_ref().map(|_| Noise(1).values(heads).into()),
        ..layer.clone()
    };
    let window = layer.window;
    let name = format!("{heads} heads on {kv_heads}, {key_dim} and {value_dim} wide, window {window:?}, {kv}");
    let (size, tolerance) = ([LONG, heads * key_dim.max(value_dim)], if kv == KvType::F16 { 0.02 } else { 0.2 });
    let case = Case::new(name, size, tolerance, move |backend| {
        let (mut noise, mut results) = (Noise(2), Vec::new());
        let mut starts = [0, 0];
        let mut tables = [0, 1].map(|n| [(0..8).map(|page| PageId(page * 3 % 8 * 2 + n)).collect::<Vec<_>>()]);
        let far = window.map(|window| ([0, window], false));
        if far.is_some() {
            // Pages before the window are not real ones, and the first tokens only fill it.
            tables[1][0].splice(..0, vec![PageId(u32::MAX); FAR / PAGE_TOKENS - 2]);
            starts[1] = FAR;
        }
        for (step, (counts, attends)) in
            far.into_iter().chain(STEPS.map(|counts| (counts, counts[0] < LONG))).enumerate()
        {
            if counts == [1, 1] {
                // The first sequence goes on in a copy of its last page.
                let page = &mut tables[0][0][starts[0] / PAGE_TOKENS];
                backend.copy_page(0, *page, PageId(16));
                *page = PageId(16);
            }
            let chunk =
                |n: usize| Chunk { tokens: &[0; LONG][..counts[n]], start: starts[n], pages: &tables[n], outputs: 0 };
            let chunks: Vec<_> = (0..2).filter(|n| counts[*n] > 0).map(chunk).collect();
            let mut values = |width: usize| noise.values((counts[0] + counts[1]) * width);
            backend.begin(&chunks);
            backend.write(Y, kv_heads * key_dim, &values(kv_heads * key_dim));
            backend.write(Z, kv_heads * value_dim, &values(kv_heads * value_dim));
            backend.store(&chunks, 0, Y, Z);
            if attends {
                // No gate, one for each head, and one for each output.
                let gates = [0, heads, heads * value_dim][step % 3];
                backend.write(X, heads * key_dim, &values(heads * key_dim));
                backend.write(Z, gates.max(1), &values(gates.max(1)));
                backend.attend(&chunks, 0, X, (gates > 0).then_some(Z), OUT);
                results.push(read(backend, OUT)?);
            }
            starts = [starts[0] + counts[0], starts[1] + counts[1]];
        }
        Ok(results)
    });
    Case { attention: Some((layer, kv)), ..case }
}
