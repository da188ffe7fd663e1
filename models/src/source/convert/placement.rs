//! Where a checkpoint's tensors go in a GGUF.

/// One module, whose `weight` and `bias` keep those names.
pub(super) struct TensorPlace {
    pub from: String,
    pub to: String,
    pub is_needed: bool,
    pub change: TensorChange,
}

/// What is done to a tensor besides rounding it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TensorChange {
    None,
    /// Llama's queries and keys have heads of this size, which a GGUF holds with their two halves interleaved.
    InterleaveHeads(usize),
    /// RoBERTa's positions start after its padding token's id.
    SkipRows(usize),
    /// Gemma's norms multiply by one more than their weights.
    AddOne,
}

/// A module's names in the checkpoint and in a GGUF, and whether every model of the family has it.
pub(super) type ModuleNames = (&'static str, &'static str, bool);

/// The modules outside the layers, and then those of each layer, whose names start with `prefix` and its number.
pub(super) fn places(whole: &[ModuleNames], (prefix, layers): (&str, u32), layer: &[ModuleNames]) -> Vec<TensorPlace> {
    let place = |from, to, is_needed| TensorPlace { from, to, is_needed, change: TensorChange::None };
    let of_layer = |index| {
        layer.iter().map(move |(from, to, needed)| {
            place(format!("{prefix}.{index}.{from}"), format!("blk.{index}.{to}"), *needed)
        })
    };
    let outside = whole.iter().map(|&(from, to, needed)| place(from.into(), to.into(), needed));
    outside.chain((0..layers).flat_map(of_layer)).collect()
}

/// The tensors of one kind of checkpoint.
pub(super) struct CheckpointLayout {
    pub model_type: String,
    /// The embedding comes first.
    pub places: Vec<TensorPlace>,
    /// What a checkpoint may have before those names, depending on the class that saved it.
    pub prefixes: &'static [&'static str],
    /// How the names of tensors start that no served model reads.
    pub unused: Vec<&'static str>,
}

impl CheckpointLayout {
    /// A tensor's name as the places have it, unless it is unused.
    pub fn usual_name(&self, name: &str) -> Option<String> {
        let name = self.prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        // Older checkpoints store the RoPE frequencies, which follow from the configuration.
        let is_used =
            !name.ends_with("rotary_emb.inv_freq") && !self.unused.iter().any(|start| name.starts_with(start));
        is_used.then(|| name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))
    }
}
