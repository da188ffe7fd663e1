//! What an audit has found, as a few lines or as JSON, and the exit status that follows.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::discovery::{Advertisement, Product};
use super::log::LogFindings;
use super::recall::RecallGrid;
use super::rope::{RopeFindings, RopeVerdict};
use super::window::{Fate, MeasuredWindow, Method};
use super::{Endpoint, advice};

#[derive(Default)]
pub(crate) struct AuditReport<'a> {
    pub endpoint: Option<&'a Endpoint>,
    pub server: Advertisement,
    pub expected: Option<usize>,
    pub window: Option<MeasuredWindow>,
    pub file: Option<&'a str>,
    pub rope: Option<RopeFindings>,
    pub recall: Option<RecallGrid>,
    pub log: Option<LogFindings>,
}

impl AuditReport<'_> {
    /// The window, if a limit was found and it is the server's.
    fn limit(&self) -> Option<&MeasuredWindow> {
        self.window.as_ref().filter(|window| window.too_long.is_some() && window.is_certain)
    }

    fn overflow(&self) -> Option<&'static str> {
        Some(match self.limit().and_then(|window| window.long_chat.max(window.long_message))? {
            Fate::Error => "error",
            Fate::Reported => "reported",
            _ => "silent",
        })
    }

    /// Whether the window is certainly shorter than this.
    fn is_under(&self, tokens: Option<usize>) -> bool {
        self.limit()
            .zip(tokens)
            .is_some_and(|(window, tokens)| (window.measured as f64) < tokens as f64 * window.least_share)
    }

    fn is_ignoring_keys(&self) -> bool {
        self.rope.as_ref().is_some_and(|rope| rope.verdict == RopeVerdict::Ignored)
    }

    fn has_logged_losses(&self) -> bool {
        self.log.as_ref().is_some_and(|log| !log.truncations.is_empty())
    }

    fn findings(&self) -> Vec<&'static str> {
        let all = [
            (self.overflow() == Some("silent"), "silent_overflow"),
            (self.is_under(self.server.advertised), "under_advertised"),
            (self.is_under(self.expected), "under_expected"),
            (self.is_ignoring_keys(), "rope_ignored"),
            (self.has_logged_losses(), "truncations_logged"),
        ];
        all.into_iter().filter_map(|(is_found, name)| is_found.then_some(name)).collect()
    }

    pub fn exit_status(&self) -> u8 {
        match self.findings()[..] {
            [] if self.window.as_ref().is_some_and(|window| !window.is_certain) => 2,
            [] => 0,
            _ => 1,
        }
    }

    fn fixes(&self) -> Vec<String> {
        let Advertisement { server: product, advertised, trained, .. } = self.server;
        let wanted = [self.expected, trained, advertised].into_iter().find(|&tokens| self.is_under(tokens)).flatten();
        let is_silent = self.overflow() == Some("silent") || self.has_logged_losses();
        let longer = match self.endpoint {
            Some(_) => wanted.map(|tokens| advice::longer_window(&self.server, Some(tokens))),
            None => is_silent.then(|| advice::longer_window(&self.server, None)),
        };
        let scaling = self.rope.as_ref().and_then(|rope| rope.scaling.as_ref()).filter(|_| self.is_ignoring_keys());
        let others = [
            is_silent.then(|| advice::no_silence(product).to_owned()),
            scaling.map(|rope| advice::scaling(product, rope)),
        ];
        [longer].into_iter().chain(others).flatten().collect()
    }

    fn candor_command(&self) -> Option<String> {
        let server = &self.server;
        let would_help = server.server != Product::Candor && !self.fixes().is_empty();
        would_help.then(|| advice::candor_command(server, self.file, self.endpoint.and_then(Endpoint::port)))
    }

    fn write_window(&self, f: &mut fmt::Formatter, window: &MeasuredWindow) -> fmt::Result {
        let known = |tokens: Option<usize>| tokens.map_or("not stated".to_owned(), |tokens| tokens.to_string());
        writeln!(f, "advertised  {}\ntrained     {}", known(self.server.advertised), known(self.server.trained))?;
        let bound = match window.too_long {
            Some(too_long) => format!("{} (a prompt of {too_long} is not served whole)", window.measured),
            None => format!("at least {}, where the audit stopped", window.measured),
        };
        let claims = [("advertised", self.server.advertised), ("expected", self.expected)];
        let missed = claims.into_iter().filter(|(_, tokens)| self.is_under(*tokens));
        writeln!(
            f,
            "measured    {bound}{}",
            String::from_iter(missed.map(|(name, tokens)| format!(", UNDER the {} {name}", known(tokens))))
        )?;
        if window.method == Method::Recall {
            let counts = if window.is_counted {
                "count more than it claims to serve"
            } else {
                "have no true count, so a word is taken for a token"
            };
            let sureness = match (window.is_certain, window.long_chat) {
                (false, _) => "NOT SURE: recall fades there, so the limit may be the model's own",
                (true, Some(Fate::Forgotten)) => "Fairly sure: recall stops at one length, each time",
                (true, _) => "Sure up to there: every fact was found",
            };
            writeln!(f, "{0:12}by recall of planted facts: the server's replies {counts}.\n{0:12}{sureness}.", "")?;
        }
        let fates = [("a chat", window.long_chat), ("one long message", window.long_message)];
        let said =
            Vec::from_iter(fates.iter().filter_map(|(prompt, fate)| Some(format!("{prompt} {}", happening((*fate)?)))));
        match self.overflow() {
            Some("silent") => writeln!(f, "beyond it   SILENT: {}", said.join("; ")),
            Some(_) => writeln!(f, "beyond it   {}", said.join("; ")),
            None => writeln!(f, "beyond it   not known"),
        }
    }
}

