//! The plan's rules, on made-up models and devices.

use std::ops::Range;

use candor_kernels::{KvType, Limits, PAGE_TOKENS};
use candor_models::{CacheGroup, LoadedStage, ModelError, PagePolicy};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::decision::Refusal;
use super::{Context, GpuLayers, LimitedBy, ModelFacts, Plan, PlanFlags, Planner};
use crate::device::{Device, Footprint, MeasuredBy, Memory};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A model, a machine and flags.
#[derive(Clone, Debug)]
struct Case {
    layers: usize,
    trained: usize,
    scaled: usize,
    layer_bytes: u64,
    bytes_in_memory: u64,
    /// Each cache group's sliding window, and what a token takes in one layer of it, in f16.
    groups: Vec<(Option<usize>, u64)>,
    host: Memory,
    cards: Vec<Memory>,
    flags: PlanFlags,
}

struct FakeDevice<'a> {
    case: &'a Case,
    name: String,
    memory: Memory,
}

impl Device for FakeDevice<'_> {
    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> Memory {
        self.memory
    }

    fn batch_tokens(&self) -> usize {
        if self.name == "cpu" { 512 } else { 1024 }
    }

    fn footprint(&self, layers: Range<usize>, kv: KvType, _: Limits) -> Footprint {
        let (count, on_card) = (layers.len() as u64, u64::from(self.name != "cpu"));
        let group = |&(window, bytes): &(Option<usize>, u64)| CacheGroup {
            policy: PagePolicy::of_tokens(window),
            page_bytes: count * bytes * if kv == KvType::F16 { 32 } else { 17 },
        };
        Footprint {
            weights_bytes: count * self.case.layer_bytes,
            scratch_bytes: 100 * MIB,
            groups: self.case.groups.iter().map(group).collect(),
            overhead_bytes: on_card * 700 * MIB,
            table_bytes_per_page: on_card * 16,
            host_bytes: on_card * 512 * MIB,
            ..Footprint::default()
        }
    }

    fn open(&mut self, _: Range<usize>, _: KvType, _: Limits, _: &[usize]) -> Result<LoadedStage, ModelError> {
        unreachable!("planning opens nothing")
    }
}

/// Qwen3-30B-A3B at four bits, on a host with this much memory.
fn qwen(gib: u64) -> Case {
    Case {
        layers: 48,
        trained: 262_144,
        scaled: 262_144,
        layer_bytes: 17 * GIB / 48,
        bytes_in_memory: 0,
        groups: vec![(None, 2048)],
        host: Memory { bytes: gib * GIB, measured_by: MeasuredBy::System },
        cards: Vec::new(),
        flags: PlanFlags {
            context: Context::Auto,
            min_context: None,
            gpu_layers: GpuLayers::Auto,
            needs_card: false,
            kv: KvType::F16,
            parallel: 4,
            page_weights: false,
            memory_limit: None,
            assume_memory: None,
            assume_host_memory: None,
        },
    }
}

impl Case {
    fn on_cards(self, mib: &[u64]) -> Case {
        let card = |mib: &u64| Memory { bytes: mib * MIB, measured_by: MeasuredBy::Driver };
        Case { cards: mib.iter().map(card).collect(), ..self }
    }

    /// With these flags added to the command, as a user would add them.
    fn with(&self, added: &str) -> Case {
        let (mut case, mut words) = (self.clone(), added.split_whitespace());
        let flags = &mut case.flags;
        while let Some(flag) = words.next() {
            let value = if flag == "--page-weights" { "" } else { words.next().unwrap() };
            let (number, bytes) = (|| value.parse().unwrap(), || value.parse::<bytesize::ByteSize>().unwrap().0);
            match (flag, value) {
                ("--ctx", "auto") => flags.context = Context::Auto,
                ("--ctx", "max") => flags.context = Context::Max,
                ("--ctx", _) => flags.context = Context::Exactly(number()),
                ("--min-ctx", _) => flags.min_context = Some(number()),
                ("--gpu-layers", "auto") => flags.gpu_layers = GpuLayers::Auto,
                ("--gpu-layers", _) => flags.gpu_layers = GpuLayers::Last(number()),
                ("--device", "cuda") => flags.needs_card = true,
                ("--kv-type", _) => flags.kv = value.parse().unwrap(),
                ("--parallel", _) => flags.parallel = number(),
                ("--page-weights", _) => flags.page_weights = true,
                ("--memory-limit", _) => flags.memory_limit = Some(bytes()),
                ("--assume-memory", _) => flags.assume_memory = Some(bytes()),
                ("--assume-host-memory", _) => flags.assume_host_memory = Some(bytes()),
                _ => panic!("{flag} is no flag, in {added}"),
            }
        }
        case
    }

