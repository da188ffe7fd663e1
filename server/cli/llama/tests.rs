use std::collections::HashSet;

use clap::Parser;

use super::table::Treatment;
use super::{Translation, flags, translate};
use crate::cli::Cli;

/// Translates a line as a shell would be given it, with its variables in front.
fn line(text: &str) -> Result<Translation, String> {
    let variables: Vec<_> = text.split(' ').map_while(|word| word.split_once('=')).collect();
    let args = text.split(' ').skip(variables.len()).map(Into::into).collect();
    translate(args, &variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
}

#[track_caller]
fn assert_becomes(text: &str, expected: &str) {
    assert_eq!(line(text).unwrap().args[1..].join(" ".as_ref()), expected);
}

#[test]
fn serve_is_implied_by_a_flag_a_link_or_a_variable() {
    assert_becomes("candor -m x", "serve --model=x");
    assert_becomes("/bin/llama-server --help", "serve --help");
    assert_becomes("LLAMA_ARG_MODEL=x candor", "serve --model=x");
    for untouched in ["--help", "--version", "tokenize -m x", "inspect -"] {
        assert_becomes(&format!("LLAMA_ARG_PORT=1 candor {untouched}"), untouched);
    }
}

#[test]
fn flags_keep_their_meaning() {
    let cases = [
        ("-fa -c 0 -fa on -fa=off -np 2 -t -1", "--ctx-size=0 --parallel=2"),
        ("--ctx_size=8k --repeat_last_n -1 -n -1", "--ctx-size=8k --repeat-last-n -1 --max-tokens=-1"),
        ("-ctv q8_0 -ctk f16 -ctk q8_0", "--kv-type=q8_0"),
        ("-ctk f16 -ctv f16 --kv-type q8_0", "--kv-type=f16 --kv-type q8_0"),
        ("--no-slots --no-ui --slots --webui --no-webui --offline", "--no-webui --offline"),
        ("-ot a=CUDA0,b=CPU -ncmoe 3 -cmoe", "--override-tensor=a=CUDA0,b=CPU --n-cpu-moe=3 --cpu-moe"),
        ("-hf a/b:Q8_0", "--model=hf:a/b:Q8_0"),
        ("-hff m.gguf -hf a/b:Q8_0", "--model=hf:a/b:m.gguf"),
        ("--rope-freq-scale 0.25 --typical 1.0 -dev none", "--rope-scale=4 --typical-p=1.0 --device=none"),
        ("-a one,two -r -fa -m a=b_c", "--alias=one --stop=-fa --model=a=b_c"),
        (r"-r \nUser:\x21\\n\q", "--stop=\nUser:!\\n\\q"),
        ("-ctk q8_0 --dry-base 2", "--kv-type=q8_0/f16 --dry-base 2"),
        ("--reasoning off", r#"--chat-template-kwargs={"enable_thinking":false}"#),
    ];
    for (given, expected) in cases {
        assert_becomes(&format!("candor {given}"), &format!("serve {expected}"));
    }
}

#[test]
fn a_flag_beats_its_variable() {
    assert_becomes("LLAMA_ARG_PORT=1 LLAMA_API_KEY=old candor --api-key new", "serve --port=1 --api-key=new");
    assert_becomes("LLAMA_ARG_ENDPOINT_SLOTS=0 LLAMA_ARG_WEBUI=0 candor --webui", "serve --no-slots");
    assert_becomes("LLAMA_ARG_CPU_MOE=1 LLAMA_ARG_N_CPU_MOE=9 candor -ncmoe 3", "serve --cpu-moe --n-cpu-moe=3");
    assert_becomes("LLAMA_ARG_HF_REPO=a/b candor -m x", "serve --model=hf:a/b --model=x");
    assert_becomes("LLAMA_ARG_CACHE_PROMPT=0 LLAMA_ARG_CONTEXT_SHIFT=off candor plan", "plan --no-cache-prompt");
}

#[test]
fn what_has_no_effect_is_noted_and_no_value_is() {
    let notes = line("LLAMA_API_KEY=secret LLAMA_ARG_NEW=secret candor -b 512 --mlock").unwrap().notes.join("\n");
    for phrase in ["LLAMA_API_KEY is taken as", "LLAMA_ARG_NEW has no effect", "-b has no effect", "--mlock has no"] {
        assert!(notes.contains(phrase) && !notes.contains("secret"), "{notes}");
    }
}

#[test]
fn what_would_change_results_is_refused_by_name() {
    let cases = [
        ("candor --lora x", "--lora"),
        ("candor --mirostat 2", "--mirostat"),
        ("candor --lora x --novel -ctk q5_1", "q5_1"),
        ("candor --lora x --novel -ctk q5_1", "--novel"),
        ("candor --lora x --reasoning maybe", "--reasoning maybe"),
        ("candor -mxy z", "-mxy"),
        ("LLAMA_ARG_REASONING_PRESERVE=0 candor -m x", "LLAMA_ARG_REASONING_PRESERVE"),
        ("candor -c", "-c needs a value"),
        ("LLAMA_ARG_JINJA=false candor -m x", "LLAMA_ARG_JINJA"),
    ];
    for (text, name) in cases {
        let message = line(text).err().expect(text);
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn each_row_is_distinct_documented_and_leads_to_a_real_flag() {
    let (page, mut seen) = (include_str!("../../../docs/switching.md"), HashSet::new());
    for flag in flags() {
        assert!(flag.names().map(str::to_owned).chain(flag.variable()).all(|name| seen.insert(name)), "{}", flag.row);
        assert!(flag.names().any(|name| page.contains(&format!("`{name}`"))), "{}", flag.row);
        if let Treatment::Becomes(own) | Treatment::Converted(own, _) = flag.treatment {
            let fault = Cli::try_parse_from(["candor", "serve", own]).err().map(|error| error.kind());
            assert_ne!(fault, Some(clap::error::ErrorKind::UnknownArgument), "{own}");
        }
    }
}
