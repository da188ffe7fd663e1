//! The Jinja that chat templates are written for: Python's, with the settings and additions of transformers.
//!
//! A model was trained on the exact bytes that its template gave there, so each place where minijinja differs is
//! closed here.

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, escape_formatter};

use super::python::{float_repr, tojson};
use crate::allowance::work;

/// The source of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
pub(super) struct RaisedException;

pub(super) fn environment() -> Environment<'static> {
    let mut env = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    env.set_syntax(syntax.expect("the default delimiters are valid"));
    env.set_debug(false);
    env.set_auto_escape_callback(|_| AutoEscape::None);
    env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    env.set_formatter(|out, state, value| {
        // Writing is the one thing that every template keeps doing, so this is where one can be stopped.
        work::check().map_err(|interrupted| invalid(interrupted).with_source(interrupted))?;
        match float_repr(value) {
            Some(text) => Ok(out.write_str(&text)?),
            None => escape_formatter(out, state, value),
        }
    });
    env.add_filter("string", |value: &Value| float_repr(value).unwrap_or_else(|| value.to_string()));
    env.add_filter("tojson", tojson);
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    env.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(invalid(message).with_source(RaisedException))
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
            Some(statement) => tag.replacen(statement, &without_mutation(statement).unwrap_or(statement.into()), 1),
            None => tag.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rename).collect()
}

/// Lists cannot be changed here. Kimi's templates keep a queue in a namespace, where it can be replaced.
fn without_mutation(statement: &str) -> Option<String> {
    let (variable, call) = statement.strip_prefix("set ")?.strip_suffix(')')?.split_once(" = ")?;
    let (method, argument) = call.split_once('(')?;
    match (method.rsplit_once('.').filter(|(list, _)| list.contains('.'))?, argument) {
        ((list, "append"), item) => Some(format!("set {list} = ({list} + [{item}]) | list")),
        ((list, "pop"), "0") => Some(format!("set {variable} = {list}[0] %}}{{% set {list} = {list}[1:] | list")),
        _ => None,
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> String {
        let context = r#"{% set x = {"z": "a<b & it's é😸\n", "a": [1, 2.0, 1e-5, 1e16, true, none], "e": {}} %}
            {%- set schema = {"type": "array", "items": {"type": "string"}} %}
"#;
        environment().render_str(&normalize(&format!("{context}{source}")), ()).unwrap()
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
            (
                "{% set q = namespace(l=[1]) %}{% set _ = q.l.append(2) %}{% set a = q.l.pop(0) %}{{ a }}{{ q.l }}",
                "1[2]",
            ),
            ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ];
        for (source, expected) in cases {
            assert_eq!(render(source), expected, "{source}");
        }
    }

    #[test]
    fn a_number_keeps_every_digit() {
        let wide = "123456789012345678901234567890123456789012345";
        let kept =
            ["25000000000000000001", wide, "123.99186654901735", "0.12345678901234567891", "1e+400", "-0.0", "7"];
        for (sent, shown) in kept.map(|text| (text, text)).into_iter().chain([("1.50", "1.5"), ("1E-7", "1e-07")]) {
            let n = crate::chat::python::number(&sent.parse().unwrap());
            let text =
                environment().render_str("{{ n }} {{ n | string }} {{ [n] | tojson }}", minijinja::context! { n });
            assert_eq!(text.unwrap(), format!("{shown} {shown} [{shown}]"));
        }
    }

    #[test]
    fn strftime_now_gives_the_date() {
        let date = render("{{ strftime_now('%d %b %Y') }}");
        assert!(jiff::civil::Date::strptime("%d %b %Y", &date).is_ok_and(|date| date.year() >= 2025), "{date}");
    }
}
