//! Numbers and JSON as Python prints them, which is how a model saw them in training.

use std::sync::Arc;
use std::{fmt, io};

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde::ser::Error as _;
use serde::{Serialize, Serializer};
use serde_json::Number;
use serde_json::ser::Formatter;

/// A number that no machine type holds. A template can print it, but not compute with it.
#[derive(Debug)]
struct LongNumber(Number);

impl Object for LongNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

/// A request's number for a template, with every digit.
pub(super) fn number(number: &Number) -> Value {
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    let is_exact = |float: &f64| number.is_f64() && digits(&format!("{float:e}")) == digits(number.as_str());
    (number.as_i64().map(Value::from))
        .or_else(|| number.as_i128().map(Value::from))
        .or_else(|| number.as_f64().filter(is_exact).map(Value::from))
        .unwrap_or_else(|| Value::from_object(LongNumber(number.clone())))
}

/// Python's `repr` of a float. Rust switches to an exponent at the same sizes, but writes it without a sign or padding.
pub(super) fn float_repr(value: &Value) -> Option<String> {
    let float =
        (value.kind() == ValueKind::Number && !value.is_integer()).then(|| f64::try_from(value.clone()).ok())??;
    let text = format!("{float:?}");
    Some(match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    })
}

/// Python's `json.dumps`.
pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let flag = |name| options.get::<Option<Value>>(name).map(|value| value.is_some_and(|value| value.is_true()));
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |n| " ".repeat(n.min(64))));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson takes two separators".into())),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let style = DumpsFormatter { indent, comma, colon, ascii: flag("ensure_ascii")?, depth: 0, has_items: false };
    let mut writer = serde_json::Serializer::with_formatter(Vec::new(), style);
    let dumped = Dumped { value: value.clone(), sorted: flag("sort_keys")? };
    dumped.serialize(&mut writer).map_err(|error| invalid(error.to_string()))?;
    options.assert_all_used()?;
    String::from_utf8(writer.into_inner()).map_err(|error| invalid(error.to_string()))
}

struct Dumped {
    value: Value,
    sorted: bool,
}

impl Serialize for Dumped {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (value, inner) = (&self.value, |value| Dumped { value, sorted: self.sorted });
        if let Some(LongNumber(number)) = value.downcast_object_ref() {
            return number.serialize(serializer);
        }
        if let Some(number) = float_repr(value).and_then(|text| text.parse::<Number>().ok()) {
            return number.serialize(serializer);
        }
        let items = || value.try_iter().map_err(S::Error::custom);
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => serializer.collect_seq(items()?.map(inner)),
            ValueKind::Map => {
                let mut keys: Vec<_> = items()?.collect();
                if self.sorted {
                    keys.sort();
                }
                serializer.collect_map(keys.iter().map(|key| (key, inner(value.get_item(key).unwrap_or_default()))))
            }
            _ => value.serialize(serializer),
        }
    }
}

struct DumpsFormatter {
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    depth: usize,
    /// Whether the array or object that is about to end has anything in it.
    has_items: bool,
}

impl DumpsFormatter {
    fn new_line<W: io::Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        self.indent.as_ref().map_or(Ok(()), |indent| write!(out, "\n{}", indent.repeat(self.depth)))
    }

    fn open<W: io::Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.has_items) = (self.depth + 1, false);
        out.write_all(bracket)
    }

    fn close<W: io::Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.has_items, true) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for DumpsFormatter {
    fn begin_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array_value<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.has_items = true;
        out.write_all(if first { b"" } else { self.comma.as_bytes() })?;
        self.new_line(out)
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }

    fn write_string_fragment<W: io::Write + ?Sized>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if !self.ascii {
            return out.write_all(fragment.as_bytes());
        }
        fragment.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => out.write_all(&[byte]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
