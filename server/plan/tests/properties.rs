//! What holds for any model, machine and flags.

use std::cmp::Reverse;

use candor_kernels::PAGE_TOKENS;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Case, GIB, MIB, qwen};
use crate::device::MeasuredBy;
use crate::plan::decision::Refusal;
use crate::plan::split::Split;
use crate::plan::{Context, ExpertsOn, GpuLayers, LimitedBy};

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
    // Experts of uneven sizes behind a few dense layers. Some weigh less than the memory that streams them.
    let (dense, most) =
        (if rng.random_bool(0.4) { case.layers } else { rng.random_range(0..3) }, case.layer_bytes * 19 / 20);
    let least = most / rng.random_range(1..20);
    case.expert_bytes =
        (0..case.layers).map(|layer| if layer < dense { 0 } else { rng.random_range(least..=most) }).collect();
    if let (true, [only]) = (rng.random_bool(0.2), &mut case.cards[..]) {
        only.measured_by = MeasuredBy::Shared;
    }
    let mut size = |chance| rng.random_bool(chance).then(|| rng.random_range(GIB..40 * GIB));
    let flags = &mut case.flags;
    (flags.memory_limit, flags.assume_memory, flags.assume_host_memory) = (size(0.2), size(0.3), size(0.3));
    flags.page_weights = flags.memory_limit.is_none() && rng.random_bool(0.1);
    (flags.parallel, flags.needs_card) = (rng.random_range(1..9), !cards.is_empty() && rng.random_bool(0.3));
    match rng.random_range(0..5) {
        0 => case.slot_bytes = rng.random_range(1..4 * MIB),
        1 => case.tied_layers = rng.random_range(1..=case.layers),
        _ => {}
    }
    case
}

fn any_case(rng: &mut StdRng) -> Case {
    let mut case = any_default(rng);
    let (flags, tokens) = (&mut case.flags, rng.random_range(2..=case.scaled.min(300_000)));
    flags.context = *[Context::Auto, Context::Auto, Context::Max, Context::Exactly(tokens)].choose(rng).unwrap();
    flags.min_context = rng.random_bool(0.3).then(|| rng.random_range(1..=tokens.min(case.trained)));
    if rng.random_bool(0.3) {
        flags.gpu_layers = GpuLayers::Last(rng.random_range(case.tied_layers..60));
    }
    match rng.random_range(0..5) {
        0 => case = case.with(&format!("--n-cpu-moe {}", rng.random_range(0..60))),
        1 => {
            let places = [None, Some(ExpertsOn::Cpu), Some(ExpertsOn::Gpu)];
            flags.experts = (0..case.layers).filter_map(|layer| Some((layer, (*places.choose(rng)?)?))).collect();
        }
        _ => {}
    }
    case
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
        let per_layer = per_layer + plan.limits.state_slots() as u64 * case.slot_bytes;
        assert!(plan.devices.iter().all(|device| device.kv_bytes == per_layer * device.layers.len() as u64));
        match (case.flags.context, plan.limited_by) {
            (Context::Exactly(tokens), LimitedBy::Flag) => assert_eq!(plan.window, tokens),
            (Context::Auto | Context::Max, LimitedBy::Model) => assert_eq!(plan.window, plan.trained),
            (Context::Auto, LimitedBy::Memory)
                if plan.moved_layers + plan.host_experts.moved > 0 && plan.window >= 32_768 => {}
            (Context::Auto, LimitedBy::Memory) => {
                let moved = plan.host_experts.layers.iter().rfind(|layer| !case.flags.experts.contains_key(layer));
                let placed = format!(
                    "--gpu-layers {} --n-cpu-moe {}",
                    case.layers - host.layers.len(),
                    moved.map_or(0, |last| last + 1)
                );
                let larger = format!("--ctx {} {placed}", (plan.window + PAGE_TOKENS).min(plan.trained));
                assert_eq!(case.with(&larger).outcome().0, 0, "{case:?}");
            }
            other => panic!("{other:?}"),
        }
    }
    assert!(seen.iter().all(|&count| count > 10), "{seen:?}");
}

