//! Writes calls in a syntax, for the templates that have no place for past ones or for tools.

use serde_json::{Value, json};

use super::syntax::{Pair, Piece, Syntax};

impl Syntax {
    /// One block, with a call to the tool `name`.
    pub(crate) fn spell(self, name: &str, arguments: &Value) -> String {
        let calls = self.with_calls().calls.expect("it has calls");
        let [before, _, after] = calls.list.unwrap_or_default();
        format!("{}{before}{}{after}{}", calls.open, spell(calls.call, name, arguments), calls.close)
    }
}

fn spell(pieces: &[Piece], name: &str, arguments: &Value) -> String {
    let members = || arguments.as_object().into_iter().flatten();
    let piece = |piece: &Piece| match piece {
        Piece::Mark(mark) => mark.to_string(),
        Piece::Maybe(marks @ [Piece::Mark(_)]) => spell(marks, name, arguments),
        Piece::Maybe(_) | Piece::Word => String::new(),
        Piece::Name => name.into(),
        Piece::NumberedName => format!("{name}:0"),
        Piece::Arguments | Piece::Delimited => arguments.to_string(),
        Piece::Keywords => {
            format!("({})", Vec::from_iter(members().map(|(key, value)| format!("{key}={value}"))).join(", "))
        }
        Piece::Object(key) => format!(r#"{{"name": {}, "{key}": {arguments}}}"#, json!(name)),
        Piece::Tagged(pair) => members().map(|(key, value)| tagged(pair, key, value)).collect(),
    };
    pieces.iter().map(piece).collect()
}

fn tagged(Pair { open, middle, types, padding, close }: &Pair, key: &str, value: &Value) -> String {
    let kind = types.map_or(String::new(), |types| format!(" {}", types[usize::from(!value.is_string())]));
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    format!("{open}{key}{}{kind}{padding}{text}{padding}{close}", middle.concat())
}
