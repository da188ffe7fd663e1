//! From an embedder's or a reranker's texts to tokens that fit the window, or to the overflow error that names one.

use std::collections::BTreeSet;

use candor_models::Token;
use candor_models::tokenizer::{AtLeast, PairFormat};

use super::report::CutInputs;
use super::{Counted, Report, Warning, Window, window_not_granted};
use crate::allowance::work;
use crate::api::error::ApiError;
use crate::api::request::embedding::EmbeddingRequest;
use crate::api::request::{OnOverflow, RawPrompt};
use crate::api::served::ServedModel;

/// LangChain's `OpenAIEmbeddings` sends the ids of OpenAI's own tokenizer unless it is told not to.
const FOREIGN_IDS: &str =
    "If they come from tiktoken, send text instead: in LangChain, set check_embedding_ctx_length=False";

/// What surrounds each of a request's texts.
#[derive(Default)]
struct Frame {
    start: Vec<Token>,
    /// What is tokenized together with a text: a causal reranker's instruction and query.
    opening: String,
    end: Vec<Token>,
    /// Whether the texts' own spellings of special tokens are those tokens.
    parses_special: bool,
}

impl Frame {
    fn new(window: Window, query: Option<&str>) -> Result<Frame, ApiError> {
        let ServedModel { tokenizer, pair_format, parses_special, .. } = window.model;
        let (Some(format), Some(query)) = (pair_format, query) else {
            let [start, end] = tokenizer.frame().map(Vec::from_iter);
            return Ok(Frame { start, end, parses_special: true, ..Frame::default() });
        };
        let too_long =
            |counted| window.overflow(&counted, "query", "The query leaves no room for a document: shorten it.");
        let tokens = tokenizer
            .encode_up_to(query, *parses_special, window.counting_limit())
            .map_err(|least| too_long(Err(least)))?;
        let frame = match format {
            PairFormat::Segments([start, between, end]) => {
                Frame { start: [start, &tokens[..], between].concat(), end: end.clone(), ..Frame::default() }
            }
            PairFormat::Question([before, between, after]) => {
                let query = if *parses_special { query.into() } else { tokenizer.escape(query) };
                Frame {
                    opening: format!("{before}{query}{between}"),
                    end: tokenizer.encode(after, true),
                    ..Frame::default()
                }
            }
        };
        let alone = [&frame.start[..], &tokenizer.encode(&frame.opening, true), &frame.end].concat();
        if alone.len() >= window.size {
            return Err(too_long(Ok(alone)));
        }
        Ok(Frame { parses_special: *parses_special, ..frame })
    }

    /// An embedder's text that spells the tokens of its frame does not get them twice.
    fn encode(&self, window: Window, text: &str, limit: usize) -> Counted {
        let tokenizer = &window.model.tokenizer;
        let text = if self.parses_special { text.into() } else { tokenizer.escape(text) };
        let tokens = tokenizer.encode_up_to(&[&self.opening, &*text].concat(), true, limit)?;
        let inner = tokens.strip_prefix(&self.start[..]).unwrap_or(&tokens);
        Ok([&self.start, inner.strip_suffix(&self.end[..]).unwrap_or(inner), &self.end].concat())
    }

    /// The tokens of enough of a text's beginning to overfill the window, without the work for all of it.
    fn encode_beginning(&self, window: Window, text: &str) -> Vec<Token> {
        let mut bytes = 2 * window.counting_limit();
        loop {
            let tokens = self.encode(window, &text[..text.floor_char_boundary(bytes)], usize::MAX).unwrap_or_default();
            if tokens.len() > 2 * window.size || bytes >= text.len() {
                return tokens;
            }
            bytes *= 2;
        }
    }

    fn is_around(&self, tokens: &[Token]) -> bool {
        tokens.starts_with(&self.start) && tokens.ends_with(&self.end)
    }
}