    fn planned<T>(&self, ask: impl FnOnce(&Planner) -> T) -> T {
        let Case { layers, trained, scaled, .. } = *self;
        let facts = ModelFacts {
            layers,
            trained,
            scaled,
            logits: 151_936,
            vocabulary_bytes: 60 * MIB,
            bytes_in_memory: self.bytes_in_memory,
            rope: Vec::new(),
        };
        let device = |name, memory| FakeDevice { case: self, name, memory };
        let cards: Vec<_> = self.cards.iter().enumerate().map(|(n, card)| device(format!("cuda{n}"), *card)).collect();
        ask(&Planner::new(self.flags, &facts, &device("cpu".into(), self.host), cards.iter().map(|card| card as _)))
    }

    fn decide(&self) -> Result<Plan, Refusal> {
        self.planned(|planner| planner.decide())
    }

    fn plan(&self) -> Plan {
        self.decide().unwrap()
    }

    fn refusal(&self) -> String {
        self.decide().err().expect("a refusal").to_string()
    }

    /// The window and the offloaded layers; zeros for a refusal.
    fn outcome(&self) -> (usize, usize) {
        self.planned(|planner| planner.solve()).map_or((0, 0), |solution| (solution.window, solution.offloaded))
    }
}

/// A model and a machine, with no flag for the window or the layers.
fn any_default(rng: &mut StdRng) -> Case {
    let trained = *[2048, 8192, 32_768, 40_961, 131_072, 1 << 20, 1 << 62].choose(rng).unwrap();
    let mut cards: Vec<u64> = (0..rng.random_range(0..4)).map(|_| 1 << rng.random_range(9..16)).collect();
    cards.iter_mut().for_each(|mib| *mib += rng.random_range(0..*mib));
    cards.sort_by(|a, b| b.cmp(a));
    let mut case = Case {
        layers: rng.random_range(1..50),
        trained,
        scaled: trained * rng.random_range(1..3),
        layer_bytes: rng.random_range(MIB..GIB),
        groups: (0..rng.random_range(1..3))
            .map(|_| (rng.random_bool(0.3).then(|| rng.random_range(1..5000)), rng.random_range(1..16_000)))
            .collect(),
        ..qwen(1 << rng.random_range(0..8)).on_cards(&cards)
    };
    if let (true, [only]) = (rng.random_bool(0.2), &mut case.cards[..]) {
        only.measured_by = MeasuredBy::Shared;
    }
    let mut size = |chance| rng.random_bool(chance).then(|| rng.random_range(GIB..40 * GIB));
    let flags = &mut case.flags;
    (flags.memory_limit, flags.assume_memory, flags.assume_host_memory) = (size(0.2), size(0.3), size(0.3));
    flags.page_weights = flags.memory_limit.is_none() && rng.random_bool(0.1);
    (flags.parallel, flags.needs_card) = (rng.random_range(1..9), !cards.is_empty() && rng.random_bool(0.3));
    case
}

fn any_case(rng: &mut StdRng) -> Case {
    let mut case = any_default(rng);
    let (flags, tokens) = (&mut case.flags, rng.random_range(2..=case.scaled.min(300_000)));
    flags.context = *[Context::Auto, Context::Auto, Context::Max, Context::Exactly(tokens)].choose(rng).unwrap();
    flags.min_context = rng.random_bool(0.3).then(|| rng.random_range(1..=tokens.min(case.trained)));
    if rng.random_bool(0.3) {
        flags.gpu_layers = GpuLayers::Last(rng.random_range(1..60));
    }
    case
}

#[test]
fn a_model_on_tmpfs_is_charged_once() {
    let on_tmpfs = Case { bytes_in_memory: 17 * GIB, ..qwen(7) };
    assert_eq!(on_tmpfs.outcome(), qwen(24).outcome());
    // An assumed machine does not have the file yet.
    assert_eq!(on_tmpfs.with("--assume-memory 7GiB").outcome(), (0, 0));
}

#[test]
fn any_plan_fits_and_has_each_layer_once() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut seen = [0; 3];
    for case in (0..300).map(|_| any_case(&mut rng)) {
        let Ok(plan) = case.decide() else { continue };
        seen[plan.limited_by as usize] += 1;
        let (host, cards) = plan.devices.split_last().unwrap();
        assert!(
            [host].into_iter().chain(cards).flat_map(|device| device.layers.clone()).eq(0..case.layers),
            "{case:?}"
        );
        assert!(plan.devices.iter().all(|device| device.fits()), "{case:?}");
        assert!((plan.window..=plan.window.saturating_mul(case.flags.parallel)).contains(&plan.kv.pool_tokens));
        assert!((case.flags.min_context.unwrap_or(2)..=plan.trained).contains(&plan.window), "{case:?}");
        let pools = plan.pool_sizes.groups.iter().zip(&case.groups);
        let per_layer: u64 = pools.map(|(pool, (_, bytes))| (pool.pages * PAGE_TOKENS) as u64 * bytes).sum();
        assert!(plan.devices.iter().all(|device| device.kv_bytes == per_layer * device.layers.len() as u64));
        match (case.flags.context, plan.limited_by) {
            (Context::Exactly(tokens), LimitedBy::Flag) => assert_eq!(plan.window, tokens),
            (Context::Auto | Context::Max, LimitedBy::Model) => assert_eq!(plan.window, plan.trained),
            (Context::Auto, LimitedBy::Memory) if plan.moved_layers > 0 && plan.window >= 32_768 => {}
            (Context::Auto, LimitedBy::Memory) => {
                let placed = format!("--gpu-layers {}", case.layers - host.layers.len());
                let larger = format!("--ctx {} {placed}", (plan.window + PAGE_TOKENS).min(plan.trained));
                assert_eq!(case.with(&larger).outcome().0, 0, "{case:?}");
            }
            other => panic!("{other:?}"),
        }
    }
    assert!(seen.iter().all(|&count| count > 10), "{seen:?}");
}

