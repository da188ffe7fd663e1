//! What a client cannot take back is repaired, and a warning says how.

use serde_json::{Value, json};

use crate::agents::{TEMPLATE, arguments, ask, saying, weather};
use crate::defaults::codes;
use crate::dialects::with;
use crate::harness::{BYTE_MODEL, Reply, Server, rewrite, user};
use crate::templates::{calling, prompt, serving};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const OLLAMA: &str = "/api/chat";

fn post(server: &Server, path: &str, body: Value) -> Value {
    let limit = if path == OLLAMA { json!({"options": {"num_predict": 1.0}}) } else { json!({"max_tokens": 1.0}) };
    server.post(path, &with(with(limit, json!({"stream": false})), body)).ok()
}

/// A server that refuses any chat whose first message is `Show.` with the chat as its template gets it.
fn mirror() -> Server {
    serving(
        "{{ raise_exception(messages[1:] | tojson) if messages[0].content == 'Show.' }}{{ messages }}{{ tools }}",
        &[],
    )
}

fn seen(server: &Server, path: &str, key: &str, mut messages: Value) -> Value {
    messages.as_array_mut().unwrap().insert(0, json!({"role": "system", "content": "Show."}));
    let error = server.post(path, &json!({key: messages})).error(400);
    let message = error.get("message").unwrap_or(&error).as_str().unwrap();
    serde_json::from_str(&message[message.find("[{").expect(message)..]).unwrap()
}

#[test]
fn an_image_is_left_out_unless_the_user_is_asking_about_it() {
    let (server, answer) = (mirror(), json!({"role": "assistant", "content": "Ok"}));
    let picture = |kind| json!([{"type": kind, "source": {"data": "AA"}}]);
    let shown = |kind| json!({"role": "user", "content": picture(kind)});
    let result = json!({"role": "tool", "content": "Seen."});
    for (path, key, messages) in [
        (CHAT, "messages", json!([shown("image_url"), answer, user("So?")])),
        (CHAT, "messages", json!([user("Hi"), calling("{}"), result, shown("image_url")])),
        (OLLAMA, "messages", json!([user("Hi"), calling("{}"), with(result.clone(), json!({"images": ["AA"]}))])),
        (
            MESSAGES,
            "messages",
            json!([{"role": "user", "content": [{"type": "tool_result", "content": picture("image")}]}]),
        ),
        (MESSAGES, "messages", json!([shown("image"), user("Never mind.")])),
        (RESPONSES, "input", json!([{"type": "function_call_output", "output": picture("input_image")}])),
    ] {
        assert!(seen(&server, path, key, messages.clone()).to_string().contains("[image omitted"), "{messages}");
        assert_eq!(codes(&post(&server, path, json!({key: messages}))), ["content_omitted"]);
    }
}

