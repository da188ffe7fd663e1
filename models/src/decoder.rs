//! The one forward pass, for every architecture and back end, over a flat batch of tokens from many sequences.

use std::ops::Range;

use candor_kernels::{Backend, Buffer, Chunk, Input, Layout, Linear, Norm, Output};

use crate::spec::{Compressed, Gate, Layer, Mixer, Mixing, Spec};

/// The residual stream, or what is read from them where there are several.
pub(crate) const STREAM: Buffer = Buffer(0);
const QUERY: Buffer = Buffer(1);
const KEY: Buffer = Buffer(2);
const VALUE: Buffer = Buffer(3);
const MIXED: Buffer = Buffer(4);
/// An attention gate, a compressed query, or a result on its way to a norm.
const SPARE: Buffer = Buffer(5);
/// Several residual streams, and a token's gates to them.
const STREAMS: Buffer = Buffer(6);
const GATES: Buffer = Buffer(7);
/// An indexer's queries and its heads' weights.
const INDEX: [Buffer; 2] = [Buffer(8), Buffer(9)];
/// Each pooling's values and gates.
const POOLED: [[Buffer; 2]; 2] = [[Buffer(10), Buffer(11)], [Buffer(12), Buffer(13)]];

/// What a back end must hold to run `layers`.
pub(crate) fn layout(spec: &Spec, layers: Range<usize>) -> Layout {
    let vocab = if layers.end == spec.layers.len() { spec.vocab() } else { 0 };
    let mut layout = Layout { vocab, ..Layout::default() };
    let width = spec.embedding.cols();
    layout.allow_width(STREAM, width);
    for layer in &spec.layers[layers] {
        let Mixing { mixer, attention, output, .. } = &layer.mixing;
        for (linear, buffer) in for_queries(mixer).chain(for_cache(mixer)).chain(from_compressed_query(mixer)) {
            layout.allow_width(buffer, linear.weight.rows());
        }
        for Gate { logits, .. } in layer.gates.iter().flatten() {
            layout.allow_width(STREAMS, logits.weight.cols());
            layout.allow_width(GATES, logits.weight.rows());
        }
        let per_head = attention.heads * attention.key_dim.max(attention.value_dim);
        for buffer in [QUERY, MIXED] {
            layout.allow_width(buffer, per_head.max(output.weight.cols()));
        }
        layout.allow_width(KEY, attention.kv_heads * attention.key_dim);
        layout.allow_width(VALUE, attention.kv_heads * attention.value_dim);
        if layer.after_mixing.is_some() || layer.after_feed_forward.is_some() || layer.gates.is_some() {
            layout.allow_width(SPARE, width);
        }
        layout.allow_feed_forward(&layer.feed_forward);
        layout.attention.push(attention.clone());
    }
    layout
}

/// The buffer that one layer leaves for the next, and its width.
pub(crate) fn carried(spec: &Spec) -> (Buffer, usize) {
    spec.output_gate.as_ref().map_or((STREAM, spec.embedding.cols()), |gate| (STREAMS, gate.logits.weight.cols()))
}

pub(crate) fn embed(backend: &mut dyn Backend, chunks: &[Chunk], spec: &Spec) {
    backend.embed(chunks, &spec.embedding, spec.embedding_scale, STREAM);
    if let Some(gate) = &spec.output_gate {
        backend.expand(STREAM, None, gate.gating.streams, STREAMS);
    }
}

/// Makes one stream of several, if there is a gate to do so.
pub(crate) fn enter(backend: &mut dyn Backend, gate: Option<&Gate>) {
    if let Some(Gate { norm, logits, gating }) = gate {
        backend.project(Input(STREAMS, Some(norm)), &[(logits, Output::Set(GATES))]);
        backend.collapse(STREAMS, GATES, gating, STREAM);
    }
}

/// Runs a layer on every row of the stream. `cache` numbers the layer among its back end's.
pub(crate) fn whole_layer(backend: &mut dyn Backend, chunks: &[Chunk], cache: usize, layer: &Layer) {
    let mixer = &layer.mixing.mixer;
    project(backend, layer, for_queries(mixer).chain(for_cache(mixer)));
    store(backend, chunks, cache, layer);
    finish(backend, chunks, cache, layer);
}

/// Runs the model's last layer. Every token leaves its key and value there, but only the `outputs` go further, and
/// they become the rows of the stream.
pub(crate) fn last_layer(backend: &mut dyn Backend, chunks: &[Chunk], outputs: &[Chunk], cache: usize, layer: &Layer) {
    project(backend, layer, for_cache(&layer.mixing.mixer));
    store(backend, chunks, cache, layer);
    backend.keep_outputs(chunks, if layer.gates.is_some() { STREAMS } else { STREAM });
    backend.begin(outputs);
    if !outputs.is_empty() {
        project(backend, layer, for_queries(&layer.mixing.mixer));
        finish(backend, outputs, cache, layer);
    }
}

