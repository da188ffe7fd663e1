//! Races candor against llama-server over HTTP: the same file and threads, one server at a time, in turns.
//!
//!     cargo bench --bench race -- model.gguf --peer /path/to/llama-server [--best] [--only prefill,decode]
//!
//! `--only embed` is for an embedding model. `onnx_server.py` is a second peer for that.
//!
//! Times are taken at the client. A ratio is the median of the rounds' ratios; above 1, candor leads.

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Seek};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use candor_kernels::default_threads;
use clap::{Parser, ValueEnum};
use reqwest::blocking::{Client, Response};
use serde_json::{Value, json};
use sysinfo::{Pid, ProcessesToUpdate, System};

const SHORT_PROMPT: usize = 512;
const LONG_PROMPT: usize = 4096;
const LONGEST_PROMPT: usize = 16_384;
const REPLY: usize = 64;
const STREAMS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(1800);
/// Each of these is the peer's fastest at something.
const PEER_SETTINGS: [&str; 3] = ["", "--no-repack", "--flash-attn off"];
const PEER_EMBEDDING_SETTINGS: [&str; 3] =
    ["--ubatch-size 512", "--ubatch-size 512 --flash-attn off", "--ubatch-size 2048"];
const TEXTS: usize = 256;
const PROSE: &str = "Tides follow the moon, and harbour pilots plan their day around them. When the water is high, a loaded \
    ship (drawing 11.5 metres) can cross the bar; six hours later it would run aground. The Admiralty publishes tables \
    for every standard port, but wind and pressure shift the real height unpredictably.";

#[derive(Parser)]
struct Args {
    /// A GGUF file with a vocabulary of at least 32000. With none, as under a plain `cargo bench`, nothing is run
    #[arg(requires = "peer")]
    model: Option<String>,
    /// llama-server, built for this CPU: a generic build can be several times slower
    #[arg(long)]
    peer: Option<PathBuf>,
    /// In each row, take the peer's best of three settings
    #[arg(long)]
    best: bool,
    #[arg(long, value_delimiter = ',', default_value = "prefill,decode,streams,deep,gap")]
    only: Vec<Workload>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    #[arg(long, default_value_t = default_threads())]
    threads: usize,
    /// More flags for candor, such as "--cpu-tier avx2"
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    candor_flags: String,
    /// More flags for the peer
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    peer_flags: String,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    /// A short prompt
    Prefill,
    /// One reply to a prompt of one token
    Decode,
    /// Several such replies at once
    Streams,
    /// A long prompt, and then a reply to it from the cache
    Deep,
    /// The same with a prompt four times as long
    Deepest,
    /// The longest wait between a stream's tokens while a long prompt is read
    Gap,
    /// Texts of mixed lengths in one request, and no other workload
    Embed,
}

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct Figure {
    name: String,
    value: f64,
    lower_is_better: bool,
}

impl Figure {
    fn speed(name: String, tokens: usize, time: Duration) -> Figure {
        Figure { name, value: tokens as f64 / time.as_secs_f64(), lower_is_better: false }
    }

    fn cost(name: &str, value: f64) -> Figure {
        Figure { name: name.to_owned(), value, lower_is_better: true }
    }

