//! Recurrent state, and layers that share caches.

use super::{Case, MIB, qwen};

fn recurrent(gib: u64) -> Case {
    Case { slot_bytes: 3 * MIB, ..qwen(gib) }
}

#[test]
fn the_window_comes_before_spare_snapshots_and_those_before_the_pool() {
    let (slot, plain) = (48 * 3 * MIB, qwen(32).decide().unwrap());
    let tight = recurrent(32).decide().unwrap();
    assert_eq!((tight.kv.state_bytes, tight.kv.snapshots, tight.host().state_bytes), (slot, 7, 11 * slot));
    assert_eq!(tight.kv.bytes_per_token, plain.kv.bytes_per_token);
    let lost = (plain.window - tight.window) as u64 * plain.kv.bytes_per_token;
    assert!(lost.abs_diff(11 * slot) < slot / 4, "{lost}");
    assert!(tight.remedies.iter().any(|remedy| remedy.starts_with("--parallel 1 would")), "{:?}", tight.remedies);

    let between = recurrent(32).with(&format!("--ctx {}", tight.window - 5000)).decide().unwrap();
    assert_eq!(between.kv.snapshots, 10);
    let ample = recurrent(32).with("--ctx 8192").decide().unwrap();
    assert_eq!((ample.kv.snapshots, ample.kv.pool_tokens), (19, 4 * 8192));
    assert_eq!((plain.kv.snapshots, plain.kv.state_bytes), (0, 0));
}

#[test]
fn each_device_pays_for_the_state_of_its_own_layers() {
    let plan = recurrent(64).on_cards(&[12_000]).decide().unwrap();
    assert_eq!(plan.devices.len(), 2);
    for device in &plan.devices {
        assert_eq!(device.state_bytes, (plan.limits.state_slots() * device.layers.len()) as u64 * 3 * MIB);
    }
}

#[test]
fn layers_that_share_caches_are_never_parted() {
    let tied = |mib: &[u64]| Case { tied_layers: 30, ..qwen(64).on_cards(mib) };
    let on_cards =
        |mib| tied(mib).decide().unwrap().offloads.iter().map(|run| run.stage.layers.len()).collect::<Vec<_>>();
    assert_eq!(on_cards(&[12_000, 12_000]), [0; 0]);
    assert!(matches!(on_cards(&[16_000])[..], [30..48]));
    assert!(matches!(on_cards(&[16_000, 12_000])[..], [_, 30..48]));
    let refusal = tied(&[16_000]).with("--gpu-layers 20").decide().err().unwrap().to_string();
    assert!(refusal.contains("would part the last 30 layers") && refusal.contains("at least 30"), "{refusal}");
}
