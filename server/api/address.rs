//! Where a server listens.

use std::net::{IpAddr, TcpListener};

use socket2::SockRef;

/// Connections that the kernel keeps until they are accepted.
const BACKLOG: i32 = 4096;
pub(super) const LOOPBACK: &str = "127.0.0.1";

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct AddressArgs {
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 takes a free one and logs it [default: 8080]
    #[arg(long)]
    port: Option<u16>,
}

impl AddressArgs {
    pub(super) fn host(&self) -> &str {
        self.host.as_deref().unwrap_or(LOOPBACK)
    }

    /// Takes what the flags leave out from a value of `OLLAMA_HOST`.
    pub(crate) fn default_to(&mut self, variable: &str) -> Result<(), String> {
        let (host, port) = ollama_host(variable).ok_or_else(|| {
            format!("OLLAMA_HOST is {variable:?}, whose port is no number up to 65535. Change it, or unset it")
        })?;
        self.host.get_or_insert(host.to_owned());
        self.port.get_or_insert(port);
        Ok(())
    }

    pub(crate) fn bind(&self) -> Result<TcpListener, String> {
        bind(self.host(), self.port.unwrap_or(8080))
    }
}

pub(super) fn bind(host: &str, port: u16) -> Result<TcpListener, String> {
    let ready = |listener: TcpListener| {
        SockRef::from(&listener).listen(BACKLOG).and(listener.set_nonblocking(true)).map(|()| listener)
    };
    TcpListener::bind((host, port))
        .and_then(ready)
        .map_err(|cause| format!("cannot listen on {host}:{port}: {cause}. Choose another --port or --host"))
}

/// A port without a host is on loopback, where Ollama would open it to every machine.
fn ollama_host(value: &str) -> Option<(&str, u16)> {
    let (rest, usual_port) = match value.split_once("://") {
        Some(("http", rest)) => (rest, 80),
        Some(("https", rest)) => (rest, 443),
        other => (other.map_or(value, |(_, rest)| rest), 11434),
    };
    let address = rest.split('/').next().unwrap_or_default();
    let is_bare = address.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let (host, port) = address
        .rsplit_once(':')
        .filter(|_| !is_bare)
        .map_or((address, Some(usual_port)), |(host, port)| (host, port.parse().ok()));
    Some((if host.is_empty() { LOOPBACK } else { host.trim_matches(['[', ']']) }, port?))
}

#[test]
fn ollama_host_has_the_ports_that_ollama_gives_it() {
    for (value, host, port) in [
        ("0.0.0.0", "0.0.0.0", 11434),
        ("localhost:1", "localhost", 1),
        (":2", LOOPBACK, 2),
        ("http://box/path", "box", 80),
        ("https://[::1]:3/", "::1", 3),
        ("[::]", "::", 11434),
        ("::1", "::1", 11434),
    ] {
        assert_eq!(ollama_host(value), Some((host, port)));
    }
    assert_eq!(ollama_host("box:99999"), None);
}
