//! The one forward pass, for every architecture and back end, over a flat batch of tokens from many sequences.

use std::ops::Range;

use candor_kernels::{Backend, Buffer, Chunk, Input, Layout, Linear, Norm, Output};

use crate::spec::{Layer, Mixer, Mixing, Spec};

/// The residual stream.
pub(crate) const STREAM: Buffer = Buffer(0);
const QUERY: Buffer = Buffer(1);
const KEY: Buffer = Buffer(2);
const VALUE: Buffer = Buffer(3);
const MIXED: Buffer = Buffer(4);
/// An attention gate, a compressed query, or a result on its way to a norm.
const SPARE: Buffer = Buffer(5);

/// What a back end must hold to run `layers`.
pub(crate) fn layout(spec: &Spec, layers: Range<usize>) -> Layout {
    let vocab = if layers.end == spec.layers.len() { spec.vocab() } else { 0 };
    let mut layout = Layout { vocab, ..Layout::default() };
    let width = spec.embedding.cols();
    layout.allow_width(STREAM, width);
    for layer in &spec.layers[layers] {
        let Mixing { mixer, attention, output, .. } = &layer.mixing;
        let (query, spare) = match mixer {
            Mixer::Grouped { query, gate, .. } => (query, gate.as_ref()),
            Mixer::Latent { query, query_down, .. } => (query, query_down.as_ref().map(|(down, _)| down)),
        };
        let per_head = attention.heads * attention.key_dim.max(attention.value_dim);
        for buffer in [QUERY, MIXED] {
            layout.allow_width(buffer, per_head.max(query.weight.rows()).max(output.weight.cols()));
        }
        layout.allow_width(KEY, attention.kv_heads * attention.key_dim);
        layout.allow_width(VALUE, attention.kv_heads * attention.value_dim);
        layout.allow_width(SPARE, spare.map_or(0, |linear| linear.weight.rows()));
        if layer.after_mixing.is_some() || layer.after_feed_forward.is_some() {
            layout.allow_width(SPARE, width);
        }
        layout.allow_feed_forward(&layer.feed_forward);
        layout.attention.push(attention.clone());
    }
    layout
}

/// Runs a layer on every row of the stream. `cache` numbers the layer among its back end's.
pub(crate) fn whole_layer(backend: &mut dyn Backend, chunks: &[Chunk], cache: usize, layer: &Layer) {
    project(backend, &layer.mixing, true, true);
    backend.store(chunks, cache, KEY, VALUE);
    finish(backend, chunks, cache, layer);
}

/// Runs the model's last layer. Every token leaves its key and value there, but only the `outputs` go further, and
/// they become the rows of the stream.
pub(crate) fn last_layer(backend: &mut dyn Backend, chunks: &[Chunk], outputs: &[Chunk], cache: usize, layer: &Layer) {
    project(backend, &layer.mixing, false, true);
    backend.store(chunks, cache, KEY, VALUE);
    backend.keep_outputs(chunks, STREAM);
    backend.begin(outputs);
    if !outputs.is_empty() {
        project(backend, &layer.mixing, true, false);
        finish(backend, outputs, cache, layer);
    }
}

/// Projects the stream for the tokens' queries, for what they cache, or for both at once.
fn project(backend: &mut dyn Backend, mixing: &Mixing, queries: bool, cached: bool) {
    let [first, second, third, fourth] = match &mixing.mixer {
        Mixer::Grouped { query, key, value, gate } => {
            [Some((query, QUERY)), gate.as_ref().map(|gate| (gate, SPARE)), Some((key, KEY)), Some((value, VALUE))]
        }
        Mixer::Latent { query_down: Some((down, _)), latent, .. } => {
            [Some((down, SPARE)), None, Some((latent, KEY)), None]
        }
        Mixer::Latent { query, latent, .. } => [Some((query, MIXED)), None, Some((latent, KEY)), None],
    };
    let for_queries = [first, second].into_iter().flatten().filter(|_| queries);
    let for_cache = [third, fourth].into_iter().flatten().filter(|_| cached);
    let targets: Vec<(&Linear, Output)> =
        for_queries.chain(for_cache).map(|(linear, to)| (linear, Output::Set(to))).collect();
    backend.project(Input(STREAM, Some(&mixing.norm)), &targets);
}

/// Everything after the keys and values are in the cache.
fn finish(backend: &mut dyn Backend, chunks: &[Chunk], cache: usize, layer: &Layer) {
    let mixed = match &layer.mixing.mixer {
        Mixer::Grouped { gate, .. } => {
            backend.attend(chunks, cache, QUERY, gate.as_ref().map(|_| SPARE), MIXED);
            MIXED
        }
        Mixer::Latent { query_down, query, key_up, value_up, .. } => {
            if let Some((_, norm)) = query_down {
                backend.project(Input(SPARE, Some(norm)), &[(query, Output::Set(MIXED))]);
            }
            backend.project_heads(MIXED, key_up, QUERY);
            backend.attend(chunks, cache, QUERY, None, MIXED);
            backend.project_heads(MIXED, value_up, QUERY);
            QUERY
        }
    };
    add_to_stream(backend, layer.after_mixing.as_ref(), |backend, out| {
        backend.project(Input(mixed, None), &[(&layer.mixing.output, out)]);
    });
    add_to_stream(backend, layer.after_feed_forward.as_ref(), |backend, out| {
        backend.feed_forward(Input(STREAM, Some(&layer.feed_forward_norm)), &layer.feed_forward, out);
    });
}

fn add_to_stream(backend: &mut dyn Backend, norm: Option<&Norm>, compute: impl FnOnce(&mut dyn Backend, Output)) {
    match norm {
        None => compute(backend, Output::Add(STREAM)),
        Some(norm) => {
            compute(backend, Output::Set(SPARE));
            backend.norm(SPARE, norm, Output::Add(STREAM));
        }
    }
}
