//! The plainest statement of every operation, for checking the fast back ends. It rounds nothing to fewer
//! than 32 bits, allocates freely and is far too slow to serve with.

mod arithmetic;

use std::collections::HashMap;
use std::ops::Range;

use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{
    Allocation, Attention, Backend, Buffer, CacheId, CausalConv, Chunk, CompressedKv, ExpertPick, Factor,
    GateActivation, HcWeights, Input, KvCache, LayerNorm, Linear, Matrix, Mlp, Output, PAGE_TOKENS, PageId,
    RecurrentState, RmsNorm, Router, Scan, StateSlot,
};
pub(crate) use arithmetic::distance;
use arithmetic::{
    add, apply, apply_mlp, apply_rope, attended, capped, convolved, dot, gated, layer_normalized, normalized, rotated,
    scan_step, softmax,
};

type PlainRows = Vec<Vec<f32>>;
/// A cache, and a page and slot in it.
type CacheCell = (CacheId, (PageId, usize));

/// What one token or compressed entry left in one cache, by head.
#[derive(Clone)]
struct CachedHeads {
    keys: PlainRows,
    values: PlainRows,
}

pub struct Reference {
    batch: FlatBatch,
    /// Those of each chunk that the batch began with.
    block_tables: Vec<Vec<Vec<PageId>>>,
    caches: Vec<KvCache>,
    cached: HashMap<CacheCell, CachedHeads>,
    /// The values and gates that each token brought to a compressor.
    brought: HashMap<CacheCell, [Vec<f32>; 2]>,
    states: HashMap<(StateSlot, CacheId), Vec<f32>>,
    /// Each sequence's state as its drafts find it, and what they brought in a buffer.
    draft_states: HashMap<(StateSlot, CacheId), Vec<f32>>,
    draft_inputs: HashMap<(usize, CacheId, usize), PlainRows>,
    buffers: Vec<PlainRows>,
    picks: Vec<ExpertPick>,
    read_back: Vec<f32>,
}

impl Reference {
    pub fn new(allocation: Allocation) -> Result<Reference> {
        Ok(Reference {
            batch: FlatBatch::new(allocation)?,
            block_tables: Vec::new(),
            caches: allocation.layout.caches.clone(),
            cached: HashMap::new(),
            brought: HashMap::new(),
            states: HashMap::new(),
            draft_states: HashMap::new(),
            draft_inputs: HashMap::new(),
            buffers: vec![PlainRows::new(); allocation.layout.buffers.len()],
            picks: Vec::new(),
            read_back: Vec::new(),
        })
    }

    /// A row's block tables and position.
    fn place(&self, row: usize) -> (&[Vec<PageId>], usize) {
        let (chunk, position) = self.batch.place(row);
        (&self.block_tables[chunk.chunk], position)
    }

    /// The tokens, or the compressed entries, that a row sees in a cache.
    fn visible(&self, cache: &KvCache, row: usize) -> Vec<&CachedHeads> {
        let (tables, position) = self.place(row);
        let last = cache.visible_end(position, self.batch.place(row).0.positions().end) - 1;
        let entries = cache.first_visible(position)..cache.finished(last);
        entries.map(|entry| &self.cached[&(cache.id, cache.cell(tables, entry))]).collect()
    }

    /// The state that a row finds.
    fn state(&mut self, RecurrentState { id, floats }: RecurrentState, row: usize) -> &mut Vec<f32> {
        let (chunk, position) = self.batch.place(row);
        let key = (StateSlot(chunk.sequence), id);
        if position == 0 {
            self.states.remove(&key);
        }
        let state = self.states.entry(key).or_insert_with(|| vec![0.0; floats]);
        if row < chunk.certain_rows().end {
            return state;
        }
        if row == chunk.certain_rows().end {
            self.draft_states.remove(&key);
        }
        self.draft_states.entry(key).or_insert_with(|| state.clone())
    }

    fn input(&self, x: Input) -> PlainRows {
        self.rows_of(x, 0..self.batch.rows())
    }

    fn rows_of(&self, Input(buffer, norm): Input, rows: Range<usize>) -> PlainRows {
        self.buffers[buffer.0][rows].iter().map(|row| normalized(row, norm)).collect()
    }

    fn output(&mut self, out: Output, rows: PlainRows) {
        match out {
            Output::Set(buffer) => self.buffers[buffer.0] = rows,
            Output::Add(buffer) => {
                self.buffers[buffer.0].iter_mut().zip(rows).for_each(|(sum, row)| add(sum, 1.0, &row))
            }
        }
    }
}

