//! PTX's text, read into statements whose names are resolved.

use std::collections::HashMap;

use crate::Result;
use crate::memory::SmallSpace;

#[derive(Default)]
pub struct Entry {
    pub name: String,
    pub most_threads: u32,
    pub parameter_bytes: Vec<usize>,
    pub shared_bytes: Vec<Option<usize>>,
    /// For each register, whether it has 64 bits.
    pub wide: Vec<bool>,
    pub statements: Vec<Statement>,
    /// The statement that each label stands before.
    pub labels: HashMap<String, usize>,
}

pub struct Statement {
    pub guard: Option<(usize, bool)>,
    pub opcode: String,
    pub operands: Vec<Operand>,
    pub text: String,
}

#[derive(Clone)]
pub enum Operand {
    Register(usize),
    /// The bits of a literal, or the address of a parameter or a variable.
    Number(u64),
    /// `{a, b}` or `a|b`.
    Vector(Vec<Operand>),
    /// `[base+offset]`.
    Address(Box<Operand>, u64),
    /// A label or a special register.
    Name(String),
}

/// A module's target and its kernels. `place` is given each global variable's bytes, and gives it an address.
pub fn parse(text: &str, mut place: impl FnMut(&[u8]) -> u64) -> Result<(usize, Vec<Entry>)> {
    let text = text.lines().map(|line| line.split("//").next().unwrap_or("")).collect::<Vec<_>>().join("\n");
    let (mut rest, mut target, mut shared, mut entries) = (text.as_str(), 0, HashMap::new(), Vec::new());
    let mut globals = HashMap::new();
    while let Some((line, after)) = rest.split_once('\n') {
        rest = after;
        let line = line.trim();
        if let Some(capability) = line.strip_prefix(".target sm_") {
            target = number(capability)? as usize;
        } else if line.starts_with(".shared") || line.starts_with(".extern .shared") {
            shared.extend([variable(line.trim_end_matches(';'))?]);
        } else if let Some((declaration, values)) = line.split_once(" = ").filter(|_| line.starts_with(".global")) {
            let ((name, size), values) = (variable(declaration)?, values.trim_matches(['{', '}', ';']).split(", "));
            let mut bytes = values.map(|byte| Ok(number(byte)? as u8)).collect::<Result<Vec<_>>>()?;
            bytes.resize(size.ok_or("a global variable has no size")?, 0);
            globals.insert(name, Operand::Number(place(&bytes)));
        } else if let Some(name) = line.strip_prefix(".visible .entry ") {
            let entry = Entry { name: name.trim_end_matches('(').into(), most_threads: 1024, ..Entry::default() };
            let mut reader = EntryReader { entry, scopes: vec![globals.clone()], shared: shared.clone() };
            rest = reader.read(rest)?;
            entries.push(reader.entry);
        }
    }
    Ok((target, entries))
}

fn number(text: &str) -> Result<u64> {
    let parsed = match text.get(..2) {
        Some("0f" | "0x") => u64::from_str_radix(&text[2..], 16),
        _ => text.trim_end_matches('U').parse::<i128>().map(|value| value as u64),
    };
    parsed.map_err(|_| format!("{text} is not a number"))
}

/// The name and the size in `.param .u64 name` or `.shared .align 16 .b8 name[64]`. `name[]` has no size.
fn variable(declaration: &str) -> Result<(String, Option<usize>)> {
    let [.., kind, name] = declaration.split_whitespace().collect::<Vec<_>>()[..] else {
        return Err(format!("{declaration} declares nothing"));
    };
    let (name, count) = name.trim_end_matches(']').split_once('[').unwrap_or((name, "1"));
    let bytes = if count.is_empty() { None } else { Some((number(count)? * number(&kind[2..])? / 8) as usize) };
    Ok((name.into(), bytes))
}

struct EntryReader {
    entry: Entry,
    scopes: Vec<HashMap<String, Operand>>,
    /// The shared variables that it may use. Only those that it does use take room.
    shared: HashMap<String, Option<usize>>,
}

