//! What Messages, Responses and Ollama's chat make of one conversation, and how each tells of one reply.

use serde_json::{Value, json};

use crate::agents::{REPLY, TEMPLATE, saying, weather};
use crate::harness::{Server, user};

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

fn caller() -> Server {
    Server::start(&saying(&REPLY, TEMPLATE), &["--ctx", "1024"])
}

pub fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn anthropic(messages: Value) -> Value {
    let tool = json!({"name": "weather", "input_schema": weather()["function"]["parameters"]});
    json!({"messages": messages, "tools": [tool], "max_tokens": 50})
}

fn responses(input: Value) -> Value {
    json!({"input": input, "tools": [with(json!({"type": "function", "strict": false}), weather()["function"].take())]})
}

/// One field of each object, joined by spaces.
fn column(objects: &[Value], pointer: &str) -> String {
    Vec::from_iter(objects.iter().filter_map(|object| object.pointer(pointer)?.as_str())).join(" ")
}

#[test]
fn every_dialect_gives_the_template_the_same_conversation() {
    let template = "{{ raise_exception([messages, tools] | tojson) if messages[0].content == 'Be brief.' }}{{ tools }}";
    let server = Server::start(&saying(&REPLY, template), &[]);
    let seen = |path, body: Value| {
        let error = server.post(path, &body).error(400);
        error.get("message").unwrap_or(&error).as_str().unwrap().to_owned()
    };
    let text = |kind, text| json!([{"type": kind, "text": text}]);
    let call = json!({"id": "c", "function": {"name": "weather", "arguments": r#"{"city": "Oslo"}"#}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        user("Hi\n\nWeather?"),
        {"role": "assistant", "reasoning_content": "Hm", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "rain"},
        user("So?"),
    ]);
    let chat = json!({"messages": messages, "tools": [weather()]});
    let expected = seen("/v1/chat/completions", chat.clone());
    assert!(expected.contains(r#""arguments": {"city": "Oslo"}"#), "{expected}");
    assert_eq!(seen("/api/chat", chat), expected);

    let said = json!([
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
    ]);
    let result = json!([
        {"type": "tool_result", "tool_use_id": "c", "content": text("text", "rain")},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]);
    let messages = json!([user("Hi"), user("Weather?"), {"role": "assistant", "content": said}, {"role": "user", "content": result}]);
    assert_eq!(seen(MESSAGES, with(anthropic(messages), json!({"system": text("text", "Be brief.")}))), expected);

    let input = json!([
        user("Hi"),
        {"type": "message", "role": "user", "content": text("input_text", "Weather?")},
        {"type": "reasoning", "summary": [], "content": text("reasoning_text", "Hm")},
        {"role": "assistant", "content": text("output_text", "Wait.")},
        with(json!({"type": "function_call", "call_id": "c"}), call["function"].clone()),
        {"type": "function_call_output", "call_id": "c", "output": "rain"},
        user("So?"),
    ]);
    assert_eq!(seen(RESPONSES, with(responses(input), json!({"instructions": "Be brief."}))), expected);
}

#[test]
fn messages_tells_a_reply_in_blocks() {
    let (server, request) = (caller(), anthropic(json!([user("Weather?")])));
    let body = server.post(MESSAGES, &request).ok();
    assert_eq!(column(body["content"].as_array().unwrap(), "/type"), "thinking text tool_use tool_use");
    assert_eq!([&body["content"][0]["thinking"], &body["content"][3]["input"]["city"]], ["Look it up.", "Bergen"]);
    assert_eq!((&body["stop_reason"], &body["warnings"]), (&json!("tool_use"), &json!([])));
    let count = server.post("/v1/messages/count_tokens", &request).ok()["input_tokens"].take();
    assert_eq!([&body["usage"]["input_tokens"], &body["context"]["prompt_tokens"]], [&count; 2]);

    let events = server.post(MESSAGES, &with(request.clone(), json!({"stream": true}))).named_events();
    let kinds = "message_start start delta delta delta stop start delta stop start delta stop start delta stop \
                 message_delta message_stop";
    assert_eq!(column(&events, "/type").replace("ping ", "").replace("content_block_", ""), kinds);
    assert_eq!(column(&events, "/delta/partial_json"), r#"{"city": "Oslo"} {"city": "Bergen"}"#);
    let last = &events[events.len() - 2];
    assert_eq!([&events[0]["message"]["context"], &last["context"]], [&body["context"]; 2]);
    assert_eq!(
        [&last["usage"]["input_tokens"], &last["usage"]["cache_read_input_tokens"]],
        [1, count.as_u64().unwrap() - 1]
    );

    let ending = |fields| {
        let body = server.post(MESSAGES, &with(request.clone(), fields)).ok();
        column(&[body["stop_reason"].clone(), body["stop_sequence"].clone(), body["warnings"][0]["code"].clone()], "")
    };
    assert_eq!(ending(json!({"max_tokens": 2})), "max_tokens");
    assert_eq!(ending(json!({"stop_sequences": ["moment"]})), "stop_sequence moment");
    assert_eq!(ending(json!({"tool_choice": {"type": "none"}})), "end_turn");
    assert_eq!(
        ending(json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}})),
        "tool_use tool_calls_dropped"
    );
    assert_eq!(ending(json!({"thinking": {"type": "disabled"}, "max_tokens": 11})), "max_tokens");
    assert_eq!(ending(json!({"thinking": {"type": "enabled", "budget_tokens": 1}})), "tool_use reasoning_over_budget");
}

#[test]
fn responses_tells_a_reply_in_items() {
    let (server, request) = (caller(), responses(json!("Weather?")));
    let body = server.post(RESPONSES, &request).ok();
    let output = body["output"].as_array().unwrap();
    assert_eq!(column(output, "/type"), "reasoning message function_call function_call");
    assert_eq!(column(output, "/content/0/text"), "Look it up. One moment.");
    assert_eq!((&body["status"], &body["context"]["window"]), (&json!("completed"), &json!(1024)));
    assert_eq!(body["usage"]["output_tokens_details"]["reasoning_tokens"], 2);

    let events = server.post(RESPONSES, &with(request.clone(), json!({"stream": true}))).named_events();
    assert!((0..).zip(&events).all(|(number, event)| event["sequence_number"] == number));
    assert_eq!(column(&events, "/delta"), r#"Look it  up. One moment. {"city": "Oslo"} {"city": "Bergen"}"#);
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    let last = events.last().unwrap();
    assert_eq!([&events[0]["type"], &last["type"]], ["response.created", "response.completed"]);
    assert_eq!(Value::from_iter(done.map(|event| event["item"].clone())), last["response"]["output"]);
    assert_eq!([&events[0]["response"]["context"], &last["response"]["context"]], [&body["context"]; 2]);

    let cut = server.post(RESPONSES, &with(request, json!({"max_output_tokens": 2}))).ok();
    assert_eq!([&cut["status"], &cut["incomplete_details"]["reason"]], ["incomplete", "max_output_tokens"]);
}

#[test]
fn a_tool_in_a_namespace_has_one_name_for_the_model_and_two_for_the_client() {
    let server = Server::start(&saying(&["<tool_call>{\"name\": \"sky__look\"}</tool_call>"], TEMPLATE), &[]);
    let tools = json!([{"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "look"}]}]);
    let call = server.post(RESPONSES, &json!({"input": "Hi", "tools": tools})).ok()["output"][0].take();
    assert_eq!([&call["namespace"], &call["name"], &call["arguments"]], ["sky", "look", "{}"]);
}

#[test]
fn ollama_has_tools_thinking_and_formats() {
    let server = caller();
    assert_eq!(server.post("/api/show", &json!({})).ok()["capabilities"], json!(["completion", "tools", "thinking"]));
    let request = json!({"messages": [user("Weather?")], "tools": [weather()], "stream": false});
    let body = server.post("/api/chat", &request).ok();
    let message = &body["message"];
    assert_eq!(
        [&message["thinking"], &message["content"], &body["done_reason"]],
        ["Look it up.", "One moment.", "stop"]
    );
    assert_eq!(
        message["tool_calls"][1]["function"],
        json!({"index": 1, "name": "weather", "arguments": {"city": "Bergen"}})
    );

    let server = Server::start(&saying(&["Prose"], "{{ messages }}"), &[]);
    let format = json!({"const": "only"});
    let request = json!({"prompt": "Hi", "format": format, "stream": false, "options": {"temperature": 0}});
    assert_eq!(server.post("/api/generate", &request).ok()["response"].as_str().unwrap().trim(), "\"only\"");
    let format = json!({"type": "json_schema", "schema": format});
    let body = server.post(MESSAGES, &json!({"messages": [user("Hi")], "output_config": {"format": format}})).ok();
    assert_eq!(body["content"][0]["text"].as_str().unwrap().trim(), "\"only\"");
    let body = server.post(RESPONSES, &json!({"input": "Hi", "text": {"format": format}})).ok();
    assert_eq!(body["output"][0]["content"][0]["text"].as_str().unwrap().trim(), "\"only\"");
}

#[test]
fn each_dialect_overflows_in_the_way_that_its_clients_act_on() {
    let (server, long) = (caller(), "x".repeat(2000));
    let reply = server.post(MESSAGES, &json!({"messages": [user(&long)], "stream": true}));
    let error = reply.error(400);
    assert!(
        reply.text.starts_with(r#"{"type":"error""#)
            && error["type"] == "invalid_request_error"
            && error["n_ctx"] == 1024
    );
    assert!(
        error["message"].as_str().unwrap().starts_with("prompt is too long: 2019 tokens > 1024 maximum"),
        "{error}"
    );
    assert_eq!(
        server.post("/v1/messages/count_tokens", &json!({"messages": [user(&long)]})).ok()["input_tokens"],
        2019
    );

    assert_eq!(server.post(RESPONSES, &json!({"input": long})).error(400)["code"], "context_length_exceeded");
    let events = server.post(RESPONSES, &json!({"input": long, "stream": true})).named_events();
    assert_eq!(column(&events, "/type"), "response.created error response.failed");
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");
}

#[test]
fn a_trimmed_request_names_its_own_positions() {
    let (server, long) = (caller(), "x".repeat(2000));
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]});
    let result = json!({"type": "tool_result", "tool_use_id": "c", "content": long});
    let messages = json!([user("Hi"), call, {"role": "user", "content": [result, result]}, {"role": "assistant", "content": "Ok"}, user("So?")]);
    let reply = server.post(MESSAGES, &json!({"system": "Be brief.", "messages": messages, "truncation": "auto"}));
    assert_eq!(reply.ok()["context"]["truncation"]["dropped_messages"], json!([0, 1, 2, 3]));
    assert_eq!(reply.headers["x-context-dropped-messages"], "4");

    let input =
        json!([user("Hi"), user(&long), {"type": "reasoning"}, {"role": "assistant", "content": "Ok"}, user("So?")]);
    let body = server.post(RESPONSES, &json!({"instructions": "Be brief.", "input": input, "truncation": "auto"})).ok();
    assert_eq!(body["context"]["truncation"]["dropped_messages"], json!([0, 1, 2, 3]));
}

#[test]
fn what_a_dialect_cannot_do_is_refused_by_name() {
    let server = caller();
    let image = |kind| json!([{"role": "user", "content": [{"type": kind}]}]);
    let cases = [
        (MESSAGES, json!({"messages": []}), "`messages`"),
        (MESSAGES, json!({"messages": image("image")}), "`messages[0].content[0]`"),
        (MESSAGES, json!({"tool_choice": {"type": "any"}}), "`tool_choice`"),
        (MESSAGES, json!({"system": 1}), "`system`"),
        (MESSAGES, json!({"n": 2}), "`n`"),
        (RESPONSES, json!({"input": null}), "`input`"),
        (RESPONSES, json!({"input": image("input_image")}), "`input[0].content[0]`"),
        (RESPONSES, json!({"input": [{"type": "item_reference", "id": "a"}]}), "`input`"),
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "`previous_response_id`"),
    ];
    for (path, fields, name) in cases {
        let error = server.post(path, &with(json!({"messages": [user("Hi")], "input": "Hi"}), fields)).error(400);
        assert!(
            error["type"] == "invalid_request_error" && error["message"].as_str().unwrap().contains(name),
            "{error}"
        );
    }
    assert_eq!(server.get("/v1/messages/batches").error(404)["type"], "not_found_error");
}
