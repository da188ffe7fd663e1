//! The CUDA back end's own promises, with the double loaded into the test's process.

use std::{env, fs};

use candor_kernels::cuda::{self, Gpu};
use candor_kernels::{
    Activation, Backend, Buffer, Chunk, Format, Input, KvType, Limits, Linear, Mlp, Output, Recorder, Router, Routing,
    Scoring, SynthRng,
};

use super::{Trace, count, on_double, run, with_double};
use crate::allocations::{allocations_in, serve_a_little};
use crate::batches::assert_two_models_share;
use crate::compressed::with_last_experts;
use crate::decoder::{distance, open};
use crate::harness::fixture;
use crate::in_process::{BackendKind, TestModel, cpu, isolated};
use crate::stages::{HIDDEN_STATE_CASES, hidden_states};

const X: Buffer = Buffer(0);
const WIDTH: usize = 64;
const LIMITS: Limits = Limits { batch_tokens: 20, logit_rows: 1, sequences: 1, snapshots: 0, draft_tokens: 0 };

fn with_card(body: impl FnOnce(Gpu)) {
    let trace = Trace::new();
    let prepare = |command| with_double(&trace.setting(), command);
    isolated(prepare, || body(cuda::gpus().unwrap().remove(0)));
}

/// The double's trace of some work.
fn traced(work: impl FnOnce()) -> Vec<String> {
    let path = env::var_os("DOUBLE_TRACE").unwrap();
    fs::write(&path, "").unwrap();
    work();
    fs::read_to_string(&path).unwrap().lines().map(str::to_owned).collect()
}

/// A back end for what `operations` need.
fn planned_for(kind: &BackendKind, operations: impl Fn(&mut dyn Backend)) -> Box<dyn Backend> {
    let mut recorder = Recorder::default();
    operations(&mut recorder);
    kind.open(&recorder.finish(), KvType::F16, LIMITS, &[]).unwrap()
}

fn begin(backend: &mut dyn Backend, rows: usize) {
    backend
        .begin(&[Chunk { sequence: 0, tokens: &vec![0; rows], start: 0, block_tables: &[], outputs: 0, drafts: 0 }])
        .unwrap();
    backend.write(X, WIDTH, &SynthRng(1).values(rows * WIDTH));
}

#[test]
#[ignore = "slow"]
fn two_models_share_a_card_and_each_frees_its_own_weights() {
    with_card(|gpu| {
        let (shared, names) = (BackendKind::Cuda(gpu.clone()), ["qwen3moe.gguf", "llama2.gguf"]);
        assert_two_models_share(&shared, names, &[20, 21, 22, 24, 27, 40, 41]);
        let free = || gpu.memory().unwrap().0;
        let (before, model) = (free(), TestModel::load(&open(&fixture(names[0])), &[], shared, KvType::F16, 40));
        assert!(model.is_ok() && free() < before);
        drop(model);
        assert_eq!(free(), before);
    });
}

#[test]
#[ignore = "slow"]
fn a_weight_that_was_not_planned_is_an_error_and_no_upload() {
    with_card(|gpu| {
        let mut rng = SynthRng(2);
        let [planned, other] = [(); 2].map(|()| Linear::from(rng.matrix(Format::F32, [1, WIDTH, WIDTH])));
        let biased = Linear { bias: Some(rng.values(WIDTH).into()), ..planned.clone() };
        let apply = |backend: &mut dyn Backend, linear: &Linear| {
            begin(backend, 1);
            backend.matmul(Input(X, None), &[(linear, Output::Set(X))]);
            backend.read(X).map(drop).map_err(|error| error.to_string())
        };
        for (linear, what) in [(&other, "a matrix of 64 by 64"), (&biased, "a vector of 64 values")] {
            let mut backend = planned_for(&BackendKind::Cuda(gpu.clone()), |backend| apply(backend, &planned).unwrap());
            apply(backend.as_mut(), &planned).unwrap();
            let expected = Err(format!("cuda0: {what} is not among the planned weights"));
            let trace = traced(|| assert_eq!(apply(backend.as_mut(), linear), expected));
            // The batch's table and its row.
            assert_eq!(trace, ["uploaded 32", "uploaded 256", "stage"]);
        }
    });
}

