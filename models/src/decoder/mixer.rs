//! The half of a layer in which tokens see each other, up to its output matrix.

use candor_kernels::{Backend, Buffer, Chunk, Factor, GateActivation, Input, Linear, Output};

use super::{ATTENDED, COMPRESSOR_INPUTS, INDEX_QUERY, INDEX_WEIGHTS, KEY, QUERY, RESIDUAL, SPARE, VALUE, project};
use crate::spec::{AttentionKind, Gqa, Mixer, Recurrence, RecurrentMixer, SelfAttention};

/// Gives the buffer that has the input of the output matrix.
pub(super) fn recur(backend: &mut dyn Backend, mixer: &RecurrentMixer) -> Buffer {
    let x = Input(RESIDUAL, Some(&mixer.norm));
    match &mixer.recurrence {
        Recurrence::Scan { z, beta, alpha, .. } => {
            let projections = [(&mixer.input, QUERY), (z, SPARE), (alpha, VALUE)];
            project(backend, x, projections.into_iter().chain(beta.as_ref().map(|beta| (beta, KEY))));
            backend.save_drafts(mixer.conv.id, state_inputs(mixer));
            move_state(backend, mixer);
        }
        Recurrence::Gates([before, after]) => {
            let (all, gate) = (0..mixer.conv.channels(), |buffer| Factor::Gate(buffer, GateActivation::Identity));
            project(backend, x, [(&mixer.input, QUERY), (before, KEY), (after, VALUE)].into_iter());
            backend.multiply(QUERY, all.clone(), gate(KEY), Output::Set(QUERY));
            backend.save_drafts(mixer.conv.id, state_inputs(mixer));
            move_state(backend, mixer);
            backend.multiply(QUERY, all, gate(VALUE), Output::Set(ATTENDED));
        }
    }
    ATTENDED
}

/// The buffers that `move_state` reads.
fn state_inputs(mixer: &RecurrentMixer) -> &'static [Buffer] {
    match &mixer.recurrence {
        Recurrence::Scan { beta: Some(_), .. } => &[QUERY, SPARE, VALUE, KEY],
        Recurrence::Scan { beta: None, .. } => &[QUERY, SPARE, VALUE],
        Recurrence::Gates(_) => &[QUERY],
    }
}

fn move_state(backend: &mut dyn Backend, mixer: &RecurrentMixer) {
    backend.causal_conv(&mixer.conv, QUERY);
    if let Recurrence::Scan { scan, beta, .. } = &mixer.recurrence {
        backend.scan(scan, [QUERY, SPARE, if beta.is_some() { KEY } else { VALUE }, VALUE], ATTENDED);
    }
}

/// Takes a batch of accepted drafts into whatever the mixer has that cannot be rewound.
pub(super) fn replay(backend: &mut dyn Backend, mixer: &Mixer) {
    match mixer {
        Mixer::Recurrent(mixer) => {
            backend.restore_drafts(mixer.conv.id, state_inputs(mixer));
            move_state(backend, mixer);
        }
        Mixer::Attention(self_attn) => {
            for (cache, inputs) in self_attn.compressors().zip(COMPRESSOR_INPUTS) {
                backend.restore_drafts(cache.id, &inputs);
                backend.compress(cache, inputs);
            }
        }
    }
}

/// The projections of the residual that tokens' queries are made from, each with where it goes.
pub(super) fn for_queries(kind: &AttentionKind) -> impl Iterator<Item = (&Linear, Buffer)> {
    let (first, second) = match kind {
        AttentionKind::Gqa(Gqa { query, row_norms: Some(_), .. }) => ((query, ATTENDED), None),
        AttentionKind::Gqa(Gqa { query, gate, .. }) => ((query, QUERY), gate.as_ref().map(|(gate, _)| (gate, SPARE))),
        AttentionKind::Mla { query_down: Some((down, _)), .. } => ((down, SPARE), None),
        AttentionKind::Mla { query, .. } => ((query, ATTENDED), None),
        AttentionKind::Compressed(kind) => {
            ((&kind.query_down.0, SPARE), kind.index.as_ref().map(|[_, weights]| (weights, INDEX_WEIGHTS)))
        }
    };
    [first].into_iter().chain(second)
}

/// Those of what tokens leave in the caches.
pub(super) fn for_cache(kind: &AttentionKind) -> impl Iterator<Item = (&Linear, Buffer)> {
    let (key, value, compressor_inputs) = match kind {
        AttentionKind::Gqa(Gqa { key, value, .. }) => (key.as_ref(), value.as_ref(), &[][..]),
        AttentionKind::Mla { latent, .. } => (Some(latent), None, &[][..]),
        AttentionKind::Compressed(kind) => (Some(&kind.latent), None, kind.compressor_inputs.as_flattened()),
    };
    let plain = key.zip(Some(KEY)).into_iter().chain(value.zip(Some(VALUE)));
    plain.chain(compressor_inputs.iter().zip(COMPRESSOR_INPUTS.into_iter().flatten()))
}

pub(super) fn store(backend: &mut dyn Backend, self_attn @ SelfAttention { kind, cache, .. }: &SelfAttention) {
    match kind {
        AttentionKind::Gqa(Gqa { key: None, .. }) => {}
        AttentionKind::Gqa(Gqa { row_norms: Some([_, norm]), .. }) => {
            backend.rms_norm(KEY, norm, Output::Set(SPARE));
            backend.store_kv(cache, SPARE, VALUE);
        }
        AttentionKind::Gqa(Gqa { value: None, .. }) => backend.store_kv(cache, KEY, KEY),
        _ => backend.store_kv(cache, KEY, VALUE),
    }
    for (cache, inputs) in self_attn.compressors().zip(COMPRESSOR_INPUTS) {
        backend.save_drafts(cache.id, &inputs);
        backend.compress(cache, inputs);
    }
}

/// Gives the buffer that has the input of attention's output matrix.
pub(super) fn attend(backend: &mut dyn Backend, chunks: &[Chunk], self_attn: &SelfAttention) -> Buffer {
    let SelfAttention { kind, attention, cache, .. } = self_attn;
    match kind {
        AttentionKind::Gqa(Gqa { gate, row_norms, .. }) => {
            if let Some([norm, _]) = row_norms {
                backend.rms_norm(ATTENDED, norm, Output::Set(QUERY));
            }
            let gate = gate.as_ref().map(|(_, activation)| (SPARE, *activation));
            backend.attend(chunks, attention, cache, QUERY, gate, ATTENDED);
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
