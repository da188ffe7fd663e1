//! The one forward pass, for every architecture and back end, over a flat batch of tokens from many sequences.
//!
//! Serving, the warm-up and the recording that a plan is made from all run it. It allocates nothing.

mod mixer;

use std::ops::Range;

use candor_kernels::{Backend, Buffer, Chunk, DeviceError, Factor, GateActivation, Input, Linear, Output, RmsNorm};

use crate::spec::{
    Combination, FeedForward, HeadLayer, HyperConnection, Layer, Mixer, PerLayerEmbeddings, PerLayerInput, Spec,
};
use mixer::{attend, for_cache, for_queries, recur, replay, store};

/// The residual or, with hyper-connections, what a half of a layer reads of it.
const RESIDUAL: Buffer = Buffer(0);
/// Outside attention, these three hold whatever is on its way from one operation to the next.
const QUERY: Buffer = Buffer(1);
const KEY: Buffer = Buffer(2);
const VALUE: Buffer = Buffer(3);
const ATTENDED: Buffer = Buffer(4);
/// A mixer's gate, a compressed query, or a result on its way to a norm.
const SPARE: Buffer = Buffer(5);
/// Every layer's own input, side by side.
const PER_LAYER_INPUTS: Buffer = Buffer(6);
/// With hyper-connections, which no model has beside those: the residual's streams, and a token's coefficients.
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

/// Runs some layers on a batch. Unless they are the first, `earlier` is what the layer before them left. For a
/// prediction layer, it is the joined rows, and for BERT's first layer the sums of embeddings.
pub(crate) fn forward(
    backend: &mut dyn Backend,
    spec: &Spec,
    layers: Range<usize>,
    chunks: &[Chunk],
    earlier: &[f32],
) -> Result<(), DeviceError> {
    backend.begin(chunks)?;
    let (carried, width) = carried(spec);
    if let Some(input) = &spec.prediction_input {
        backend.write(SPARE, 2 * width, earlier);
        backend.matmul(Input(SPARE, None), &[(&input.projection, Output::Set(RESIDUAL))]);
    } else if let Some(embeddings) = spec.bert_embeddings.as_ref().filter(|_| layers.start == 0) {
        backend.write(RESIDUAL, width, earlier);
        backend.layer_norm(RESIDUAL, &embeddings.norm);
    } else if layers.start == 0 || spec.per_layer_embeddings.is_some() {
        embed(backend, spec);
    }
    if layers.start > 0 {
        backend.write(carried, width, earlier);
    }
    // Past the last layer that keeps something of every token, only the outputs go further.
    let narrows = layers.end == spec.layers.len() && chunks.iter().any(|chunk| chunk.outputs < chunk.tokens.len());
    let last_keeping = spec.layers.iter().rposition(|layer| layer.shared_cache().is_none());
    let narrow = |backend: &mut dyn Backend, mixed: Option<Buffer>| {
        let mut kept = [carried; 3];
        let others = mixed.into_iter().chain(spec.per_layer_embeddings.as_ref().map(|_| PER_LAYER_INPUTS));
        let count = kept[1..].iter_mut().zip(others).map(|(kept, other)| *kept = other).count();
        backend.keep_outputs(chunks, &kept[..=count]);
        chunks.iter().any(|chunk| chunk.outputs > 0)
    };
    for index in layers.clone() {
        let (layer, narrows) = (&spec.layers[index], narrows && Some(index) == last_keeping);
        let enter = |backend: &mut dyn Backend| hc_pre(backend, layer.hyper_connections.as_ref().map(|both| &both[0]));
        enter(backend);
        let mixed = match &layer.mixer {
            Some(Mixer::Attention(self_attn)) => {
                let (x, kind) = (Input(RESIDUAL, self_attn.norm.as_ref()), &self_attn.kind);
                project(backend, x, for_queries(kind).filter(|_| !narrows).chain(for_cache(kind)));
                store(backend, self_attn);
                if narrows {
                    if !narrow(backend, None) {
                        return Ok(());
                    }
                    enter(backend);
                    project(backend, x, for_queries(kind));
                }
                Some((attend(backend, chunks, self_attn), &self_attn.output))
            }
            Some(Mixer::Recurrent(mixer)) => {
                let mixed = recur(backend, mixer);
                if narrows && !narrow(backend, Some(mixed)) {
                    return Ok(());
                }
                Some((mixed, &mixer.output))
            }
            None if narrows && !narrow(backend, None) => return Ok(()),
            None => None,
        };
        finish(backend, layer, mixed, spec.hidden_size());
    }
    if layers.end == spec.layers.len() {
        hc_pre(backend, spec.output_hc.as_ref());
    }
    Ok(())
}

/// Moves some layers' states on by the drafts that were accepted of the last batch.
pub(crate) fn accept_drafts(backend: &mut dyn Backend, layers: &[Layer], chunks: &[Chunk]) -> Result<(), DeviceError> {
    backend.begin(chunks)?;
    layers.iter().filter_map(|layer| layer.mixer.as_ref()).for_each(|mixer| replay(backend, mixer));
    Ok(())
}

/// Starts the residual, and makes the layers' own inputs if they have any.
fn embed(backend: &mut dyn Backend, spec: &Spec) {
    backend.embed(&spec.embedding, spec.embedding_scale, RESIDUAL);
    if let Some(hc) = &spec.output_hc {
        backend.hc_post(RESIDUAL, None, hc.weights.hc_mult, HC_RESIDUAL);
    }
    if let Some(PerLayerEmbeddings { table, projection, norm }) = &spec.per_layer_embeddings {
        backend.embed(table, (norm.weight.len() as f32).sqrt(), PER_LAYER_INPUTS);
        backend.matmul(Input(RESIDUAL, None), &[(projection, Output::Set(SPARE))]);
        backend.rms_norm(SPARE, norm, Output::Add(PER_LAYER_INPUTS));
    }
}

