//! Puts a grammar in llama.cpp's GBNF into Lark.
//!
//! A rule that leads to no recursion becomes one lexeme, which is fast, and exact if it is the root. Between the lexemes
//! of a recursive grammar, each takes as much of the text as it can.

use std::collections::HashMap;

use super::GrammarError::{self, Unenforceable};
use super::lark::{Lark, Rule, quote, repeated};
use super::limits::{MAX_DEPTH, MAX_RULE_BYTES, within};

const MOST_NESTING: usize = 32;
/// A rule that is further than this from its characters is no lexeme.
const MOST_LEXEME_LEVELS: usize = 32;

/// A rule's body in Lark, with gaps for the rules that it names.
enum BodyPart<'a> {
    Lark(String),
    Reference(&'a str),
}

struct GbnfReader<'a> {
    source: &'a str,
    rest: &'a str,
}

impl Lark {
    /// The rule `root`.
    pub(super) fn gbnf(&mut self, source: &str) -> Rule {
        within(source.len(), MAX_RULE_BYTES / 4, "bytes")?;
        let mut reader = GbnfReader { source, rest: source };
        let (mut rules, mut order) = (HashMap::new(), Vec::new());
        while !reader.skip(true).is_empty() {
            let (name, body) = reader.rule()?;
            order.extend(rules.insert(name, body).is_none().then_some(name));
        }
        // The compiler may have to descend through every rule and group.
        let groups =
            rules.values().flatten().filter(|part| matches!(part, BodyPart::Lark(text) if text == "(")).count();
        within(rules.len() + groups, MAX_DEPTH, "rules and groups")?;
        self.depth = self.depth.max(rules.len() + groups);

        let mut names: HashMap<&str, String> = HashMap::new();
        for _ in 0..MOST_LEXEME_LEVELS {
            let is_known = |part: &BodyPart| !matches!(part, BodyPart::Reference(name) if !names.contains_key(name));
            let next = order.iter().filter(|name| !names.contains_key(*name) && rules[*name].iter().all(is_known));
            let next = Vec::from_iter(next.map(|name| (*name, self.declare("RULE"))));
            names.extend(next);
        }
        order.iter().for_each(|name| _ = names.entry(name).or_insert_with(|| self.declare("rule")));
        let named = |name: &str| {
            let shown: String = name.chars().take(80).collect();
            names.get(name).cloned().ok_or_else(|| Unenforceable(format!("the grammar has no rule `{shown}`")))
        };
        for name in order {
            let part = |part: &BodyPart| match part {
                BodyPart::Lark(text) => Ok(text.clone()),
                BodyPart::Reference(name) => named(name),
            };
            self.add(&named(name)?, &rules[name].iter().map(part).collect::<Result<Vec<_>, _>>()?.join(" "));
        }
        named("root")
    }
}

impl<'a> GbnfReader<'a> {
    fn expected(&self, what: &str) -> GrammarError {
        let line = 1 + self.source[..self.source.len() - self.rest.len()].matches('\n').count();
        Unenforceable(format!(
            "line {line} of the grammar needs {what} before {:?}",
            self.rest.chars().take(20).collect::<String>()
        ))
    }

