//! Drafts on a card, and across a card and the CPU.

use serde_json::json;

use super::serve;
use crate::harness::fixture;
use crate::speculation::{ALWAYS_THREE, assert_drafts_as_expected, drafts, trained};

#[test]
#[ignore = "slow"]
fn a_prediction_layer_drafts_as_it_does_in_pytorch() {
    for (name, placement) in [("qwen35", ["-ngl", "1"]), ("qwen35", ["-ngl", "all"]), ("glm4moe", ["-ncmoe", "2"])] {
        let (model, expected) = trained(name);
        let server = serve(
            "",
            &model,
            &[&["--device", "cuda", "--ctx", "256", "--spec-type", "draft-mtp"], &placement[..], &ALWAYS_THREE]
                .concat(),
        );
        assert_drafts_as_expected(&server, &expected, 1);
    }
}

#[test]
#[ignore = "slow"]
fn compressed_entries_take_in_only_the_accepted_drafts() {
    let model = fixture("deepseek4.gguf");
    let [plain, drafting] = [&[][..], &["--spec-type", "draft-simple", "-md", &model]].map(|flags| {
        let server = serve("", &model, &[&["--device", "cuda", "--ctx", "256"], flags, &ALWAYS_THREE].concat());
        server.complete("abc", json!({"max_tokens": 12, "temperature": 0.4, "seed": 1, "ignore_eos": true})).ok()
    });
    let [all, accepted] = drafts(&drafting);
    assert!(plain["choices"] == drafting["choices"] && (1..all).contains(&accepted), "{plain} {drafting}");
}
