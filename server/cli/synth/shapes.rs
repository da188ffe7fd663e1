//! The models that can be imitated.

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Name {
    /// Llama-3.2-1B
    #[value(name = "llama-1b")]
    Llama1b,
    /// Llama-3-8B
    #[value(name = "llama-8b")]
    Llama8b,
    /// Qwen3-0.6B
    #[value(name = "qwen3-0.6b")]
    Qwen3Small,
    /// Qwen3-30B-A3B, cut to 4 of its 48 layers and a third of its vocabulary
    Qwen3Moe,
    /// Qwen3.5-0.8B
    #[value(name = "qwen35-0.8b")]
    Qwen35Small,
    /// Gemma 4 E2B
    #[value(name = "gemma4-e2b")]
    Gemma4Edge,
}

pub(super) struct Shape {
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub hidden: usize,
    /// How many there are, and how many a token uses.
    pub experts: Option<(usize, usize)>,
    pub vocab: usize,
    pub context: usize,
    /// Whether the embeddings are the output matrix too.
    pub tied: bool,
    pub family: Family,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Plain,
    /// Three layers of every four are recurrent, with so many heads of [`RECURRENT_DIM`].
    DeltaNet {
        heads: usize,
    },
    /// Four layers of every five slide. The others' heads are twice as wide, and so are the MLPs of the last `shared`.
    Gemma4 {
        window: usize,
        shared: usize,
        per_layer_dim: usize,
    },
}

pub(super) const RECURRENT_DIM: usize = 128;
pub(super) const CONV_KERNEL: usize = 4;

impl Shape {
    pub fn is_recurrent(&self, layer: usize) -> bool {
        matches!(self.family, Family::DeltaNet { .. }) && layer % 4 < 3
    }

    pub fn slides(&self, layer: usize) -> bool {
        matches!(self.family, Family::Gemma4 { .. }) && layer % 5 < 4
    }

    pub fn shares_cache(&self, layer: usize) -> bool {
        matches!(self.family, Family::Gemma4 { shared, .. } if layer + shared >= self.layers)
    }

    /// That of the last layer is the full layers'.
    pub fn head_dim_of(&self, layer: usize) -> usize {
        self.head_dim << usize::from(matches!(self.family, Family::Gemma4 { .. }) && !self.slides(layer))
    }

    pub fn hidden_of(&self, layer: usize) -> usize {
        self.hidden << usize::from(self.shares_cache(layer))
    }
}

impl Name {
    pub fn shape(self) -> Shape {
        let llama = Shape {
            architecture: "llama",
            layers: 16,
            width: 2048,
            heads: 32,
            kv_heads: 8,
            head_dim: 64,
            hidden: 8192,
            experts: None,
            vocab: 128256,
            context: 131072,
            tied: true,
            family: Family::Plain,
        };
        let qwen = Shape { architecture: "qwen3", head_dim: 128, vocab: 151936, context: 40960, ..llama };
        match self {
            Name::Llama1b => llama,
            Name::Llama8b => Shape { layers: 32, width: 4096, head_dim: 128, hidden: 14336, tied: false, ..llama },
            Name::Qwen3Small => Shape { layers: 28, width: 1024, heads: 16, hidden: 3072, ..qwen },
            Name::Qwen3Moe => Shape {
                architecture: "qwen3moe",
                layers: 4,
                kv_heads: 4,
                hidden: 768,
                experts: Some((128, 8)),
                vocab: 49152,
                tied: false,
                ..qwen
            },
            Name::Qwen35Small => Shape {
                architecture: "qwen35",
                layers: 24,
                width: 1024,
                heads: 8,
                kv_heads: 2,
                head_dim: 256,
                hidden: 3584,
                vocab: 248320,
                context: 262144,
                family: Family::DeltaNet { heads: 16 },
                ..llama
            },
            Name::Gemma4Edge => Shape {
                architecture: "gemma4",
                layers: 35,
                width: 1536,
                heads: 8,
                kv_heads: 1,
                head_dim: 256,
                hidden: 6144,
                vocab: 262144,
                family: Family::Gemma4 { window: 512, shared: 20, per_layer_dim: 256 },
                ..llama
            },
        }
    }
}