    /// Skips spaces and comments, and gives what follows.
    fn skip(&mut self, breaks_too: bool) -> &'a str {
        loop {
            self.rest = self.rest.trim_start_matches(|c| " \t\r\u{feff}".contains(c) || (breaks_too && c == '\n'));
            let Some(comment) = self.rest.strip_prefix('#') else { return self.rest };
            self.rest = comment.trim_start_matches(|letter| letter != '\n');
        }
    }

    fn takes(&mut self, sign: &str) -> bool {
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self, is_inside: fn(char) -> bool) -> Option<&'a str> {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(|letter| !is_inside(letter)).unwrap_or(self.rest.len()));
        Some(word).filter(|word| !word.is_empty())
    }

    fn name(&mut self) -> Option<&'a str> {
        self.word(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
    }

    fn rule(&mut self) -> Result<(&'a str, Vec<BodyPart<'a>>), GrammarError> {
        let (name, mut body) = (self.name().ok_or_else(|| self.expected("a rule's name"))?, Vec::new());
        self.skip(false);
        if !self.takes("::=") {
            return Err(self.expected("::="));
        }
        self.choices(0, &mut body).map(|()| (name, body))
    }

    fn choices(&mut self, depth: usize, body: &mut Vec<BodyPart<'a>>) -> Result<(), GrammarError> {
        within(depth, MOST_NESTING, "groups inside each other")?;
        loop {
            let (start, on_its_line) = (body.len(), self.rest);
            // A choice may begin on the next line, unless that is the next rule's.
            self.skip(true);
            let is_rule = self.name().is_some() && self.skip(false).starts_with("::=");
            self.rest = on_its_line;
            self.skip(!is_rule);
            while !(self.skip(depth > 0).is_empty() || self.rest.starts_with(['|', ')', '\n'])) {
                self.item(depth, body)?;
            }
            body.extend((body.len() == start).then(|| BodyPart::Lark(quote(""))));
            self.skip(true);
            if !self.takes("|") {
                return Ok(());
            }
            body.push(BodyPart::Lark("|".into()));
        }
    }

    fn item(&mut self, depth: usize, body: &mut Vec<BodyPart<'a>>) -> Result<(), GrammarError> {
        let start = body.len();
        if self.takes("(") {
            body.push(BodyPart::Lark("(".into()));
            self.choices(depth + 1, body)?;
            self.takes(")").then(|| body.push(BodyPart::Lark(")".into()))).ok_or_else(|| self.expected(")"))?;
        } else if let Some(name) = self.name() {
            body.push(BodyPart::Reference(name));
        } else {
            body.push(BodyPart::Lark(self.characters()?));
        }
        for stacked in 0.. {
            self.skip(depth > 0);
            let Some((least, most)) = self.repetition()? else { break };
            if stacked > 0 {
                within(depth + stacked, MOST_NESTING, "groups inside each other")?;
                body.insert(start, BodyPart::Lark("(".into()));
                body.push(BodyPart::Lark(")".into()));
            }
            match most {
                Some(0) => body.splice(start.., [BodyPart::Lark(quote(""))]).for_each(drop),
                _ => body.push(BodyPart::Lark(repeated("", least, most))),
            }
        }
        Ok(())
    }

    fn repetition(&mut self) -> Result<Option<(u64, Option<u64>)>, GrammarError> {
        if !self.takes("{") {
            let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
            return Ok(signs.into_iter().find(|(sign, _)| self.takes(sign)).map(|(_, range)| range));
        }
        let number = |reader: &mut Self| {
            reader.skip(true);
            let number = reader.word(|digit| digit.is_ascii_digit()).and_then(|digits| digits.parse().ok());
            reader.skip(true);
            number
        };
        let least = number(self).unwrap_or(0);
        let most = if self.takes(",") { number(self) } else { Some(least) };
        match most.is_none_or(|most| least <= most) && self.takes("}") {
            true => Ok(Some((least, most))),
            false => Err(self.expected("a count such as {2,5}")),
        }
    }

    /// A literal, a class or a dot.
    fn characters(&mut self) -> Rule {
        let mut text = String::new();
        if self.takes("\"") {
            while !self.takes("\"") {
                text.push(self.character()?);
            }
            return Ok(quote(&text));
        }
        if self.takes(".") {
            return Ok("/(?s:.)/".into());
        }
        if !self.takes("[") {
            return Err(self.expected("a string, a class of characters, a group or a rule's name"));
        }
        text += if self.takes("^") { "^" } else { "" };
        while !self.takes("]") {
            let low = u32::from(self.character()?);
            let high = if !self.rest.starts_with("-]") && self.takes("-") { self.character()?.into() } else { low };
            text += &format!(r"\x{{{low:x}}}-\x{{{high:x}}}");
        }
        Ok(if text == "^" { "/(?s:.)/".into() } else { format!("/[{text}]/") })
    }

    fn character(&mut self) -> Result<char, GrammarError> {
        let mut letters = self.rest.chars();
        let hexadecimal = |digits: usize| {
            let code = u32::from_str_radix(self.rest.get(2..2 + digits)?, 16).ok();
            Some((code.and_then(char::from_u32)?, 2 + digits))
        };
        let found = match (letters.next(), letters.next()) {
            (Some('\\'), Some('x')) => hexadecimal(2),
            (Some('\\'), Some('u')) => hexadecimal(4),
            (Some('\\'), Some('U')) => hexadecimal(8),
            (Some('\\'), Some('n')) => Some(('\n', 2)),
            (Some('\\'), Some('r')) => Some(('\r', 2)),
            (Some('\\'), Some('t')) => Some(('\t', 2)),
            (Some('\\'), same) => same.filter(char::is_ascii_punctuation).map(|same| (same, 2)),
            (letter, _) => letter.map(|letter| (letter, letter.len_utf8())),
        };
        let (letter, length) = found.ok_or_else(|| self.expected("a character, or the end of its string or class"))?;
        self.rest = &self.rest[length..];
        Ok(letter)
    }
}
