//! Tells how a server reads a file's RoPE keys, by comparing its log-probabilities with candor's under each reading.

use std::collections::HashMap;

use candor_models::tokenizer::Tokenizer;
use candor_models::{RopeReport, RopeScaling, Token, mscale};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use serde_json::{Value, json};

use super::chat::{ChatClient, Completion};
use super::discovery::Product;
use super::{Advertisement, Result};

const MOST_TOKENS: usize = 2048;
const SAMPLES: usize = 32;
const ALTERNATIVES: usize = 10;
/// In nats. Two engines differ by about this much from rounding alone.
const LEAST_NOISE: f64 = 0.004;
/// A reading that is further than this does not match: the server has another file, or a coarser one.
const MOST_NOISE: f64 = 0.3;
/// A reading is ruled out if it is this many times as far as the nearest.
const MARGIN: f64 = 3.0;
const APPLIED: &str = "every key applied";

/// The file, as candor runs it.
pub(crate) trait LocalModel {
    fn tokenizer(&self) -> &Tokenizer;

    fn rope(&self) -> &[RopeReport];

    /// Runs `tokens` under these flags, and visits the logits that follow each of these rising numbers of them.
    fn logits(&self, flags: &[String], tokens: &[Token], after: &[usize], visit: &mut dyn FnMut(&[f32])) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RopeVerdict {
    Applied,
    Ignored,
    Inconclusive,
}

#[derive(Serialize)]
pub(crate) struct RopeFindings {
    pub(super) verdict: RopeVerdict,
    /// The reading that matches, if only one does.
    pub(super) reading: Option<&'static str>,
    pub(super) reason: String,
    pub(super) readings: Vec<Reading>,
    /// The file's scaling.
    #[serde(skip)]
    pub(super) scaling: Option<RopeReport>,
}

#[derive(Serialize)]
pub(super) struct Reading {
    name: &'static str,
    /// Those that make candor read the file so.
    flags: Vec<String>,
    /// From the server's log-probabilities, in nats.
    distance: f64,
}

/// The server's likeliest tokens after the first `length` of the text.
struct Sample {
    length: usize,
    top: Vec<(Token, f64)>,
}

/// `window` is what the server takes whole.
pub(crate) fn examine_rope(
    chat: &ChatClient,
    server: &Advertisement,
    model: &dyn LocalModel,
    window: usize,
) -> Result<RopeFindings> {
    let scaling = model
        .rope()
        .iter()
        .find(|rope| matches!(rope.kind, RopeScaling::Yarn | RopeScaling::Linear) && rope.factor != 1.0);
    let inconclusive = |reason: &str| {
        let (verdict, reason) = (RopeVerdict::Inconclusive, reason.to_owned());
        Ok(RopeFindings { verdict, reading: None, reason, readings: Vec::new(), scaling: None })
    };
    let Some(scaling) = scaling else {
        return inconclusive("the file has no YaRN or linear scaling that a server could ignore");
    };
    let (tokens, prefixes) = prefixes(model.tokenizer(), window.min(MOST_TOKENS));
    let samples = match sample(chat, server.server, model.tokenizer(), &prefixes)? {
        Ok(samples) => samples,
        Err(reason) => return inconclusive(&reason),
    };
    let (mut readings, after) = (readings(scaling), Vec::from_iter(samples.iter().map(|sample| sample.length)));
    for reading in &mut readings {
        chat.progress.step(format!("running the file with {}", reading.name));
        let (mut samples, mut sum) = (samples.iter(), 0.0);
        model.logits(&reading.flags, &tokens, &after, &mut |row| {
            sum += samples.next().map_or(0.0, |sample| sample.distance(row))
        })?;
        reading.distance = sum / after.len() as f64;
    }
    let (verdict, reading, reason) = judge(&readings);
    Ok(RopeFindings { verdict, reading, reason, readings, scaling: Some(scaling.clone()) })
}

/// The first is the right one. The others are the mistakes that engines are known to make, where they would matter.
fn readings(rope: &RopeReport) -> Vec<Reading> {
    let mut all = vec![(APPLIED, String::new()), ("scaling ignored", "--rope-scaling none".to_owned())];
    if rope.kind == RopeScaling::Yarn {
        let (own, usual) = (rope.magnitude, mscale(rope.factor, 1.0));
        let mut magnitudes = vec![own];
        for (name, magnitude) in [
            ("the stored magnitude ignored", usual),
            ("the magnitude ignored", 1.0),
            ("the magnitude applied twice", own * own),
            ("the stored magnitude applied on top of the usual one", own * usual),
        ] {
            if magnitudes.iter().all(|known| (known - magnitude).abs() > 1e-3) {
                magnitudes.push(magnitude);
                all.push((name, format!("--rope-magnitude {magnitude}")));
            }
        }
        if (rope.beta_fast, rope.beta_slow) != (Some(32.0), Some(1.0)) {
            let betas = "--yarn-beta-fast 32 --yarn-beta-slow 1";
            all.push(("the betas at their defaults", betas.to_owned()));
            let both = format!("{betas} --rope-magnitude {usual}");
            all.extend(((own - usual).abs() > 1e-3).then_some(("the betas and the magnitude at their defaults", both)));
        }
    }
    let reading = |(name, flags): (_, String)| Reading {
        name,
        flags: flags.split_whitespace().map(str::to_owned).collect(),
        distance: 0.0,
    };
    all.into_iter().map(reading).collect()
}

fn judge(readings: &[Reading]) -> (RopeVerdict, Option<&'static str>, String) {
    let mut ranked = Vec::from_iter(readings);
    ranked.sort_by(|a, b| a.distance.total_cmp(&b.distance));
    let (nearest, right) = (ranked[0].distance, readings[0].distance);
    if nearest.is_nan() || nearest > MOST_NOISE {
        let reason =
            format!("no reading is nearer than {nearest:.3} nats; is this the very file that the server has loaded?");
        return (RopeVerdict::Inconclusive, None, reason);
    }
    let names = Vec::from_iter(
        ranked
            .iter()
            .filter(|reading| reading.distance < MARGIN * nearest.max(LEAST_NOISE))
            .map(|reading| reading.name),
    );
    let (only, all) = (Some(names[0]).filter(|_| names.len() == 1), names.join(", or "));
    match (names.contains(&APPLIED), only) {
        (true, Some(_)) => {
            let next = ranked[1].distance;
            (
                RopeVerdict::Applied,
                only,
                format!("the server is {right:.3} nats from {APPLIED}, and {next:.3} from any other reading"),
            )
        }
        (true, None) => {
            (RopeVerdict::Inconclusive, None, format!("the noise, {nearest:.3} nats, leaves it open: {all}"))
        }
        (false, _) => (
            RopeVerdict::Ignored,
            only,
            format!("the server matches {all}, to {nearest:.3} nats; it is {right:.3} from {APPLIED}"),
        ),
    }
}

/// A text of at most so many tokens, and evenly spread beginnings of it, with their lengths in tokens. It refers back
/// to itself, so that predictions depend on positions far apart.
fn prefixes(tokenizer: &Tokenizer, most: usize) -> (Vec<Token>, Vec<(String, usize)>) {
    const PEOPLE: [&str; 6] = ["baker", "pilot", "teacher", "farmer", "doctor", "painter"];
    const DEEDS: [&str; 6] = ["sold", "found", "lost", "counted", "ordered", "mended"];
    const THINGS: [&str; 6] = ["lamps", "boats", "letters", "keys", "chairs", "clocks"];
    let (mut random, mut sentences) = (StdRng::seed_from_u64(0), Vec::<String>::new());
    for day in 1..=most / 8 + 1 {
        let [who, did, what] = [PEOPLE, DEEDS, THINGS].map(|words| words[random.random_range(0..words.len())]);
        let earlier = sentences.choose(&mut random).filter(|_| day % 3 == 0).cloned();
        sentences.push(
            earlier.unwrap_or_else(|| format!("On day {day} the {who} {did} {} {what}.", random.random_range(2..99))),
        );
    }
    let text = sentences.join(" ");
    let encode = |text: &str| {
        let mut tokens = tokenizer.encode(text, false);
        tokenizer.add_bos(&mut tokens);
        tokens
    };
    let (mut tokens, ends) = (encode(&text), Vec::from_iter(text.match_indices(' ').map(|(end, _)| end)));
    tokens.truncate(most.saturating_sub(1));
    let ends = &ends[..ends.partition_point(|&end| encode(&text[..end]).len() <= tokens.len())];
    let late = &ends[ends.len() / 4..];
    let beginnings = late
        .iter()
        .step_by(late.len().div_ceil(SAMPLES).max(1))
        .map(|&end| (text[..end].to_owned(), encode(&text[..end])));
    let prefixes = beginnings.filter(|(_, own)| tokens.starts_with(own)).map(|(text, own)| (text, own.len())).collect();
    (tokens, prefixes)
}

/// The inner error is why the server's answers cannot be compared.
fn sample(
    chat: &ChatClient,
    product: Product,
    tokenizer: &Tokenizer,
    prefixes: &[(String, usize)],
) -> Result<Result<Vec<Sample>>> {
    // Several tokens may have one spelling, which then names none.
    let mut ids = HashMap::<&[u8], Option<Token>>::new();
    for token in 0..tokenizer.len() as Token {
        ids.entry(tokenizer.piece(token)).and_modify(|id| *id = None).or_insert(Some(token));
    }
    let mut samples = Vec::new();
    for &(ref prompt, length) in prefixes {
        chat.progress.step(format!("reading log-probabilities after {length} tokens"));
        // Ollama's OpenAI route would put the prompt in a template.
        let (route, mut body) = match product {
            Product::Ollama => (
                "/api/generate",
                json!({"raw": true, "logprobs": true, "top_logprobs": ALTERNATIVES, "options": {"num_predict": 1, "temperature": 1}}),
            ),
            _ => ("/v1/completions", json!({"logprobs": ALTERNATIVES, "max_tokens": 1, "temperature": 1})),
        };
        body["prompt"] = json!(prompt);
        let answer = chat.post(route, body)?;
        let Some(completion) = Completion::read(&answer) else {
            return Ok(Err(format!("{route} answered {}", answer.complaint())));
        };
        // Only the first prompt is sure not to have been cached, which some counts leave out.
        if let Some(counted) = completion
            .counted
            .filter(|&counted| counted > length || samples.is_empty() && counted + completion.cached < length)
        {
            return Ok(Err(format!("the server counts {counted} tokens where the file's tokenizer gives {length}")));
        }
        let top = alternatives(&answer.body, |bytes| ids.get(bytes).copied().flatten());
        let top = Vec::from_iter(
            top.into_iter().filter(|&(token, logprob)| (token as usize) < tokenizer.len() && logprob > -100.0),
        );
        samples.extend((top.len() > 1).then_some(Sample { length, top }));
    }
    Ok(Some(samples)
        .filter(|samples| samples.len() >= SAMPLES / 4)
        .ok_or_else(|| "the server gives too few log-probabilities".to_owned()))
}

/// From llama-server's shape, Ollama's or OpenAI's.
fn alternatives(body: &Value, id_of: impl Fn(&[u8]) -> Option<Token>) -> Vec<(Token, f64)> {
    let scores = &body["choices"][0]["logprobs"];
    // A token that is not whole characters may have been spelled as this one.
    let named = |name: &str| id_of(name.as_bytes()).filter(|_| !name.contains('\u{fffd}'));
    let rows = [&scores["content"][0], &body["logprobs"][0]].into_iter().find_map(|row| row["top_logprobs"].as_array());
    let row = |row: &Value| {
        let id = row["id"].as_u64().and_then(|id| id.try_into().ok()).or_else(|| named(row["token"].as_str()?));
        id.zip(row["logprob"].as_f64())
    };
    match rows {
        Some(rows) => rows.iter().filter_map(row).collect(),
        None => scores["top_logprobs"][0]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(name, logprob)| named(name).zip(logprob.as_f64()))
            .collect(),
    }
}

