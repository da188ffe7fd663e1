use clap::Parser;

use super::{ExpertArgs, ExpertRules};
use crate::plan::ExpertsOn;

const LAYERS: usize = 12;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    experts: ExpertArgs,
}

/// For a model whose first layer is dense. `-ot` is short for the flag.
fn resolve(flags: &str) -> Result<ExpertRules, String> {
    let flags = flags.replace("-ot ", "--override-tensor ");
    let line =
        Line::try_parse_from(["candor"].into_iter().chain(flags.split(' '))).map_err(|error| error.to_string())?;
    let mut names = ["token_embd.weight", "output.weight", "blk.0.ffn_up.weight"].map(String::from).to_vec();
    for layer in 1..LAYERS {
        let stems = ["attn_q", "ffn_gate_inp", "ffn_up_shexp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
        names.extend(stems.map(|stem| format!("blk.{layer}.{stem}.weight")));
        names.push(format!("blk.{layer}.ffn_up_exps.bias"));
    }
    line.experts.resolve(names.iter().map(String::as_str))
}

/// A letter for each layer: `c` for experts on the CPU, `g` for those held to a GPU.
fn placed(flags: &str) -> String {
    let placed = resolve(flags).unwrap().placed();
    (0..LAYERS)
        .map(|layer| placed.get(&layer).map_or('.', |on| if *on == ExpertsOn::Cpu { 'c' } else { 'g' }))
        .collect()
}

/// Of a plan that has every layer on one card, and does with the experts as the flags say.
fn warnings(flags: &str) -> Vec<String> {
    let rules = resolve(flags).unwrap();
    let (host, card): (Vec<_>, Vec<_>) =
        (1..LAYERS).partition(|layer| rules.placed().get(layer) == Some(&ExpertsOn::Cpu));
    rules.warnings(&[("cuda0", &(0..LAYERS), &card), ("cpu", &(0..0), &host)])
}

#[test]
fn the_usual_patterns_place_experts_and_earn_no_warning() {
    for (flags, expected) in [
        ("--cpu-moe", ".ccccccccccc"),
        ("--n-cpu-moe 0", "............"),
        ("--n-cpu-moe 4", ".ccc........"),
        ("--n-cpu-moe 999", ".ccccccccccc"),
        ("-ot exps=CPU", ".ccccccccccc"),
        ("-ot .ffn_.*_exps.=CPU", ".ccccccccccc"),
        (r"-ot \.(6|7|8|9|[0-9][0-9])\.ffn_(gate|up|down)_exps.=CPU", "......cccccc"),
        (r"-ot blk\.[0-9]\.ffn_.*=CUDA0,exps=CPU", ".gggggggggcc"),
        (r"-ot blk\.[0-9]\.ffn_.*=CUDA0 -ot exps=CPU", ".gggggggggcc"),
        (r"-ot blk\.\d*[13579]\..*exps=CPU,token_embd=CPU", ".c.c.c.c.c.c"),
        (r"-ot blk\.(?!1\.|2\.)\d+\..*exps=CUDA_Host", "...ccccccccc"),
        (r"-ot blk\.[23]\.=CUDA0 --n-cpu-moe 6", ".cggcc......"),
    ] {
        assert_eq!((placed(flags).as_str(), warnings(flags)), (expected, Vec::new()), "{flags}");
    }
}

#[test]
fn the_first_flag_that_matches_counts() {
    assert_eq!(placed(r"--n-cpu-moe 3 -ot blk\.[23]\.=CUDA0 --cpu-moe"), ".ccgcccccccc");
    assert_eq!(placed(r"--cpu-moe -ot blk\.[23]\.=CUDA0"), ".ccccccccccc");
    assert_eq!(placed("--n-cpu-moe 5 --n-cpu-moe 3"), ".cccc.......");
    assert_eq!(
        [placed("-ot gate_exps=CUDA0"), placed("-ot gate_exps=CUDA0 --n-cpu-moe 3")],
        ["............", ".cc........."]
    );
}

#[test]
fn what_is_not_followed_is_named() {
    for (flags, expected, phrase) in [
        ("-ot .ffn_(up|down)_exps.=CPU", ".ccccccccccc", "only some expert matrices of 11 layers"),
        (
            r"-ot blk\.2\.ffn_=CPU",
            "..c.........",
            "for 2 of its tensors, such as blk.2.ffn_gate_inp.weight, which is on cuda0",
        ),
        ("-ot ^output=CPU", "............", "only routed experts can leave their layer"),
        (r"-ot blk\.2\.=CUDA1", "..g.........", "which is on cuda0: the plan chooses each layer's device"),
        ("-ot exps=Vulkan0", "............", "exps=Vulkan0 is not followed: candor's buffer types are CPU"),
        ("-ot expert=CPU", "............", "expert=CPU has no effect: it matches no tensor"),
        ("--cpu-moe --n-cpu-moe 3", ".ccccccccccc", "--n-cpu-moe 3 has no effect"),
    ] {
        let warnings = warnings(flags);
        assert!(
            placed(flags) == expected && matches!(&warnings[..], [only] if only.contains(phrase)),
            "{flags}: {warnings:?}"
        );
    }
}

#[test]
fn a_bad_pattern_is_refused_with_its_cause() {
    for (flags, phrase) in [
        ("-ot exps", "expected REGEX=BUFFER"),
        ("-ot [0-9]{1,2}=CPU", "A comma ends a pattern"),
        ("-ot ffn_(up=CPU", "ffn_(up is not a regular expression: Parsing error"),
        (r"-ot ^(.*)*(.*)*\1\2!=CPU", "simplify the pattern"),
        ("--n-cpu-moe some", "invalid value 'some'"),
    ] {
        let message = resolve(flags).err().expect(flags);
        assert!(message.contains(phrase), "{message}");
    }
}
