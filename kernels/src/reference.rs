//! The plainest statement of every operation, for checking the fast back ends. It rounds nothing to fewer
//! than 32 bits, allocates freely and is far too slow to serve with.

use std::collections::HashMap;
use std::ops::Range;

use crate::batch::rows_of;
use crate::routing::Choice;
use crate::{
    Activation, Attention, Backend, Buffer, Chunk, DeviceError, FeedForward, Gated, Gating, Input, Layout, Linear,
    Matrix, Norm, Output, PAGE_TOKENS, PageId, Pairing, Pooling, Rope,
};

type Rows = Vec<Vec<f32>>;
/// A cache, one of its poolings, and a page and slot.
type PooledCell = (usize, usize, (PageId, usize));

/// What one token left in one cache, by head.
#[derive(Clone)]
struct Entry {
    keys: Rows,
    values: Rows,
}

pub struct Reference {
    attention: Vec<Attention>,
    caches: Vec<HashMap<(PageId, usize), Entry>>,
    /// Each token's values and gates.
    brought: HashMap<PooledCell, [Vec<f32>; 2]>,
    entries: HashMap<PooledCell, Vec<f32>>,
    buffers: Vec<Rows>,
    tokens: Vec<u32>,
    read_back: Vec<f32>,
}

impl Reference {
    pub fn new(layout: &Layout) -> Reference {
        Reference {
            attention: layout.attention.clone(),
            caches: vec![HashMap::new(); layout.attention.len()],
            buffers: vec![Rows::new(); layout.buffers.len()],
            brought: HashMap::new(),
            entries: HashMap::new(),
            tokens: Vec::new(),
            read_back: Vec::new(),
        }
    }

