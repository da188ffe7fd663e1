//! The `candor` binary.

fn main() -> std::process::ExitCode {
    candor::run()
}
