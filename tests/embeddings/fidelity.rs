//! Vectors and scores beside those of sentence-transformers, transformers and candle, from every kind of file.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{nomic_bert, xlm_roberta};
use candor_models::gguf::{self, Gguf, Writer};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{convert_and_serve, dot, embed, embedder, floats, vectors};
use crate::harness::{Server, TempFile, refusal, rewrite};

pub const CASES: [&str; 6] = ["bert", "xlm-roberta-reranker", "nomic-bert", "gemma", "qwen3", "qwen3-reranker"];

/// The least cosine with an expected vector, and the most by which a score may be off.
#[derive(Clone, Copy)]
pub struct Tolerance(f64, f64);
pub const UNROUNDED: Tolerance = Tolerance(0.99999, 0.01);
const Q8_0: Tolerance = Tolerance(0.999, 0.15);

pub fn expected(name: &str) -> Value {
    serde_json::from_slice(&fs::read(embedder(&format!("{name}.json"))).unwrap()).unwrap()
}

fn gguf(name: &str) -> String {
    embedder(&format!("{name}.gguf"))
}

/// By the documents' order.
fn scores(server: &Server, case: &Value) -> (Vec<f64>, Value) {
    let reply = server.post("/v1/rerank", &json!({"query": case["query"], "documents": case["texts"]})).ok();
    let mut results = reply["results"].as_array().unwrap().clone();
    results.sort_by_key(|result| result["index"].as_u64());
    (results.iter().map(|result| result["relevance_score"].as_f64().unwrap()).collect(), reply)
}

#[track_caller]
pub fn agree(name: &str, server: &Server, case: &Value, Tolerance(cosine, distance): Tolerance) {
    let reply = if case["scores"].is_array() {
        let ((found, reply), wanted) = (scores(server, case), floats(&case["scores"]));
        assert!(
            found.len() == 4 && found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < distance),
            "{name}: {found:?} for {wanted:?}"
        );
        reply
    } else {
        let reply = server.post("/v1/embeddings", &json!({"input": case["texts"]})).ok();
        let cosines = Vec::from_iter(
            vectors(&reply).iter().zip(0..).map(|(found, n)| dot(found, &floats(&case["embeddings"][n]))),
        );
        assert!(
            cosines.len() == 4 && cosines.iter().all(|found| (cosine..1.0001).contains(found)),
            "{name}: {cosines:?}"
        );
        for n in 0..4 {
            assert_eq!(
                server.post("/tokenize", &json!({"prompt": case["texts"][n]})).ok()["tokens"],
                case["tokens"][n],
                "{name}"
            );
        }
        reply
    };
    let tokens: usize = case["tokens"].as_array().unwrap().iter().map(|tokens| tokens.as_array().unwrap().len()).sum();
    assert_eq!(reply["usage"]["prompt_tokens"], tokens, "{name}");
}

#[test]
fn the_files_of_llama_cpp_and_their_checkpoints_agree_with_transformers() {
    for name in CASES {
        agree(name, &Server::start(&gguf(name), &[]), &expected(name), UNROUNDED);
        let converted = convert_and_serve(&embedder(name));
        let rounded = rounded_as(&gguf(name), converted.0.get("/props").ok()["model_path"].as_str().unwrap());
        let (oracle, mut case) = (Server::start(&rounded, &[]), expected(name));
        match case["scores"].is_array() {
            true => case["scores"] = json!(scores(&oracle, &case).0),
            false => case["embeddings"] = json!(embed(&oracle, case["texts"].clone())),
        }
        agree(name, &converted.0, &case, UNROUNDED);
    }
}

