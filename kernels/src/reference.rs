//! The plainest statement of every operation, for checking the fast back ends. It rounds nothing to fewer
//! than 32 bits, allocates freely and is far too slow to serve with.

use std::collections::HashMap;
use std::ops::Range;

use crate::batch::rows_of;
use crate::routing::Choice;
use crate::{
    Activation, Attention, Backend, Buffer, Chunk, DeviceError, FeedForward, Gated, Input, Layout, Linear, Matrix,
    Norm, Output, PAGE_TOKENS, PageId, Pairing,
};

type Rows = Vec<Vec<f32>>;

/// What one token left in one cache, by head.
#[derive(Clone)]
struct Entry {
    keys: Rows,
    values: Rows,
}

pub struct Reference {
    attention: Vec<Attention>,
    caches: Vec<HashMap<(PageId, usize), Entry>>,
    buffers: Vec<Rows>,
    rows: usize,
    read_back: Vec<f32>,
}

impl Reference {
    pub fn new(layout: &Layout) -> Reference {
        Reference {
            attention: layout.attention.clone(),
            caches: vec![HashMap::new(); layout.attention.len()],
            buffers: vec![Rows::new(); layout.buffers.len()],
            rows: 0,
            read_back: Vec::new(),
        }
    }

    fn input(&self, Input(buffer, norm): Input) -> Rows {
        self.buffers[buffer.0][..self.rows].iter().map(|row| normalized(row, norm)).collect()
    }

    fn output(&mut self, out: Output, rows: Rows) {
        match out {
            Output::Set(buffer) => self.buffers[buffer.0] = rows,
            Output::Add(buffer) => {
                self.buffers[buffer.0].iter_mut().zip(rows).for_each(|(sum, row)| add(sum, 1.0, &row))
            }
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>() as f32
}

fn add(sum: &mut [f32], weight: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
}

fn normalized(row: &[f32], norm: Option<&Norm>) -> Vec<f32> {
    let mut row = row.to_vec();
    if let Some(Norm { weight, epsilon }) = norm {
        let part = &mut row[..weight.len()];
        let rms = (dot(part, part) / part.len() as f32 + epsilon).sqrt();
        part.iter_mut().zip(weight.iter()).for_each(|(value, weight)| *value *= weight / rms);
    }
    row
}

fn rotated(head: &[f32], norm: Option<&Norm>, attention: &Attention, position: usize) -> Vec<f32> {
    let (mut head, rope) = (normalized(head, norm), &attention.rope);
    let part = &mut head[rope.first..];
    for (pair, (cos, sin)) in rope.turns(position).enumerate() {
        let (a, b) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        (part[a], part[b]) = (part[a] * cos - part[b] * sin, part[a] * sin + part[b] * cos);
    }
    head
}

fn apply(linear: &Linear, part: usize, inputs: &[Vec<f32>]) -> Rows {
    let (matrix, mut outputs) = (&linear.weight, vec![Vec::new(); inputs.len()]);
    let mut weights = vec![0.0; matrix.cols()];
    for row in 0..matrix.rows() {
        matrix.decode_row(part, row, &mut weights);
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[part * matrix.rows() + row]);
        outputs.iter_mut().zip(inputs).for_each(|(output, input)| output.push(dot(&weights, input) + bias));
    }
    outputs
}

fn apply_gated(network: &Gated, part: usize, inputs: &[Vec<f32>]) -> Rows {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let combine = |(&g, &u): (&f32, &f32)| match network.activation {
        Activation::Silu => u * g * sigmoid(g),
        Activation::Gelu => u * g * 0.5 * (1.0 + (0.797_884_6 * (g + 0.044_715 * g.powi(3))).tanh()),
        Activation::ClampedSilu => (u.clamp(-7.0, 7.0) + 1.0) * g.min(7.0) * sigmoid(1.702 * g.min(7.0)),
    };
    let (gates, ups) = (apply(&network.gate, part, inputs), apply(&network.up, part, inputs));
    let hidden: Rows = gates.iter().zip(&ups).map(|(gate, up)| gate.iter().zip(up).map(combine).collect()).collect();
    apply(&network.down, part, &hidden)
}

fn cell(chunk: &Chunk, attention: &Attention, position: usize) -> (PageId, usize) {
    (chunk.pages[attention.group][position / PAGE_TOKENS], position % PAGE_TOKENS)
}

/// Each row of the batch with its chunk and position.
fn tokens<'b, 'a>(chunks: &'b [Chunk<'a>]) -> impl Iterator<Item = (usize, &'b Chunk<'a>, usize)> {
    rows_of(chunks).flat_map(|(chunk, rows)| rows.zip(chunk.positions()).map(move |(row, at)| (row, chunk, at)))
}

impl Backend for Reference {
    fn begin(&mut self, chunks: &[Chunk]) {
        self.rows = tokens(chunks).count();
    }

    fn embed(&mut self, chunks: &[Chunk], table: &Matrix, scale: f32, out: Buffer) {
        let look_up = |token: &u32| {
            let mut row = vec![0.0; table.cols()];
            table.decode_row(0, *token as usize, &mut row);
            row.iter().map(|value| value * scale).collect()
        };
        self.buffers[out.0] = chunks.iter().flat_map(|chunk| chunk.tokens).map(look_up).collect();
    }

