//! Tells a model of its tools, where its template has no place for them.

use serde_json::{Value, json};

use crate::output::Syntax;

pub(super) fn tool_prompt(tools: &[Value], syntax: Syntax) -> String {
    let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let example = syntax.spell("tool_name", &json!({"argument_name": "value"}));
    format!(
        "# Tools\n\nYou can call these tools. Each is given with the JSON schema of its arguments.\n\n<tools>\n{functions}\
         </tools>\n\nTo call one, write the call exactly in this form, and end your turn:\n\n{example}\n\nIts result will \
         come in the next message. If no tool is needed, answer as usual."
    )
}
