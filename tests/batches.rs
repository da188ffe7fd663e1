//! On the CPU a token's result depends neither on its batch, nor on the threads, nor on what else uses them.

use std::thread;

use candor_kernels::{KvType, ThreadPool, Tier};

use crate::decoder::open;
use crate::harness::fixture;
use crate::in_process::{BackendKind, TestModel, cpu};

/// Dense, sliding, sliding with sinks and experts, gated, latent with experts, compressed, recurrent, and with shared
/// caches.
pub const KINDS: [&str; 8] = [
    "llama2.gguf",
    "gemma3.gguf",
    "gpt-oss.gguf",
    "laguna-xs.gguf",
    "deepseek-v3.gguf",
    "deepseek4.gguf",
    "qwen35moe-yarn.gguf",
    "gemma4-edge.gguf",
];

#[test]
fn decode_alone_decode_in_a_crowd_and_prefill_agree_bit_for_bit() {
    for (name, kv) in KINDS.into_iter().flat_map(|name| [(name, KvType::F16), (name, KvType::Q8_0)]) {
        for tier in Tier::available() {
            // The scored tokens pass the end of a partition. The portable tier is too slow to go as far as the second.
            let (first, end) = if tier == Tier::Portable { (510, 514) } else { (1022, 1026) };
            let load = |threads| {
                let kind = BackendKind::Cpu(tier, ThreadPool::new(threads).unwrap());
                TestModel::load(&open(&fixture(name)), &[], kind, kv, end).unwrap()
            };
            let mut whole = load(1);
            whole.forward([(0, 0..end, end - first)]).unwrap();
            let expected = whole.model.logits(0..end - first).unwrap().to_vec();

            let mut cut = load(3);
            for positions in [0..1, 1..37, 37..300, 300..first] {
                cut.forward([(0, positions, 0)]).unwrap();
            }
            let mut found = Vec::new();
            for (step, position) in (first..end).enumerate() {
                let (own, other) = ((0, position..position + 1, 1), step / 2);
                let row = if step % 2 == 0 {
                    cut.forward([own]).map(|()| 0)
                } else {
                    cut.forward([(1, other..other + 1, 1), own, (2, 40 * other..40 * other + 40, 0)]).map(|()| 1)
                };
                let row = row.unwrap();
                found.extend_from_slice(cut.model.logits(row..row + 1).unwrap());
            }
            assert!(found == expected, "{name}, {kv}, {tier}");
        }
    }
}

/// Runs two models on `shared`, step by step in turn and then from two threads at once. Each must give what it gives
/// alone.
pub fn assert_two_models_share(shared: &BackendKind, names: [&str; 2], ends: &[usize]) {
    let load = |name| TestModel::load(&open(&fixture(name)), &[], shared.clone(), KvType::F16, ends[ends.len() - 1]);
    let alone = names.map(|name| load(name).unwrap().logits_at(ends).unwrap());
    assert!(alone[0] != alone[1]);

    let mut models = names.map(|name| load(name).unwrap());
    for (step, (start, end)) in [0].iter().chain(ends).zip(ends).enumerate() {
        models.iter_mut().for_each(|model| model.forward([(0, *start..*end, 1)]).unwrap());
        for (model, alone) in models.iter_mut().zip(&alone) {
            assert!(model.model.logits(0..1).unwrap() == alone[step], "in turn, at {end}");
        }
    }
    // One model's end leaves the other whole.
    let [first, mut second] = models;
    drop(first);
    let at_once = thread::scope(|scope| {
        let first = scope.spawn(|| load(names[0]).unwrap().logits_at(ends).unwrap());
        let second = second.logits_at(ends).unwrap();
        [first.join().unwrap(), second]
    });
    assert!(at_once == alone, "at once");
}

#[test]
fn two_models_share_a_thread_pool() {
    assert_two_models_share(&cpu(3), ["qwen3moe.gguf", "gemma3.gguf"], &[200, 201, 202, 590, 591, 592, 600]);
}