    fn norm(&mut self, x: Buffer, norm: &Norm, out: Output) {
        self.output(out, self.input(Input(x, Some(norm))));
    }

    fn project(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        let inputs = self.input(x);
        for (linear, out) in targets {
            self.output(*out, apply(linear, 0, &inputs));
        }
    }

    fn project_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        let linear = Linear::from(stack.clone());
        let project = |row: &Vec<f32>| {
            let heads = row.chunks(row.len() / stack.parts()).map(|head| head.split_at(stack.cols())).enumerate();
            heads.flat_map(|(part, (lead, rest))| [&apply(&linear, part, &[lead.to_vec()])[0], rest].concat()).collect()
        };
        self.buffers[out.0] = self.input(Input(x, None)).iter().map(project).collect();
    }

    fn store(&mut self, chunks: &[Chunk], cache: usize, keys: Buffer, values: Buffer) {
        let attention = &self.attention[cache];
        for (row, chunk, position) in tokens(chunks) {
            let heads = self.buffers[keys.0][row].chunks(attention.key_dim);
            let keys: Rows = heads.map(|key| rotated(key, attention.key_norm.as_ref(), attention, position)).collect();
            let values = match attention.latent {
                true => keys.iter().map(|key| key[..attention.value_dim].to_vec()).collect(),
                false => self.buffers[values.0][row].chunks(attention.value_dim).map(<[f32]>::to_vec).collect(),
            };
            self.caches[cache].insert(cell(chunk, attention, position), Entry { keys, values });
        }
    }

    fn attend(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, gate: Option<Buffer>, out: Buffer) {
        let attention = &self.attention[cache];
        let mut outputs = Rows::new();
        for (row, chunk, position) in tokens(chunks) {
            let visible = attention.first_visible(position)..=position;
            let entries: Vec<&Entry> = visible.map(|at| &self.caches[cache][&cell(chunk, attention, at)]).collect();
            let mut output = vec![0.0; attention.heads * attention.value_dim];
            for (head, query) in self.buffers[queries.0][row].chunks(attention.key_dim).enumerate() {
                let query = rotated(query, attention.query_norm.as_ref(), attention, position);
                let kv_head = head / (attention.heads / attention.kv_heads);
                let logit = |entry: &&Entry| dot(&query, &entry.keys[kv_head]) * attention.scale_at(position);
                let sink = attention.sinks.as_ref().map(|sinks| sinks[head]);
                let logits: Vec<f32> = entries.iter().map(logit).chain(sink).collect();
                let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let total: f32 = logits.iter().map(|logit| (logit - peak).exp()).sum();
                for (entry, logit) in entries.iter().zip(logits) {
                    add(
                        &mut output[head * attention.value_dim..],
                        (logit - peak).exp() / total,
                        &entry.values[kv_head],
                    );
                }
            }
            if let Some(gate) = gate.map(|gate| &self.buffers[gate.0][row]) {
                let span = output.len() / gate.len();
                output.iter_mut().enumerate().for_each(|(i, value)| *value *= gate[i / span].exp().ln_1p());
            }
            outputs.push(output);
        }
        self.buffers[out.0] = outputs;
    }

    fn feed_forward(&mut self, x: Input, network: &FeedForward, out: Output) {
        let inputs = self.input(x);
        let mut outputs = match &network.dense {
            Some(dense) => apply_gated(dense, 0, &inputs),
            None => inputs.iter().map(|input| vec![0.0; input.len()]).collect(),
        };
        if let Some(experts) = &network.experts {
            for (row, logits) in apply(&experts.router, 0, &inputs).iter().enumerate() {
                let mut chosen = vec![Choice::default(); experts.routing.used];
                experts.routing.choose(logits, &mut vec![0.0; 2 * logits.len()], &mut chosen);
                for Choice { expert, weight } in chosen {
                    add(
                        &mut outputs[row],
                        weight,
                        &apply_gated(&experts.networks, expert as usize, &inputs[row..=row])[0],
                    );
                }
            }
        }
        self.output(out, outputs);
    }

    fn keep_outputs(&mut self, chunks: &[Chunk], x: Buffer) {
        let kept = rows_of(chunks).flat_map(|(chunk, rows)| rows.end - chunk.outputs..rows.end);
        self.buffers[x.0] = kept.map(|row| self.buffers[x.0][row].clone()).collect();
    }

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear) -> Result<&mut [f32], DeviceError> {
        self.read_back = apply(head, 0, &self.input(x)[rows]).concat();
        Ok(&mut self.read_back)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        for (cache, _) in self.caches.iter_mut().zip(&self.attention).filter(|(_, layer)| layer.group == group) {
            for slot in 0..PAGE_TOKENS {
                if let Some(entry) = cache.get(&(from, slot)).cloned() {
                    cache.insert((to, slot), entry);
                }
            }
        }
    }

    fn read(&mut self, x: Buffer) -> Result<&[f32], DeviceError> {
        self.read_back = self.input(Input(x, None)).concat();
        Ok(&self.read_back)
    }

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]) {
        self.buffers[x.0] = rows.chunks(width).map(<[f32]>::to_vec).collect();
    }
}
