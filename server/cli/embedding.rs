//! llama-server's flags for embedders and rerankers. A file that says how it pools needs none of them.

use candor_models::gguf::Metadata;
use candor_models::{Pooling, Spec};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Embeddings")]
pub(super) struct EmbeddingArgs {
    /// Refuse to start unless the model gives embeddings or scores
    #[arg(long)]
    embeddings: bool,
    /// Replace the file's pooling, or give one to a file that has none: mean, cls, last or rank
    #[arg(long, value_name = "TYPE", value_parser = pooling)]
    pooling: Option<Pooling>,
    /// The same as --pooling rank
    #[arg(long, overrides_with = "pooling")]
    rerank: bool,
}

fn pooling(name: &str) -> Result<Pooling, &'static str> {
    let known = Pooling::ALL.into_iter().find(|pooling| pooling.to_string() == name);
    known.ok_or("expected mean, cls, last or rank: candor gives one result for each input")
}

pub(super) fn set_pooling(metadata: &mut Metadata, pooling: Pooling) {
    if let Ok(Some(architecture)) = metadata.string("general.architecture") {
        metadata.set(&format!("{architecture}.pooling_type"), pooling as u32);
    }
}

impl EmbeddingArgs {
    pub fn apply(&self, metadata: &mut Metadata) {
        if let Some(pooling) = self.pooling.or(self.rerank.then_some(Pooling::Rank)) {
            set_pooling(metadata, pooling);
        }
    }

    pub fn check(&self, spec: &Spec) -> Result<(), &'static str> {
        match self.embeddings && spec.embedder().is_none() {
            true => {
                Err("--embeddings: the file does not say how it pools, as an embedding model's does. Add --pooling \
                         last or mean, as its model card says")
            }
            false => Ok(()),
        }
    }
}
