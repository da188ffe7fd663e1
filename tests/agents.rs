//! Tool calls, reasoning and structured output in OpenAI's chat, and the prefix cache in a tool loop.

use candor_models::gguf::Gguf;
use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, CHAT_MODEL, Server, TempFile, fixture, rewrite, scripted, user};

/// Hermes calls. As in Qwen's, a past reply is written without its reasoning, and so not as it was generated.
pub const TEMPLATE: &str = include_str!("clients/tools.jinja");

/// Reasoning, a remark and two calls, cut so that no marker is a token of its own.
pub const REPLY: [&str; 8] = [
    "<thi",
    "nk>\nLook it",
    " up.\n</th",
    "ink>\n\nOne moment.\n<tool_",
    "call>\n{\"name\": \"weather\", \"argum",
    "ents\": {\"city\": \"Oslo\"}}\n</tool_c",
    "all>\n<tool_call>{\"name\": \"weather\", \"arguments\": {\"city\": \"Bergen\"}}</tool",
    "_call>",
];

pub fn saying(pieces: &[&str], template: &str) -> TempFile {
    let pieces = Vec::from_iter(pieces.iter().map(|piece| piece.as_bytes()));
    rewrite(&scripted(&pieces), |file| file.set("tokenizer.chat_template", template))
}

pub fn weather() -> Value {
    let parameters =
        json!({"type": "object", "properties": {"city": {"enum": ["Oslo", "Bergen"]}}, "required": ["city"]});
    json!({"type": "function", "function": {"name": "weather", "parameters": parameters}})
}

/// A whole reply to a question with tools, unless the object `fields` says otherwise.
pub fn ask(server: &Server, mut fields: Value) -> crate::harness::Reply {
    let usual = [("tools", json!([weather()])), ("max_tokens", json!(300))];
    usual.into_iter().for_each(|(name, value)| _ = fields.as_object_mut().unwrap().entry(name).or_insert(value));
    server.chat(vec![user("Weather?")], fields)
}

pub fn arguments(body: &Value) -> Vec<Value> {
    let calls = body["choices"][0]["message"]["tool_calls"].as_array().into_iter().flatten();
    calls.map(|call| serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap()).collect()
}

#[test]
fn a_reply_is_taken_apart_alike_whole_and_streamed() {
    let server = Server::start(&saying(&REPLY, TEMPLATE), &[]);
    assert!(server.log().contains("tool calls: Hermes JSON; reasoning: <think>"));
    let body = ask(&server, json!({})).ok();
    let (choice, cities) = (&body["choices"][0], [json!({"city": "Oslo"}), json!({"city": "Bergen"})]);
    assert_eq!((&choice["finish_reason"], &body["warnings"]), (&json!("tool_calls"), &json!([])));
    assert_eq!(
        [&choice["message"]["reasoning_content"], &choice["message"]["content"]],
        ["Look it up.", "One moment."]
    );
    assert_eq!(arguments(&body), cities);
    assert_ne!(choice["message"]["tool_calls"][0]["id"], choice["message"]["tool_calls"][1]["id"]);

    let stream = ask(&server, json!({"stream": true}));
    let choices = Vec::from_iter(stream.events().into_iter().map(|mut event| event["choices"][0].take()));
    let deltas = |name| Vec::from_iter(choices.iter().filter_map(move |choice| choice["delta"].get(name)));
    assert_eq!(
        (deltas("reasoning_content"), &*stream.streamed()),
        (vec![&json!("Look it"), &json!(" up.")], "One moment.")
    );
    assert_eq!(Vec::from_iter(deltas("tool_calls").into_iter().map(|calls| &calls[0]["index"])), [0, 1]);
    assert_eq!(choices.last().unwrap()["finish_reason"], "tool_calls");

    let single = ask(&server, json!({"parallel_tool_calls": false})).ok();
    assert_eq!((&arguments(&single)[..], &single["warnings"][0]["code"]), (&cities[..1], &json!("tool_calls_dropped")));
    let plain = ask(&server, json!({"tool_choice": "none", "reasoning_format": "none"})).ok();
    assert_eq!(plain["choices"][0]["message"], json!({"role": "assistant", "content": REPLY.concat()}));
}

#[test]
fn a_call_that_is_cut_off_is_text_with_a_warning() {
    let server = Server::start(&saying(&REPLY, TEMPLATE), &[]);
    let text = "One moment.\n<tool_call>\n{\"name\": \"weather\", \"argum";
    let body = ask(&server, json!({"max_tokens": 5})).ok();
    assert_eq!([&body["choices"][0]["message"]["content"], &body["choices"][0]["finish_reason"]], [text, "length"]);
    let stream = ask(&server, json!({"max_tokens": 5, "stream": true}));
    assert_eq!(stream.streamed(), text);
    for last in [&body, stream.events().last().unwrap()] {
        assert_eq!(last["warnings"][0]["code"], "tool_call_malformed");
    }
}

