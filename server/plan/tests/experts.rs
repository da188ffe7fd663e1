//! Worked examples for a model whose experts can leave their layers.

use super::{Case, GIB, MIB, qwen};
use crate::device::{MeasuredBy, Memory};
use crate::plan::{ExpertsOn, LimitedBy};

/// Qwen3-30B-A3B at four bits, on a host and cards with this much memory.
fn moe(host_gib: u64, card_mib: &[u64]) -> Case {
    Case { expert_bytes: vec![340 * MIB; 48], ..qwen(host_gib).on_cards(card_mib) }
}

#[test]
fn a_small_card_keeps_attention_and_the_cache() {
    let plan = moe(64, &[16_384]).plan();
    let (card, host, table) = (&plan.devices[0], plan.host(), plan.to_string());
    assert_eq!((plan.window, plan.limited_by, card.layers.len(), host.kv_bytes), (32_768, LimitedBy::Memory, 48, 0));
    assert_eq!((&host.experts, &card.experts), (&(0..15).collect(), &(15..48).collect()));
    for row in [
        "moved    the experts of 15 of 48 layers, with 4.98 GiB of weights",
        "experts  4.98 GiB run on the CPU, and are streamed to the GPU for batches of 256 tokens or more",
        "15 to 47  layers' experts",
        "0 to 14  layers' experts",
        "layers on GPU and the experts of 11 on the CPU",
    ] {
        assert!(table.contains(row), "{table}");
    }
    assert_eq!(moe(64, &[4096]).solution(), (32_768, 36, 36));
}

#[test]
fn flags_are_exact_beside_a_number_of_layers_and_otherwise_the_least_that_moves() {
    let case = moe(64, &[16_384]);
    let (small, _, ten) = case.with("--gpu-layers 99 --n-cpu-moe 10").solution();
    assert!(ten == 10 && (1..32_768).contains(&small), "{small}");
    let plan = case.with("--n-cpu-moe 10").plan();
    assert_eq!((plan.window, plan.host_experts.layers.len(), plan.host_experts.moved), (32_768, 15, 5));
    let roomy = case.with("--n-cpu-moe 30");
    assert!(roomy.solution() == roomy.with("--gpu-layers 99").solution() && roomy.solution() > (80_000, 48, 30));

    let mut held = case.clone();
    held.flags.experts.extend([(0, ExpertsOn::Gpu), (2, ExpertsOn::Gpu), (40, ExpertsOn::Cpu)]);
    assert!(held.plan().to_string().contains("1, 3 to 15, 40  layers' experts"), "{}", held.plan());
    assert_eq!(moe(64, &[]).with("--n-cpu-moe 10").plan().to_string(), qwen(64).plan().to_string());
}

#[test]
fn every_layer_on_a_card_is_met_or_refused_with_the_experts_to_move() {
    let case = moe(64, &[16_384]).with("--gpu-layers 99");
    let remedy =
        "--n-cpu-moe 15 would give a window of 33216, with 48 of 48 layers on GPU and the experts of 15 on the CPU";
    assert!(
        case.refusal().contains("the weights alone on cuda0") && case.refusal().contains(remedy),
        "{}",
        case.refusal()
    );
    let plan = case.with("--n-cpu-moe 14").plan();
    assert!(plan.window < 32_768 && plan.remedies.contains(&remedy.into()), "{plan}");
}

#[test]
fn experts_that_weigh_less_than_streaming_them_move_several_at_once_or_not_at_all() {
    let of = |mib: u64| Case { expert_bytes: vec![mib * MIB; 48], ..moe(64, &[21_270]) };
    assert_eq!(
        [of(340).solution(), of(50).solution(), of(3).solution()],
        [(32_768, 48, 1), (32_768, 48, 4), (32_768, 47, 0)]
    );
}

#[test]
fn the_host_must_hold_its_experts_unless_they_are_paged() {
    let case = moe(4, &[8192]);
    assert!(
        case.refusal().contains("the weights alone on cpu") && case.refusal().contains("--page-weights would give")
    );
    let paged = case.with("--page-weights").plan();
    assert!(paged.window == 32_768 && paged.host().layers.is_empty() && paged.host().paged_bytes > 8 * GIB, "{paged}");
    let limited = moe(64, &[80_000]).with("--memory-limit 16GiB").plan();
    assert_eq!((limited.host_experts.moved, limited.host().measured_by), (15, MeasuredBy::MemoryLimit));
}

#[test]
fn further_cards_fill_before_experts_move_and_an_integrated_gpu_moves_none() {
    assert_eq!(moe(64, &[16_384; 2]).solution().2, 0);
    let plan = moe(64, &[8192; 2]).plan();
    assert!(plan.offloads.len() == 2 && plan.host().layers.is_empty() && plan.host_experts.moved < 22, "{plan}");
    let integrated = Case { cards: vec![Memory { bytes: 0, measured_by: MeasuredBy::Shared }], ..moe(20, &[]) };
    assert!(matches!(integrated.solution(), (1..32_768, _, 0)), "{}", integrated.plan());
}

#[test]
fn prefill_beside_decodes_is_sized_by_the_cpus_part_of_a_step() {
    for (flags, tokens) in [
        ("", 512),
        ("--gpu-layers 0", 64),
        ("--gpu-layers 24", 128),
        ("--gpu-layers 47", 512),
        ("--n-cpu-moe 48", 64),
        ("--n-cpu-moe 24", 128),
        // 256 tokens would be streamed.
        ("--n-cpu-moe 12", 512),
        ("--n-cpu-moe 12 --gpu-layers 40", 384),
    ] {
        assert_eq!(moe(64, &[80_000]).with(flags).plan().prefill_beside_decodes, tokens, "{flags}");
    }
}
