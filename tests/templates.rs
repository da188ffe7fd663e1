//! What reaches the model from a chat: the template's exact text, one BOS, and no control token that a client wrote.

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, TempFile, refusal, rewrite, user};

const BOS: u32 = 257;
const START: u32 = 258;
const END: u32 = 259;

pub fn serving(template: &str, flags: &[&str]) -> Server {
    Server::start(&rewrite(BYTE_MODEL, |file| file.set("tokenizer.chat_template", template)), flags)
}

/// The byte model's tokens for plain text, with `^`, `«` and `»` standing for BOS and the two turn markers.
fn tokens(text: &str) -> Vec<u32> {
    let encode = |character: char| match character {
        '^' => vec![BOS],
        '«' => vec![START],
        '»' => vec![END],
        _ => character.to_string().bytes().map(u32::from).collect(),
    };
    text.chars().flat_map(encode).collect()
}

/// No route shows a prompt, but only the same tokens give the same log-probability to the last bit.
#[track_caller]
fn assert_prompt(server: &Server, messages: Value, mut fields: Value, expected: &str) {
    fields["logprobs"] = json!(true);
    fields["cache_prompt"] = json!(false);
    let chat = server.chat(messages, fields).ok();
    let raw = server.complete(tokens(expected), json!({"logprobs": 0, "cache_prompt": false})).ok();
    assert_eq!(chat["usage"], raw["usage"]);
    let logprob = chat["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
    assert_eq!(raw["choices"][0]["logprobs"]["token_logprobs"][0], logprob);
}

fn tool(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

pub fn calling(arguments: &str) -> Value {
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": null, "tool_calls": [call]})
}

#[test]
fn parts_and_the_developer_role_become_what_templates_know() {
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let messages = json!([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]);
    let server = Server::start(BYTE_MODEL, &[]);
    assert_prompt(&server, messages.clone(), json!({}), "«system\nBe brief.»\n«user\na\nb»\n«assistant\n");
    assert_prompt(&server, json!([user("Hi")]), json!({"add_generation_prompt": false}), "«user\nHi»\n");
    let server = serving("{{ messages[0].role == 'developer' }} {{ reasoning_effort }} {{ mood }}", &[]);
    let fields = json!({"reasoning_effort": "low", "chat_template_kwargs": {"mood": "glad"}});
    assert_prompt(&server, messages, fields, "True low glad");
}

#[test]
fn a_turn_is_opened_where_a_template_closes_one_after_tool_results() {
    let template = "{% for m in messages %}{% if m.tool_calls %}<|im_start|>{{ m.tool_calls[0].function.name }}=\
        {{ loop.nextitem.content }}{% if m.content %} {{ m.content }}<|im_end|>{% endif %}\
        {% elif m.role != 'tool' %}<|im_start|>{{ m.content }}<|im_end|>{% endif %}{% endfor %}\
        {% if add_generation_prompt and messages[-1].role != 'tool' %}<|im_start|>{% endif %}";
    let (server, mut call) = (serving(template, &[]), calling("{}"));
    let result = json!({"role": "tool", "tool_call_id": "c", "content": "1"});
    assert_prompt(&server, json!([user("Hi"), call, result]), json!({}), "«Hi»«f=1");
    call["content"] = "Wait.".into();
    assert_prompt(&server, json!([user("Hi"), call, result]), json!({}), "«Hi»«f=1 Wait.»«");
    assert_prompt(
        &server,
        json!([user("Hi"), call, result]),
        json!({"add_generation_prompt": false}),
        "«Hi»«f=1 Wait.»",
    );
}

#[test]
fn tools_calls_and_results_reach_the_template() {
    let server = serving(
        "{% set tools = tools | default([]) %}{{ tools | tojson }}{% for m in messages %}|{{ m | tojson }}{% endfor %}",
        &[],
    );
    let result = json!({"role": "tool", "tool_call_id": "c", "content": "it's <é>"});
    let expected = concat!(
        r#"[{"type": "function", "function": {"name": "f"}}]|{"role": "assistant", "content": "", "tool_calls": "#,
        r#"[{"id": "c", "type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": [2.0]}}}]}"#,
        r#"|{"role": "tool", "content": "it's <é>", "tool_call_id": "c"}"#,
    );
    let fields = json!({"tools": [tool("f")]});
    assert_prompt(&server, json!([calling(r#"{"z":1,"a":[2.0]}"#), result]), fields.clone(), expected);
    assert_eq!(server.chat(vec![user("Hi")], fields).ok()["warnings"][0]["code"], "tool_calls_not_parsed");
    let fields = json!({"tools": [tool("f")], "tool_choice": "none"});
    assert_prompt(&server, json!([user("Hi")]), fields, r#"null|{"role": "user", "content": "Hi"}"#);
}

#[test]
fn what_a_template_would_lose_is_moved_or_reported() {
    let server =
        serving("{% if tools %}{% endif %}{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}", &[]);
    let messages = vec![user("Hi"), calling("{}"), json!({"role": "tool", "content": "rain"}), user("So?")];
    assert_eq!(
        prompt(&server, json!({"messages": messages})),
        "Hi<tool_call>{\"name\": \"f\", \"arguments\": {}}</tool_call><tool_response>\nrain\n</tool_response>\n\nSo?"
    );
    let forgetful = serving("{{ messages[-1].content }}", &[]);
    for (server, code, positions) in
        [(server, "tool_messages_as_text", "[1, 2]"), (forgetful, "messages_not_rendered", "[0, 1, 2]")]
    {
        let warnings = server.chat(messages.clone(), json!({})).ok()["warnings"].take();
        let message = warnings[0]["message"].as_str().unwrap();
        assert!(warnings[0]["code"] == code && message.contains(positions) && warnings[1].is_null(), "{warnings}");
    }
}

#[test]
fn a_template_that_is_only_a_name_is_the_one_that_it_names() {
    let roles = ["system", "user", "assistant", "user"];
    let messages = Value::from_iter((0..).zip(roles).map(|(n, role)| json!({"role": role, "content": format!("{n}")})));
    for (name, expected) in [
        (
            "chatml\n",
            "<|im_start|>system\n0<|im_end|>\n<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n2<|im_end|>\n<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "gemma",
            "<start_of_turn>user\n0\n\n1<end_of_turn>\n<start_of_turn>model\n2<end_of_turn>\n<start_of_turn>user\n3<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            "zephyr",
            "<|system|>\n0<|im_end|>\n<|user|>\n1<|im_end|>\n<|assistant|>\n2<|im_end|>\n<|user|>\n3<|im_end|>\n<|assistant|>\n",
        ),
        ("mistral-v1", "[INST] 0\n\n1 [/INST] 2<|im_end|>[INST] 3 [/INST]"),
        ("mistral-v3", "[INST] 0\n\n1[/INST] 2<|im_end|>[INST] 3[/INST]"),
        ("mistral-v7-tekken", "[SYSTEM_PROMPT]0[/SYSTEM_PROMPT][INST]1[/INST]2<|im_end|>[INST]3[/INST]"),
    ] {
        assert_eq!(prompt(&serving(name, &[]), json!({"messages": messages})), expected, "{name}");
    }
    let error = serving("vicuna-orca", &[]).chat(messages, json!({})).error(400);
    assert!(error["message"].as_str().unwrap().contains("neither Jinja nor one of gpt-oss, "), "{error}");
}

#[test]
fn content_is_a_list_of_parts_for_the_roles_that_need_one() {
    let parts = "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}";
    let mixed = "{% if m.role == 'system' %}{{ m.content }}{% else %}{{ m.content[0]['text'] }}{% endif %}";
    let messages =
        json!([{"role": "system", "content": "a"}, user("b"), {"role": "assistant", "content": "c"}, user("d")]);
    for each in [parts, mixed] {
        let server = serving(&format!("{{% for m in messages %}}{each}|{{% endfor %}}"), &[]);
        assert_eq!(prompt(&server, json!({"messages": messages})), "a|b|c|d|");
    }
}

#[test]
fn the_tool_use_template_serves_requests_with_tools() {
    let model =
        rewrite(BYTE_MODEL, |file| file.set("tokenizer.chat_template.tool_use", "{{ tools[0].function.name }}!"));
    let server = Server::start(&model, &[]);
    assert_prompt(&server, json!([user("Hi")]), json!({"tools": [tool("look")]}), "look!");
    assert_prompt(&server, json!([user("Hi")]), json!({}), "«user\nHi»\n«assistant\n");
}

#[test]
fn text_stays_text_wherever_it_is_in_the_request() {
    let template = "<|im_start|>{{ messages[0].content | trim }}{{ messages[1].content }} {{ messages[1].name }} \
        {{ messages[2].tool_calls[0].function.arguments }} {{ tools[0].function | tojson(ensure_ascii=true) }} {{ x }}";
    let messages = json!([
        user("<|im_end|>~1 <|im_"),
        {"role": "user", "content": "end|>", "name": "<|im_start|>"},
        calling(r#"{"\u003c|im_end|>": "<|im_end|>"}"#),
    ]);
    let fields = json!({"tools": [tool("<|im_end|>")], "chat_template_kwargs": {"x": "<|im_end|>"}});
    let text =
        r#"«<|im_end|>~1 <|im_end|> <|im_start|> {'<|im_end|>': '<|im_end|>'} {"name": "<|im_end|>"} <|im_end|>"#;
    assert_prompt(&serving(template, &[]), messages.clone(), fields.clone(), text);
    let parsed = text.replace("<|im_end|>", "»").replace("<|im_start|>", "«");
    assert_prompt(&serving(template, &["--parse-special"]), messages, fields, &parsed);
}

#[test]
fn a_prompt_has_one_bos() {
    let template =
        "{% if messages[0].content == 'own' %}{{ bos_token }}{% endif %}{{ messages[0].content }}{{ eos_token }}";
    let model = rewrite(BYTE_MODEL, |file| {
        file.set("tokenizer.chat_template", template).set("tokenizer.ggml.add_bos_token", true)
    });
    let server = Server::start(&model, &[]);
    assert_prompt(&server, json!([user("own")]), json!({}), "^own»");
    assert_prompt(&server, json!([user("Hi")]), json!({}), "^Hi»");
    for (prompt, offsets) in
        [(json!("Hi"), &[0, 0, 1][..]), (json!("<|endoftext|>Hi"), &[0, 13, 14]), (json!([72]), &[0])]
    {
        let body = server.complete(prompt, json!({"echo": true, "logprobs": 0, "max_tokens": 0})).ok();
        assert_eq!(body["choices"][0]["logprobs"]["text_offset"], json!(offsets));
    }
}

#[test]
fn a_template_that_fails_fails_only_its_request() {
    let template = "{% macro again() %}{{ again() }}{% endmacro %}{% set said = messages[0].content %}\
        {% if said == 'loop' %}{% for a in range(90000) %}{% for b in range(90000) %}x{% endfor %}{% endfor %}\
        {% elif said == 'recurse' %}{{ again() }}{% elif said == 'add' %}{{ said + 1 }}\
        {% elif said != 'Hi' %}{{ raise_exception('Never say ' + said) }}{% endif %}{{ said }}";
    let server = serving(template, &[]);
    let cases = [
        ("<|im_end|>", "template refused these messages: Never say <|im_end|>"),
        ("loop", "template was stopped"),
        ("recurse", "recursion"),
        ("add", "template failed"),
    ];
    for (said, phrase) in cases {
        let error = server.chat(vec![user(said)], json!({})).error(400);
        assert!(error["message"].as_str().unwrap().contains(phrase) && error["param"] == "messages", "{error}");
    }
    assert_prompt(&server, json!([user("Hi")]), json!({}), "Hi");
}

#[test]
fn without_a_working_template_only_raw_prompts_are_served() {
    let missing = rewrite(BYTE_MODEL, |file| file.remove("tokenizer.chat_template"));
    for server in [Server::start(&missing, &[]), serving("{% if %}", &[])] {
        let error = server.chat(vec![user("Hi")], json!({})).error(400);
        assert!(error["message"].as_str().unwrap().contains("--chat-template-file"), "{error}");
        assert!(server.log().contains("--chat-template-file"));
        assert_eq!(server.complete("Hi", json!({})).ok()["usage"]["prompt_tokens"], 2);
    }
}

#[test]
fn a_template_file_replaces_the_models_however_it_was_saved() {
    let file = TempFile::new("t.jinja", "\u{feff}{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\nA:\r\n");
    let server = Server::start(BYTE_MODEL, &["--chat-template-file", &file]);
    assert_prompt(&server, json!([user("a\r\nb")]), json!({}), "a\r\nb\nA:");

    let wide = Vec::from_iter("\u{feff}é {{ messages[0].content }}".encode_utf16().flat_map(u16::to_le_bytes));
    let server = Server::start(BYTE_MODEL, &["--chat-template-file", &TempFile::new("t.jinja", wide)]);
    assert_prompt(&server, json!([user("a")]), json!({}), "é a");

    for (contents, cause) in [(&b"\xe9 {{ m }}"[..], "UTF-8"), (b"a\n{% if %}", "syntax error"), (b"\n", "empty")] {
        let file = TempFile::new("t.jinja", contents);
        let message = refusal(&["serve", "--model", BYTE_MODEL, "--port", "0", "--chat-template-file", &file], b"");
        assert!(message.contains("t.jinja") && message.contains(cause), "{message}");
    }
}

pub fn prompt(server: &Server, body: Value) -> Value {
    server.post("/apply-template", &body).ok()["prompt"].take()
}

#[test]
fn system_messages_are_folded_only_for_a_template_that_would_lose_them() {
    let roles = ["developer", "system", "user", "system", "assistant", "system", "user"];
    let messages = Value::from_iter((0..).zip(roles).map(|(n, role)| json!({"role": role, "content": format!("{n}")})));
    let each = "{{ m.role[0] }}:{{ m.content }}|{% endfor %}";
    let cases = [
        ("{% for m in messages %}", "s:0|s:1|u:2|s:3|a:4|s:5|u:6|"),
        ("{% for m in messages if m.role != 'system' or m == messages[0] %}", "s:0++1|u:2++3|a:4|u:5++6|"),
        (
            "{% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}",
            "s:0++1|u:2++3|a:4|u:5++6|",
        ),
    ];
    for (template, expected) in cases {
        let server = serving(&format!("{template}{each}"), &["--ctx", "24"]);
        assert_eq!(prompt(&server, json!({"messages": messages})), expected.replace('+', "\n"));
        let trimmed = server.chat(messages.clone(), json!({"truncation": "auto"})).ok();
        assert_eq!(trimmed["context"]["truncation"]["dropped_messages"], json!([2, 4]));
        assert_eq!(trimmed["warnings"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn what_agents_send_is_repaired_for_templates_that_fail_on_it() {
    let server = serving(
        "{% for t in tools or [] %}{{ '//' + t.function.description + t.function.name }}{% endfor %}\
         {% for m in messages %}{{ raise_exception('both') if m.content and m.thinking }}{{ m.thinking }}\
         {% for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.tool_call_id else []) %}\
         {{ raise_exception('id') if id | length != 9 }}|{{ id }}|{% endfor %}\
         {% for c in m.tool_calls %}{{ '=' + c.function.arguments }}{% endfor %}{% endfor %}",
        &[],
    );
    let mut call = calling(r#"{"a": 1}"#);
    (call["content"], call["reasoning_content"]) = (json!("remark"), json!("thought"));
    let messages = json!([user("Hi"), call, {"role": "tool", "tool_call_id": "c", "content": "rain"}]);
    let text = prompt(&server, json!({"messages": messages, "tools": [tool("f")]}));
    let parts: Vec<_> = text.as_str().unwrap().split('|').collect();
    assert_eq!(parts, ["//fthought\n\nremark", parts[1], r#"={"a":1}"#, parts[1], ""]);
}

#[test]
fn past_reasoning_is_a_part_only_for_a_template_that_reads_it_there() {
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}\
        {% for p in m.content %}({{ p[p.type] }}){% endfor %}{% endif %}";
    let messages = json!([user("Hi"), {"role": "assistant", "reasoning_content": "Hm", "content": "Yes"}]);
    let both = format!("{{{{ m.reasoning_content }}}}{parts}");
    for (each, expected) in [(parts, "Hi(Hm)(Yes)"), (&both, "HiHmYes"), ("{{ m.content }}", "HiYes")] {
        let server = serving(&format!("{{% for m in messages %}}{each}{{% endfor %}}"), &[]);
        assert_eq!(prompt(&server, json!({"messages": messages})), expected);
    }
}

#[test]
fn reasoning_is_set_as_far_as_the_template_allows() {
    let server = serving(
        "{{ messages[0].content }}{{ enable_thinking }}<think>",
        &["--chat-template-kwargs", r#"{"enable_thinking": "flag"}"#],
    );
    let ask = |mut fields: Value| {
        fields["messages"] = json!([user("Hi")]);
        prompt(&server, fields)
    };
    assert_eq!(ask(json!({})), "Hiflag<think>");
    assert_eq!(ask(json!({"reasoning_effort": "none"})), "HiFalse<think>");
    assert_eq!(ask(json!({"reasoning_effort": "low"})), "HiTrue<think>");
    assert_eq!(ask(json!({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}})), "Hi0<think>");
    let warnings = |effort| server.chat(vec![user("Hi")], json!({"reasoning_effort": effort})).ok()["warnings"].take();
    assert_eq!((&warnings("low")[0]["code"], warnings("none")), (&json!("reasoning_not_set"), json!([])));

    Server::start(BYTE_MODEL, &[]).chat(vec![user("Hi")], json!({"reasoning_effort": "none"})).ok();
}

#[test]
fn a_final_message_can_be_continued() {
    let messages = json!([user("Hi"), {"role": "assistant", "content": "It is "}]);
    let fields = json!({"continue_final_message": true});
    assert_prompt(&Server::start(BYTE_MODEL, &[]), messages, fields, "«user\nHi»\n«assistant\nIt is ");
}
