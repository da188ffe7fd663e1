//! Loads a model into the test's own process, on any back ends, with pages for a few sequences.

use std::ops::Range;
use std::process::Command;

use candor_kernels::cuda::{self, Gpu, GpuWeights};
use candor_kernels::{
    Allocation, Backend, BackendNeeds, Chunk, DeviceError, KvType, Limits, PAGE_TOKENS, PageId, Reference, ThreadPool,
    Tier, cpu,
};
use candor_models::gguf::Gguf;
use candor_models::{LoadedStage, Model, ModelError, RopeOverrides, Spec, Token};

#[derive(Clone)]
pub enum BackendKind {
    Cpu(Tier, ThreadPool),
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Cuda(Gpu),
    Reference,
}

pub fn cpu(threads: usize) -> BackendKind {
    BackendKind::Cpu(Tier::best(), ThreadPool::new(threads).unwrap())
}

impl BackendKind {
    pub fn open(
        &self,
        needs: &BackendNeeds,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<Box<dyn Backend>, DeviceError> {
        let allocation = Allocation { layout: &needs.layout, limits, kv, pages };
        match self {
            BackendKind::Cpu(tier, pool) => cpu::backend(*tier, pool, allocation),
            BackendKind::Cuda(gpu) => cuda::backend(&GpuWeights::load(gpu, &needs.weights)?, allocation, None),
            BackendKind::Reference => Ok(Box::new(Reference::new(allocation)?)),
        }
    }
}

pub const SEQUENCES: usize = 3;
pub const LOGIT_ROWS: usize = 4;

/// A sequence's slot, the positions to run, and how many of the last are outputs.
pub type Slice = (usize, Range<usize>, usize);

pub struct TestModel {
    pub model: Model,
    /// Each sequence's tokens, and its block tables.
    sequences: Vec<(Vec<Token>, Vec<Vec<PageId>>)>,
}

pub fn prompt(length: usize) -> Vec<Token> {
    (0..length as Token).map(|n| (n * n + 7 * n) % 251).collect()
}

impl TestModel {
    /// With the `leading` layers on other back ends than the `last`. A batch, and each sequence, may have `length`
    /// tokens. The first sequence is the [`prompt`], and each other starts further into it.
    pub fn load(
        file: &Gguf,
        leading: &[(BackendKind, usize)],
        last: BackendKind,
        kv: KvType,
        length: usize,
    ) -> Result<TestModel, ModelError> {
        let spec = Spec::read(file, &RopeOverrides::default())?;
        let (groups, pages) = (spec.cache_groups(kv).len(), length.div_ceil(PAGE_TOKENS));
        let limits = Limits {
            batch_tokens: length,
            logit_rows: LOGIT_ROWS,
            sequences: SEQUENCES,
            snapshots: 1,
            draft_tokens: 0,
        };
        let rest = spec.layer_count() - leading.iter().map(|(_, layers)| layers).sum::<usize>();
        let (mut stages, mut start, pools) = (Vec::new(), 0, vec![SEQUENCES * pages; groups]);
        for (kind, count) in leading.iter().chain([&(last, rest)]) {
            stages.push(LoadedStage::new(&spec, start..start + count, |needs| kind.open(needs, kv, limits, &pools))?);
            start += count;
        }
        let sequence = |slot: usize| {
            let table = (0..pages).rev().map(|page| PageId((page * SEQUENCES + slot) as u32)).collect();
            (prompt(length + slot)[slot..].to_vec(), vec![table; groups])
        };
        Ok(TestModel { model: Model::new(spec, stages)?, sequences: (0..SEQUENCES).map(sequence).collect() })
    }

    /// It allocates nothing of its own.
    pub fn forward<const N: usize>(&mut self, slices: [Slice; N]) -> Result<(), ModelError> {
        self.model.forward(&slices.map(|(sequence, positions, outputs)| {
            let (tokens, block_tables) = &self.sequences[sequence];
            Chunk { sequence, start: positions.start, tokens: &tokens[positions], block_tables, outputs, drafts: 0 }
        }))
    }

    /// Runs the first sequence up to each of `ends` in turn, and gives the logits there.
    pub fn logits_at(&mut self, ends: &[usize]) -> Result<Vec<Vec<f32>>, ModelError> {
        let batch = |(start, end): (usize, &usize)| {
            self.forward([(0, start..*end, 1)])?;
            Ok(self.model.logits(0..1)?.to_vec())
        };
        [0].into_iter().chain(ends.iter().copied()).zip(ends).map(batch).collect()
    }
}

/// Runs `body` in a process that runs no other test, and that `prepare` has given its variables.
pub fn isolated(prepare: impl FnOnce(Command) -> Command, body: impl FnOnce()) {
    const MARK: &str = "CANDOR_TEST_IS_ISOLATED";
    if std::env::var_os(MARK).is_some() {
        return body();
    }
    let (mut command, thread) = (Command::new(std::env::current_exe().unwrap()), std::thread::current());
    // A test's thread bears its name.
    command.args([thread.name().unwrap(), "--exact", "--include-ignored"]).env(MARK, "1");
    let output = prepare(command).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}