/// The logits of some output rows, once the last layer has run.
pub(crate) fn logits<'a>(
    backend: &'a mut dyn Backend,
    spec: &Spec,
    rows: Range<usize>,
) -> Result<&'a mut [f32], DeviceError> {
    let output = spec.output.as_ref().ok_or_else(|| DeviceError("an embedding model has no logits".into()))?;
    backend.logits(Input(RESIDUAL, spec.output_norm.as_ref()), rows, output, spec.logit_cap)
}

/// What the output matrix would be given for the same rows.
pub(crate) fn hidden_states<'a>(
    backend: &'a mut dyn Backend,
    spec: &Spec,
    rows: Range<usize>,
) -> Result<&'a mut [f32], DeviceError> {
    backend.hidden_states(Input(RESIDUAL, spec.output_norm.as_ref()), rows)
}

/// Takes so many pooled vectors through an embedder's head. They are no more than the batch has outputs.
pub(crate) fn head(
    backend: &mut dyn Backend,
    spec: &Spec,
    count: usize,
    vectors: &mut Vec<f32>,
) -> Result<(), DeviceError> {
    for HeadLayer { linear, tanh } in &spec.head {
        backend.write(SPARE, linear.weight.cols(), vectors);
        vectors.clear();
        // A soft cap of 1 is tanh.
        vectors.extend(&*backend.logits(Input(SPARE, None), 0..count, linear, tanh.then_some(1.0))?);
    }
    Ok(())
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

/// The mixer's output matrix, given with the buffer that it reads, and all that follows it in a layer.
fn finish(backend: &mut dyn Backend, layer: &Layer, mixed: Option<(Buffer, &Linear)>, width: usize) {
    let [attn_hc, ffn_hc] = [0, 1].map(|half| layer.hyper_connections.as_ref().map(|both| &both[half]));
    if let Some((mixed, output)) = mixed {
        add_to_residual(backend, layer.post_attn_norm.as_ref(), attn_hc, |backend, out| {
            backend.matmul(Input(mixed, None), &[(output, out)]);
        });
    }
    layer.residual_norms.iter().for_each(|[norm, _]| backend.layer_norm(RESIDUAL, norm));
    if let Some((norm, half)) = &layer.feed_forward {
        hc_pre(backend, ffn_hc);
        add_to_residual(backend, layer.post_ffn_norm.as_ref(), ffn_hc, |backend, out| {
            feed_forward(backend, half, Input(RESIDUAL, norm.as_ref()), out);
        });
    }
    layer.residual_norms.iter().for_each(|[_, norm]| backend.layer_norm(RESIDUAL, norm));
    if let Some(PerLayerInput { columns, gate, projection, norm }) = &layer.per_layer_input {
        backend.matmul(Input(RESIDUAL, None), &[(gate, Output::Set(KEY))]);
        backend.multiply(
            PER_LAYER_INPUTS,
            columns.clone(),
            Factor::Gate(KEY, GateActivation::Gelu),
            Output::Set(VALUE),
        );
        add_to_residual(backend, Some(norm), None, |backend, out| {
            backend.matmul(Input(VALUE, None), &[(projection, out)])
        });
    }
    if let Some(scale) = &layer.output_scale {
        backend.multiply(RESIDUAL, 0..width, Factor::Scalar(scale), Output::Set(RESIDUAL));
    }
}

fn feed_forward(backend: &mut dyn Backend, FeedForward { dense, moe }: &FeedForward, x: Input, out: Output) {
    let (dense, Some(moe)) = (dense.as_ref(), moe) else { return backend.feed_forward(x, dense.as_ref(), None, out) };
    let (experts, sum) = (Some(&moe.experts), out.buffer());
    match &moe.combination {
        Combination::Sum => {
            backend.route(x, &moe.router);
            backend.feed_forward(x, dense, experts, out);
        }
        Combination::GatedDense(gate) => {
            backend.feed_forward(x, dense, None, Output::Set(KEY));
            backend.matmul(x, &[(gate, Output::Set(VALUE))]);
            backend.route(x, &moe.router);
            backend.feed_forward(x, None, experts, out);
            backend.multiply(
                KEY,
                0..gate.weight.cols(),
                Factor::Gate(VALUE, GateActivation::Sigmoid),
                Output::Add(sum),
            );
        }
        Combination::Latent([down, up]) => {
            backend.matmul(x, &[(down, Output::Set(KEY))]);
            backend.route(x, &moe.router);
            backend.feed_forward(Input(KEY, None), None, experts, Output::Set(VALUE));
            backend.feed_forward(x, dense, None, out);
            backend.matmul(Input(VALUE, None), &[(up, Output::Add(sum))]);
        }
        Combination::Normalized { router_input, experts_input, dense_output, experts_output } => {
            backend.feed_forward(x, dense, None, Output::Set(KEY));
            backend.route(Input(x.0, Some(router_input)), &moe.router);
            backend.feed_forward(Input(x.0, Some(experts_input)), None, experts, Output::Set(VALUE));
            backend.rms_norm(KEY, dense_output, out);
            backend.rms_norm(VALUE, experts_output, Output::Add(sum));
        }
    }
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
