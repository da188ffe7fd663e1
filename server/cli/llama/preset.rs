//! llama-server's file of presets: an INI file with a section for each model, whose keys are flags without their dashes.

use std::path::Path;

use candor_models::source::read_text;
use clap::CommandFactory;

use super::table::switch;
use super::{flags, is_own, translate_flags};
use crate::cli::{Cli, serve_args, window};
use crate::supervisor::catalog::Preset;

/// The flags that are the whole server's, or that a section's name replaces.
const NOT_OF_A_MODEL: &str = "--host --port --api-key --api-key-file --cors-origin --allow-host --log-file --log-format --alias \
    --models-dir --models-preset --models-max --keep-alive --drain-seconds --no-webui";
/// llama-server's keys that are no flags, and change no reply.
const WITHOUT_EFFECT: [&str; 3] = ["load-on-startup", "stop-timeout", "dedup-cache-models"];

pub(in crate::cli) fn read(path: &Path) -> Result<Vec<Preset>, String> {
    let place = format!("--models-preset {}", path.display());
    let text = read_text(path).map_err(|cause| format!("cannot read {place}: {cause}"))?;
    parse(&text).map_err(|problem| format!("{place}, {problem}"))
}

fn parse(text: &str) -> Result<Vec<Preset>, String> {
    let mut sections: Vec<(&str, Vec<Words>)> = Vec::new();
    let text = text.replace("\r\n", "\n");
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let at = |problem: String| format!("line {number}: {problem}");
        let line = without_comment(line).trim();
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            sections.push((name.trim(), Vec::new()));
            continue;
        }
        match (line.split_once('=').map(|(key, value)| (key.trim(), value.trim())), sections.last_mut()) {
            (None, _) if line.is_empty() => {}
            (None, _) => return Err(at("expected [MODEL], or a flag and its value such as ctx = 8192".into())),
            (Some(("version", _)), _) => {}
            (Some(_), None) => return Err(at("a flag needs a section above it: [MODEL], or [*] for all".into())),
            (Some((key, _)), _) if WITHOUT_EFFECT.contains(&key) => {
                tracing::warn!("{key} in --models-preset has no effect")
            }
            (Some((key, value)), Some((_, words))) => words.push(word(key, unquoted(value)).map_err(at)?),
        }
    }
    sections
        .into_iter()
        .map(|(name, words)| preset(name, words).map_err(|problem| format!("[{name}]: {problem}")))
        .collect()
}

/// A mark begins a comment only at the start or after a space, since `samplers` has semicolons in its value.
fn without_comment(line: &str) -> &str {
    let is_start = |&at: &usize| {
        line[..at].chars().next_back().is_none_or(char::is_whitespace)
            && line[..at].matches('"').count().is_multiple_of(2)
    };
    line.match_indices([';', '#']).map(|(at, _)| at).find(is_start).map_or(line, |at| &line[..at])
}

fn unquoted(value: &str) -> &str {
    let inside = |mark| value.strip_prefix(mark)?.strip_suffix(mark).filter(|inside: &&str| !inside.contains(mark));
    ['"', '\''].into_iter().find_map(inside).unwrap_or(value)
}

/// A key as a word of a command line, and the switch that it contradicts. Either may not exist.
type Words = [Option<String>; 2];

fn word(key: &str, value: &str) -> Result<Words, String> {
    let is_known = |name: &String| is_own(name) || flags().any(|flag| flag.names().any(|known| known == name));
    let of_variable =
        flags().find(|flag| flag.variable().is_some_and(|name| name == key)).and_then(|flag| flag.names().last());
    let bare = if key == window::LLAMA_VARIABLE { "c" } else { of_variable.unwrap_or(key) }
        .trim_start_matches('-')
        .replace('_', "-");
    let name = [format!("--{bare}"), format!("-{bare}")].into_iter().find(is_known);
    let name =
        name.ok_or_else(|| format!("{key:?} is not a flag that candor knows. `candor serve --help` lists its own"))?;
    if takes_value(&name) {
        return Ok([Some(format!("{name}={value}")), None]);
    }
    let opposite = bare.strip_prefix("no-").map_or_else(|| format!("--no-{bare}"), |rest| format!("--{rest}"));
    match switch(&value.to_lowercase()) {
        Some(true) => Ok([Some(name), Some(opposite).filter(is_known)]),
        Some(false) => Ok([Some(opposite).filter(is_known), Some(name)]),
        None => Err(format!("{key} must be true or false")),
    }
}

fn takes_value(name: &str) -> bool {
    let own = || {
        let cli = Cli::command();
        let mut all = cli.get_subcommands().flat_map(clap::Command::get_arguments);
        all.any(|flag| flag.get_long() == name.strip_prefix("--") && flag.get_action().takes_values())
    };
    flags().find(|flag| flag.names().any(|known| known == name)).map_or_else(own, |flag| flag.takes_value())
}

fn preset(name: &str, words: Vec<Words>) -> Result<Preset, String> {
    let (flags, notes) = translate_flags(words.iter().filter_map(|[given, _]| given.clone()))?;
    notes.iter().for_each(|note| tracing::info!("[{name}] {note}"));
    let contradicted = words.into_iter().filter_map(|[_, opposite]| translate_flags(opposite).ok());
    let cancelled = contradicted.flat_map(|(flags, _)| flags).collect();
    let mut given = flags.iter().filter_map(|word| word.split('=').next());
    if let Some(flag) = given.find(|flag| NOT_OF_A_MODEL.split(' ').any(|own| own == *flag)) {
        return Err(format!("{flag} is not a model's own. Leave it out, or put it on the command line"));
    }
    match serve_args(&flags)?.model.model {
        Some(_) if name == "*" => Err("a model needs a section of its own".into()),
        source => Ok(Preset { name: name.to_owned(), source, flags, cancelled }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_flags_in_any_of_their_spellings() {
        let text = "version = 1\n; all\n[*]\nc = 8192 # wide\njinja = true\n\n[ mine ]\nmodel = \"/a b #1.gguf\"\nLLAMA_ARG_TOP_K=3\n\
                    --kv_type = q8_0\nignore-eos = True\ncache-prompt = false\npage-weights = off\nsamplers = dry;top_k\n";
        for ending in ["\n", "\r\n", "\r"] {
            let presets = parse(&text.replace('\n', ending)).unwrap();
            assert_eq!((&*presets[0].name, presets[0].flags.join(" ")), ("*", "--ctx-size=8192".into()));
            assert_eq!((&*presets[1].name, presets[1].source.as_deref()), ("mine", Some("/a b #1.gguf")));
            assert_eq!(
                presets[1].flags[1..].join(" "),
                "--top-k=3 --kv-type=q8_0 --ignore-eos --no-cache-prompt --samplers=dry;top_k"
            );
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, phrase) in [
            ("ctx = 1", "line 1: a flag needs a section"),
            ("[a]\n\nctx 4096", "line 3: expected"),
            ("[a]\ncontext = 1", "line 2: \"context\" is not a flag"),
            ("[a]\nignore-eos = maybe", "true or false"),
            ("[a]\nctx = wide", "[a]: invalid value 'wide'"),
            ("[a]\napi-key = k", "--api-key is not a model's own"),
            ("[a]\nlora = x", "--lora is not supported"),
            ("[*]\nhf = a/b", "a section of its own"),
        ] {
            let problem = parse(text).err().unwrap_or_default();
            assert!(problem.contains(phrase), "{problem}");
        }
    }
}