#[test]
fn the_window_comes_first() {
    let mut rng = StdRng::seed_from_u64(2);
    let mut seen = [0; 3];
    for case in (0..1000).map(|_| any_default(&mut rng)).filter(|case| !case.cards.is_empty()) {
        let ((window, offloaded), secured) = (case.outcome(), case.trained.min(32_768));
        let runs = |window, count| case.with(&format!("--ctx {window} --gpu-layers {count}")).outcome().0 > 0;
        let fewest = usize::from(case.flags.needs_card);
        match (fewest..=case.layers).rfind(|&count| runs(secured, count)) {
            Some(all) if all == case.layers => {
                seen[0] += 1;
                assert!(offloaded == all && window >= secured, "{case:?}");
            }
            Some(most) => {
                seen[1] += 1;
                assert_eq!((window, offloaded), (secured, most), "{case:?}");
            }
            None if window > 0 => {
                seen[2] += 1;
                assert!(
                    (fewest..=case.layers).all(|count| !runs(secured.min(window + PAGE_TOKENS), count)),
                    "{case:?}"
                );
            }
            None => {}
        }
    }
    assert!(seen.iter().all(|&count| count > 10), "{seen:?}");
}

#[test]
fn more_memory_or_a_smaller_cache_type_never_gives_a_smaller_window() {
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..2000 {
        let case = any_case(&mut rng);
        let mut richer = case.clone();
        let more = 1 << rng.random_range(20..36);
        let flags = &mut richer.flags;
        let given = [&mut flags.memory_limit, &mut flags.assume_memory, &mut flags.assume_host_memory];
        let measured = richer.cards.iter_mut().chain([&mut richer.host]).map(|memory| &mut memory.bytes);
        given.into_iter().flatten().chain(measured).filter(|_| rng.random()).for_each(|bytes| *bytes += more);
        let window = case.outcome().0;
        assert!(richer.outcome().0 >= window, "{case:?} {richer:?}");
        assert!(case.with("--kv-type q8_0").outcome().0 >= window, "{case:?}");
    }
}

#[test]
fn each_remedy_gives_what_it_names() {
    let mut rng = StdRng::seed_from_u64(4);
    let mut followed = [0; 2];
    for case in (0..300).map(|_| any_case(&mut rng)) {
        let (refused, remedies) = match case.decide() {
            Ok(plan) => (false, plan.remedies),
            Err(Refusal::Memory { remedies, .. }) => (true, remedies),
            Err(other) => panic!("{other}"),
        };
        assert!(!refused || !remedies.is_empty(), "{case:?}");
        for remedy in remedies.iter().filter(|remedy| remedy.starts_with("--")) {
            let (flags, gives) = remedy.split_once(" would give a window of ").unwrap();
            let ((window, offloaded), before) = (case.with(flags).outcome(), case.outcome());
            let moves = !case.cards.is_empty() && (refused || offloaded != before.1);
            let layers = format!(", with {offloaded} of {} layers on GPU", case.layers);
            assert_eq!(gives, format!("{window}{}", if moves { &layers } else { "" }), "{flags} {case:?}");
            assert!(window > before.0 || offloaded > before.1, "{remedy} {case:?}");
            followed[usize::from(refused)] += 1;
        }
    }
    assert!(followed.iter().all(|&count| count > 100), "{followed:?}");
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
fn no_card_is_used_that_adds_nothing() {
    let mut rng = StdRng::seed_from_u64(5);
    for _ in 0..100 {
        let mut cards: Vec<u64> = (0..rng.random_range(2..5)).map(|_| rng.random_range(500..50_000)).collect();
        cards.sort_by(|a, b| b.cmp(a));
        let case = qwen(500).on_cards(&cards);
        let used = case.plan().offloads.len();
        assert!(used < 2 || qwen(500).on_cards(&cards[..used - 1]).outcome() < case.outcome(), "{cards:?}");
    }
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