    fn input(&self, Input(buffer, norm): Input) -> Rows {
        self.buffers[buffer.0][..self.tokens.len()].iter().map(|row| normalized(row, norm)).collect()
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
    turned(normalized(head, norm), &attention.rope, position, 1.0)
}

/// `way` is -1 to turn back.
fn turned(mut head: Vec<f32>, rope: &Rope, position: usize, way: f32) -> Vec<f32> {
    let part = &mut head[rope.first..];
    for (pair, (cos, sin)) in rope.turns(position).map(|(cos, sin)| (cos, way * sin)).enumerate() {
        let (a, b) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        (part[a], part[b]) = (part[a] * cos - part[b] * sin, part[a] * sin + part[b] * cos);
    }
    head
}

/// The weight of each logit. A sink takes its share and is left out.
fn softmax(logits: Vec<f32>, sink: Option<f32>) -> impl Iterator<Item = f32> {
    let peak = logits.iter().copied().chain(sink).fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = logits.iter().copied().chain(sink).map(|logit| (logit - peak).exp()).sum();
    logits.into_iter().map(move |logit| (logit - peak).exp() / total)
}

/// One head's weighted sum of values, from pairs of a key and a value.
fn attended(attention: &Attention, head: usize, query: &[f32], position: usize, seen: &[[&[f32]; 2]]) -> Vec<f32> {
    let query = rotated(query, attention.query_norm.as_ref(), attention, position);
    let logits = seen.iter().map(|[key, _]| dot(&query, key) * attention.scale_at(position)).collect();
    let mut output = vec![0.0; attention.value_dim];
    for ([_, value], weight) in seen.iter().zip(softmax(logits, attention.sinks.as_ref().map(|sinks| sinks[head]))) {
        add(&mut output, weight, value);
    }
    output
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
        Activation::BoundedSilu(limit) => u.clamp(-limit, limit) * g.min(limit) * sigmoid(g.min(limit)),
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
        self.tokens = chunks.iter().flat_map(|chunk| chunk.tokens).copied().collect();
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
            let mut output = Vec::new();
            for (head, query) in self.buffers[queries.0][row].chunks(attention.key_dim).enumerate() {
                let kv_head = head / (attention.heads / attention.kv_heads);
                let seen: Vec<_> =
                    entries.iter().map(|entry| [&entry.keys[kv_head][..], &entry.values[kv_head]]).collect();
                output.extend(attended(attention, head, query, position, &seen));
            }
            if let Some(gate) = gate.map(|gate| &self.buffers[gate.0][row]) {
                let span = output.len() / gate.len();
                output.iter_mut().enumerate().for_each(|(i, value)| *value *= gate[i / span].exp().ln_1p());
            }
            outputs.push(output);
        }
        self.buffers[out.0] = outputs;
    }

    fn pool(&mut self, chunks: &[Chunk], cache: usize, index: usize, values_and_gates: [Buffer; 2]) {
        let layer = &self.attention[cache];
        let pooling = layer.poolings().nth(index).expect("the layer has this pooling");
        let (ratio, dim, width) = (pooling.ratio, pooling.attention.key_dim, pooling.width());
        for (row, chunk, position) in tokens(chunks) {
            let [values, mut gates] = values_and_gates.map(|buffer| self.buffers[buffer.0][row].clone());
            add(&mut gates, 1.0, &pooling.bias[position % ratio * width..]);
            self.brought.insert((cache, index, cell(chunk, layer, position)), [values, gates]);
            if (position + 1) % ratio == 0 {
                let first = position + 1 - ratio;
                let earlier = first.saturating_sub(if pooling.overlaps { ratio } else { 0 });
                let pooled = |column: usize| {
                    let of_token = |at: usize| {
                        let [values, gates] = &self.brought[&(cache, index, cell(chunk, layer, at))];
                        let column = if at < first { column } else { width - dim + column };
                        (values[column], gates[column])
                    };
                    let (values, gates): (Vec<f32>, Vec<f32>) = (earlier..=position).map(of_token).unzip();
                    dot(&values, &softmax(gates, None).collect::<Vec<_>>())
                };
                let (entry, attention) = ((0..dim).map(pooled).collect::<Vec<_>>(), &pooling.attention);
                let entry = rotated(&entry, attention.key_norm.as_ref(), attention, first);
                self.entries.insert((cache, index, pooling.cell(chunk, first / ratio)), entry);
            }
        }
    }

    fn attend_compressed(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, index: [Buffer; 2], out: Buffer) {
        let layer = &self.attention[cache];
        let attend = |(row, chunk, position): (usize, &Chunk, usize)| {
            let of_pooling = |(index, pooling): (usize, &Pooling)| -> Vec<&[f32]> {
                let entry = |entry| &self.entries[&(cache, index, pooling.cell(chunk, entry))][..];
                (0..pooling.finished(position)).map(entry).collect()
            };
            let mut pooled = layer.poolings().enumerate().map(of_pooling);
            let mut entries = pooled.next().unwrap_or_default();
            if let Some((indexer, keys)) = layer.indexer().zip(pooled.next()) {
                let ([queries, weights], heads) = (index.map(|x| &self.buffers[x.0][row]), &indexer.keys.attention);
                let queries: Rows =
                    queries.chunks(heads.key_dim).map(|query| rotated(query, None, heads, position)).collect();
                let score =
                    |key| dot(&queries.iter().map(|query| dot(query, key).max(0.0)).collect::<Vec<_>>(), weights);
                let mut scored: Vec<_> = keys.into_iter().map(|key| score(key) + 0.0).zip(entries).collect();
                scored.sort_by(|a, b| b.0.total_cmp(&a.0));
                entries = scored.into_iter().take(indexer.top).map(|(_, entry)| entry).collect();
            }
            let window = layer.first_visible(position)..=position;
            let window = window.map(|at| &self.caches[cache][&cell(chunk, layer, at)].keys[0][..]);
            let seen: Vec<_> = window.chain(entries).map(|key| [key; 2]).collect();
            let heads = self.buffers[queries.0][row].chunks(layer.key_dim).enumerate();
            let results = heads.map(|(head, query)| attended(layer, head, query, position, &seen));
            results.flat_map(|result| turned(result, &layer.rope, position, -1.0)).collect()
        };
        self.buffers[out.0] = tokens(chunks).map(attend).collect();
    }

    fn collapse(&mut self, streams: Buffer, gates: Buffer, gating: &Gating, out: Buffer) {
        self.buffers[gates.0].iter_mut().for_each(|gates| gating.open(gates));
        let read = |(streams, gates): (&Vec<f32>, &Vec<f32>)| {
            let mut sum = vec![0.0; streams.len() / gating.streams];
            streams.chunks(sum.len()).zip(gates).for_each(|(stream, gate)| add(&mut sum, *gate, stream));
            sum
        };
        self.buffers[out.0] = self.buffers[streams.0].iter().zip(&self.buffers[gates.0]).map(read).collect();
    }

    fn expand(&mut self, x: Buffer, gates: Option<Buffer>, count: usize, streams: Buffer) {
        let expand = |(row, x): (usize, &Vec<f32>)| {
            let Some(gates) = gates.map(|gates| &self.buffers[gates.0][row]) else { return x.repeat(count) };
            let stream = |to: usize| {
                let mut sum: Vec<f32> = x.iter().map(|value| value * gates[count + to]).collect();
                for (from, old) in self.buffers[streams.0][row].chunks(x.len()).enumerate() {
                    add(&mut sum, gates[(2 + from) * count + to], old);
                }
                sum
            };
            (0..count).flat_map(stream).collect()
        };
        self.buffers[streams.0] = self.input(Input(x, None)).iter().enumerate().map(expand).collect();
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
                experts.routing.choose(self.tokens[row], logits, &mut vec![0.0; 2 * logits.len()], &mut chosen);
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
