//! A reply as a list of blocks that open, grow and close, which is how Messages and Responses both tell it.

use std::mem::discriminant;

use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;

use super::{Part, Reply, off_thread, wire};
use crate::api::error::ApiError;
use crate::engine::FinishReason;
use crate::output::{Call, Delta};

pub(in crate::api) enum ContentBlock {
    Reasoning(String),
    Text(String),
    Call(Call),
}

/// A reply with one choice, as far as it has come.
pub(in crate::api) struct Transcript {
    pub(in crate::api) reply: Reply,
    pub(in crate::api) blocks: Vec<ContentBlock>,
    pub(in crate::api) finish: Option<FinishReason>,
}

/// The events of a dialect. Each is an object with a `type`.
pub(in crate::api) trait BlockWriter: Send + 'static {
    /// Whether events have a `sequence_number`.
    const NUMBERED: bool;

    fn begun(&self, transcript: &Transcript) -> Vec<Value>;
    /// Comments would not do, because agents give up on a stream that has had no event for some minutes.
    fn waiting(&self, transcript: &Transcript) -> Value;
    fn opened(&self, index: usize, block: &ContentBlock) -> Vec<Value>;
    fn grew(&self, index: usize, block: &ContentBlock, by: &str) -> Value;
    fn closed(&self, index: usize, block: &ContentBlock, is_cut_off: bool) -> Vec<Value>;
    fn finished(&self, transcript: &Transcript) -> Vec<Value>;
    fn failed(&self, error: ApiError) -> Vec<Value>;
    /// The body of a reply that is not streamed.
    fn whole(&self, transcript: &Transcript) -> Value;
}

pub(in crate::api) async fn respond<T: BlockWriter>(writer: T, reply: Reply) -> Result<Response, ApiError> {
    let headers = reply.report.headers();
    let mut transcript = Transcript { reply, blocks: Vec::new(), finish: None };
    if transcript.reply.options.stream {
        let begun = writer.begun(&transcript);
        let rest = stream::unfold(Some((writer, transcript)), async |state| {
            let (writer, mut transcript) = state?;
            let events = match timeout(wire::KEEP_ALIVE, transcript.reply.next()).await {
                Ok(Ok(part)) => transcript.add(part?, &writer),
                Ok(Err(error)) => return Some((writer.failed(error), None)),
                Err(_) => vec![writer.waiting(&transcript)],
            };
            Some((events, Some((writer, transcript))))
        });
        let events = stream::iter(begun).chain(rest.flat_map(stream::iter));
        return Ok((headers, wire::sse(events.enumerate().map(event::<T>))).into_response());
    }
    let parts = transcript.reply.whole().await?;
    let body = off_thread(move || {
        parts.into_iter().for_each(|part| _ = transcript.add(part, &writer));
        let json = wire::encode(writer.whole(&transcript));
        Ok(transcript.reply.into_body(json))
    });
    Ok((headers, wire::JSON, body.await?).into_response())
}

/// An event as it is sent, given its position in the stream.
pub(in crate::api) fn event<T: BlockWriter>((number, mut data): (usize, Value)) -> Event {
    if T::NUMBERED {
        data["sequence_number"] = number.into();
    }
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

impl Transcript {
    pub(in crate::api) fn has_calls(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block, ContentBlock::Call(_)))
    }

    /// Whether a limit ended the reply.
    pub(in crate::api) fn is_cut_off(&self) -> bool {
        self.finish.as_ref().is_some_and(FinishReason::is_cut_off)
    }

    /// Whether a block that has closed did so before its end.
    pub(in crate::api) fn is_unfinished(&self, index: usize) -> bool {
        match &self.blocks[index] {
            ContentBlock::Call(call) => call.input().is_none(),
            _ => index + 1 == self.blocks.len() && self.is_cut_off(),
        }
    }

    /// Takes in a part, and gives the events that tell of it.
    fn add(&mut self, Part { delta, finish, .. }: Part, writer: &impl BlockWriter) -> Vec<Value> {
        let Delta { arguments, reasoning, text, calls } = delta;
        let mut events = Vec::new();
        self.grow(&arguments, writer, &mut events);
        for (empty, addition) in
            [(ContentBlock::Reasoning(String::new()), reasoning), (ContentBlock::Text(String::new()), text)]
        {
            if !addition.is_empty() && self.blocks.last().map(discriminant) != Some(discriminant(&empty)) {
                self.open(empty, writer, &mut events);
            }
            self.grow(&addition, writer, &mut events);
        }
        for mut call in calls {
            let arguments = std::mem::take(&mut call.arguments);
            self.open(ContentBlock::Call(call), writer, &mut events);
            self.grow(&arguments, writer, &mut events);
        }
        self.finish = finish;
        if self.finish.is_some() {
            self.close(writer, &mut events);
            events.extend(writer.finished(self));
        }
        events
    }

    fn open(&mut self, block: ContentBlock, writer: &impl BlockWriter, events: &mut Vec<Value>) {
        self.close(writer, events);
        events.extend(writer.opened(self.blocks.len(), &block));
        self.blocks.push(block);
    }

    fn grow(&mut self, by: &str, writer: &impl BlockWriter, events: &mut Vec<Value>) {
        let index = self.blocks.len().wrapping_sub(1);
        if let Some(block) = self.blocks.last_mut().filter(|_| !by.is_empty()) {
            let (ContentBlock::Reasoning(text)
            | ContentBlock::Text(text)
            | ContentBlock::Call(Call { arguments: text, .. })) = block;
            *text += by;
            events.push(writer.grew(index, block, by));
        }
    }

    fn close(&self, writer: &impl BlockWriter, events: &mut Vec<Value>) {
        if let Some(last) = self.blocks.len().checked_sub(1) {
            events.extend(writer.closed(last, &self.blocks[last], self.is_unfinished(last)));
        }
    }
}