/// A copy of a file in which candle has rounded the tensors that are Q8_0 in another. Rounding moves a narrow random model
/// by enough to hide a small mistake, so a conversion is held to this.
fn rounded_as(model: &str, other: &str) -> TempFile {
    let values = |path: &str, name: &str| {
        let mut file = fs::File::open(path).unwrap();
        let content = Content::read(&mut file).unwrap();
        content.tensor(&mut file, name, &Device::Cpu).unwrap().dequantize(&Device::Cpu).unwrap()
    };
    rewrite(model, |file| {
        for own in Gguf::open(Path::new(other)).unwrap().tensors() {
            // llama.cpp keeps only the rows of a reranker's output that it scores with.
            let name = if own.name == "output.weight" { "cls.output.weight" } else { &own.name };
            let wanted = values(model, name);
            let dims = Vec::from_iter(wanted.dims().iter().rev().copied());
            let data = if gguf::type_name(own.type_id) == "Q8_0" {
                QTensor::quantize(&wanted, GgmlDType::Q8_0).unwrap().data().unwrap().to_vec()
            } else {
                // llama.cpp's converter adds Gemma's 1 to a norm in f16, which rounds by up to this.
                let error = (values(other, &own.name) - wanted).unwrap().abs().unwrap().max_all().unwrap();
                assert!(error.to_scalar::<f32>().unwrap() <= 1.0 / 2048.0, "{}", own.name);
                own.data.to_vec()
            };
            file.set_tensor(name, &dims, own.type_id, data);
        }
        file
    })
}

#[test]
fn yarns_keys_change_the_vectors_of_the_encoders_that_have_rope() {
    for (name, architecture) in [("nomic-bert", "nomic-bert"), ("gemma", "gemma-embedding")] {
        let vector = |keys: &[&str]| {
            let keys =
                keys.iter().map(|key| format!("--override-kv={architecture}.rope.scaling.{key}")).collect::<Vec<_>>();
            let server = Server::start(&gguf(name), &Vec::from_iter(keys.iter().map(String::as_str)));
            embed(&server, expected(name)["texts"].clone()).concat()
        };
        let yarn = ["type=str:yarn", "factor=float:4", "original_context_length=int:256"];
        let usual = vector(&yarn);
        assert_ne!(usual, vector(&[]));
        for key in ["factor=float:8", "yarn_beta_fast=float:4", "yarn_beta_slow=float:8", "yarn_attn_factor=float:1.6"]
        {
            assert_ne!(usual, vector(&[&yarn[..], &[key]].concat()), "{name} {key}");
        }
    }
}

#[test]
fn real_models_agree_with_transformers() {
    for (name, case) in expected("real").as_object().unwrap() {
        agree(name, &Server::start(&format!("hf:{name}"), &[]), case, Q8_0);
    }
}

#[test]
fn candle_agrees_on_the_families_that_have_no_real_weights_here() {
    let weights = |name: &str| {
        let bytes = fs::read(embedder(&format!("{name}/model.safetensors"))).unwrap();
        VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu).unwrap()
    };
    let ids = |tokens: &Value| {
        Tensor::new(vec![Vec::from_iter(floats(tokens).into_iter().map(|id| id as u32))], &Device::Cpu).unwrap()
    };

    let mut case = expected("nomic-bert");
    let config =
        nomic_bert::Config { vocab_size: 64, n_embd: 64, n_head: 2, n_layer: 2, n_inner: 96, ..Default::default() };
    let model = nomic_bert::NomicBertModel::load(weights("nomic-bert"), &config).unwrap();
    for n in 0..4 {
        let mean = model.forward(&ids(&case["tokens"][n]), None, None).unwrap().mean(1).unwrap();
        case["embeddings"][n] = json!(nomic_bert::l2_normalize(&mean).unwrap().to_vec2::<f32>().unwrap()[0]);
    }
    agree("nomic-bert", &Server::start(&gguf("nomic-bert"), &[]), &case, UNROUNDED);

    let name = "xlm-roberta-reranker";
    let (mut case, mut config) = (expected(name), expected(&format!("{name}/config")));
    config["position_embedding_type"] = json!("absolute");
    let config = serde_json::from_str(&config.to_string()).unwrap();
    let model = xlm_roberta::XLMRobertaForSequenceClassification::new(1, &config, weights(name)).unwrap();
    for n in 0..4 {
        let ids = ids(&case["tokens"][n]);
        let score = model.forward(&ids, &ids.ones_like().unwrap(), &ids.zeros_like().unwrap()).unwrap();
        case["scores"][n] = json!(score.to_vec2::<f32>().unwrap()[0][0]);
    }
    agree(name, &Server::start(&gguf(name), &[]), &case, UNROUNDED);
}

