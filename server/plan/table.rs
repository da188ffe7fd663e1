//! The plan as a person reads it, at start-up and from `candor plan`.

use std::fmt;

use candor_models::Embedder;

use super::decision::{LimitedBy, Plan, size};
use super::inputs::{DraftFacts, LayerKinds};
use crate::device::MeasuredBy;

/// Enough of a list of layers to show its pattern.
fn layer_list(layers: &[usize]) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<String> = layers.iter().take(SHOWN).map(usize::to_string).collect();
    let rest = if layers.len() > SHOWN { format!(" and {} more", layers.len() - SHOWN) } else { String::new() };
    format!("layers {}{rest}", shown.join(", "))
}

/// `0 to 5, 8, 10 to 19`.
fn layer_runs(layers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    };
    layers.chunk_by(|layer, next| layer + 1 == *next).map(run).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "context decision window={} trained={} limited_by={}", self.window, self.trained, self.limited_by)?;
        let mut row = |label: &str, text: fmt::Arguments| write!(f, "\n  {label:<8} {text}");
        let reason = match self.limited_by {
            LimitedBy::Model => "all that the model was trained for",
            LimitedBy::Memory => "limited by memory",
            LimitedBy::Flag => "set by --ctx",
        };
        row("window", format_args!("{} tokens, {reason}", self.window))?;
        row("trained", format_args!("{} tokens", self.trained))?;
        let kv = &self.kv;
        row(
            "pool",
            format_args!("{} tokens for all requests, {} bytes each ({})", kv.pool_tokens, kv.bytes_per_token, kv.kind),
        )?;
        if let Some(embedder @ Embedder { pooling, dimensions, normalizes, .. }) = self.embedder {
            let length = if normalizes { "of length 1" } else { "not normalized" };
            match embedder.ranks() {
                true => row("gives", format_args!("a score for each document, and no text")),
                false => row(
                    "gives",
                    format_args!("vectors of {dimensions} values, by {pooling} pooling, {length}, and no text"),
                ),
            }?;
        }
        if self.packed_tokens.is_some() {
            let tokens = self.limits.batch_tokens;
            row("encoder", format_args!("a pass has room for {tokens} tokens, and its layers take turns in the pool"))?;
        }
        if let LayerKinds { recurrent: layers @ 1.., .. } = self.layer_kinds {
            let (each, requests, snapshots) = (size(kv.state_bytes), self.limits.sequences, kv.snapshots);
            let holders = format!("{requests} running requests and {snapshots} snapshots");
            row(
                "state",
                format_args!("{layers} recurrent layers take {each} for each of {holders}, whatever their length"),
            )?;
        }
        if let LayerKinds { sharing: layers @ 1.., .. } = self.layer_kinds {
            row("shared", format_args!("{layers} layers read the caches of others, and take nothing"))?;
        }
        if let Some(DraftFacts { file, is_prediction_layer, weights_bytes, .. }) = &self.draft {
            let what = if *is_prediction_layer { "the prediction layer in" } else { "the model" };
            let weights = size(*weights_bytes);
            row(
                "draft",
                format_args!("{what} {file}: its {weights} of weights and its cache count with the last layer"),
            )?;
        }
        let host = self.host();
        let (all, experts) = (self.devices.iter().map(|device| device.layers.len()).sum::<usize>(), &self.host_experts);
        let layer_bytes = (host.weights_bytes + host.paged_bytes).saturating_sub(experts.bytes);
        for (what, count, bytes) in
            [("", self.moved_layers, layer_bytes), ("the experts of ", experts.moved, experts.moved_bytes)]
        {
            if count > 0 {
                let (moved, weights) = (format!("{what}{count} of {all} layers"), size(bytes));
                row(
                    "moved",
                    format_args!("{moved}, with {weights} of weights, to the slower CPU, to make room for the window"),
                )?;
            }
        }
        if !experts.layers.is_empty() {
            let (bytes, rows) = (size(experts.bytes), experts.streaming_rows);
            row(
                "experts",
                format_args!(
                    "{bytes} run on the CPU, and are streamed to the GPU for batches of {rows} tokens or more"
                ),
            )?;
        }
        for (index, device) in self.devices.iter().enumerate() {
            let on_card = index < self.offloads.len();
            row(&device.name, format_args!("{:>11}  available {}", size(device.available_bytes), device.measured_by))?;
            if self.devices.len() > 1 && !device.layers.is_empty() {
                row(
                    "",
                    format_args!("{:>11}  layers", format!("{} to {}", device.layers.start, device.layers.end - 1)),
                )?;
            }
            if !experts.layers.is_empty() && !device.experts.is_empty() {
                row("", format_args!("{:>11}  layers' experts", layer_runs(&device.experts)))?;
            }
            let note = match device.measured_by {
                _ if device.reserve_is_estimate => " (an estimate)",
                _ if on_card => " (measured)",
                MeasuredBy::System => ", and for the rest of the system",
                _ => "",
            };
            let margin =
                if on_card { format!(", with a margin of {}", size(device.margin_bytes)) } else { String::new() };
            let reserve = &format!("reserve for {}{note}{margin}", device.reserve_purpose);
            let uses = [
                (device.weights_bytes, "weights"),
                (device.kv_bytes - device.state_bytes, if on_card { "cache" } else { "cache, taken as it fills" }),
            ];
            let state = (device.state_bytes > 0).then_some((device.state_bytes, "recurrent state"));
            let rest = [
                (device.scratch_bytes, "scratch"),
                (device.reserve_bytes, reserve),
                (device.free_bytes(), "left free"),
            ];
            for (bytes, purpose) in uses.into_iter().chain(state).chain(rest) {
                row("", format_args!("{:>11}  {purpose}", size(bytes)))?;
            }
        }
        if host.paged_bytes > 0 {
            row("disk", format_args!("{:>11}  weights, read as they are used, which is slow", size(host.paged_bytes)))?;
        }
        for rope in &self.rope {
            let layers = if self.rope.len() == 1 { "all layers".to_owned() } else { layer_list(&rope.layers) };
            row("rope", format_args!("{layers}: {rope}"))?;
            rope.notes.iter().try_for_each(|note| row("", format_args!("{note}")))?;
        }
        self.remedies.iter().try_for_each(|remedy| row("remedy", format_args!("{remedy}")))
    }
}
