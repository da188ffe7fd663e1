//! A stand-in for libcuda and libcublas that runs the PTX which candor ships, on the host.
//!
//! It is stricter than a GPU wherever it can be, and a fault ends the process with a message and status 70. It says
//! nothing about speed. `settings` lists the variables that set it up.
#![cfg(unix)]

mod card;
mod cublas;
mod driver;
mod half;
mod memory;
mod ptx;
mod settings;

use std::fmt::Display;

/// An error is a rule that was broken.
type Result<T = ()> = std::result::Result<T, String>;

fn fault(message: impl Display) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: i32) -> !;
    }
    eprintln!("CUDA double: {message}");
    _exit(70)
}

fn require(holds: bool, rule: &str) {
    if !holds {
        fault(format_args!("a call breaks a rule: {rule}"));
    }
}