impl Backend for Reference {
    fn begin(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.block_tables = chunks.iter().map(|chunk| chunk.block_tables.to_vec()).collect();
        self.batch.set(chunks)
    }

    fn embed(&mut self, table: &Matrix, scale: f32, out: Buffer) {
        let look_up = |token: &u32| {
            let mut row = vec![0.0; table.cols()];
            table.decode_row(0, *token as usize, &mut row);
            row.iter().map(|value| value * scale).collect()
        };
        self.buffers[out.0] = self.batch.tokens().iter().map(look_up).collect();
    }

    fn rms_norm(&mut self, x: Buffer, norm: &RmsNorm, out: Output) {
        let each_run =
            |row: &Vec<f32>| row.chunks(norm.weight.len()).flat_map(|run| normalized(run, Some(norm))).collect();
        self.output(out, self.input(Input(x, None)).iter().map(each_run).collect());
    }

    fn layer_norm(&mut self, x: Buffer, norm: &LayerNorm) {
        self.buffers[x.0] = self.input(Input(x, None)).iter().map(|row| layer_normalized(row, norm)).collect();
    }

    fn multiply(&mut self, x: Buffer, columns: Range<usize>, factor: Factor, out: Output) {
        let product = |(row, values): (usize, &Vec<f32>)| match factor {
            Factor::Scalar(weight) => values[columns.clone()].iter().map(|value| value * weight[0]).collect(),
            Factor::Gate(gate, activation) => gated(&values[columns.clone()], &self.buffers[gate.0][row], activation),
        };
        self.output(out, self.input(Input(x, None)).iter().enumerate().map(product).collect());
    }

    fn matmul(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        let inputs = self.input(x);
        for (linear, out) in targets {
            self.output(*out, apply(linear, 0, &inputs));
        }
    }

