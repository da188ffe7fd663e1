//! Replies are taken apart alike, wherever they are cut.

use super::*;

#[test]
fn every_syntax_gives_its_calls() {
    for (signs, thought, calls) in replies() {
        let both = [("write".to_owned(), arguments()), ("now".to_owned(), json!({}))];
        let expected = Parsed { calls: both[..1 + usize::from(calls.contains("now"))].into(), ..Parsed::default() };
        assert_eq!(parsed(&expect(&signs, OutputOptions::default()), &calls), expected);
        let expected = Parsed { reasoning: "Use <tool_call>.".into(), ..expected };
        assert_eq!(parsed(&expect(&signs, OutputOptions::default()), &format!("{thought}{calls}")), expected);
    }
    assert!(syntax::CALLS.iter().all(|calls| REPLIES.iter().any(|(name, ..)| *name == calls.name)));
}

#[test]
fn a_call_that_is_cut_off_comes_back_as_text() {
    for (signs, _, calls) in replies() {
        let expected = expect(&signs, OutputOptions::default());
        for (end, _) in calls.char_indices().filter(|&(end, _)| end > calls.find("write").unwrap() + 6) {
            let Parsed { text, calls: found, warnings, .. } = parsed(&expected, &calls[..end]);
            if let Some(first) = found.first() {
                assert_eq!(first.1, arguments());
            } else {
                let call = calls[..end].trim_start().trim_start_matches("<|channel|>commentary");
                assert_eq!((text.trim_start(), &warnings[..]), (call.trim_start(), &[ParseWarning::MalformedCall][..]));
            }
        }
    }
}

#[test]
fn any_split_of_any_reply_parses_alike() {
    let mut rng = StdRng::seed_from_u64(8);
    for (signs, thought, calls) in replies() {
        let syntax = Syntax::detect(&signs);
        let mut parts =
            [&syntax.markers()[..], &[thought, &calls, &calls, " ", "\n", "Hi", "{", "<", "final"]].concat();
        parts.extend(calls.split_inclusive('>'));
        for _ in 0..200 {
            let reply: String = (0..rng.random_range(0..7)).map(|_| *parts.choose(&mut rng).unwrap()).collect();
            let start =
                *[Start::Turn, Start::Turn, Start::Reasoning, Start::Answer, Start::Text].choose(&mut rng).unwrap();
            let output = OutputOptions {
                single_call: rng.random(),
                inline_reasoning: rng.random_bool(0.1),
                ..OutputOptions::default()
            };
            let expected =
                OutputFormat::new(syntax, start, if rng.random_bool(0.8) { tools(false) } else { vec![] }, output);
            let pieces = reply.split_inclusive(|_| rng.random_bool(0.2));
            assert_eq!(parse(&expected, pieces), parsed(&expected, &reply), "{reply:?}");
        }
    }
}

#[test]
fn only_whitespace_beside_markers_is_dropped() {
    let cases = [
        (Start::Turn, "\n <thin> a <tool_ \n", saying("", "\n <thin> a <tool_ \n")),
        (Start::Turn, "\n<think>\n a\n\nb\n</think>\n\nc <think>\n", saying(" a\n\nb", "c <think>\n")),
        (Start::Turn, "<think> a</think> \n\n\t b", saying("a", "\t b")),
        (Start::Turn, "<think>a</think>    b", saying("a", "    b")),
        (Start::Turn, "<think>a</think>\n\n", saying("a", "")),
        (Start::Answer, "  b", saying("", "  b")),
        (Start::Turn, "<think>cut </thi", saying("cut </thi", "")),
        (Start::Turn, "</think>\nb", saying("", "b")),
        (Start::Reasoning, "a</think>b", saying("a", "b")),
        (Start::Reasoning, "<think>a</think>b", saying("a", "b")),
        (Start::Answer, "\nb", saying("", "b")),
        (Start::Text, " <think>b", saying("", " <think>b")),
    ];
    for (start, reply, delta) in cases {
        let expected =
            OutputFormat::new(Syntax::detect("<think><tool_call>"), start, tools(false), OutputOptions::default());
        assert_eq!(parsed(&expected, reply), delta);
    }
    let around =
        parsed(&expect("<tool_call>", OutputOptions::default()), "a\n<tool_call>{\"name\": \"now\"}</tool_call>b\n");
    assert_eq!((&*around.text, around.calls.len()), ("a\nb", 1));
    assert_eq!(parsed(&expect("[THINK]", OutputOptions::default()), "[THINK]a[/THINK]b"), saying("a", "b"));
}

