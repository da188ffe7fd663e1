//! Worked examples for a model whose layers move only whole.

use super::{Case, GIB, qwen};
use crate::device::{MeasuredBy, Memory};
use crate::plan::LimitedBy;

#[test]
fn a_model_on_tmpfs_is_charged_once() {
    let on_tmpfs = Case { bytes_in_memory: 17 * GIB, ..qwen(7) };
    assert_eq!(on_tmpfs.outcome(), qwen(24).outcome());
    // An assumed machine does not have the file yet.
    assert_eq!(on_tmpfs.with("--assume-memory 7GiB").outcome(), (0, 0));
}

#[test]
fn a_small_card_shows_its_price_and_the_way_back() {
    let case = qwen(64).on_cards(&[16_384]);
    let plan = case.plan();
    assert_eq!((plan.window, plan.moved_layers, plan.limited_by), (32_768, 12, LimitedBy::Memory));
    assert!(plan.to_string().contains("moved    12 of 48 layers, with 4.25 GiB of weights"), "{plan}");
    assert!(
        plan.remedies.contains(&"--ctx 4288 would give a window of 4288, with 42 of 48 layers on GPU".into()),
        "{plan}"
    );
    assert_eq!([case.with("--ctx 4288").outcome(), case.with("--ctx 4320").outcome()], [(4288, 42), (4320, 41)]);
    assert_eq!(case.with("--min-ctx 8192").plan().window, 32_768);
    assert_eq!(case.with("--min-ctx 50001").plan().window, 50_001);
}

#[test]
fn assumed_memory_is_the_cards_and_a_limit_holds_wherever_layers_are() {
    let sources = |case: Case| case.plan().devices.iter().map(|device| device.measured_by).collect::<Vec<_>>();
    let (case, assumed) = (qwen(64).on_cards(&[80_000]), MeasuredBy::AssumeMemory);
    assert_eq!(sources(case.with("--assume-memory 6GiB")), [assumed, MeasuredBy::System]);
    let both = "--assume-memory 6GiB --assume-host-memory 32GiB";
    assert_eq!(sources(case.with(both)), [assumed, MeasuredBy::AssumeHostMemory]);
    assert_eq!(sources(qwen(64).with(both)), [MeasuredBy::AssumeHostMemory]);
    assert_eq!(sources(qwen(64).with("--assume-memory 24GiB")), [assumed]);
    assert_eq!(sources(case.with("--memory-limit 12GiB")), [MeasuredBy::MemoryLimit; 2]);
    assert_eq!(sources(case.with("--memory-limit 30GiB")), [MeasuredBy::MemoryLimit, MeasuredBy::System]);
}

#[test]
fn a_files_scaling_allows_a_number_up_to_its_reach() {
    let case = Case { trained: 32_768, scaled: 131_072, ..qwen(500) };
    let windows = |flags| Some(case.with(flags).plan()).map(|plan| (plan.window, plan.trained)).unwrap();
    assert_eq!([windows(""), windows("--ctx max")], [(32_768, 32_768); 2]);
    assert_eq!([windows("--ctx 131072"), windows("--min-ctx 40000")], [(131_072, 131_072); 2]);
    assert_eq!(case.plan().remedies, ["--ctx 131072 would give a window of 131072"]);
    assert!(case.with("--ctx 131073").refusal().contains("trained window of 131072"));
}

#[test]
fn memory_goes_to_weights_and_cache_without_tiers() {
    let plans = [22, 23, 24, 25].map(|gib| qwen(gib).plan());
    for pair in plans.windows(2) {
        let (gained, device) = ((pair[1].window - pair[0].window) as u64 * 98_304, &pair[1].devices[0]);
        assert!((GIB / 10 * 9..=GIB).contains(&gained));
        assert!(device.weights_bytes + device.kv_bytes > device.available_bytes / 10 * 9);
    }
}

#[test]
fn the_memory_that_a_remedy_names_is_the_least_that_does() {
    let limited = qwen(500).with("--memory-limit 24GiB").plan();
    let remedy = limited.remedies.last().unwrap();
    let mib: u64 = remedy.trim_start_matches("--memory-limit ").split("MiB").next().unwrap().parse().unwrap();
    let limits = [mib - 1, mib].map(|mib| qwen(500).with(&format!("--memory-limit {mib}MiB")).plan().limited_by);
    assert_eq!(limits, [LimitedBy::Memory, LimitedBy::Model]);
    // A higher limit is no remedy on a machine that does not have the memory.
    let small = qwen(30).with("--memory-limit 24GiB").plan();
    assert!(small.remedies.last().unwrap().starts_with(&format!("{mib} MiB of available memory and")), "{small}");
}