#[test]
fn each_layers_experts_are_on_one_device_which_is_charged_for_them() {
    let mut rng = StdRng::seed_from_u64(6);
    let mut seen = [0; 3];
    for case in (0..400).map(|_| any_case(&mut rng)).filter(|case| !case.cards.is_empty()) {
        let Ok(plan) = case.decide() else { continue };
        let mut held: Vec<_> = plan.devices.iter().flat_map(|device| device.experts.clone()).collect();
        held.sort_unstable();
        assert_eq!(held, case.expert_layers(), "{case:?}");
        for device in &plan.devices {
            let rest: u64 = device.layers.clone().map(|layer| case.layer_bytes - case.expert_bytes[layer]).sum();
            let experts: u64 = device.experts.iter().map(|&layer| case.expert_bytes[layer]).sum();
            assert_eq!(device.weights_bytes + device.paged_bytes, rest + experts, "{case:?}");
        }
        for (offload, card) in plan.offloads.iter().zip(&plan.devices) {
            for layer in card.layers.clone().filter(|&layer| case.expert_bytes[layer] > 0) {
                let on_host = offload.stage.host_experts.contains(&layer);
                assert_eq!([!card.experts.contains(&layer), plan.host().experts.contains(&layer)], [on_host; 2]);
                match case.flags.experts.get(&layer) {
                    Some(asked) => assert_eq!(on_host, *asked == ExpertsOn::Cpu, "{case:?}"),
                    None => assert!(!on_host || case.flags.gpu_layers == GpuLayers::Auto, "{case:?}"),
                }
            }
            if !offload.stage.host_experts.is_empty() {
                assert!(card.scratch_bytes == 260 * MIB && plan.host().scratch_bytes >= 180 * MIB, "{case:?}");
                seen[if plan.offloads.len() > 1 { 2 } else { usize::from(plan.host_experts.moved > 0) }] += 1;
            }
        }
    }
    assert!(seen.iter().all(|&count| count > 5), "{seen:?}");
}

/// The plan is compared with a search through every split that moves whole layers, first experts, or both.
#[test]
fn the_window_comes_first_and_experts_move_before_layers() {
    let mut rng = StdRng::seed_from_u64(2);
    let mut seen = [0; 5];
    for case in (0..1000).map(|_| any_default(&mut rng)).filter(|case| !case.cards.is_empty()) {
        let ((window, offloaded, experts), all) = (case.solution(), case.layers);
        let (secured, fewest) = (case.trained.min(32_768), usize::from(case.flags.needs_card));
        let whole = (fewest..=all).map(|count| (count, 0));
        let moved = (1..=all).map(|first| (all, first)).chain((1..all).map(|count| (count, all)));
        let placements: Vec<_> = whole.chain(moved.filter(|_| !case.expert_layers().is_empty())).collect();
        let fastest = |window| {
            case.planned(|planner| {
                let splits = placements.iter().map(|&(offloaded, n_cpu_moe)| Split { offloaded, n_cpu_moe });
                let ranks = splits.filter(|&split| planner.runs(split, window)).map(|split| planner.rank(split));
                ranks.max().map(|(count, Reverse(experts))| (window, count, experts))
            })
        };
        match fastest(secured) {
            Some((_, count, 0)) if count == all => {
                seen[0] += 1;
                assert!((offloaded, experts) == (all, 0) && window >= secured, "{case:?}");
            }
            Some(best) => {
                seen[if experts == 0 { 1 } else { 2 + usize::from(offloaded < all) }] += 1;
                assert_eq!((window, offloaded, experts), best, "{case:?}");
                let first = if offloaded < all && experts > 0 {
                    all
                } else {
                    case.expert_layers()[..experts].last().map_or(0, |last| last + 1)
                };
                let by_flags = case.with(&format!("--ctx {window} --gpu-layers {offloaded} --n-cpu-moe {first}"));
                assert_eq!(by_flags.solution(), best, "{case:?}");
            }
            None if window > 0 => {
                seen[4] += 1;
                assert_eq!(fastest(secured.min(window + PAGE_TOKENS)), None, "{case:?}");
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
    let (mut followed, mut about_experts) = ([0; 2], 0);
    for case in (0..600).map(|_| any_case(&mut rng)) {
        let (refused, remedies) = match case.decide() {
            Ok(plan) => (false, plan.remedies),
            Err(Refusal::Memory { remedies, .. }) => (true, remedies),
            Err(other) => panic!("{other}"),
        };
        assert!(!refused || !remedies.is_empty(), "{case:?}");
        for remedy in remedies.iter().filter(|remedy| remedy.starts_with("--")) {
            let (flags, gives) = remedy.split_once(" would give a window of ").unwrap();
            let ((window, offloaded, experts), before) = (case.with(flags).solution(), case.solution());
            let moves = !case.cards.is_empty() && (refused || (offloaded, experts) != (before.1, before.2));
            let on_cpu = if experts > 0 { format!(" and the experts of {experts} on the CPU") } else { String::new() };
            let layers = format!(", with {offloaded} of {} layers on GPU{on_cpu}", case.layers);
            assert_eq!(gives, format!("{window}{}", if moves { &layers } else { "" }), "{flags} {case:?}");
            let faster = (offloaded, Reverse(experts)) > (before.1, Reverse(before.2));
            assert!(window > before.0 || faster, "{remedy} {case:?}");
            about_experts += usize::from(flags.contains("--n-cpu-moe"));
            followed[usize::from(refused)] += 1;
        }
    }
    assert!(followed.iter().all(|&count| count > 100) && about_experts > 5, "{followed:?} {about_experts}");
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
