//! What is derived from the forward pass, and what a loaded model gives besides logits.

use candor_kernels::{Format, KvType, Limits, Matrix};
use candor_models::gguf::Gguf;
use candor_models::{LoadedStage, Model, RopeOverrides, Spec};

use crate::batches::KINDS;
use crate::decoder::{distance, open};
use crate::harness::fixture;
use crate::in_process::{BackendKind, LOGIT_ROWS, TestModel, cpu};

const PER_LAYER: &str = "gemma4-edge.gguf";

fn spec(file: &Gguf) -> Spec {
    Spec::read(file, &RopeOverrides::default()).unwrap()
}

/// The output matrix, which some models share with their embeddings.
fn output_matrix(file: &Gguf) -> Matrix {
    let find = |name: &str| file.tensors().iter().find(|tensor| tensor.name == name);
    let tensor = find("output.weight").or(find("token_embd.weight")).unwrap();
    let format = Format::from_type_id(tensor.type_id).unwrap();
    Matrix::new(format, [1, tensor.dims[1], tensor.dims[0]], tensor.data.clone())
}

#[test]
fn the_stages_have_every_weight_of_the_file_once() {
    for name in KINDS.into_iter().filter(|name| *name != PER_LAYER) {
        let file = open(&fixture(name));
        let (spec, embedding) = (spec(&file), file.tensors().iter().find(|tensor| tensor.name == "token_embd.weight"));
        let tied = file.tensors().iter().all(|tensor| tensor.name != "output.weight");
        let on_host = if tied { 0 } else { embedding.unwrap().data.len() as u64 };
        let in_file: u64 = file.tensors().iter().map(|tensor| tensor.data.len() as u64).sum();
        // DeepSeek-V4's norms of its residual and of its queries, which are equally wide here, share one vector of ones.
        let ones = if name == "deepseek4.gguf" { (4 * spec.hidden_size() * size_of::<f32>()) as u64 } else { 0 };
        let (layers, bytes) = (spec.layer_count(), |layers| spec.stage(layers).needs.weights.bytes());
        assert_eq!(bytes(0..layers) + on_host, in_file + ones, "{name}");
        assert_eq!(spec.weights_bytes(), in_file + ones, "{name}");
        assert_eq!(bytes(0..1) + bytes(1..layers), bytes(0..layers) + ones, "{name}");
    }
}

#[test]
fn per_layer_embeddings_stay_on_the_host_and_shared_caches_on_one_device() {
    let file = open(&fixture(PER_LAYER));
    let bytes =
        |part: &str| file.tensors().iter().filter(|t| t.name.contains(part)).map(|t| t.data.len() as u64).sum::<u64>();
    // The norms of the values, in heads of two widths.
    let (spec, ones) = (spec(&file), (256 + 512) * size_of::<f32>() as u64);
    assert_eq!(spec.host_weights_bytes(), bytes("token_embd") + ones);
    assert_eq!(
        spec.stage(0..6).needs.weights.bytes() + bytes("per_layer_token_embd") + bytes("rope_freqs"),
        bytes("") + ones
    );

    assert_eq!((spec.tied_layers(), spec.sharing_layers()), (5, 3));
    let parted = TestModel::load(&file, &[(cpu(1), 2)], cpu(1), KvType::F16, 8).err().unwrap();
    assert!(parted.to_string().contains("part the layers 1..6, which share caches"), "{parted}");
}

#[test]
fn any_stage_warms_up_and_stages_must_make_up_the_model() {
    let file = open(&fixture("deepseek4.gguf"));
    let (described, limits) =
        (spec(&file), Limits { batch_tokens: 70, logit_rows: 2, sequences: 4, snapshots: 0, draft_tokens: 0 });
    let pages = vec![LoadedStage::warmup_pages(limits, 8); described.cache_groups(KvType::F16).len()];
    let load = |layers| LoadedStage::new(&described, layers, |needs| cpu(2).open(needs, KvType::F16, limits, &pages));
    for layers in [0..1, 1..3, 3..4] {
        load(layers).unwrap().warmup(&described, limits, 8).unwrap();
    }
    assert!(load(3..5).err().unwrap().to_string().contains("not among the model's 4"));
    let gap = Model::new(spec(&file), vec![load(0..1).unwrap(), load(2..4).unwrap()]);
    assert!(gap.err().unwrap().to_string().contains("[0..1, 2..4] are not the model's 4"));
}

/// The hidden states of a batch's output rows. The file's output matrix must make their logits of them.
pub fn hidden_states(name: &str, kind: BackendKind) -> Vec<f32> {
    let file = open(&fixture(name));
    let (mut test, head) = (TestModel::load(&file, &[], kind, KvType::F16, 40).unwrap(), output_matrix(&file));
    test.forward([(0, 0..20, 3), (1, 0..7, 0), (2, 0..9, 2)]).unwrap();
    let hidden = test.model.hidden_states(1..5).unwrap().to_vec();
    assert_eq!(hidden.len(), 4 * head.cols());

    let (mut weights, mut expected) = (vec![0.0; head.cols()], Vec::new());
    for (state, token) in hidden.chunks(head.cols()).flat_map(|state| (0..head.rows()).map(move |row| (state, row))) {
        head.decode_row(0, token, &mut weights);
        expected.push(weights.iter().zip(state).map(|(weight, value)| weight * value).sum::<f32>());
    }
    let error = distance(test.model.logits(1..5).unwrap(), &expected);
    assert!(error < 0.002, "{name}: {error}");

    for rows in [5..6, 0..LOGIT_ROWS + 1, 2..2] {
        assert!(test.model.hidden_states(rows.clone()).unwrap_err().to_string().contains("cannot be read"));
        assert!(test.model.logits(rows).unwrap_err().to_string().contains("cannot be read"));
    }
    test.forward([(0, 20..25, 0)]).unwrap();
    assert!(test.model.hidden_states(0..1).unwrap_err().to_string().contains("the batch has 0"));
    hidden
}

pub const HIDDEN_STATE_CASES: [&str; 3] = ["llama2.gguf", "qwen3moe.gguf", "deepseek4.gguf"];

#[test]
fn hidden_states_are_what_the_output_matrix_is_given() {
    for name in HIDDEN_STATE_CASES {
        let error = distance(&hidden_states(name, cpu(2)), &hidden_states(name, BackendKind::Reference));
        assert!(error < 0.005, "{name}: {error}");
    }
}