#[test]
fn whatever_the_sdks_types_allow_reaches_the_model() {
    let server = mirror();
    let text = json!([{"type": "text", "text": "c"}]);
    let blocks = json!([
        {"type": "search_result", "title": "a", "source": "b", "content": text},
        {"type": "document", "title": "d", "source": {"type": "text", "media_type": "text/plain", "data": "e"}},
    ]);
    let messages = json!([{"role": "USER", "content": blocks}]);
    assert_eq!(seen(&server, MESSAGES, "messages", messages.clone()), json!([user("a\nb\nc\nd\ne")]));
    assert_eq!(post(&server, MESSAGES, json!({"messages": messages}))["warnings"], json!([]));

    let input = json!([
        {"type": "web_search_call", "id": "w"},
        {"type": "custom_tool_call", "call_id": "p", "name": "patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "output": {"ok": 1}},
    ]);
    let chat = seen(&server, RESPONSES, "input", input);
    assert_eq!(chat[0]["tool_calls"][0]["function"]["arguments"], json!({"input": "*** Begin"}));
    assert_eq!(chat[1], json!({"role": "tool", "content": r#"{"ok":1}"#, "tool_call_id": "p"}));

    for (written, given) in [
        ("{\"a\": \"b", json!({"arguments": "{\"a\": \"b"})),
        ("[1]", json!({"arguments": [1]})),
        (r#""{\"a\": 1}""#, json!({"a": 1})),
        (r#"{"a": "\ud83d"}"#, json!({"a": "\u{fffd}"})),
    ] {
        assert_eq!(
            seen(&server, CHAT, "messages", json!([calling(written)]))[0]["tool_calls"][0]["function"]["arguments"],
            given
        );
    }
    let body = r#"{"max_tokens": 1, "messages": [{"role": "user", "content": "a\ud83d"}]}"#;
    let reply = Reply::to(server.client.post(format!("{}{MESSAGES}", server.url)).body(body));
    assert_eq!(codes(&reply.ok()), ["invalid_unicode_replaced"]);
}

#[test]
fn a_result_that_is_a_list_of_records_reaches_the_model_whole() {
    let server = mirror();
    let given = |content: &Value| {
        let messages = json!([calling("{}"), {"role": "tool", "content": content}]);
        seen(&server, CHAT, "messages", messages)[1]["content"].take()
    };
    for records in [json!([{"name": "a", "meta": {"type": "file"}}]), json!([{"name": "a.txt", "type": "file"}])] {
        assert_eq!(given(&records), records.to_string());
    }
    let parts = json!([{"type": "text", "text": "a"}, {"type": "file", "file": {"file_id": "f"}}]);
    assert_eq!(given(&parts), "a\n[file omitted: this model reads only text]");
}

#[test]
fn what_is_not_read_or_offered_is_named_at_any_depth() {
    let server = Server::start(&saying(&["Good ", "day."], &TEMPLATE.replace("<think>", "")), &[]);
    let odd = json!([{"role": "user", "content": [{"type": "text", "text": "Hi", "tone": 1, "cache_control": {"type": "ephemeral"}}]}]);
    for (path, body, code, name) in [
        (CHAT, json!({"messages": odd}), "fields_not_read", ": messages[0].content[0].tone"),
        (MESSAGES, json!({"messages": odd}), "fields_not_read", ": messages[0].content[0].tone"),
        (CHAT, json!({"stream_options": {"novel": true}, "user": "u"}), "fields_not_read", ": stream_options.novel"),
        (
            CHAT,
            json!({"response_format": {"type": "text", "mood": "glad"}}),
            "fields_not_read",
            ": response_format.mood",
        ),
        (
            OLLAMA,
            json!({"options": {"num_ctx": 2048.0, "num_gpu": 1, "top_z": 1}}),
            "fields_not_read",
            ": options.top_z",
        ),
        (
            MESSAGES,
            json!({"context_management": {"edits": [{"type": "compact"}]}}),
            "fields_not_read",
            ": context_management",
        ),
        (RESPONSES, json!({"text": {"verbosity": "low"}}), "fields_not_read", ": text.verbosity"),
        (RESPONSES, json!({"reasoning": {"effort": "low", "summary": "auto"}}), "reasoning_not_set", "reasons"),
        (
            RESPONSES,
            json!({"tools": [{"type": "web_search", "live": true}]}),
            "tools_not_offered",
            "tools[0] (web_search)",
        ),
        (MESSAGES, json!({"tools": [{"type": "bash_1", "name": "bash"}]}), "tools_not_offered", "tools[0] (bash_1)"),
        (
            CHAT,
            json!({"tools": [weather(), {"type": "custom", "custom": {"name": "c"}}]}),
            "tools_not_offered",
            "tools[1] (custom)",
        ),
    ] {
        let reply = post(
            &server,
            path,
            with(json!({if path == RESPONSES { "input" } else { "messages" }: [user("Hi")]}), body),
        );
        assert!(
            codes(&reply) == [code] && reply["warnings"][0]["message"].as_str().unwrap().ends_with(name),
            "{reply}"
        );
    }
}

#[test]
fn a_template_that_wants_turns_gets_them() {
    let server = serving(
        "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}\
         {{ raise_exception('turns') if (m.role == 'user') != (loop.index is odd) }}{% else %}{{ raise_exception('none') }}{% endfor %}\
         {% for m in messages %}{{ raise_exception('stray') if m.role == 'tool' and not loop.previtem.tool_calls }}\
         {{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}|{% endfor %}",
        &[],
    );
    for (roles, expected) in [
        ("uuaau", "u:0++1|a:2++3|u:4|"),
        ("uctu", "u:0|a:f|t:2|a:Understood.|u:3|"),
        ("uactu", "u:0|a:1f|t:3|a:Understood.|u:4|"),
        ("sau", "s:0|u:(The chat begins.)|a:1|u:2|"),
        ("s", "s:0|u:(The chat begins.)|"),
    ] {
        let message = |(at, letter): (usize, char)| match ["system", "user", "assistant", "tool"]
            .into_iter()
            .find(|role| role.starts_with(letter))
        {
            Some(role) => json!({"role": role, "content": at.to_string()}),
            None => calling("{}"),
        };
        let body = json!({"messages": Value::from_iter(roles.chars().enumerate().map(message))});
        assert_eq!(prompt(&server, body.clone()), expected.replace('+', "\n"));
        assert_eq!(codes(&post(&server, CHAT, body)), ["turns_rearranged"]);
    }
    let stray =
        json!({"messages": [user("0"), {"role": "assistant", "content": "1"}, {"role": "tool", "content": "2"}]});
    assert_eq!(prompt(&server, stray.clone()), "u:0|a:1|u:<tool_response>\n2\n</tool_response>|");
    assert_eq!(codes(&post(&server, CHAT, stray)), ["tool_messages_as_text"]);
}

#[test]
fn tools_work_on_a_template_with_no_place_for_them_and_beside_one_that_no_grammar_can_express() {
    let server = Server::start(BYTE_MODEL, &[]);
    let text = prompt(&server, json!({"messages": [user("Hi")], "tools": [weather()]}));
    assert!(
        ["<|im_start|>system\n# Tools", "Bergen", "<tool_call>{"]
            .iter()
            .all(|part| text.as_str().unwrap().contains(part)),
        "{text}"
    );
    let to = json!({"enum": ["a"], "pattern": "^(?!-)a$"});
    let mail = json!({"type": "function", "function": {"name": "mail", "parameters": {"properties": {"to": to}, "required": ["to"]}}});
    let forced = |name: &str| {
        ask(
            &server,
            json!({"tools": [weather(), mail], "tool_choice": {"type": "function", "function": {"name": name}}}),
        )
        .ok()
    };
    assert_eq!(codes(&forced("weather")), ["generic_tool_prompt"]);
    assert_eq!(codes(&forced("mail")), ["generic_tool_prompt", "tool_schema_not_enforced"]);
    assert_eq!(arguments(&forced("mail")), [json!({"to": "a"})]);
    assert!(!arguments(&ask(&server, json!({"tools": [mail, weather()], "tool_choice": "required"})).ok()).is_empty());
}

#[test]
fn a_long_argument_streams_in_every_dialect_that_can_and_one_that_is_cut_off_is_marked() {
    let lines = Vec::from_iter((0..20).map(|n| format!("this is line {n}\\n")));
    let start = [r#"<tool_call>{"name": "weather", "arguments": {"city": ""#];
    let pieces = Vec::from_iter(start.into_iter().chain(lines.iter().map(String::as_str)).chain(["\"}}</tool_call>"]));
    let (server, whole) =
        (Server::start(&saying(&pieces, TEMPLATE), &[]), format!(r#"{{"city": "{}"}}"#, lines.concat()));
    let parts = |events: &[Value], pointer| {
        Vec::from_iter(events.iter().filter_map(|event| Some(event.pointer(pointer)?.as_str()?.to_owned())))
    };
    let respond = |tokens| {
        server.post(RESPONSES, &json!({"input": "Hi", "tools": [{"type": "function", "name": "weather"}], "stream": true, "max_output_tokens": tokens})).named_events()
    };
    let messages = json!({"messages": [user("Hi")], "tools": [{"name": "weather"}], "stream": true});
    for parts in [
        parts(&ask(&server, json!({"stream": true})).events(), "/choices/0/delta/tool_calls/0/function/arguments"),
        parts(&server.post(MESSAGES, &messages).named_events(), "/delta/partial_json"),
        parts(&respond(99), "/delta"),
    ] {
        assert!(parts.len() > 10 && parts.concat() == whole, "{parts:?}");
    }
    assert!(
        server.post(OLLAMA, &json!({"messages": [user("Hi")], "tools": [weather()]})).text.contains(&lines.concat())
    );
    let cut = respond(12).pop().unwrap();
    assert_eq!(
        (codes(&cut), &cut["response"]["output"][0]["status"]),
        (vec!["tool_call_malformed"], &json!("incomplete"))
    );
}

#[test]
fn ollama_continues_a_message_and_generates_without_a_template() {
    let messages = json!([user("Count."), {"role": "assistant", "content": "One,"}]);
    let tokens =
        post(&Server::start(BYTE_MODEL, &[]), OLLAMA, json!({"messages": messages}))["prompt_eval_count"].take();
    assert_eq!(tokens, "^user\nCount.$\n^assistant\nOne,".len());
    let server = Server::start(&rewrite(BYTE_MODEL, |file| file.remove("tokenizer.chat_template")), &[]);
    let generate = |fields| {
        server
            .post(
                "/api/generate",
                &with(json!({"prompt": "b", "stream": false, "options": {"num_predict": 0}}), fields),
            )
            .ok()["context"]
            .take()
    };
    assert_eq!(
        [generate(json!({"system": "a"})), generate(json!({"context": [7]}))],
        [json!(b"a\n\nb"), json!([7, b'b'])]
    );
}
