//! `candor run`: a chat in the terminal, with a child process that serves the model.

mod chat;

use std::error::Error;
use std::io::{self, IsTerminal};

use candor_models::source::{decode_text, read_input};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::runtime::Runtime;

use self::chat::TerminalChat;
use super::{llama, serve_args};
use crate::supervisor::catalog::{self, Catalog};
use crate::supervisor::{Child, Relay, loopback_client};
use crate::terminal::{Progress, printable};

const HELP: &str =
    "/clear starts a new chat, and /bye or Ctrl-D ends. Ctrl-C stops a reply. Put \"\"\" around several lines.";
const MOST_PIPED_BYTES: u64 = 32 << 20;
const FENCE: &str = "\"\"\"";

#[derive(clap::Args)]
pub(super) struct RunArgs {
    /// A name that `candor list` shows, or what `serve --model` takes
    model: String,
    /// Answer this and end. What is piped in goes before it
    prompt: Vec<String>,
    /// The chat's system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Flags of `serve`, such as -- --ctx 8k --temp 0
    #[arg(last = true)]
    flags: Vec<String>,
}

pub(super) fn run(RunArgs { model, prompt, system, flags }: RunArgs) -> Result<(), Box<dyn Error>> {
    let flags = serving_flags(&model, flags)?;
    let is_typed = io::stdin().is_terminal();
    let piped = || decode_text(&read_input("-".as_ref(), MOST_PIPED_BYTES, "no window is that large")?);
    let piped = (!is_typed).then(piped).transpose().map_err(|cause| format!("standard input: {cause}"))?;
    let piped = piped.filter(|text| !text.is_empty());
    let question = Vec::from_iter(piped.into_iter().chain((!prompt.is_empty()).then(|| prompt.join(" ")))).join("\n\n");
    if question.is_empty() && !is_typed {
        return Err("there is no prompt. Give one after the model, pipe one in, or run this in a terminal".into());
    }

    // Its worker relays the child's log while this thread waits for a line.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let progress = is_typed.then(Progress::spinner).inspect(|progress| progress.step(format!("loading {model}")));
    let (child, address, description) = runtime.block_on(Child::serve(&model, flags, None, Relay::Warnings))?;
    drop(progress);
    let mut chat = TerminalChat::new(loopback_client()?, address, system);
    let done = match &description.plan {
        plan if !plan["embedder"].is_null() => Err(format!("{model} is an embedding model, and cannot chat").into()),
        _ if !question.is_empty() => runtime.block_on(chat.ask(question)).map_err(Into::into),
        plan => {
            eprintln!("A window of {} tokens, of the model's {}. {HELP}", plan["window"], plan["trained"]);
            converse(&runtime, &mut chat)
        }
    };
    runtime.block_on(child.stop())?;
    done
}

fn serving_flags(model: &str, flags: Vec<String>) -> Result<Vec<String>, Box<dyn Error>> {
    let source =
        if ["hf:", "ollama:"].iter().any(|kind| model.starts_with(kind)) || std::path::Path::new(model).exists() {
            model.to_owned()
        } else {
            catalog::find(&Catalog::default().entries()?, model)?.listed.source.clone()
        };
    let (flags, _) = llama::translate_flags(flags.into_iter().chain([format!("--model={source}")]))?;
    let args = serve_args(&flags)?;
    // A download shows its progress only from this process.
    if source.starts_with("hf:") {
        tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::default(), || args.model.open_with(None))?;
    }
    Ok(flags)
}

fn converse(runtime: &Runtime, chat: &mut TerminalChat) -> Result<(), Box<dyn Error>> {
    let mut editor = DefaultEditor::new()?;
    loop {
        let message = match read_message(&mut editor) {
            Ok(message) => message,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        editor.add_history_entry(&message)?;
        match message.trim() {
            "" => {}
            "/bye" | "/exit" | "/quit" => return Ok(()),
            "/clear" => chat.clear(),
            "/?" | "/help" => eprintln!("{HELP}"),
            _ => _ = runtime.block_on(chat.ask(message)).inspect_err(|error| eprintln!("error: {}", printable(error))),
        }
    }
}

fn read_message(editor: &mut DefaultEditor) -> rustyline::Result<String> {
    let first = editor.readline(">>> ")?;
    let Some(mut text) = first.strip_prefix(FENCE).map(str::to_owned) else { return Ok(first) };
    while !text.ends_with(FENCE) {
        text = text + "\n" + &editor.readline("... ")?;
    }
    Ok(text[..text.len() - FENCE.len()].trim_matches('\n').to_owned())
}