#[test]
fn text_and_calls_are_given_as_soon_as_they_are_certain() {
    let (mut parser, mut delta) =
        (Parser::new(expect("<think><tool_call>", OutputOptions::default())), Delta::default());
    let pieces = ["<think>a", "b</", "think>c <", "d<tool_call>{\"name\": \"now\"}", "</tool_call>"];
    let seen = pieces.map(|piece| {
        parser.push(piece, &mut delta);
        format!("{}|{}|{}", delta.reasoning, delta.text, delta.calls.len())
    });
    assert_eq!(seen, ["a||0", "ab||0", "ab|c|0", "ab|c <d|0", "ab|c <d|1"]);
}

#[test]
fn harmony_sorts_messages_by_their_channel() {
    let expected = expect("<|channel|>", OutputOptions::default());
    let thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
    for (rest, text) in [
        ("<|channel|>final<|message|>final to=b", "final to=b"),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", "{}"),
        ("<|channel|>commentary<|message|>b<|end|>", "b"),
        ("<|channel|>final b", "b"),
        ("<|channel|>fin", ""),
    ] {
        assert_eq!(parsed(&expected, &format!("{thought}{rest}")), saying("a", text));
    }
}

#[test]
fn what_is_not_a_call_is_text() {
    let cases = [
        ("<tool_call>", "<tool_call>{\"name\": \"now\", \"arguments\": [1]}</tool_call> b", true),
        ("<tool_call>", "Write <tool_call> first.", true),
        (
            "<parameter=",
            "<tool_call><function=now><parameter=a>1<parameter=b>2</parameter></function></tool_call>",
            true,
        ),
        (LLAMA, r#"{"name": "Ann", "age": 3}"#, false),
        (LLAMA, r#"Send {"name": "now", "parameters": {}}"#, false),
        (LLAMA, "<|python_tag|>print(1)", true),
    ];
    for (signs, reply, warns) in cases {
        let warnings = Vec::from_iter(warns.then_some(ParseWarning::MalformedCall));
        assert_eq!(parsed(&expect(signs, OutputOptions::default()), reply), Parsed { warnings, ..saying("", reply) });
    }
    let reply = "<tool_call>{\"name\": \"now\"}</tool_call>";
    let without_tools =
        OutputFormat::new(Syntax::detect("<tool_call>"), Start::Turn, Vec::new(), OutputOptions::default());
    assert_eq!(parsed(&without_tools, reply), saying("", reply));
}

#[test]
fn the_slips_that_models_make_are_understood() {
    let nested = "<parameter=b>\n1\n</parameter>\n</function> or </parameter> alone";
    let cases = [
        ("<tool_call>", r#"<tool_call>{"arguments": {"a": 1}, "name": "f"}"#.into(), json!({"a": 1})),
        (
            "<parameter=",
            "<function=f>\n<parameter=a>\nTrue\n</parameter>\n</function>\n</tool_call>".into(),
            json!({"a": true}),
        ),
        ("<parameter=", format!("<function=f><parameter=a>{nested}</parameter></function>"), json!({"a": nested})),
        ("[ARGS]", r#"[TOOL_CALLS]f{"a": 1}"#.into(), json!({"a": 1})),
    ];
    for (signs, reply, arguments) in cases {
        let calls = vec![("f".to_owned(), arguments)];
        assert_eq!(parsed(&expect(signs, OutputOptions::default()), &reply), Parsed { calls, ..Parsed::default() });
    }
}
