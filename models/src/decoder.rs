//! The one forward pass, for every architecture and back end, over a flat batch of tokens from many sequences.
//!
//! Serving, the warm-up and the recording that a plan is made from all run it. It allocates nothing.

use std::ops::Range;

use candor_kernels::{Backend, Buffer, Chunk, DeviceError, Input, Linear, Output, RmsNorm};

use crate::spec::{AttentionKind, FeedForward, HyperConnection, Layer, SelfAttention, Spec};

/// The residual or, with hyper-connections, what a half of a layer reads of it.
const RESIDUAL: Buffer = Buffer(0);
const QUERY: Buffer = Buffer(1);
const KEY: Buffer = Buffer(2);
const VALUE: Buffer = Buffer(3);
const ATTENDED: Buffer = Buffer(4);
/// An attention gate, a compressed query, or a result on its way to a norm.
const SPARE: Buffer = Buffer(5);
/// With hyper-connections: the residual's streams, and a token's coefficients.
const HC_RESIDUAL: Buffer = Buffer(6);
const HC_MIXES: Buffer = Buffer(7);
const INDEX_QUERY: Buffer = Buffer(8);
const INDEX_WEIGHTS: Buffer = Buffer(9);
/// Each compressor's values and gates.
const COMPRESSOR_INPUTS: [[Buffer; 2]; 2] = [[Buffer(10), Buffer(11)], [Buffer(12), Buffer(13)]];

/// The most projections of one input: two for queries, a latent, and the compressors'.
const MOST_PROJECTIONS: usize = 3 + COMPRESSOR_INPUTS.as_flattened().len();

/// The buffer that one layer leaves for the next, and its width.
pub(crate) fn carried(spec: &Spec) -> (Buffer, usize) {
    match &spec.output_hc {
        Some(hc) => (HC_RESIDUAL, hc.weights.hc_mult * spec.hidden_size()),
        None => (RESIDUAL, spec.hidden_size()),
    }
}

/// Runs some layers on a batch. Unless they are the first, `earlier` is what the layer before them left.
pub(crate) fn forward(
    backend: &mut dyn Backend,
    spec: &Spec,
    layers: Range<usize>,
    chunks: &[Chunk],
    earlier: &[f32],
) -> Result<(), DeviceError> {
    backend.begin(chunks)?;
    let (carried, width) = carried(spec);
    if layers.start > 0 {
        backend.write(carried, width, earlier);
    } else {
        backend.embed(&spec.embedding, spec.embedding_scale, RESIDUAL);
        if let Some(hc) = &spec.output_hc {
            backend.hc_post(RESIDUAL, None, hc.weights.hc_mult, HC_RESIDUAL);
        }
    }
    let narrows = chunks.iter().any(|chunk| chunk.outputs < chunk.tokens.len());
    for index in layers {
        let (layer, is_last) = (&spec.layers[index], index + 1 == spec.layers.len());
        let kind = &layer.self_attn.kind;
        if is_last && narrows {
            // Every token leaves its key and value in the last layer, but only the outputs go further.
            project_residual(backend, layer, for_cache(kind));
            store(backend, &layer.self_attn);
            backend.keep_outputs(chunks, carried);
            if chunks.iter().all(|chunk| chunk.outputs == 0) {
                break;
            }
            project_residual(backend, layer, for_queries(kind));
        } else {
            project_residual(backend, layer, for_queries(kind).chain(for_cache(kind)));
            store(backend, &layer.self_attn);
        }
        let attended = attend(backend, chunks, &layer.self_attn);
        finish(backend, layer, attended);
        if is_last {
            hc_pre(backend, spec.output_hc.as_ref());
        }
    }
    Ok(())
}

/// The logits of some output rows, before any cap, once the last layer has run.
pub(crate) fn logits<'a>(
    backend: &'a mut dyn Backend,
    spec: &Spec,
    rows: Range<usize>,
) -> Result<&'a mut [f32], DeviceError> {
    backend.logits(Input(RESIDUAL, Some(&spec.output_norm)), rows, &spec.output)
}

/// What the output matrix would be given for the same rows.
pub(crate) fn hidden_states<'a>(
    backend: &'a mut dyn Backend,
    spec: &Spec,
    rows: Range<usize>,
) -> Result<&'a mut [f32], DeviceError> {
    backend.hidden_states(RESIDUAL, &spec.output_norm, rows)
}

/// The projections of the residual that tokens' queries are made from, each with where it goes.
fn for_queries(kind: &AttentionKind) -> impl Iterator<Item = (&Linear, Buffer)> {
    let (first, second) = match kind {
        AttentionKind::Gqa { query, gate, .. } => ((query, QUERY), gate.as_ref().map(|gate| (gate, SPARE))),
        AttentionKind::Mla { query_down: Some((down, _)), .. } => ((down, SPARE), None),
        AttentionKind::Mla { query, .. } => ((query, ATTENDED), None),
        AttentionKind::Compressed(kind) => {
            ((&kind.query_down.0, SPARE), kind.index.as_ref().map(|[_, weights]| (weights, INDEX_WEIGHTS)))
        }
    };
    [first].into_iter().chain(second)
}

