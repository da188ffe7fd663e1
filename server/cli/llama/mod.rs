//! Puts a command line and the `LLAMA_ARG_*` variables that were written for llama-server into candor's words.
//!
//! Each flag in the `table` is honoured, noted as having no effect, or refused. Any other is left for clap. A `preset` file
//! has such flags for each of several models.

pub(super) mod preset;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use candor_kernels::KvType;
use clap::CommandFactory;

use self::table::{TABLE, Treatment, switch};
use super::{Cli, window};

const PREFIX: &str = "LLAMA_ARG_";

type EnvVars = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Translation {
    pub args: Vec<OsString>,
    /// For the log. They never quote a value, which may be a key.
    pub notes: Vec<String>,
    /// What follows the command. A gap is a flag that was taken back, or the place of a half.
    words: Vec<Option<String>>,
    /// What was given for each [`table::Half`].
    halves: [Option<HalfValue>; 4],
    /// They are told all at once.
    refusals: Vec<String>,
}

struct HalfValue {
    /// The flag or the variable.
    name: String,
    value: String,
    /// Its place among the words, because of two flags that set the same thing the later one counts.
    place: usize,
}

/// A row of the table.
#[derive(Clone, Copy)]
struct Flag {
    row: &'static str,
    treatment: Treatment,
}

/// A word of the command line, or a flag with the name and the value that it was given under.
enum Argument {
    Other(String),
    /// A flag that is neither in the table nor candor's own.
    Unknown(String),
    Setting(Flag, String, Option<String>),
}

pub(super) fn translate(mut args: Vec<OsString>, variables: &EnvVars) -> Result<Translation, String> {
    if implies_serve(&args, variables) {
        args.insert(1, "serve".into());
    }
    if !args.get(1).is_some_and(|command| ["serve", "plan", "list"].iter().any(|own| command == own)) {
        return Ok(Translation { args, ..Translation::default() });
    }
    let words = args.split_off(2).into_iter().map(OsString::into_string).collect::<Result<_, _>>();
    let items = read(words.map_err(|word| format!("the argument {} is not UTF-8", word.display()))?)?;

    let mut translation = Translation { args, ..Translation::default() };
    // Variables go first, because of two flags that set the same thing the later one counts.
    for flag in flags() {
        let overridden = items.iter().any(|item| matches!(item, Argument::Setting(given, ..) if given.row == flag.row));
        if let Some((name, value)) = flag.setting_in(variables).filter(|_| !overridden) {
            translation.apply(flag, name, value);
        }
    }
    let known: Vec<_> = flags().flat_map(|flag| flag.variable().into_iter().chain(flag.opposite_variable())).collect();
    for name in variables.keys().filter(|name| name.starts_with(PREFIX)) {
        if name != window::LLAMA_VARIABLE && !known.contains(name) {
            translation.notes.push(format!("{name} has no effect: candor does not know it"));
        }
    }
    for item in items {
        match item {
            Argument::Other(word) => translation.words.push(Some(word)),
            Argument::Setting(flag, name, value) => translation.apply(flag, name, value),
            Argument::Unknown(name) => translation
                .refusals
                .push(format!("{name} is not a flag that candor knows. `candor serve --help` lists its own")),
        }
    }
    translation.join_halves();
    if !translation.refusals.is_empty() {
        return Err(translation.refusals.join("\n"));
    }
    translation.args.extend(translation.words.drain(..).flatten().map(OsString::from));
    Ok(translation)
}

/// Flags of `serve` that are not on this process's command line, in candor's words, and the notes on them.
pub(super) fn translate_flags(flags: impl IntoIterator<Item = String>) -> Result<(Vec<String>, Vec<String>), String> {
    let line = ["candor".into(), "serve".into()].into_iter().chain(flags).map(OsString::from);
    let Translation { args, notes, .. } = translate(line.collect(), &EnvVars::new())?;
    Ok((args[2..].iter().map(|word| word.to_string_lossy().into_owned()).collect(), notes))
}

fn implies_serve(args: &[OsString], variables: &EnvVars) -> bool {
    let Some((program, rest)) = args.split_first() else { return false };
    let linked = Path::new(program).file_stem().is_some_and(|name| name == "llama-server");
    match rest.first().map(|word| word.to_string_lossy()).as_deref() {
        Some("-V" | "--version") => false,
        Some("-h" | "--help") => linked,
        Some(word) => word.starts_with('-'),
        None => {
            linked
                || ["MODEL", "HF_REPO", "MODELS_DIR", "MODELS_PRESET"]
                    .iter()
                    .any(|name| variables.contains_key(&format!("{PREFIX}{name}")))
        }
    }
}

fn read(words: Vec<String>) -> Result<Vec<Argument>, String> {
    let (mut words, mut items) = (words.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let (name, attached) = word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
        let name = if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };
        let Some(flag) = flags().find(|flag| flag.names().any(|known| known == name)) else {
            // clap would take `-mxy` for `-m xy`.
            if name.starts_with('-') && name.trim_start_matches('-').starts_with(char::is_alphabetic) && !is_own(&name)
            {
                items.push(Argument::Unknown(name));
                continue;
            }
            items.push(Argument::Other(if name.starts_with("--") {
                word.replacen(&word[..name.len()], &name, 1)
            } else {
                word
            }));
            continue;
        };
        let value = match attached {
            Some(_) if !flag.takes_value() => return Err(format!("{name} takes no value")),
            Some(value) => Some(value.to_owned()),
            None if flag.has("VALUE") => Some(words.next().ok_or_else(|| format!("{name} needs a value"))?),
            None => words.next_if(|next| flag.has("[on]") && (next == "auto" || switch(next).is_some())),
        };
        items.push(Argument::Setting(flag, name, value));
    }
    Ok(items)
}

