//! The plan's rules, on made-up models and readings.

use std::ops::Range;

use candor_kernels::{KvType, Limits, PAGE_TOKENS};
use candor_models::{CacheGroup, Share};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Card, Context, GpuLayers, LimitedBy, Memory, Needs, Placement, Request, Source};

const GIB: u64 = 1 << 30;

fn group(window: Option<usize>, bytes_per_token: u64) -> CacheGroup {
    CacheGroup { paging: candor_models::Paging::of_tokens(window), page_bytes: bytes_per_token * PAGE_TOKENS as u64 }
}

/// Qwen3-30B-A3B at four bits.
fn request(gib: u64) -> Request {
    let host =
        |per_token| Share { weights_bytes: 17 * GIB, scratch_bytes: 100 << 20, groups: vec![group(None, per_token)] };
    let needs = Needs {
        host: host(98_304),
        cpu_layers: 48,
        runs: Vec::new(),
        vocabulary_bytes: 60 << 20,
        logits: 151_936,
        threads: 16,
        limits: Limits { batch_tokens: 512, logit_rows: 32, sequences: 4 },
        page_weights: false,
    };
    Request {
        context: Context::Auto,
        min_context: None,
        trained: 262_144,
        memory: Memory { bytes: gib * GIB, source: Source::System },
        kv: KvType::F16,
        alternatives: vec![
            ("--kv-type q8_0".into(), Needs { host: host(52_224), ..needs.clone() }),
            ("--page-weights".into(), Needs { page_weights: true, ..needs.clone() }),
        ],
        automatic: None,
        needs,
        rope: Vec::new(),
    }
}

fn refusal(request: Request) -> String {
    request.decide().err().expect("a refusal").to_string()
}

#[test]
fn any_plan_fits_and_no_larger_window_would() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut seen = [0; 3];
    for _ in 0..500 {
        let mut request = request(rng.random_range(10..100));
        request.trained = 1 << rng.random_range(3..64);
        request.needs.limits.sequences = rng.random_range(1..9);
        request.needs.page_weights = rng.random_bool(0.2);
        request.needs.host.groups = (0..rng.random_range(1..4))
            .map(|_| group(rng.random_bool(0.5).then(|| rng.random_range(1..5000)), rng.random_range(1..500_000)))
            .collect();
        let Ok(plan) = request.decide() else {
            seen[0] += 1;
            continue;
        };
        let device = &plan.devices[0];
        assert!(device.total_bytes() <= device.available_bytes);
        assert!((plan.window..=plan.window * request.needs.limits.sequences).contains(&plan.kv.pool_tokens));
        let pools = plan.layout.groups.iter().zip(&request.needs.host.groups);
        assert_eq!(device.kv_bytes, pools.map(|(pool, group)| pool.pages as u64 * group.page_bytes).sum::<u64>());
        if plan.limited_by == LimitedBy::Memory {
            seen[1] += 1;
            assert!(Request { context: Context::Exactly(plan.window + PAGE_TOKENS), ..request }.decide().is_err());
        } else {
            seen[2] += 1;
            assert_eq!(plan.window, plan.trained);
        }
    }
    assert!(seen.iter().all(|&count| count > 10), "{seen:?}");
}

#[test]
fn memory_goes_to_weights_and_cache_without_tiers() {
    let plans = [22, 23, 24, 25].map(|gib| request(gib).decide().unwrap());
    for pair in plans.windows(2) {
        let (gained, device) = ((pair[1].window - pair[0].window) as u64 * 98_304, &pair[1].devices[0]);
        assert!((GIB / 10 * 9..=GIB).contains(&gained));
        assert!(device.weights_bytes + device.kv_bytes > device.available_bytes / 10 * 9);
    }
}

#[test]
fn each_remedy_gives_the_window_that_it_names() {
    let limited = |bytes| Request { memory: Memory { bytes, source: Source::MemoryLimit }, ..request(0) };
    let remedies = limited(24 * GIB).decide().unwrap().remedies;
    for (remedy, (flags, needs)) in remedies.iter().zip(request(0).alternatives) {
        let window = Request { needs, ..limited(24 * GIB) }.decide().unwrap().window;
        assert_eq!(*remedy, format!("{flags} would give a window of {window}"));
    }
    let mib: u64 = remedies[2].trim_start_matches("--memory-limit ").split("MiB").next().unwrap().parse().unwrap();
    let limits = [mib - 1, mib].map(|mib| limited(mib << 20).decide().unwrap().limited_by);
    assert_eq!(limits, [LimitedBy::Memory, LimitedBy::Model]);
}

#[test]
fn requests_may_use_their_reserve_and_what_is_left_free() {
    let (tight, roomy) = (request(24).decide().unwrap(), request(500).decide().unwrap());
    let device = &tight.devices[0];
    assert_eq!(tight.request_bytes, (24 << 20) + 1024 * tight.window as u64 + device.free_bytes());
    assert_eq!(roomy.request_bytes, GIB);
}

#[test]
fn the_pool_is_a_window_for_each_request_and_no_more() {
    let plan = Request { context: Context::Exactly(1000), ..request(500) }.decide().unwrap();
    assert_eq!((plan.window, plan.limited_by, plan.kv.pool_tokens), (1000, LimitedBy::Flag, 4000));
    assert_eq!(plan.remedies, ["--ctx auto would give a window of 262144"]);
}