#[test]
fn requests_may_use_their_reserve_and_what_is_left_free() {
    let (tight, roomy) = (qwen(24).plan(), qwen(500).plan());
    assert_eq!(tight.request_bytes, (24 << 20) + 1024 * tight.window as u64 + tight.host().free_bytes());
    assert_eq!(roomy.request_bytes, GIB);
}

#[test]
fn the_pool_is_a_window_for_each_request_and_no_more() {
    let plan = qwen(500).with("--ctx 1000").plan();
    assert_eq!((plan.window, plan.limited_by, plan.kv.pool_tokens), (1000, LimitedBy::Flag, 4000));
    assert_eq!(plan.remedies, ["--ctx auto would give a window of 262144"]);
}

#[test]
fn a_number_that_the_user_gave_is_met_or_refused() {
    let fits = qwen(24).plan().window;
    assert_eq!(qwen(24).with(&format!("--min-ctx {fits}")).plan().window, fits);
    for (flags, phrase) in [
        ("--ctx max", "not enough memory for --ctx max"),
        ("--ctx 200000", &format!("--ctx auto would give a window of {fits}")),
        (&format!("--min-ctx {}", fits + 1), "not enough memory for --min-ctx"),
        ("--ctx 262145", "--rope-scaling yarn"),
        ("--min-ctx 262145", "--min-ctx 262145 is above"),
        ("--ctx 100 --min-ctx 101", "below --min-ctx"),
    ] {
        let message = qwen(24).with(flags).refusal();
        assert!(message.contains(phrase), "{message}");
    }
}

#[test]
fn weights_are_paged_only_when_asked() {
    let message = qwen(16).refusal();
    for phrase in ["the weights alone", "weights 17.00 GiB", "16.00 GiB is available", "--page-weights would give"] {
        assert!(message.contains(phrase), "{message}");
    }
    assert!(message.ends_with("MiB of available memory would give a window of 262144"), "{message}");
    let plan = qwen(16).with("--page-weights").plan();
    let host = plan.host();
    assert!(host.weights_bytes >= 8 * GIB && host.paged_bytes + host.weights_bytes == 17 * GIB / 48 * 48);
    assert!(plan.to_string().contains("disk"));
}

#[test]
fn sliding_layers_are_charged_for_their_window() {
    let laguna = Case { layers: 10, groups: vec![(None, 4096), (Some(512), 12_288)], ..qwen(64) };
    let plan = laguna.with("--parallel 1").plan();
    assert_eq!((plan.window, plan.kv.bytes_per_token), (262_144, 40_960));
    assert_eq!(plan.host().kv_bytes >> 20, 10_240 + 375);
}

#[test]
fn equal_cards_get_equal_runs() {
    let plan = qwen(64).on_cards(&[16_384; 2]).plan();
    assert_eq!(plan.devices.iter().map(|device| device.layers.len()).collect::<Vec<_>>(), [24, 24, 0]);
}

#[test]
fn a_number_of_layers_or_a_card_is_met_or_refused() {
    let case = qwen(64).on_cards(&[8192]);
    assert_eq!(case.with("--gpu-layers 5").plan().devices[0].layers, 43..48);
    let message = case.with("--gpu-layers 999").refusal();
    assert!(message.contains("the weights alone on cuda0") && message.contains("MiB free on each card"), "{message}");
    let message = qwen(64).on_cards(&[1200]).with("--device cuda").refusal();
    assert!(message.contains("no GPU has room") && message.contains("with 1 of 48 layers on GPU"), "{message}");
}

#[test]
fn an_integrated_gpu_and_the_host_share_one_budget() {
    let plan = Case { cards: vec![Memory { bytes: 0, measured_by: MeasuredBy::Shared }], ..qwen(24) }.plan();
    let used: u64 = plan.devices.iter().map(|device| device.total_bytes()).sum();
    assert_eq!(plan.devices[0].layers.len(), 48);
    assert!((24 * GIB - (4 << 20)..=24 * GIB).contains(&used), "{used}");
}