fn is_own(name: &str) -> bool {
    let cli = Cli::command();
    let names =
        cli.get_subcommands().chain([&cli]).flat_map(clap::Command::get_arguments).filter_map(clap::Arg::get_long);
    name == "-h" || names.chain(["help"]).any(|own| name.strip_prefix("--") == Some(own))
}

fn flags() -> impl Iterator<Item = Flag> {
    TABLE.iter().flat_map(|&(treatment, rows)| rows.iter().map(move |&row| Flag { row, treatment }))
}

impl Flag {
    fn words(self) -> impl Iterator<Item = &'static str> {
        self.row.split(' ')
    }

    fn names(self) -> impl Iterator<Item = &'static str> {
        self.words().take_while(|word| word.starts_with('-'))
    }

    fn has(self, word: &str) -> bool {
        self.words().any(|own| own == word)
    }

    fn takes_value(self) -> bool {
        self.has("VALUE") || self.has("[on]")
    }

    fn asks_nothing(self, value: &str) -> bool {
        let same = |own: &str| own == value || value.parse::<f64>().is_ok_and(|number| own.parse() == Ok(number));
        self.words().filter_map(|word| word.strip_prefix('=')).any(same)
    }

    fn variable(self) -> Option<String> {
        let name = self.words().find_map(|word| word.strip_prefix('$'))?;
        Some(if name.starts_with("LLAMA_") { name.to_owned() } else { format!("{PREFIX}{name}") })
    }

    /// `LLAMA_ARG_JINJA=0` is `LLAMA_ARG_NO_JINJA=1`.
    fn opposite_variable(self) -> Option<String> {
        self.words().find_map(|word| word.strip_prefix("$NO_")).map(|name| format!("{PREFIX}{name}"))
    }

    /// The variable that sets this flag, and the flag's value.
    fn setting_in(self, variables: &EnvVars) -> Option<(String, Option<String>)> {
        let get = |name: Option<String>| variables.get_key_value(&name?).filter(|(_, value)| !value.is_empty());
        if self.takes_value() {
            return get(self.variable()).map(|(name, value)| (name.clone(), Some(value.clone())));
        }
        let on = get(self.variable()).filter(|(_, value)| switch(value) != Some(false));
        let opposite_off = get(self.opposite_variable()).filter(|(_, value)| switch(value) == Some(false));
        on.or(opposite_off).map(|(name, _)| (name.clone(), None))
    }
}

impl Translation {
    fn apply(&mut self, flag: Flag, name: String, value: Option<String>) {
        if value.as_deref().is_some_and(|value| flag.asks_nothing(value)) {
            return self.notes.push(format!("{name} has no effect with this value"));
        }
        let (own, value) = match flag.treatment {
            Treatment::Becomes(own) => (own, value),
            Treatment::Converted(own, convert) => match convert(value.as_deref().unwrap_or_default()) {
                Some(converted) => (own, Some(converted)),
                None => return self.refuse(&format!("{name} {}", value.unwrap_or_default()), "See docs/switching.md"),
            },
            Treatment::Gathered(half) => {
                self.halves[half as usize] = value.map(|value| HalfValue { name, value, place: self.words.len() });
                return self.words.push(None);
            }
            Treatment::Undoes(own) => {
                return self.words.iter_mut().for_each(|word| _ = word.take_if(|word| word == own));
            }
            Treatment::NoEffect(why) => return self.notes.push(format!("{name} has no effect: {why}")),
            Treatment::Refused(remedy) => return self.refuse(&name, remedy),
        };
        if !name.starts_with('-') {
            self.notes.push(format!("{name} is taken as {own}"));
        }
        self.words.push(Some(value.map_or_else(|| own.to_owned(), |value| format!("{own}={value}"))));
    }

    fn refuse(&mut self, what: &str, remedy: &str) {
        self.refusals
            .push(format!("{what} is not supported, and ignoring it would change results. Leave it out. {remedy}"));
    }

    fn join_halves(&mut self) {
        let [keys, values, repository, file] = std::mem::take(&mut self.halves);
        if let Some(last) = keys.iter().chain(&values).max_by_key(|half| half.place) {
            let [keys, values] = [&keys, &values].map(|half| half.as_ref().map_or("f16", |half| &half.value));
            let both = if keys == values { keys.to_owned() } else { format!("{keys}/{values}") };
            match both.parse::<KvType>() {
                Ok(_) => self.add_joined(last, format!("--kv-type={both}")),
                Err(known) => self.refuse(&format!("a cache of {keys} keys and {values} values (-ctk, -ctv)"), &known),
            }
        }
        match (repository, file) {
            (Some(repository), None) => self.add_joined(&repository, format!("--model=hf:{}", repository.value)),
            (Some(repository), Some(file)) => {
                let name = repository.value.split(':').next().unwrap_or_default();
                self.add_joined(&repository, format!("--model=hf:{name}:{}", file.value));
            }
            (None, Some(file)) => self.refusals.push(format!("{} needs --hf-repo", file.name)),
            (None, None) => {}
        }
    }

    fn add_joined(&mut self, origin: &HalfValue, arg: String) {
        if !origin.name.starts_with('-') {
            self.notes.push(format!("{} is taken as {arg}", origin.name));
        }
        self.words[origin.place] = Some(arg);
    }
}