pub(in crate::api) fn prepare_inputs(
    model: &ServedModel,
    request: EmbeddingRequest,
) -> Result<(Vec<Vec<Token>>, Report), ApiError> {
    let EmbeddingRequest { field, is_list, inputs, query, window: asked, on_overflow, remedy, .. } = request;
    let window = Window::new(model, asked, 0);
    let (frame, may_cut) =
        (Frame::new(window, query.as_deref())?, on_overflow.unwrap_or(model.on_overflow) == OnOverflow::Truncate);
    let (mut cut, mut dropped) = (CutInputs::default(), BTreeSet::new());
    let [mut unknown, mut unframed, mut blank] = [const { Vec::new() }; 3];
    let mut prepare = |(index, input): (usize, RawPrompt)| {
        work::check()?;
        let name = || if is_list { format!("{field}[{index}]") } else { field.to_owned() };
        let counted = match &input {
            RawPrompt::Text(text) if !text.is_empty() => frame.encode(window, text, window.counting_limit()),
            RawPrompt::Text(_) => Ok(Vec::new()),
            RawPrompt::Tokens(tokens) => Ok(tokens.clone()),
        };
        let mut tokens = match (counted, &input) {
            (Ok(tokens), _) if tokens.is_empty() => return Err(ApiError::field(name(), "is empty. Leave it out")),
            (Ok(tokens), _) if tokens.len() <= window.size => tokens,
            (Ok(tokens), _) if may_cut && window.size > frame.start.len() + frame.end.len() => tokens,
            (Err(AtLeast(_)), RawPrompt::Text(text))
                if may_cut && window.size > frame.start.len() + frame.end.len() =>
            {
                cut.is_lower_bound = true;
                frame.encode_beginning(window, text)
            }
            (counted, _) => {
                let advice =
                    format!("It is {} that does not fit: split it, or set {remedy} to have its end cut off.", name());
                return Err(window.overflow(&counted, name(), advice));
            }
        };
        if tokens.len() > window.size {
            let end = if tokens.ends_with(&frame.end) { frame.end.len() } else { 0 };
            cut.truncated_inputs.push(index);
            cut.dropped_tokens += tokens.len() - window.size;
            cut.original_prompt_tokens = cut.original_prompt_tokens.max(tokens.len());
            tokens.drain(window.size - end..tokens.len() - end);
            tokens.shrink_to_fit();
        }
        if let Some(id) = tokens.iter().find(|id| **id as usize >= model.vocabulary) {
            let problem =
                format!("has the token id {id}, but this model's ids are below {}. {FOREIGN_IDS}", model.vocabulary);
            return Err(ApiError::field(name(), problem));
        }
        let own = tokens.strip_prefix(&frame.start[..]).unwrap_or(&tokens);
        blank.extend((own == frame.end).then_some(index));
        match (input, model.tokenizer.unknown()) {
            (RawPrompt::Tokens(_), _) => unframed.extend((!frame.is_around(&tokens)).then_some(index)),
            (RawPrompt::Text(_), Some(token)) => unknown.extend(own.contains(&token).then_some(index)),
            (RawPrompt::Text(text), None) => dropped.extend(model.tokenizer.unknown_characters(&text)),
        }
        Ok(tokens)
    };
    let inputs: Vec<_> = inputs.into_iter().enumerate().map(&mut prepare).collect::<Result<_, ApiError>>()?;
    let mut report = Report::of_inputs(window.size, inputs.iter().map(Vec::len).max().unwrap_or(0), cut);
    model.metrics.count(|totals| totals.truncations += u64::from(report.is_truncated()));
    let in_query = model.tokenizer.unknown().is_some_and(|token| frame.start.contains(&token));
    let warnings = [
        window_not_granted(model, asked).map(Warning::WindowNotGranted),
        (in_query || !unknown.is_empty()).then_some(Warning::UnknownTokens { in_query, inputs: unknown }),
        (!blank.is_empty()).then_some(Warning::Blank(blank)),
        (!unframed.is_empty()).then_some(Warning::Unframed(unframed)),
        (!dropped.is_empty()).then_some(Warning::UnknownCharacters { unknown: dropped, replaced: false }),
    ];
    warnings.into_iter().flatten().for_each(|warning| report.warn(warning));
    Ok((inputs, report))
}