#[test]
fn markers_that_are_control_tokens_are_seen_only_in_chats() {
    let pieces = ["[THINK]", "Hm", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", "{\"city\":\"Oslo\"}"];
    let model = saying(&pieces, "{{ tools }}{# [THINK] [TOOL_CALLS] [ARGS] #}{{ messages }}");
    let types = Gguf::open(model.as_ref()).unwrap().metadata().integers("tokenizer.ggml.token_type").unwrap().unwrap();
    let mut types = Vec::from_iter(types.into_iter().map(|kind| kind as i32));
    [260, 262, 263, 265].into_iter().for_each(|token| types[token] = 3);
    let server = Server::start(&rewrite(&model, |file| file.set("tokenizer.ggml.token_type", types)), &[]);
    for choice in ["auto", "required"] {
        let body = ask(&server, json!({"tool_choice": choice})).ok();
        let message = &body["choices"][0]["message"];
        assert_eq!((&message["reasoning_content"], &message["content"]), (&json!("Hm"), &Value::Null));
        assert_eq!((arguments(&body), &body["usage"]["completion_tokens"]), (vec![json!({"city": "Oslo"})], &json!(8)));
    }
    let raw = server.complete("Hi", json!({"max_tokens": 9})).ok();
    assert_eq!(raw["choices"][0]["text"], "Hmweather{\"city\":\"Oslo\"}");
}

#[test]
fn reasoning_that_the_prompt_opens_comes_before_the_schema() {
    let server =
        Server::start(&saying(&["Not JSON", "</think>\n\n", "{\"a\": ", "1}"], "{{ messages }}<think>\n"), &[]);
    let body = ask(&server, json!({"tools": [], "response_format": {"type": "json_object"}})).ok();
    let message = &body["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Not JSON", "{\"a\": 1}"]);
}

#[test]
fn a_real_model_is_held_to_a_schema_and_to_a_tool() {
    let template = TempFile::new("tools.jinja", TEMPLATE);
    let server = Server::start(CHAT_MODEL, &["--chat-template-file", &template, "--ctx", "2048"]);
    let properties = json!({"id": {"type": "string", "pattern": "^[a-f]{3}$"}, "n": {"type": "integer", "minimum": 7, "maximum": 9}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["id", "n"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
    let wild =
        |fields: &mut Value| (fields["n"], fields["temperature"], fields["seed"]) = (json!(3), json!(1.5), json!(1));
    let mut fields = json!({"tools": [], "response_format": format});
    wild(&mut fields);
    let chats = ask(&server, fields).ok();
    let raw = server.complete("Once", json!({"json_schema": schema, "max_tokens": 200})).ok();
    let chats = chats["choices"].as_array().unwrap().iter().map(|choice| &choice["message"]["content"]);
    for text in chats.chain([&raw["choices"][0]["text"]]) {
        let answer: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
        assert!(
            answer["id"].as_str().unwrap().len() == 3 && (7..=9).contains(&answer["n"].as_i64().unwrap()),
            "{answer}"
        );
    }

    let other = json!({"type": "function", "function": {"name": "other"}});
    let mut fields =
        json!({"tools": [other, weather()], "tool_choice": {"type": "function", "function": {"name": "weather"}}});
    wild(&mut fields);
    for choice in ask(&server, fields).ok()["choices"].as_array().unwrap() {
        let found = arguments(&json!({"choices": [choice]}));
        assert!(found == [json!({"city": "Oslo"})] || found == [json!({"city": "Bergen"})], "{choice}");
        assert_eq!(choice["finish_reason"], "tool_calls");
    }
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let server = Server::start(&saying(&REPLY, TEMPLATE), &[]);
    let format = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let cases = [
        (format(json!({"type": "array", "uniqueItems": true})), "response_format", "uniqueItems"),
        (
            format(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})),
            "response_format",
            "unique",
        ),
        (format(json!({"$ref": "#/$defs/absent"})), "response_format", "$defs"),
        (format(json!({"$ref": "other.json"})), "response_format", "other.json"),
        (format(json!({"type": "string", "pattern": "("})), "response_format", "regex"),
        (format(json!({"enum": []})), "response_format", "Unsatisfiable"),
        (format(json!("text")), "response_format", "object"),
        (json!({"response_format": {"type": "json_schema"}}), "response_format", "schema"),
        (json!({"response_format": {"type": "json_object"}, "ignore_eos": true}), "response_format", "ignore_eos"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "absent"}}}), "tool_choice", "not among"),
        (json!({"tool_choice": "always"}), "tool_choice", "required"),
    ];
    for (fields, param, phrase) in cases {
        let error = ask(&server, fields).error(400);
        assert!(error["param"] == param && error["message"].as_str().unwrap().contains(phrase), "{error}");
    }
}