#[test]
fn a_text_has_one_vector_whatever_its_batch_and_its_threads() {
    let texts = Vec::from_iter((0..150).map(|n| "the pilot waits. ".repeat(1 + n * 7 % 40) + &"ab"[n % 2..]));
    for name in ["bert", "gemma", "qwen3"] {
        let (alone, together) = (Server::start(&gguf(name), &[]), Server::start(&gguf(name), &["--threads", "3"]));
        let halves = std::thread::scope(|scope| {
            let requests = [&texts[..75], &texts[75..]].map(|half| scope.spawn(|| embed(&together, half.to_vec())));
            requests.map(|request| request.join().unwrap()).concat()
        });
        assert!(together.metric("llamacpp:n_busy_slots_per_decode") > 1.0, "{name}");
        (0..150).step_by(13).for_each(|n| assert_eq!(embed(&alone, &*texts[n])[0], halves[n], "{name}"));
    }
}

#[test]
fn a_decoders_mean_goes_on_across_passes() {
    // Its states do not depend on later tokens, so the mean is that of the last state of each prefix.
    let tokens = Vec::from_iter((0..530).map(|n| n * 7 % 250));
    let raw = |pooling, input: Vec<&[u32]>| {
        let server = Server::start(&gguf("qwen3"), &["--pooling", pooling]);
        vectors(&server.post("/v1/embeddings", &json!({"input": input, "normalize": false})).ok())
    };
    let (means, lasts) = (raw("mean", vec![&tokens, &tokens[..529]]), raw("last", vec![&tokens]));
    let wanted = means[1].iter().zip(&lasts[0]).map(|(mean, last)| (529.0 * mean + last) / 530.0);
    assert!(means[0].iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() < 1e-4));
}

#[test]
fn ollamas_blobs_agree_too() {
    let source = Gguf::open(Path::new(&gguf("gemma"))).unwrap();
    let (mut blob, file) = (Writer::default(), TempFile::new("blob", ""));
    for (key, value) in source.metadata().iter() {
        blob.set(&key.replace("gemma-embedding.", "gemma3."), value.clone());
    }
    for tensor in source.tensors() {
        let name =
            tensor.name.replace("dense_2", "dense.0").replace("dense_3", "dense.1").replace("output_norm", "norm");
        blob.set_tensor(&name, &tensor.dims, tensor.type_id, tensor.data.to_vec());
    }
    blob.set("general.architecture", "gemma3").write(Path::new(&*file)).unwrap();
    agree("gemma3", &Server::start(&file, &[]), &expected("gemma"), UNROUNDED);

    const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
    let name = "xlm-roberta-reranker";
    let table = Gguf::open(Path::new(&gguf(name))).unwrap().metadata().get(CHARSMAP).cloned();
    let Some(gguf::Value::Array(table)) = table else { panic!("the file has no table") };
    let bytes = Vec::from_iter(table.iter().map(|byte| byte.as_integer().unwrap() as u8));
    let letters = Vec::from_iter(BASE64_STANDARD.encode(&bytes).chars().map(String::from));
    agree(
        name,
        &Server::start(&rewrite(&gguf(name), |file| file.set(CHARSMAP, letters)), &[]),
        &expected(name),
        UNROUNDED,
    );
    let cut_short = rewrite(&gguf(name), |file| file.set(CHARSMAP, bytes[..100].to_vec()));
    assert!(refusal(&["plan", "--model", &cut_short], b"").contains("precompiled_charsmap is not a table"));
}

