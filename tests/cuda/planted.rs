//! Faults planted in the shipped PTX, which the check at start or the double itself must catch.

use super::{on_double, quantized};

#[test]
#[ignore = "slow"]
fn faults_in_the_ptx_are_caught() {
    let (model, wrong) = (quantized(), "disagrees with the CPU reference");
    for (capability, old, new, phrase) in [
        (86, "x4.trans.shared", "x4.shared", wrong),
        (86, "cp.async.wait_all;", "", wrong),
        (86, "cvt.rn.f16x2.f32", "max.f32", wrong),
        (75, "{low, high}", "{high, low}", wrong),
        (75, "dp4a.s32.s32", "mad.lo.s32", wrong),
        (86, "atom.global.inc", "atom.global.add", wrong),
        // Only some barriers go: with none, a stray address may be the first symptom.
        (86, "bar.sync \t0;\n\tadd.s32", "add.s32", "a race in shared memory"),
        (86, "shared[34064]", "shared[33920]", "out of bounds"),
    ] {
        let mut command =
            on_double(&format!("CAPABILITY={capability}"), &["bench", "--model", &model, "--device", "cuda"]);
        let output = command.env("DOUBLE_PLANT", format!("{old}=>{new}")).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(phrase), "{old}: {log}");
    }
}
