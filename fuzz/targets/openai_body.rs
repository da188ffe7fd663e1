#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = candor::fuzzing::request_body("openai", bytes));