/// The projections of the stream that tokens' queries are made from, each with where it goes.
fn for_queries(mixer: &Mixer) -> impl Iterator<Item = (&Linear, Buffer)> {
    let (first, second) = match mixer {
        Mixer::Grouped { query, gate, .. } => ((query, QUERY), gate.as_ref().map(|gate| (gate, SPARE))),
        Mixer::Latent { query_down: Some((down, _)), .. } => ((down, SPARE), None),
        Mixer::Latent { query, .. } => ((query, MIXED), None),
        Mixer::Compressed(Compressed { query_down: (down, _), index, .. }) => {
            ((down, SPARE), index.as_ref().map(|[_, weights]| (weights, INDEX[1])))
        }
    };
    [first].into_iter().chain(second)
}

/// Those of what tokens leave in the cache.
fn for_cache(mixer: &Mixer) -> impl Iterator<Item = (&Linear, Buffer)> {
    let (key, value, pooled) = match mixer {
        Mixer::Grouped { key, value, .. } => (key, Some((value, VALUE)), &[][..]),
        Mixer::Latent { latent, .. } => (latent, None, &[][..]),
        Mixer::Compressed(Compressed { latent, pooled, .. }) => (latent, None, &pooled[..]),
    };
    [(key, KEY)].into_iter().chain(value).chain(pooled.iter().flatten().zip(POOLED.into_iter().flatten()))
}

/// The projections of a compressed query, if there is one.
fn from_compressed_query(mixer: &Mixer) -> impl Iterator<Item = (&Linear, Buffer)> {
    let targets = match mixer {
        Mixer::Latent { query_down: Some(_), query, .. } => [Some((query, MIXED)), None],
        Mixer::Compressed(Compressed { query, index, .. }) => {
            [Some((query, QUERY)), index.as_ref().map(|[queries, _]| (queries, INDEX[0]))]
        }
        _ => [None, None],
    };
    targets.into_iter().flatten()
}

fn set<'a>(targets: impl Iterator<Item = (&'a Linear, Buffer)>) -> Vec<(&'a Linear, Output)> {
    targets.map(|(linear, to)| (linear, Output::Set(to))).collect()
}

fn project<'a>(backend: &mut dyn Backend, layer: &Layer, targets: impl Iterator<Item = (&'a Linear, Buffer)>) {
    enter(backend, layer.gates.as_ref().map(|[gate, _]| gate));
    backend.project(Input(STREAM, Some(&layer.mixing.norm)), &set(targets));
}

fn store(backend: &mut dyn Backend, chunks: &[Chunk], cache: usize, layer: &Layer) {
    backend.store(chunks, cache, KEY, VALUE);
    for (pooling, _) in layer.mixing.attention.poolings().enumerate() {
        backend.pool(chunks, cache, pooling, POOLED[pooling]);
    }
}

/// Everything after the keys and values are in the cache.
fn finish(backend: &mut dyn Backend, chunks: &[Chunk], cache: usize, layer: &Layer) {
    let mixer = &layer.mixing.mixer;
    let mixed = match mixer {
        Mixer::Grouped { gate, .. } => {
            backend.attend(chunks, cache, QUERY, gate.as_ref().map(|_| SPARE), MIXED);
            MIXED
        }
        Mixer::Latent { query_down, key_up, value_up, .. } => {
            if let Some((_, norm)) = query_down {
                backend.project(Input(SPARE, Some(norm)), &set(from_compressed_query(mixer)));
            }
            backend.project_heads(MIXED, key_up, QUERY);
            backend.attend(chunks, cache, QUERY, None, MIXED);
            backend.project_heads(MIXED, value_up, QUERY);
            QUERY
        }
        Mixer::Compressed(Compressed { query_down: (_, norm), output_down, .. }) => {
            backend.project(Input(SPARE, Some(norm)), &set(from_compressed_query(mixer)));
            backend.attend_compressed(chunks, cache, QUERY, INDEX, MIXED);
            backend.project_heads(MIXED, output_down, QUERY);
            QUERY
        }
    };
    let [mixing_gate, gate] = [0, 1].map(|half| layer.gates.as_ref().map(|gates| &gates[half]));
    add_to_stream(backend, layer.after_mixing.as_ref(), mixing_gate, |backend, out| {
        backend.project(Input(mixed, None), &[(&layer.mixing.output, out)]);
    });
    enter(backend, gate);
    add_to_stream(backend, layer.after_feed_forward.as_ref(), gate, |backend, out| {
        backend.feed_forward(Input(STREAM, Some(&layer.feed_forward_norm)), &layer.feed_forward, out);
    });
}

/// A result goes through a norm, or through the gates that were opened on the way in, or is added as it is.
fn add_to_stream(
    backend: &mut dyn Backend,
    norm: Option<&Norm>,
    gate: Option<&Gate>,
    compute: impl FnOnce(&mut dyn Backend, Output),
) {
    match (norm, gate) {
        (None, None) => compute(backend, Output::Add(STREAM)),
        (_, Some(gate)) => {
            compute(backend, Output::Set(SPARE));
            backend.expand(SPARE, Some(GATES), gate.gating.streams, STREAMS);
        }
        (Some(norm), None) => {
            compute(backend, Output::Set(SPARE));
            backend.norm(SPARE, norm, Output::Add(STREAM));
        }
    }
}
