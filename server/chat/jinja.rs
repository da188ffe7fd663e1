//! The Jinja that chat templates are written for: Python's, with the settings and additions of transformers.
//!
//! A model was trained on the exact bytes that its template gave there, so each place where minijinja differs is
//! closed here.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, escape_formatter};
use serde_json::Value as Json;

/// The source of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
pub(super) struct Raised;

pub(super) fn environment() -> Environment<'static> {
    let mut env = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    env.set_syntax(syntax.expect("the default delimiters are valid"));
    env.set_debug(false);
    env.set_auto_escape_callback(|_| AutoEscape::None);
    env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    env.set_formatter(|out, state, value| match as_float(value) {
        Some(float) => Ok(out.write_str(&float_repr(float))?),
        None => escape_formatter(out, state, value),
    });
    env.add_filter("string", |value: &Value| as_float(value).map_or_else(|| value.to_string(), float_repr));
    env.add_filter("tojson", tojson);
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    env.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(invalid(message).with_source(Raised))
    });
    env.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
    });
    env
}

/// Rewrites a template's source so that minijinja reads it as Python's Jinja does.
///
/// Python reads every line ending as `\n`. `{% generation %}` only marks text for training, so it becomes another
/// block that renders its body in a scope of its own.
pub(super) fn normalize(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rename = |tag: &str| {
        let name = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        match name {
            Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
            _ => tag.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rename).collect()
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn as_float(value: &Value) -> Option<f64> {
    (value.kind() == ValueKind::Number && !value.is_integer()).then(|| f64::try_from(value.clone()).ok())?
}

/// Python's `repr`. Rust switches to an exponent at the same sizes, but writes it without a sign or padding.
fn float_repr(float: f64) -> String {
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `json.dumps`.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let flag = |name| options.get::<Option<Value>>(name).map(|value| value.is_some_and(|value| value.is_true()));
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |n| " ".repeat(n.min(64))));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if flag("sort_keys")? {
        json.sort_all_objects();
    }
    let mut writer = JsonWriter { text: String::new(), indent, comma, colon };
    writer.value(&json, 0);
    let text = if flag("ensure_ascii")? { to_ascii(&writer.text) } else { writer.text };
    options.assert_all_used().map(|()| text)
}

fn to_ascii(json: &str) -> String {
    let mut ascii = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    ascii
}

struct JsonWriter {
    text: String,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl JsonWriter {
    fn value(&mut self, json: &Json, depth: usize) {
        match json {
            Json::Array(items) => self.container(['[', ']'], items.iter().map(|item| (None, item)), depth),
            Json::Object(map) => self.container(['{', '}'], map.iter().map(|(key, item)| (Some(key), item)), depth),
            _ => self.text += &json.as_f64().filter(|_| json.is_f64()).map_or_else(|| json.to_string(), float_repr),
        }
    }

    fn container<'a>(
        &mut self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
    ) {
        let count = items.len();
        self.text.push(open);
        for (index, (key, item)) in items.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.text += &Json::from(key.as_str()).to_string();
                self.text += &self.colon;
            }
            self.value(item, depth + 1);
            if index + 1 < count {
                self.text += &self.comma;
            } else {
                self.new_line(depth);
            }
        }
        self.text.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }
}

#[cfg(test)]
mod tests {
    use minijinja::value::Serde;
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> String {
        let context = json!({
            "x": {"z": "a<b & it's é😸\n", "a": [1, 2.0, 1e-5, 1e16, true, null], "e": {}},
            "schema": {"type": "array", "items": {"type": "string"}},
        });
        environment().render_str(&normalize(source), Serde(context)).unwrap()
    }

    /// Each expected text is what Python's Jinja gives with the settings of transformers.
    #[test]
    fn renders_as_python_does() {
        let cases = [
            ("{{ x | tojson }}", r#"{"z": "a<b & it's é😸\n", "a": [1, 2.0, 1e-05, 1e+16, true, null], "e": {}}"#),
            ("{{ x.z | tojson(ensure_ascii=True) }}", r#""a<b & it's \u00e9\ud83d\ude38\n""#),
            ("{{ {'b': 1, 'a': [2, 3]} | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"a":[2,3],"b":1}"#),
            ("{{ {'b': [1, 2], 'a': []} | tojson(indent=1) }}", "{\n \"b\": [\n  1,\n  2\n ],\n \"a\": []\n}"),
            ("{{ x.a[2] }} {{ x.a[3] | string }} {{ x.a[4] }} {{ x.a[5] }}", "1e-05 1e+16 True None"),
            ("{{ schema }}", "{'type': 'array', 'items': {'type': 'string'}}"),
            ("{% for key, _ in schema.items() %}{{ key }} {% endfor %}", "type items "),
            ("{{ none is iterable }} {{ 'a' is sequence }} {{ x is sequence }}", "False True True"),
            ("  {% if true %}\n a\n  {% endif %}\nb\n", " a\nb"),
            ("{% if true %}\r\na\r\n{{ 'b\r\nc' }}\rd{% endif %}\r\n", "a\nb\nc\nd"),
            ("a {%- generation -%} generation {%- endgeneration %}\nb", "agenerationb"),
            ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ];
        for (source, expected) in cases {
            assert_eq!(render(source), expected, "{source}");
        }
    }

    #[test]
    fn strftime_now_gives_the_date() {
        let date = render("{{ strftime_now('%d %b %Y') }}");
        assert!(jiff::civil::Date::strptime("%d %b %Y", &date).is_ok_and(|date| date.year() >= 2025), "{date}");
    }
}