/// Those of what tokens leave in the caches.
fn for_cache(kind: &AttentionKind) -> impl Iterator<Item = (&Linear, Buffer)> {
    let (key, value, compressor_inputs) = match kind {
        AttentionKind::Gqa { key, value, .. } => (key, Some((value, VALUE)), &[][..]),
        AttentionKind::Mla { latent, .. } => (latent, None, &[][..]),
        AttentionKind::Compressed(kind) => (&kind.latent, None, kind.compressor_inputs.as_flattened()),
    };
    [(key, KEY)].into_iter().chain(value).chain(compressor_inputs.iter().zip(COMPRESSOR_INPUTS.into_iter().flatten()))
}

fn project<'a>(backend: &mut dyn Backend, x: Input, projections: impl Iterator<Item = (&'a Linear, Buffer)>) {
    let mut projections = projections.map(|(linear, to)| (linear, Output::Set(to)));
    let Some(first) = projections.next() else { return };
    let (mut targets, mut count) = ([first; MOST_PROJECTIONS], 1);
    for projection in projections {
        targets[count] = projection;
        count += 1;
    }
    backend.matmul(x, &targets[..count]);
}

fn project_residual<'a>(
    backend: &mut dyn Backend,
    layer: &Layer,
    projections: impl Iterator<Item = (&'a Linear, Buffer)>,
) {
    hc_pre(backend, layer.hyper_connections.as_ref().map(|[attention, _]| attention));
    project(backend, Input(RESIDUAL, Some(&layer.self_attn.norm)), projections);
}

fn store(backend: &mut dyn Backend, SelfAttention { kind, cache, .. }: &SelfAttention) {
    backend.store_kv(cache, KEY, VALUE);
    if let AttentionKind::Compressed(kind) = kind {
        for (cache, inputs) in kind.compressed.iter().flat_map(|compressed| compressed.caches()).zip(COMPRESSOR_INPUTS)
        {
            backend.compress(cache, inputs);
        }
    }
}

/// Gives the buffer that has the input of attention's output matrix.
fn attend(backend: &mut dyn Backend, chunks: &[Chunk], self_attn: &SelfAttention) -> Buffer {
    let SelfAttention { kind, attention, cache, .. } = self_attn;
    match kind {
        AttentionKind::Gqa { gate, .. } => {
            backend.attend(chunks, attention, cache, QUERY, gate.as_ref().map(|_| SPARE), ATTENDED);
            ATTENDED
        }
        AttentionKind::Mla { query_down, query, key_up, value_up, .. } => {
            if let Some((_, norm)) = query_down {
                backend.matmul(Input(SPARE, Some(norm)), &[(query, Output::Set(ATTENDED))]);
            }
            backend.matmul_heads(ATTENDED, key_up, QUERY);
            backend.attend(chunks, attention, cache, QUERY, None, ATTENDED);
            backend.matmul_heads(ATTENDED, value_up, QUERY);
            QUERY
        }
        AttentionKind::Compressed(kind) => {
            let index = kind.index.as_ref().map(|[queries, _]| (queries, INDEX_QUERY));
            project(backend, Input(SPARE, Some(&kind.query_down.1)), [(&kind.query, QUERY)].into_iter().chain(index));
            let queries = [QUERY, INDEX_QUERY, INDEX_WEIGHTS];
            backend.attend_compressed(chunks, attention, cache, kind.compressed.as_ref(), queries, ATTENDED);
            backend.matmul_heads(ATTENDED, &kind.output_down, QUERY);
            QUERY
        }
    }
}

/// Attention's output matrix, and the feed-forward half.
fn finish(backend: &mut dyn Backend, layer: &Layer, attended: Buffer) {
    let [attn_hc, ffn_hc] = [0, 1].map(|half| layer.hyper_connections.as_ref().map(|both| &both[half]));
    add_to_residual(backend, layer.post_attn_norm.as_ref(), attn_hc, |backend, out| {
        backend.matmul(Input(attended, None), &[(&layer.self_attn.output, out)]);
    });
    hc_pre(backend, ffn_hc);
    let (x, FeedForward { dense, moe }) = (Input(RESIDUAL, Some(&layer.ffn_norm)), &layer.feed_forward);
    if let Some(moe) = moe {
        backend.route(x, &moe.router);
    }
    add_to_residual(backend, layer.post_ffn_norm.as_ref(), ffn_hc, |backend, out| {
        backend.feed_forward(x, dense.as_ref(), moe.as_ref().map(|moe| &moe.experts), out);
    });
}

/// Makes one stream of the residual's several, if there is a hyper-connection to do so.
fn hc_pre(backend: &mut dyn Backend, hc: Option<&HyperConnection>) {
    if let Some(HyperConnection { norm, mixes, weights }) = hc {
        backend.matmul(Input(HC_RESIDUAL, Some(norm)), &[(mixes, Output::Set(HC_MIXES))]);
        backend.hc_pre(HC_RESIDUAL, HC_MIXES, weights, RESIDUAL);
    }
}

/// A result goes through a norm, or through the hyper-connection that its input came by, or is added as it is.
fn add_to_residual(
    backend: &mut dyn Backend,
    norm: Option<&RmsNorm>,
    hc: Option<&HyperConnection>,
    compute: impl FnOnce(&mut dyn Backend, Output),
) {
    match (norm, hc) {
        (None, None) => compute(backend, Output::Add(RESIDUAL)),
        (_, Some(hc)) => {
            compute(backend, Output::Set(SPARE));
            backend.hc_post(SPARE, Some(HC_MIXES), hc.weights.hc_mult, HC_RESIDUAL);
        }
        (Some(norm), None) => {
            compute(backend, Output::Set(SPARE));
            backend.rms_norm(SPARE, norm, Output::Add(RESIDUAL));
        }
    }
}
