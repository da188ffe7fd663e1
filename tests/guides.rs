//! The flags and fields that model cards and guides give.

use serde_json::{Value, json};

use crate::agents::{TEMPLATE, ask};
use crate::defaults::codes;
use crate::harness::{BYTE_MODEL, Server, TempFile, candor, candor_json, fixture, number, refusal, user};
use crate::templates::serving;

#[test]
fn a_budget_ends_the_reasoning_and_a_schema_still_holds() {
    let thinking = format!("{TEMPLATE}<think>");
    let server = serving(&thinking, &["--reasoning-budget", "5"]);
    // The model can only write `a`, so whatever else comes is forced.
    let reply = |mut fields: Value| {
        (fields["logit_bias"], fields["max_tokens"], fields["tools"]) = (json!({"97": 1000}), json!(20), json!([]));
        ask(&server, fields).ok()
    };
    let parts = |reply: &Value| {
        ["reasoning_content", "content"].map(|name| reply["choices"][0]["message"][name].as_str().map_or(0, str::len))
    };
    let ending = "\n</think>".len();
    for (fields, reasoning) in
        [(json!({}), 5), (json!({"thinking_budget_tokens": 2}), 2), (json!({"reasoning": {"max_tokens": 3}}), 3)]
    {
        let reply = reply(fields);
        assert_eq!(
            (parts(&reply), codes(&reply)),
            ([reasoning, 20 - ending - reasoning], vec!["reasoning_over_budget"])
        );
    }
    assert_eq!(parts(&reply(json!({"reasoning_budget": -1}))), [20, 0]);
    assert_eq!(parts(&reply(json!({"reasoning_effort": "none"}))), [0, 20 - ending]);
    let content = |fields| reply(fields)["choices"][0]["message"]["content"].take();
    assert_eq!(content(json!({"reasoning_format": "none"})), "aaaaa\n</think>aaaaaa");
    assert_eq!(content(json!({"grammar": r#"root ::= "ab""#})), "ab");
    let body = json!({"messages": [user("Hi")], "max_tokens": 20, "logit_bias": {"97": 1000}, "thinking": {"type": "enabled", "budget_tokens": 4}});
    assert_eq!(server.post("/v1/messages", &body).ok()["content"][0]["thinking"], "aaaa");
}

#[test]
fn a_grammar_may_come_from_a_file_however_it_was_saved() {
    let file = TempFile::new("g.gbnf", "\u{feff}root ::= digit digit\r\ndigit ::= [7]\r\n");
    let server = Server::start(BYTE_MODEL, &["--grammar-file", &file]);
    let text = |fields| server.complete("x", fields).ok()["choices"][0]["text"].take();
    assert_eq!(
        [text(json!({"max_tokens": 9})), text(json!({"max_tokens": 9, "grammar": "root ::= \"no\""}))],
        ["77", "no"]
    );
}

#[test]
fn dry_breaks_a_loop_and_the_order_of_samplers_says_which_apply() {
    let server = Server::start(BYTE_MODEL, &["--dry-multiplier", "100", "--samplers", "dry;top_k;temperature"]);
    let text = |samplers: Value| {
        let fields = json!({"max_tokens": 4, "logit_bias": {"97": 60, "98": 30}, "samplers": samplers});
        server.complete("xa", fields).ok()["choices"][0]["text"].take()
    };
    assert_eq!([text(Value::Null), text(json!(["temperature"]))], ["aaba", "aaaa"]);
}

#[test]
fn keys_and_yarns_settings_are_replaced_and_their_source_is_logged() {
    let output = candor(
        &[
            "plan",
            "--json",
            "-m",
            BYTE_MODEL,
            "--override-kv",
            "llama.context_length=int:8192,llama.rope.freq_base=float:5e4",
        ],
        b"",
    );
    let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((number(&plan["window"]), plan["rope"][0]["base"].as_f64()), (8192, Some(5e4)));
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("is 8192 by the flag --override-kv, in place of the file's 4096")
    );
    assert!(refusal(&["plan", "-m", BYTE_MODEL, "--override-kv", "a=3"], b"").contains("KEY=TYPE:VALUE"));

    let model = fixture("qwen3-custom-yarn.gguf");
    let rope =
        |flags: &[&str]| candor_json(&[&["plan", "-c", "64", "-m", &model], flags].concat(), b"")["rope"][0].take();
    let (usual, changed) =
        (rope(&[]), rope(&["--yarn-beta-fast", "16", "--yarn-beta-slow", "2", "--yarn-attn-factor", "0.5"]));
    assert_eq!([&changed["beta_fast"], &changed["beta_slow"]], [16.0, 2.0]);
    assert!((changed["magnitude"].as_f64().unwrap() / usual["magnitude"].as_f64().unwrap() - 0.5).abs() < 1e-6);
    assert!(
        refusal(&["plan", "-m", BYTE_MODEL, "--yarn-beta-fast", "16"], b"").contains("--yarn-beta-fast has no effect")
    );
}

#[test]
fn each_cache_type_takes_its_share() {
    let plan = |flags: &[&str]| candor_json(&[&["plan", "-m", &fixture("llama3.gguf")], flags].concat(), b"");
    let bytes = |flags: &str| number(&plan(&Vec::from_iter(flags.split(' ')))["kv"]["bytes_per_token"]);
    for (flags, of_128) in
        [("--kv-type bf16", 128), ("-ctk q8_0", 98), ("--kv-type q8_0/q4_0", 52), ("-ctk q4_0 -ctv q4_0", 36)]
    {
        assert_eq!(bytes(flags) * 128, bytes("--kv-type f16") * of_128, "{flags}");
    }
}