#[test]
#[ignore = "slow"]
fn picks_travel_between_a_card_and_the_cpu_and_routing_apart_costs_no_launch() {
    with_card(|gpu| {
        let (mut rng, input, kinds) = (SynthRng(3), Input(X, None), [BackendKind::Cuda(gpu), cpu(2)]);
        let (scoring, logits) = (Scoring::Softmax, rng.matrix(Format::F32, [1, 8, WIDTH]).into());
        let routing = Routing::plain(2, scoring);
        let [gate, up, down] = [(); 3].map(|()| rng.matrix(Format::F32, [8, WIDTH, WIDTH]).into());
        let (router, experts) =
            (Router { logits, routing }, Mlp { gate: Some(gate), up, down, activation: Activation::Silu });
        for rows in [3, 20] {
            let route = |backend: &mut dyn Backend| {
                begin(backend, rows);
                backend.route(input, &router);
            };
            let finish = |backend: &mut dyn Backend| {
                backend.feed_forward(input, None, Some(&experts), Output::Add(X));
                backend.read(X).unwrap().to_vec()
            };
            let both = |backend: &mut dyn Backend| {
                route(backend);
                finish(backend)
            };
            let [mut card, mut host] = kinds.each_ref().map(|kind| planned_for(kind, |backend| drop(both(backend))));
            let mut expected = Vec::new();
            let trace = traced(|| expected = both(card.as_mut()));
            // For the tensor cores: the input, and the values between the experts' halves.
            assert_eq!(count(&trace, "stage"), if rows > cuda::FEW_ROWS { 2 } else { 0 }, "{trace:?}");

            let apart = |from: &mut dyn Backend, to: &mut dyn Backend| {
                route(from);
                begin(to, rows);
                to.write_picks(from.read_picks().unwrap(), 8).unwrap();
                distance(&finish(to), &expected)
            };
            let errors = [apart(card.as_mut(), host.as_mut()), apart(host.as_mut(), card.as_mut())];
            assert!(errors.iter().all(|error| *error < 0.001), "{errors:?}");
        }
    });
}

#[test]
#[ignore = "slow"]
fn no_operation_allocates_on_the_card_nor_on_the_host_once_its_shape_has_been_seen() {
    with_card(|gpu| {
        for name in ["gpt-oss.gguf", "deepseek-v2-lite.gguf", "deepseek4.gguf"] {
            let (file, card) = (open(&fixture(name)), BackendKind::Cuda(gpu.clone()));
            let mut test = TestModel::load(&file, &[(card.clone(), 1)], card, KvType::F16, 50).unwrap();
            let trace = traced(|| serve_a_little(&mut test, 50));
            assert!(trace.iter().any(|line| line == "graph made") && trace.iter().all(|line| line != "allocated"));
            assert_eq!(allocations_in(|| serve_a_little(&mut test, 50)), 0, "{name}");
        }
    });
}

#[test]
#[ignore = "slow"]
fn hidden_states_agree_with_the_reference() {
    with_card(|gpu| {
        for name in HIDDEN_STATE_CASES {
            let [found, expected] =
                [BackendKind::Cuda(gpu.clone()), BackendKind::Reference].map(|kind| hidden_states(name, kind));
            assert!(distance(&found, &expected) < 0.005, "{name}: {}", distance(&found, &expected));
        }
    });
}

#[test]
#[ignore = "slow"]
fn a_faulty_table_of_experts_is_refused_before_the_warm_up() {
    let (model, trace) = (with_last_experts([3, 1 << 20]), Trace::new());
    let (started, text) = run(on_double(&trace.setting(), &["serve", "--model", &model, "--device", "cuda"]));
    assert!(!started && text.contains("token 287 distinct experts below 8"), "{text}");
    // The kernels are checked on made-up weights, and the model's own would be copied to the card only after that.
    let trace = trace.take().join("\n") + "\n";
    let after_checks = trace.rsplit_once("dequantize_rows\n").unwrap().1;
    assert!(
        text.contains("checks against the CPU passed") && after_checks.lines().all(|line| line.starts_with("graph")),
        "{after_checks}"
    );
}
