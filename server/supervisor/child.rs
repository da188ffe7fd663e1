//! A child process, as its supervisor sees it.

use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStderr, ChildStdin, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::protocol::{CHILD_COMMAND, Description, Failure, Order, Outcome, SECRET_HEADER};
use crate::device::Readings;

/// A child gives the replies that it cuts off a second to say so.
const STOP_TIME: Duration = Duration::from_secs(3);

/// How much of a child's log goes into this process's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Relay {
    Nothing,
    Warnings,
    All,
}

/// It is killed if it is dropped.
pub(crate) struct Child {
    process: tokio::process::Child,
    input: ChildStdin,
    log: JoinHandle<()>,
}

/// The way to a child that serves.
#[derive(Clone)]
pub(crate) struct ChildAddress {
    port: u16,
    secret: String,
}

impl ChildAddress {
    pub(crate) fn request(
        &self,
        client: &reqwest::Client,
        method: reqwest::Method,
        path: &str,
    ) -> reqwest::RequestBuilder {
        client.request(method, format!("http://127.0.0.1:{}{path}", self.port)).header(SECRET_HEADER, &self.secret)
    }
}

/// Each request gets a connection of its own, whose end cancels it.
pub(crate) fn loopback_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).pool_max_idle_per_host(0).build()
}

impl Child {
    pub(super) async fn measure() -> Result<Readings, Failure> {
        match Child::start("memory", &Order::Measure, Relay::All).await? {
            (child, Outcome::Measured(readings)) => child.stop().await.map(|_| readings).map_err(Failure::new),
            _ => Err(out_of_turn()),
        }
    }

    pub(super) async fn describe(name: &str, flags: Vec<String>, readings: Readings) -> Result<Description, Failure> {
        match Child::start(name, &Order::Describe { flags, readings }, Relay::Nothing).await? {
            (child, Outcome::Described(description)) => child.stop().await.map(|_| description).map_err(Failure::new),
            _ => Err(out_of_turn()),
        }
    }

    pub(super) async fn fetch(name: &str, flags: Vec<String>, readings: Readings) -> Result<(), Failure> {
        match Child::start(name, &Order::Fetch { flags, readings }, Relay::All).await? {
            (child, Outcome::Fetched) => child.stop().await.map(drop).map_err(Failure::new),
            _ => Err(out_of_turn()),
        }
    }

    /// Gives it once its model has loaded.
    pub(crate) async fn serve(
        name: &str,
        flags: Vec<String>,
        readings: Option<Readings>,
        relay: Relay,
    ) -> Result<(Child, ChildAddress, Description), Failure> {
        let secret = format!("{:032x}", rand::random::<u128>());
        match Child::start(name, &Order::Serve { flags, readings, secret: secret.clone() }, relay).await? {
            (child, Outcome::Serving { description, port }) => Ok((child, ChildAddress { port, secret }, description)),
            _ => Err(out_of_turn()),
        }
    }

    async fn start(name: &str, order: &Order, relay: Relay) -> Result<(Child, Outcome), Failure> {
        let cannot = |cause: io::Error| Failure::new(format!("cannot start a process for it: {cause}"));
        let mut process = command(name).and_then(|mut command| command.spawn()).map_err(cannot)?;
        let pipes = (process.stdin.take(), process.stdout.take(), process.stderr.take());
        let (Some(input), Some(output), Some(log)) = pipes else { unreachable!("all three are piped") };
        let mut child = Child { process, input, log: tokio::spawn(relay_log(name.to_owned(), log, relay)) };
        let (order, mut line) = (serde_json::to_string(order).expect("an order serializes") + "\n", String::new());
        // If either fails the child has ended, and its status says more.
        if child.input.write_all(order.as_bytes()).await.is_ok() {
            _ = BufReader::new(output).read_line(&mut line).await;
        }
        match serde_json::from_str(&line) {
            Ok(Outcome::Failed(failure)) => Err(child.stop().await.map_or_else(cannot, |_| failure)),
            Ok(outcome) => Ok((child, outcome)),
            Err(_) => Err(Failure::new(format!("its process ended ({})", child.stop().await.map_err(cannot)?))),
        }
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id().unwrap_or_default()
    }

    pub(super) async fn ended(&mut self) -> io::Result<ExitStatus> {
        self.process.wait().await
    }

    /// Returns once its memory is free.
    pub(crate) async fn stop(self) -> io::Result<ExitStatus> {
        let Child { mut process, input, log } = self;
        drop(input);
        if timeout(STOP_TIME, process.wait()).await.is_err() {
            process.kill().await?;
        }
        _ = timeout(STOP_TIME, log).await;
        process.wait().await
    }
}

fn out_of_turn() -> Failure {
    Failure::new("its process is of another version of candor. Restart the server")
}

fn command(name: &str) -> io::Result<Command> {
    // An upgrade replaces the file, and this still names the program that is running.
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { env::current_exe()? };
    let mut command = Command::new(program);
    // In a group of its own, a child does not get the terminal's Ctrl-C.
    #[cfg(unix)]
    command.arg0("candor").process_group(0);
    #[cfg(windows)]
    command.creation_flags(0x200);
    command.args([CHILD_COMMAND, "--", name]).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}

async fn relay_log(name: String, log: ChildStderr, relay: Relay) {
    let mut lines = BufReader::new(log).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let entry: Value = serde_json::from_slice(&line).unwrap_or_default();
        let message = entry["message"].as_str().map_or_else(|| String::from_utf8_lossy(&line), Into::into);
        match (entry["level"].as_str(), relay) {
            (_, Relay::Nothing) | (Some("INFO"), Relay::Warnings) => {}
            (Some("INFO"), _) => tracing::info!("[{name}] {message}"),
            (Some("WARN"), _) => tracing::warn!("[{name}] {message}"),
            _ => tracing::error!("[{name}] {message}"),
        }
    }
}