fn happening(fate: Fate) -> &'static str {
    match fate {
        Fate::Error => "gets an error",
        Fate::Reported => "is shortened, and the reply says so",
        Fate::Forgotten => "loses its earlier part",
        Fate::Cut => "is cut to fit",
        Fate::Halved => "is cut to about half the window",
        Fate::DroppedTurns => "loses its earlier turns",
    }
}

impl fmt::Display for AuditReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Advertisement { version, model, .. }, product) = (&self.server, json!(self.server.server));
        let version = version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        let model = model.as_ref().map(|model| format!(", model {model}")).unwrap_or_default();
        writeln!(
            f,
            "server      {}",
            format!("{}{version}{model}", product.as_str().unwrap_or_default()).replace('\n', " ")
        )?;
        self.window.iter().try_for_each(|window| self.write_window(f, window))?;
        if let Some(RopeFindings { verdict, reason, .. }) = &self.rope {
            let verdict =
                if self.is_ignoring_keys() { "IGNORED".to_owned() } else { format!("{verdict:?}").to_lowercase() };
            writeln!(f, "RoPE keys   {verdict}: {reason}")?;
        }
        if let Some(RecallGrid { depths, rows }) = &self.recall {
            writeln!(
                f,
                "recall      {:>8}{}   (depth in the prompt)",
                "tokens",
                String::from_iter(depths.map(|depth| format!("{depth:>7}%")))
            )?;
            for row in rows {
                let marks = row
                    .found
                    .iter()
                    .map(|found| format!("{:>8}", found.map_or("refused", |found| if found { "found" } else { "-" })));
                writeln!(f, "{:>20}{}", row.tokens, String::from_iter(marks))?;
            }
        }
        self.log.iter().try_for_each(|log| write!(f, "{log}"))?;
        self.fixes().iter().try_for_each(|fix| writeln!(f, "fix         {fix}"))?;
        self.candor_command().iter().try_for_each(|command| writeln!(f, "or          {command}"))
    }
}

impl Serialize for AuditReport<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let report = json!({
            "url": self.endpoint.map(|endpoint| &endpoint.base),
            "server": self.server.server,
            "version": self.server.version,
            "model": self.server.model,
            "advertised": self.server.advertised,
            "trained": self.server.trained,
            "expected": self.expected,
            "measured": self.window.as_ref().map(|window| window.measured),
            "overflow": self.overflow(),
            "search": self.window,
            "rope": self.rope,
            "recall": self.recall,
            "log": self.log,
            "findings": self.findings(),
            "fixes": self.fixes(),
            "candor_command": self.candor_command(),
        });
        report.serialize(serializer)
    }
}