#[test]
fn a_number_that_the_user_gave_is_met_or_refused() {
    let fits = request(24).decide().unwrap().window;
    let asking = |context, min_context| Request { context, min_context, ..request(24) };
    assert_eq!(asking(Context::Auto, Some(fits)).decide().unwrap().window, fits);
    for (context, floor, phrase) in [
        (Context::Max, None, "not enough memory for --ctx max"),
        (Context::Exactly(200_000), None, &format!("--ctx auto would give a window of {fits}")),
        (Context::Auto, Some(fits + 1), "not enough memory for --min-ctx"),
        (Context::Exactly(262_145), None, "--rope-scaling yarn"),
        (Context::Auto, Some(262_145), "--min-ctx 262145 is above"),
        (Context::Exactly(100), Some(101), "below --min-ctx"),
    ] {
        let message = refusal(asking(context, floor));
        assert!(message.contains(phrase), "{message}");
    }
}

#[test]
fn weights_are_paged_only_when_asked() {
    let message = refusal(request(16));
    for phrase in ["the weights alone", "weights 17.00 GiB", "16.00 GiB is available", "--page-weights would give"] {
        assert!(message.contains(phrase), "{message}");
    }
    assert!(message.ends_with("MiB of available memory would give a window of 262144"), "{message}");
    let mut paging = request(16);
    paging.needs.page_weights = true;
    let plan = paging.decide().unwrap();
    assert!(plan.devices[0].weights_bytes >= 8 * GIB && plan.paged_bytes + plan.devices[0].weights_bytes == 17 * GIB);
    assert!(plan.to_string().contains("disk"));
}

#[test]
fn sliding_layers_are_charged_for_their_window() {
    let mut laguna = request(64);
    laguna.needs.host.groups = vec![group(None, 40_960), group(Some(512), 122_880)];
    laguna.needs.limits.sequences = 1;
    let plan = laguna.decide().unwrap();
    assert_eq!((plan.window, plan.kv.bytes_per_token), (262_144, 40_960));
    assert_eq!(plan.devices[0].kv_bytes >> 20, 10_240 + 375);
}

/// The same model on cards of these sizes in MiB, with a host of `host_gib`.
fn on_cards(mib: &[u64], source: Source, asked: GpuLayers, host_gib: u64) -> Request {
    let share = |layers: Range<usize>| Share {
        weights_bytes: 17 * GIB / 48 * layers.len() as u64,
        scratch_bytes: 100 << 20,
        groups: vec![group(None, 2048 * layers.len() as u64)],
    };
    let card = |(index, mib): (usize, &u64)| {
        let memory = Memory { bytes: mib << 20, source };
        Card { name: format!("cuda{index}"), memory, overhead_bytes: 600 << 20, estimated: false }
    };
    let (mut request, cards) = (request(host_gib), &mib.iter().enumerate().map(card).collect::<Vec<_>>());
    let runs = Placement { cards, layers: 48, share: &share, limits: request.needs.limits }.place(asked, 4096, 262_144);
    let cpu_layers = runs.first().map_or(48, |run| run.layers.start);
    request.needs = Needs { host: share(0..cpu_layers), cpu_layers, runs, ..request.needs };
    Request { alternatives: Vec::new(), ..request }
}

#[test]
fn any_placement_has_each_layer_once_and_wastes_no_card() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..200 {
        let mut cards: Vec<u64> = (0..rng.random_range(1..5)).map(|_| rng.random_range(500..50_000)).collect();
        cards.sort_by(|a, b| b.cmp(a));
        let plan = on_cards(&cards, Source::Driver, GpuLayers::Auto, 500).decide().unwrap();
        let (host, gpus) = plan.devices.split_last().unwrap();
        assert!([host].into_iter().chain(gpus).flat_map(|device| device.layers.clone()).eq(0..48), "{cards:?}");
        assert!(plan.window >= 4096 && plan.devices.iter().all(|device| device.fits()), "{cards:?}");
        assert_eq!(plan.kv.bytes_per_token, 98_304);
        if !host.layers.is_empty() {
            let more = on_cards(&cards, Source::Driver, GpuLayers::Last(49 - host.layers.len()), 500).decide();
            assert!(more.map_or(0, |plan| plan.window) < 4096, "{cards:?}");
        } else if gpus.len() > 1 {
            let fewer = on_cards(&cards[..gpus.len() - 1], Source::Driver, GpuLayers::Last(48), 500).decide();
            assert!(fewer.map_or(0, |plan| plan.window) < plan.window, "{cards:?}");
        }
    }
}

#[test]
fn equal_cards_get_equal_runs() {
    let plan = on_cards(&[16_384; 2], Source::Driver, GpuLayers::Auto, 64).decide().unwrap();
    assert_eq!(plan.devices.iter().map(|device| device.layers.len()).collect::<Vec<_>>(), [24, 24, 0]);
}

#[test]
fn a_number_of_layers_is_met_or_refused() {
    let plan = on_cards(&[8192], Source::Driver, GpuLayers::Last(5), 64).decide().unwrap();
    assert_eq!(plan.devices[0].layers, [43, 44, 45, 46, 47]);
    let message = refusal(on_cards(&[8192], Source::Driver, GpuLayers::Last(999), 64));
    assert!(message.contains("the weights alone on cuda0") && message.contains("MiB on cuda0 would"), "{message}");
}

#[test]
fn an_integrated_gpu_and_the_host_share_one_budget() {
    let plan = on_cards(&[0], Source::Shared, GpuLayers::Auto, 24).decide().unwrap();
    let used: u64 = plan.devices.iter().map(|device| device.total_bytes()).sum();
    assert_eq!(plan.devices[0].layers.len(), 48);
    assert!((24 * GIB - (4 << 20)..=24 * GIB).contains(&used), "{used}");
}