/// With `--parallel 1` the pool holds one window, so the side requests and the loop compete for it.
#[test]
fn a_tool_loop_with_side_requests_is_served_from_the_cache() {
    let template = TempFile::new("tools.jinja", TEMPLATE);
    for model in ["llama3.gguf", "gpt-oss.gguf"] {
        let flags = ["--chat-template-file", &template, "--ctx", "8192", "--parallel", "1"];
        let server = Server::start(&fixture(model), &flags);
        let mut messages = vec![json!({"role": "system", "content": "Work step by step. ".repeat(80)}), user("Go.")];
        let (mut prompts, mut cached) = (0, 0);
        for turn in 0..20 {
            let fields = json!({"tools": [weather()], "max_tokens": 200, "ignore_eos": true});
            let usage = server.chat(messages.clone(), fields).ok()["usage"].take();
            prompts += usage["prompt_tokens"].as_u64().unwrap();
            cached += usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
            let call = json!({"id": format!("c{turn}"), "function": {"name": "weather", "arguments": "{}"}});
            messages.push(json!({"role": "assistant", "tool_calls": [call]}));
            messages.push(
                json!({"role": "tool", "tool_call_id": call["id"], "content": format!("{turn} rain. ").repeat(10)}),
            );
            server.chat(vec![user(&format!("Name step {turn}. ").repeat(40))], json!({"max_tokens": 10})).ok();
        }
        println!("{model}: {cached} of {prompts} prompt tokens came from the cache");
        assert!(cached * 10 > prompts * 9, "{model}: {cached} of {prompts}");
    }
}

#[test]
#[ignore = "needs published templates, whose paths go in CANDOR_TEMPLATES"]
fn published_templates_have_their_own_calls_read_and_allowed() {
    let paths = std::env::var("CANDOR_TEMPLATES").unwrap();
    let is_read = |path: &&str| own_calls_are_read(&["--chat-template-file", path]);
    assert_eq!(Vec::from_iter(paths.split_whitespace().filter(|path| !is_read(path))), [""; 0]);
}

/// What a template writes for a call is what its model was trained to say, so a scripted model says just that.
pub fn own_calls_are_read(flags: &[&str; 2]) -> bool {
    const STARTS: &[&str] = &[
        "<|tool_call",
        "<tool_call>",
        "[TOOL_CALLS]",
        " to=",
        "<｜tool▁calls",
        "<｜DSML｜",
        "{\"name\"",
        "<minimax:",
        "<TOOLCALL>",
    ];
    const ENDS: &[&str] = &[
        "<|observation|>",
        "[e~[",
        "<|end_of_text|>",
        "<SPECIAL_12>",
        "<|tool_response>",
        "<turn|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|call|>",
        "</assistant>",
        "<｜end▁of▁sentence｜>",
    ];
    let given = json!({"text": " a<b & it's \"é\"\n\tz", "mode": "644", "lines": [1, 2], "force": true});
    let kinds = [("text", "string"), ("mode", "string"), ("lines", "array"), ("force", "boolean")];
    let properties = Value::from_iter(kinds.map(|(name, kind)| (name, json!({"type": kind, "description": name}))));
    let function = json!({"name": "write", "description": "Writes", "parameters": {"properties": properties}});
    let tools = json!([{"type": "function", "function": function}]);
    let call = json!({"id": "a00000001", "type": "function", "function": {"name": "write", "arguments": given}});
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "written"});
    let messages = [user("Weather?"), json!({"role": "assistant", "tool_calls": [call]}), result];
    let (server, path) = (Server::start(BYTE_MODEL, flags), flags[1]);
    let [question, past] = [1, 3].map(|count| {
        let body = server.post("/apply-template", &json!({"messages": messages[..count], "tools": tools})).ok();
        body["prompt"].as_str().unwrap().rsplit_once("Weather?").unwrap().1.to_owned()
    });
    let said = &past[STARTS.iter().filter_map(|start| past.find(start)).min().expect(path)..];
    let said = &said[..ENDS.iter().filter_map(|end| said.find(end)).min().expect(path)];
    let said = format!("{}{said}", if question.trim_end().ends_with("<think>") { "Hm</think>" } else { "" });
    let model = rewrite(&scripted(&[said.as_bytes()]), |file| file.set("llama.context_length", 8192u32));
    let server = Server::start(&model, flags);
    ["auto", "required"].into_iter().all(|choice| {
        let body = ask(&server, json!({"tools": tools, "tool_choice": choice})).ok();
        let is_read = arguments(&body) == [given.clone()] && body["usage"]["completion_tokens"] == 2;
        println!("{path}, {choice}: {}", if is_read { "read" } else { &said });
        is_read
    })
}
