//! The hidden command that a supervisor's children run.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;

use tokio::sync::watch;

use super::hardware::MemoryGone;
use super::log::{Log, LogArgs};
use super::serve::{self, ServeArgs};
use super::{plan, serve_args};
use crate::allowance::heap;
use crate::api;
use crate::device::Readings;
use crate::plan::Refusal;
use crate::supervisor::protocol::{Failure, Order, Outcome};

pub(super) fn run(log: &mut Option<Log>) -> Result<ExitCode, Box<dyn Error>> {
    heap::share_between_threads();
    *log = Some(LogArgs::OF_CHILD.start(true)?);
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let with = |flags: &[String], readings| -> Result<ServeArgs, String> {
        serve_args(flags).map(|mut args| {
            args.model.readings = readings;
            args
        })
    };
    let outcome = match serde_json::from_str(&line)? {
        Order::Measure => Readings::take().map(Outcome::Measured).map_err(Into::into),
        Order::Describe { flags, readings } => {
            plan::describe(with(&flags, Some(readings))?).map(|(_, description)| Outcome::Described(description))
        }
        Order::Fetch { flags, readings } => {
            let args = with(&flags, Some(readings))?;
            args.model.open_with(Some(&args.speculation)).map(|_| Outcome::Fetched)
        }
        Order::Serve { flags, readings, secret } => return serve(with(&flags, readings)?, secret),
    };
    answer(&outcome.unwrap_or_else(|error| Outcome::Failed(failure(&*error))));
    Ok(ExitCode::SUCCESS)
}

fn serve(args: ServeArgs, secret: String) -> Result<ExitCode, Box<dyn Error>> {
    let (dismiss, dismissal) = watch::channel(false);
    thread::Builder::new().name("supervisor".into()).spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        dismiss.send_replace(true);
    })?;
    let (keep, kept) = std::sync::mpsc::channel();
    let load = move || {
        serve::load(&args.model, &args.sampling, &args.speculation)
            .inspect_err(|error| _ = keep.send(failure(&**error)))
    };
    let mut is_serving = false;
    let announce = |description, port| {
        is_serving = true;
        answer(&Outcome::Serving { description, port });
    };
    match api::serve_as_child(args.api, (secret, dismissal), load, announce) {
        Err(error) if !is_serving => {
            answer(&Outcome::Failed(kept.try_recv().unwrap_or_else(|_| failure(&*error))));
            Ok(ExitCode::FAILURE)
        }
        other => other.map(|()| ExitCode::SUCCESS),
    }
}

fn failure(error: &(dyn Error + 'static)) -> Failure {
    let lacks_memory = error.is::<MemoryGone>() || matches!(error.downcast_ref(), Some(Refusal::Memory { .. }));
    Failure { message: error.to_string(), lacks_memory }
}

/// A supervisor that has gone needs none.
fn answer(outcome: &Outcome) {
    _ = writeln!(io::stdout(), "{}", serde_json::json!(outcome));
}