impl Sample {
    /// The mean gap, after a shift that both sides share. A server may normalize over only its likeliest tokens.
    fn distance(&self, logits: &[f32]) -> f64 {
        let logit = |token: Token| logits.get(token as usize).map_or(f64::NAN, |&logit| f64::from(logit));
        let gaps = Vec::from_iter(self.top.iter().map(|&(token, logprob)| logprob - logit(token)));
        let mean = gaps.iter().sum::<f64>() / gaps.len() as f64;
        gaps.iter().map(|gap| (gap - mean).abs()).sum::<f64>() / gaps.len() as f64
    }
}

#[test]
fn a_server_is_accused_only_if_the_right_reading_is_far_outside_the_noise() {
    let verdict = |distances: [f64; 3]| {
        let named = [APPLIED, "b", "c"].into_iter().zip(distances);
        let (verdict, reading, _) =
            judge(&Vec::from_iter(named.map(|(name, distance)| Reading { name, flags: Vec::new(), distance })));
        (verdict, reading)
    };
    assert_eq!(verdict([0.01, 0.5, 0.04]), (RopeVerdict::Applied, Some(APPLIED)));
    assert_eq!(verdict([0.2, 0.5, 0.01]), (RopeVerdict::Ignored, Some("c")));
    assert_eq!(verdict([0.2, 0.02, 0.01]), (RopeVerdict::Ignored, None));
    for unclear in [[0.01, 0.5, 0.02], [0.1, 0.5, 0.04], [0.01, 0.5, 0.0], [3.0, 0.9, 2.0], [f64::NAN; 3]] {
        assert_eq!(verdict(unclear), (RopeVerdict::Inconclusive, None));
    }
}