    fn matmul_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        let linear = Linear::from(stack.clone());
        let project = |row: &Vec<f32>| {
            let heads = row.chunks(row.len() / stack.parts()).map(|head| head.split_at(stack.cols())).enumerate();
            heads.flat_map(|(part, (lead, rest))| [&apply(&linear, part, &[lead.to_vec()])[0], rest].concat()).collect()
        };
        self.buffers[out.0] = self.input(Input(x, None)).iter().map(project).collect();
    }

    fn store_kv(&mut self, cache: &KvCache, keys: Buffer, values: Buffer) {
        for row in 0..self.batch.rows() {
            let (tables, position) = self.place(row);
            let heads = self.buffers[keys.0][row].chunks(cache.key_dim);
            let keys: PlainRows = heads.map(|key| rotated(key, cache.key_norm.as_ref(), cache, position)).collect();
            let value = |value: &[f32]| normalized(value, cache.value_norm.as_ref());
            let values = match cache.latent {
                true => keys.iter().map(|key| key[..cache.value_dim].to_vec()).collect(),
                false => self.buffers[values.0][row].chunks(cache.value_dim).map(value).collect(),
            };
            self.cached.insert((cache.id, cache.cell(tables, position)), CachedHeads { keys, values });
        }
    }

    fn attend(
        &mut self,
        _: &[Chunk],
        attention: &Attention,
        cache: &KvCache,
        queries: Buffer,
        gate: Option<(Buffer, GateActivation)>,
        out: Buffer,
    ) {
        let mut outputs = PlainRows::new();
        for row in 0..self.batch.rows() {
            let (seen, mut output) = (self.visible(cache, row), Vec::new());
            for query in self.buffers[queries.0][row].chunks(cache.key_dim).enumerate() {
                output.extend(attended((attention, cache), query, self.place(row).1, &seen));
            }
            if let Some((gate, activation)) = gate {
                output = gated(&output, &self.buffers[gate.0][row], activation);
            }
            outputs.push(output);
        }
        self.buffers[out.0] = outputs;
    }

    fn compress(&mut self, cache: &KvCache, values_and_gates: [Buffer; 2]) {
        let compressor = cache.compressor.as_ref().expect("the cache has a compressor");
        let (ratio, dim, width) = (compressor.ratio, cache.key_dim, cache.compressor_width());
        for row in 0..self.batch.rows() {
            let (chunk, position) = self.batch.place(row);
            let tables = &self.block_tables[chunk.chunk];
            let token = |at: usize| (cache.id, (tables[compressor.state_group][at / PAGE_TOKENS], at % PAGE_TOKENS));
            let [values, mut gates] = values_and_gates.map(|buffer| self.buffers[buffer.0][row].clone());
            add(&mut gates, 1.0, &compressor.bias[position % ratio * width..]);
            self.brought.insert(token(position), [values, gates]);
            if (position + 1) % ratio != 0 {
                continue;
            }
            let first = position + 1 - ratio;
            let earlier = first.saturating_sub(if compressor.overlaps { ratio } else { 0 });
            let mut entry = Vec::new();
            for column in 0..dim {
                let (mut values, mut gates) = (Vec::new(), Vec::new());
                for at in earlier..=position {
                    let column = if at < first { column } else { width - dim + column };
                    let [value, gate] = self.brought[&token(at)].each_ref().map(|brought| brought[column]);
                    values.push(value);
                    gates.push(gate);
                }
                entry.push(dot(&values, &softmax(gates, None).collect::<Vec<_>>()));
            }
            let keys = vec![rotated(&entry, cache.key_norm.as_ref(), cache, first)];
            let cell = (cache.id, cache.cell(tables, first / ratio));
            self.cached.insert(cell, CachedHeads { values: keys.clone(), keys });
        }
    }

    fn attend_compressed(
        &mut self,
        _: &[Chunk],
        attention: &Attention,
        window: &KvCache,
        compressed: Option<&CompressedKv>,
        [queries, index_queries, index_weights]: [Buffer; 3],
        out: Buffer,
    ) {
        let mut outputs = PlainRows::new();
        for row in 0..self.batch.rows() {
            let position = self.place(row).1;
            let mut entries = compressed.map_or(Vec::new(), |compressed| self.visible(&compressed.entries, row));
            if let Some(indexer) = compressed.and_then(|compressed| compressed.indexer.as_ref()) {
                let heads = self.buffers[index_queries.0][row].chunks(indexer.keys.key_dim);
                let norm = indexer.queries.query_norm.as_ref();
                let heads: PlainRows = heads.map(|query| rotated(query, norm, &indexer.keys, position)).collect();
                let score = |key: &CachedHeads| {
                    let relu: Vec<_> = heads.iter().map(|query| dot(query, &key.keys[0]).max(0.0)).collect();
                    dot(&relu, &self.buffers[index_weights.0][row]) + 0.0
                };
                let mut scored: Vec<_> = self.visible(&indexer.keys, row).into_iter().map(score).zip(entries).collect();
                scored.sort_by(|a, b| b.0.total_cmp(&a.0));
                entries = scored.into_iter().take(indexer.top_k).map(|(_, entry)| entry).collect();
            }
            let (seen, mut output) = ([self.visible(window, row), entries].concat(), Vec::new());
            for query in self.buffers[queries.0][row].chunks(window.key_dim).enumerate() {
                let result = attended((attention, window), query, position, &seen);
                output.extend(apply_rope(result, &window.rope, position, -1.0));
            }
            outputs.push(output);
        }
        self.buffers[out.0] = outputs;
    }

    fn causal_conv(&mut self, conv: &CausalConv, x: Buffer) {
        for (row, values) in self.input(Input(x, None)).iter().enumerate() {
            self.buffers[x.0][row] = convolved(conv, self.state(conv.state(), row), values);
        }
    }

    fn scan(&mut self, scan: &Scan, inputs: [Buffer; 4], out: Buffer) {
        let (inputs, rows) = (inputs.map(|input| self.input(Input(input, None))), 0..self.batch.rows());
        let step = |row| scan_step(scan, self.state(scan.state(), row), inputs.each_ref().map(|rows| &rows[row][..]));
        self.buffers[out.0] = rows.map(step).collect();
    }

    fn save_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        for (chunk, x) in self.batch.chunks().iter().flat_map(|chunk| buffers.iter().map(move |x| (chunk, x.0))) {
            let rows = &self.buffers[x][chunk.certain_rows().end..chunk.rows.end];
            self.draft_inputs.insert((chunk.sequence, id, x), rows.to_vec());
        }
    }

    fn restore_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        for &Buffer(x) in buffers {
            let chunks = self.batch.chunks().iter();
            let rows = chunks.flat_map(|chunk| &self.draft_inputs[&(chunk.sequence, id, x)][..chunk.rows.len()]);
            self.buffers[x] = rows.cloned().collect();
        }
    }

    fn hc_pre(&mut self, residual: Buffer, mixes: Buffer, weights: &HcWeights, out: Buffer) {
        self.buffers[mixes.0].iter_mut().for_each(|mixes| weights.sinkhorn(mixes));
        let read = |(residual, mixes): (&Vec<f32>, &Vec<f32>)| {
            let mut sum = vec![0.0; residual.len() / weights.hc_mult];
            residual.chunks(sum.len()).zip(mixes).for_each(|(stream, pre)| add(&mut sum, *pre, stream));
            sum
        };
        self.buffers[out.0] = self.buffers[residual.0].iter().zip(&self.buffers[mixes.0]).map(read).collect();
    }

    fn hc_post(&mut self, x: Buffer, mixes: Option<Buffer>, hc_mult: usize, residual: Buffer) {
        let update = |(row, x): (usize, &Vec<f32>)| {
            let Some(mixes) = mixes.map(|mixes| &self.buffers[mixes.0][row]) else { return x.repeat(hc_mult) };
            let stream = |to: usize| {
                let mut sum: Vec<f32> = x.iter().map(|value| value * mixes[hc_mult + to]).collect();
                for (from, old) in self.buffers[residual.0][row].chunks(x.len()).enumerate() {
                    add(&mut sum, mixes[(2 + from) * hc_mult + to], old);
                }
                sum
            };
            (0..hc_mult).flat_map(stream).collect()
        };
        self.buffers[residual.0] = self.input(Input(x, None)).iter().enumerate().map(update).collect();
    }

    fn route(&mut self, x: Input, Router { logits, routing }: &Router) {
        let logits = apply(logits, 0, &self.input(x));
        self.picks = vec![ExpertPick::default(); logits.len() * routing.used];
        for ((logits, token), picks) in logits.iter().zip(self.batch.tokens()).zip(self.picks.chunks_mut(routing.used))
        {
            routing.choose(*token, logits, &mut vec![0.0; 2 * logits.len()], picks);
        }
    }

    fn feed_forward(&mut self, x: Input, dense: Option<&Mlp>, experts: Option<&Mlp>, out: Output) {
        let inputs = self.input(x);
        let mut outputs = match dense {
            Some(dense) => apply_mlp(dense, 0, &inputs),
            None => inputs.iter().map(|input| vec![0.0; input.len()]).collect(),
        };
        if let Some(experts) = experts {
            for (row, picks) in self.picks.chunks(self.picks.len() / inputs.len()).enumerate() {
                for ExpertPick { expert, weight } in picks {
                    add(&mut outputs[row], *weight, &apply_mlp(experts, *expert as usize, &inputs[row..=row])[0]);
                }
            }
        }
        self.output(out, outputs);
    }

    fn keep_outputs(&mut self, _: &[Chunk], buffers: &[Buffer]) {
        for x in buffers {
            let kept = self.batch.chunks().iter().flat_map(|chunk| chunk.output_rows());
            self.buffers[x.0] = kept.map(|row| self.buffers[x.0][row].clone()).collect();
        }
        self.batch.keep_outputs();
    }

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear, cap: Option<f32>) -> Result<&mut [f32]> {
        self.batch.check_readable(&rows)?;
        self.read_back = apply(head, 0, &self.rows_of(x, rows)).concat();
        self.read_back.iter_mut().for_each(|logit| *logit = capped(*logit, cap));
        Ok(&mut self.read_back)
    }

    fn hidden_states(&mut self, x: Input, rows: Range<usize>) -> Result<&mut [f32]> {
        self.batch.check_readable(&rows)?;
        self.read_back = self.rows_of(x, rows).concat();
        Ok(&mut self.read_back)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        for cache in self.caches.iter().filter(|cache| cache.group == group && cache.compressor.is_none()) {
            for slot in 0..PAGE_TOKENS {
                if let Some(heads) = self.cached.get(&(cache.id, (from, slot))).cloned() {
                    self.cached.insert((cache.id, (to, slot)), heads);
                }
            }
        }
    }

    fn copy_state(&mut self, from: StateSlot, to: StateSlot) -> Result<()> {
        let own = self.states.iter().filter(|((slot, _), _)| *slot == from);
        let copies: Vec<_> = own.map(|((_, id), state)| ((to, *id), state.clone())).collect();
        self.states.extend(copies);
        Ok(())
    }

    fn read(&mut self, x: Buffer) -> Result<&[f32]> {
        self.read_back = self.input(Input(x, None)).concat();
        Ok(&self.read_back)
    }

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]) {
        self.buffers[x.0] = rows.chunks(width).map(<[f32]>::to_vec).collect();
    }

    fn read_picks(&mut self) -> Result<&[ExpertPick]> {
        Ok(&self.picks)
    }

    fn write_picks(&mut self, picks: &[ExpertPick], experts: usize) -> Result<()> {
        self.batch.check_picks(picks, experts, experts)?;
        self.picks = picks.to_vec();
        Ok(())
    }
}
