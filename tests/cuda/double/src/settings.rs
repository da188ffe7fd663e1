//! The variables that set the double up. Each name begins with `DOUBLE_`.
//!
//! | Name | Meaning |
//! |---|---|
//! | `MIB` | Each card's memory, such as `1024,2048`. One card of 4096 by default |
//! | `OTHERS_MIB` | What other programs hold of each |
//! | `CAPABILITY` | Such as 75, which also sets the limit on shared memory. 90 by default |
//! | `SMS` | Multiprocessors. 3 by default |
//! | `DRIVER` | Such as 12040. 13000 by default |
//! | `INTEGRATED` | If 1, the cards share the host's memory |
//! | `DISPLAY` | If 1, the cards drive a display |
//! | `REFUSE` | Calls that fail, such as `cublasGemmEx,cuStreamEndCapture` |
//! | `FAULT` | A path: once that file exists, the device fails for good |
//! | `PLANT` | `old=>new`: a replacement in all PTX before it is read |
//! | `TRACE` | A path, to which a line is added for each allocation, upload, graph, cuBLAS matmul and launch |

use std::env;
use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;

pub fn text(name: &str) -> Option<String> {
    env::var(format!("DOUBLE_{name}")).ok()
}

pub fn number(name: &str, usual: usize) -> usize {
    text(name).map_or(usual, |text| text.parse().expect("a setting is a number"))
}

pub fn capability() -> usize {
    number("CAPABILITY", 90)
}

pub fn driver_version() -> usize {
    number("DRIVER", 13000)
}

/// The most shared memory that a block may opt in to, from the programming guide's table of capabilities.
pub fn shared_limit() -> usize {
    let kib = match capability() {
        75 => 64,
        80 => 163,
        90 => 227,
        _ => 99,
    };
    kib << 10
}

pub fn refuses(call: &str) -> bool {
    text("REFUSE").is_some_and(|calls| calls.split(',').any(|refused| refused == call))
}

pub fn trace(line: impl Display) {
    if let Some(path) = text("TRACE") {
        let file = OpenOptions::new().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())).expect("the trace can be written");
    }
}