#[test]
fn a_file_that_cannot_give_right_results_is_refused_with_the_remedy() {
    let refused = |model: &str, flags: &[&str], words: &str| {
        let message = refusal(&[&["plan", "--model", model], flags].concat(), b"");
        assert!(message.contains(words), "{message}");
    };
    let unpooled = rewrite(&gguf("bert"), |file| file.remove("bert.pooling_type"));
    refused(&unpooled, &[], "--pooling mean, cls or last");
    agree("bert", &Server::start(&unpooled, &["--embedding", "--pooling", "cls"]), &expected("bert"), UNROUNDED);
    refused(&gguf("bert"), &["--rerank"], "gives no scores");
    refused(&gguf("bert"), &["--pooling", "none"], "one result for each input");
    refused(&gguf("bert"), &["--rope-scaling", "linear", "--rope-scale", "2"], "no layer has RoPE");
    refused(&gguf("bert"), &["--override-kv", "bert.context_length=int:2048"], "only 1024 positions");
    refused(&gguf("nomic-bert"), &["--override-kv", "nomic-bert.rope.unheard_of=int:1"], "rope.unheard_of");
    refused(
        &rewrite(&gguf("xlm-roberta-reranker"), |file| file.remove_tensor("cls.weight")),
        &[],
        "scores would be wrong",
    );
    refused(&gguf("qwen3"), &["--pooling", "cls"], "sees no other");
    let bare = rewrite(&gguf("gemma"), |file| file.remove_tensor("dense_2.weight").remove_tensor("dense_3.weight"));
    refused(&bare, &[], "--sentence-transformers-dense-modules");
    assert_eq!(
        embed(&Server::start(&bare, &["--override-kv", "gemma-embedding.has_dense_layers=bool:false"]), "a").len(),
        1
    );
    let endless = rewrite(&gguf("qwen3"), |file| file.remove("tokenizer.ggml.add_eos_token"));
    assert_eq!(
        [&*endless, &gguf("qwen3")].map(|model| Server::start(model, &[]).log().contains("adds no end token")),
        [true, false]
    );
    refused(crate::harness::BYTE_MODEL, &["--embeddings"], "--pooling");
    assert!(refusal(&["perplexity", "--model", &gguf("bert")], b"text").contains("is an embedding model"));
}

/// A copy of the checkpoint `bert`, with these files in place of its own.
fn checkpoint(changes: &[(&str, Value)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "modules.json", "1_Pooling/config.json"] {
        fs::copy(embedder(&format!("bert/{file}")), folder.path().join(file)).unwrap();
    }
    changes.iter().for_each(|(file, json)| fs::write(folder.path().join(file), json.to_string()).unwrap());
    folder
}

#[test]
fn a_checkpoints_modules_are_carried_over_or_refused() {
    let unnormalized = ("modules.json", json!(expected("bert/modules").as_array().unwrap()[..2]));
    for (similarity, is_unit) in [("cosine", true), ("dot", false)] {
        let settings = ("config_sentence_transformers.json", json!({"similarity_fn_name": similarity}));
        let folder = checkpoint(&[unnormalized.clone(), settings]);
        let vector = &embed(&convert_and_serve(folder.path().to_str().unwrap()).0, "a text")[0];
        assert_eq!((dot(vector, vector) - 1.0).abs() < 1e-5, is_unit);
    }
    let mut relative = expected("bert/config");
    relative["position_embedding_type"] = json!("relative_key");
    for (change, words) in [
        (("1_Pooling/config.json", json!({"pooling_mode_max_tokens": true})), "pooling_mode_max_tokens"),
        (("modules.json", json!([{"path": "../1_Pooling", "type": "Pooling"}])), "cannot be carried over"),
        (("config.json", relative), "position_embedding_type"),
    ] {
        let (folder, assets) = (checkpoint(&[change]), TempDir::new().unwrap());
        let mut plan = crate::harness::command(&["plan", "--model", folder.path().to_str().unwrap()]);
        let output = plan.env("HF_ASSETS_CACHE", assets.path()).output().unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}