    /// Above 1 if this is the better figure.
    fn lead_over(&self, other: &Figure) -> f64 {
        if self.lower_is_better { other.value / self.value } else { self.value / other.value }
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let (Some(model), Some(peer)) = (&args.model, &args.peer) else {
        println!("race runs nothing without a model and --peer; see `cargo bench --bench race -- --help`");
        return ExitCode::SUCCESS;
    };
    if let Err(error) = race(&args, model, peer) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn race(args: &Args, model: &str, peer: &Path) -> Result<()> {
    let (threads, window) =
        (args.threads, LONG_PROMPT + if args.only.contains(&Workload::Deepest) { LONGEST_PROMPT } else { LONG_PROMPT });
    let (own_flags, peer_flags, peer_settings) = match args.only.contains(&Workload::Embed) {
        true => (String::new(), "--embeddings --ctx-size 16384 --parallel 32".to_owned(), PEER_EMBEDDING_SETTINGS),
        false => (format!("--ctx {window} --spec-type none"), format!("--ctx-size {window}"), PEER_SETTINGS),
    };
    let run = |program: &Path, flags: String| {
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).args(["--model", model, "--threads", &threads.to_string()]);
        measure(command, &args.only).map_err(|error| format!("{}: {error}", program.display()))
    };
    let mut rounds = Vec::new();
    for _ in 0..args.rounds {
        let ours = run(env!("CARGO_BIN_EXE_candor").as_ref(), format!("serve {own_flags} {}", args.candor_flags))?;
        let run_peer = |settings| run(peer, format!("{peer_flags} {settings} {}", args.peer_flags));
        let mut theirs = run_peer(peer_settings[0])?;
        for settings in peer_settings[1..].iter().filter(|_| args.best) {
            for (best, figure) in theirs.iter_mut().zip(run_peer(settings)?) {
                if figure.lead_over(best) > 1.0 {
                    *best = figure;
                }
            }
        }
        rounds.push((ours, theirs));
    }

    println!("{:36}{:>10}{:>10}{:>8}", "tokens/s unless stated", "candor", "peer", "ratio");
    for (row, Figure { name, .. }) in rounds[0].0.iter().enumerate() {
        let median = |of: fn(&Figure, &Figure) -> f64| {
            let mut values: Vec<_> = rounds.iter().map(|(ours, theirs)| of(&ours[row], &theirs[row])).collect();
            values.sort_by(f64::total_cmp);
            values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
        };
        let (ours, theirs) = (median(|ours, _| ours.value), median(|_, theirs| theirs.value));
        println!("{name:36}{ours:10.2}{theirs:10.2}{:8.2}", median(Figure::lead_over));
    }
    Ok(())
}

fn measure(command: Command, workloads: &[Workload]) -> Result<Vec<Figure>> {
    let client = Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(PATIENCE).build()?;
    let launch = Instant::now();
    let server = Server::start(command, client)?;
    if workloads.contains(&Workload::Embed) {
        server.embed(&mixed_texts()[..TEXTS / 8])?;
        let (tokens, time) = server.embed(&mixed_texts())?;
        let resident = Figure::cost("resident, MiB", server.resident_bytes()? as f64 / f64::from(1 << 20));
        return Ok(vec![Figure::speed(format!("embed {TEXTS} texts"), tokens, time), resident]);
    }
    server.complete(&unseen_prompt(1), 1)?;
    let mut figures = vec![Figure::cost("first token after launch, s", launch.elapsed().as_secs_f64())];
    server.complete(&unseen_prompt(32), 8)?;

    if workloads.contains(&Workload::Prefill) {
        let time = server.complete(&unseen_prompt(SHORT_PROMPT), 1)?;
        figures.push(Figure::speed(format!("prefill {SHORT_PROMPT}"), SHORT_PROMPT, time));
    }
    if workloads.contains(&Workload::Decode) {
        figures.push(Figure::speed("decode".to_owned(), REPLY, server.complete(&unseen_prompt(1), REPLY)?));
    }
    if workloads.contains(&Workload::Streams) {
        let start = Instant::now();
        thread::scope(|scope| {
            let streams = [(); STREAMS].map(|()| scope.spawn(|| server.complete(&unseen_prompt(1), REPLY)));
            streams.into_iter().try_for_each(|stream| stream.join().expect("requests do not panic").map(drop))
        })?;
        figures.push(Figure::speed(format!("decode x{STREAMS}"), STREAMS * REPLY, start.elapsed()));
    }
    for (workload, depth) in [(Workload::Deep, LONG_PROMPT), (Workload::Deepest, LONGEST_PROMPT)] {
        if workloads.contains(&workload) {
            let prompt = unseen_prompt(depth);
            figures.push(Figure::speed(format!("prefill {depth}"), depth, server.complete(&prompt, 1)?));
            figures.push(Figure::speed(format!("decode at {depth}"), REPLY, server.complete(&prompt, REPLY)?));
        }
    }
    figures.push(Figure::cost("resident, MiB", server.resident_bytes()? as f64 / f64::from(1 << 20)));
    // This comes last because it abandons a stream, which a server may take a while to notice.
    if workloads.contains(&Workload::Gap) {
        figures.push(Figure::cost("worst gap beside a long prompt, s", server.worst_gap()?.as_secs_f64()));
    }
    Ok(figures)
}

/// Random tokens, which no prefix cache holds.
fn unseen_prompt(length: usize) -> Vec<u32> {
    (0..length).map(|_| rand::random_range(1000..32000)).collect()
}

/// From 4 to 200 words, most of them short.
fn mixed_texts() -> Vec<String> {
    let text =
        |n: usize| PROSE.split_whitespace().cycle().skip(n).take(4 + (n * 97 % TEXTS).pow(2) / 331).collect::<Vec<_>>();
    (0..TEXTS).map(|n| text(n).join(" ")).collect()
}

/// A server on a free loopback port, killed when dropped.
struct Server {
    process: Child,
    client: Client,
    url: String,
}

impl Server {
    fn start(mut command: Command, client: Client) -> Result<Server> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let mut log = tempfile::tempfile()?;
        command.args(["--host", "127.0.0.1", "--port", &address.port().to_string()]);
        let process = command.stdout(Stdio::null()).stderr(log.try_clone()?).spawn()?;
        let (mut server, start) = (Server { process, client, url: format!("http://{address}") }, Instant::now());
        while server.client.get(format!("{}/health", server.url)).send().and_then(Response::error_for_status).is_err() {
            if server.process.try_wait()?.is_some() || start.elapsed() > PATIENCE {
                let mut said = Vec::new();
                log.rewind().and_then(|()| log.read_to_end(&mut said))?;
                return Err(format!("did not start:\n{}", String::from_utf8_lossy(&said)).into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    fn request(&self, prompt: &[u32], tokens: usize, stream: bool) -> Result<Response> {
        let body =
            json!({"prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "temperature": 0, "stream": stream});
        let response = self.client.post(format!("{}/v1/completions", self.url)).json(&body).send()?;
        if response.status().is_success() { Ok(response) } else { Err(response.text()?.into()) }
    }

    /// The time of one whole request. It is an error unless all the work was done.
    fn complete(&self, prompt: &[u32], tokens: usize) -> Result<Duration> {
        let start = Instant::now();
        let reply: Value = self.request(prompt, tokens, false)?.json()?;
        let usage = &reply["usage"];
        if usage["prompt_tokens"] != prompt.len() || usage["completion_tokens"] != tokens {
            return Err(format!("asked for {} + {tokens} tokens, but the usage is {usage}", prompt.len()).into());
        }
        Ok(start.elapsed())
    }

    /// The tokens of one request, and its time.
    fn embed(&self, texts: &[String]) -> Result<(usize, Duration)> {
        let (start, body) = (Instant::now(), json!({"input": texts, "encoding_format": "base64"}));
        let reply: Value = self.client.post(format!("{}/v1/embeddings", self.url)).json(&body).send()?.json()?;
        match (reply["data"].as_array().map(Vec::len), reply["usage"]["prompt_tokens"].as_u64()) {
            (Some(count), Some(tokens)) if count == texts.len() => Ok((tokens as usize, start.elapsed())),
            _ => Err(format!("asked for {} vectors, and got {}", texts.len(), reply["error"]).into()),
        }
    }

    fn worst_gap(&self) -> Result<Duration> {
        let stream = BufReader::new(self.request(&unseen_prompt(1), LONG_PROMPT / 2, true)?);
        let is_token = |line: &String| line.starts_with("data: {");
        let mut arrivals = stream.lines().map_while(|line| line.ok()).filter(is_token).map(|_| Instant::now());
        let mut last = arrivals.nth(3).ok_or("the stream ended at once")?;
        thread::scope(|scope| {
            let (prefill, mut worst) = (scope.spawn(|| self.complete(&unseen_prompt(LONG_PROMPT), 1)), Duration::ZERO);
            while !prefill.is_finished() {
                let now = arrivals.next().ok_or("the stream ended before the long prompt was read")?;
                worst = worst.max(now - std::mem::replace(&mut last, now));
            }
            prefill.join().expect("requests do not panic").map(|_| worst)
        })
    }

    fn resident_bytes(&self) -> Result<u64> {
        let (mut system, id) = (System::new()?, Pid::from_u32(self.process.id()));
        system.refresh_processes(ProcessesToUpdate::Some(&[id]), false);
        Ok(system.process(id).ok_or("the server has exited")?.memory())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // An error means that it has exited already.
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
