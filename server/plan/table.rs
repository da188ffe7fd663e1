//! The plan as a person reads it, at start-up and from `candor plan`.

use std::fmt;

use bytesize::ByteSize;

use super::{LimitedBy, Plan, Source};

pub(super) fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display().iec())
}

/// Enough of a list of layers to show its pattern.
fn layer_list(layers: &[usize]) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<String> = layers.iter().take(SHOWN).map(usize::to_string).collect();
    let rest = if layers.len() > SHOWN { format!(" and {} more", layers.len() - SHOWN) } else { String::new() };
    format!("layers {}{rest}", shown.join(", "))
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::System => "on the system",
            Self::Cgroup => "in the cgroup",
            Self::Driver => "on the card",
            Self::Shared => "in the memory that it shares with the host",
            Self::MemoryLimit => "under --memory-limit",
            Self::AssumeMemory => "by --assume-memory",
        })
    }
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
        for device in &self.devices {
            row(&device.name, format_args!("{:>11}  available {}", size(device.available_bytes), device.measured_by))?;
            if let (true, [first, .., last] | [first @ last]) = (self.devices.len() > 1, &device.layers[..]) {
                row("", format_args!("{:>11}  layers", format!("{first} to {last}")))?;
            }
            let reserve = match device.measured_by {
                _ if device.reserve_is_estimate => "reserve for the context, cuBLAS and graphs (an estimate)",
                _ if device.is_gpu() => "reserve for the context, cuBLAS and graphs (measured)",
                Source::System => "reserve for the program, requests and the rest of the system",
                _ => "reserve for the program and requests",
            };
            let uses = [
                (device.weights_bytes, "weights"),
                (device.kv_bytes, if device.is_gpu() { "cache" } else { "cache, taken as it fills" }),
                (device.scratch_bytes, "scratch"),
                (device.reserve_bytes, reserve),
                (device.free_bytes(), "left free"),
            ];
            for (bytes, purpose) in uses {
                row("", format_args!("{:>11}  {purpose}", size(bytes)))?;
            }
        }
        if self.paged_bytes > 0 {
            row("disk", format_args!("{:>11}  weights, read as they are used, which is slow", size(self.paged_bytes)))?;
        }
        for rope in &self.rope {
            let layers = if self.rope.len() == 1 { "all layers".to_owned() } else { layer_list(&rope.layers) };
            row("rope", format_args!("{layers}: {rope}"))?;
            rope.notes.iter().try_for_each(|note| row("", format_args!("{note}")))?;
        }
        self.remedies.iter().try_for_each(|remedy| row("remedy", format_args!("{remedy}")))
    }
}