impl EntryReader {
    /// Takes what follows the entry's name, and returns what follows its body.
    fn read<'a>(&mut self, text: &'a str) -> Result<&'a str> {
        let cut = |text: &'a str, mark| text.split_once(mark).ok_or_else(|| format!("a kernel lacks a {mark}"));
        let (parameters, rest) = cut(text, ')')?;
        for (index, declaration) in parameters.split(',').enumerate() {
            let (name, bytes) = variable(declaration)?;
            self.entry.parameter_bytes.push(bytes.ok_or("a parameter has no size")?);
            self.scopes[0].insert(name, Operand::Number(SmallSpace::<u8>::address(index)));
        }
        let (bounds, mut rest) = cut(rest, '{')?;
        if let Some((_, threads)) = bounds.split_once(".maxntid ") {
            self.entry.most_threads = number(cut(threads, ',')?.0)? as u32;
        }
        loop {
            rest = rest.trim_start();
            rest = match rest.chars().next() {
                Some('}') if self.scopes.len() == 1 => return Ok(&rest[1..]),
                Some('}') => self.scopes.pop().map_or(rest, |_| &rest[1..]),
                Some('{') => {
                    self.scopes.push(HashMap::new());
                    &rest[1..]
                }
                Some('$') => {
                    let (label, after) = cut(rest, ':')?;
                    self.entry.labels.insert(label.into(), self.entry.statements.len());
                    after
                }
                _ => cut(rest, ';').and_then(|(statement, after)| self.statement(statement).map(|()| after))?,
            };
        }
    }

    fn statement(&mut self, text: &str) -> Result {
        let (mut opcode, mut rest) = first_word(text);
        match opcode {
            ".pragma" => (),
            ".shared" => self.shared.extend([variable(text)?]),
            ".reg" => self.declare(rest)?,
            _ => {
                let mut guard = None;
                if let Some(predicate) = opcode.strip_prefix('@') {
                    let Operand::Register(id) = self.operand(predicate.trim_start_matches('!'))? else {
                        return Err(format!("{predicate} is not a predicate"));
                    };
                    guard = Some((id, !predicate.starts_with('!')));
                    (opcode, rest) = first_word(rest);
                }
                let operands = self.list(rest)?;
                let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
                self.entry.statements.push(Statement { guard, opcode: opcode.into(), operands, text });
            }
        }
        Ok(())
    }

    /// Takes `.b16 low, high`, or `.b32 %r<9>` for `%r0` to `%r8`.
    fn declare(&mut self, text: &str) -> Result {
        let (kind, names) = first_word(text);
        for name in names.split(',').map(str::trim) {
            let names = match name.trim_end_matches('>').split_once('<') {
                Some((stem, count)) => (0..number(count)?).map(|index| format!("{stem}{index}")).collect(),
                None => vec![name.to_owned()],
            };
            for name in names {
                self.scopes.last_mut().unwrap().insert(name, Operand::Register(self.entry.wide.len()));
                self.entry.wide.push(kind.ends_with("64"));
            }
        }
        Ok(())
    }

    fn list(&mut self, text: &str) -> Result<Vec<Operand>> {
        let mut in_braces = false;
        let separates = |character| {
            in_braces = (in_braces || character == '{') && character != '}';
            character == ',' && !in_braces
        };
        text.split_terminator(separates).map(|operand| self.operand(operand.trim())).collect()
    }

    fn operand(&mut self, text: &str) -> Result<Operand> {
        let inside = text.trim_matches(['{', '}', '[', ']']);
        Ok(match text.chars().next() {
            Some('{') => Operand::Vector(self.list(inside)?),
            Some('[') => {
                let (base, offset) = inside.split_once('+').unwrap_or((inside, "0"));
                Operand::Address(Box::new(self.operand(base)?), number(offset)?)
            }
            Some('0'..='9' | '-') => Operand::Number(number(text)?),
            _ if text.contains('|') => Operand::Vector(self.list(&text.replace('|', ","))?),
            _ => self.resolve(text),
        })
    }

    fn resolve(&mut self, name: &str) -> Operand {
        if let Some(bytes) = self.shared.remove(name) {
            let address = SmallSpace::<u8>::address(self.entry.shared_bytes.len());
            self.entry.shared_bytes.push(bytes);
            self.scopes[0].insert(name.into(), Operand::Number(address));
        }
        self.scopes
            .iter()
            .rev()
            .find_map(|scope| scope.get(name).cloned())
            .unwrap_or_else(|| Operand::Name(name.into()))
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}
