//! `candor audit` against a double with known faults, and against candor itself. The client suite has real servers.

mod double;
mod logs;

use std::net::TcpListener;

use axum::Router;
use axum::response::Redirect;
use axum::routing::{get, post};
use serde_json::{Value, json};

use self::double::{Beyond, Counts, Double, Faults};
use crate::harness::{BYTE_MODEL, Server, candor, fixture, number};

const OLLAMAS: Faults = Faults {
    window: 4096,
    advertised: 32768,
    beyond: Beyond::DropsTurns,
    counts: Counts::Honestly,
    recalls: true,
    preamble: 0,
    broken: (0, 0),
};

/// The exit status and the report.
fn audit(args: &[&str]) -> (i32, Value) {
    let output = candor(&[&["audit", "--json"], args].concat(), b"");
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

fn text(args: &[&str]) -> String {
    String::from_utf8(candor(&[&["audit"], args].concat(), b"").stdout).unwrap()
}

#[track_caller]
fn assert_measured(report: &Value, window: usize) {
    assert!((number(&report["measured"]) as usize).abs_diff(window) <= window / 50, "{window}: {report:#}");
}

#[test]
fn each_way_of_overflowing_is_told_however_tokens_are_counted() {
    let ways = [
        (Beyond::Refuses, "error", ["error", "error"]),
        (Beyond::DropsTurns, "silent", ["dropped_turns", "cut"]),
        (Beyond::Halves, "silent", ["halved", "halved"]),
        (Beyond::Cuts, "silent", ["cut", "cut"]),
    ];
    for (beyond, overflow, fates) in ways {
        for counts in [Counts::Honestly, Counts::CachedApart, Counts::UncachedOnly(1), Counts::UncachedOnly(256)] {
            for window in [700, 4096, 6000] {
                let double = Double::start(Faults { window, advertised: window, beyond, counts, ..OLLAMAS });
                let (status, report) = audit(&[&double.url]);
                assert_eq!(
                    (status, &report["overflow"]),
                    (i32::from(overflow == "silent"), &json!(overflow)),
                    "{counts:?} {report:#}"
                );
                assert_eq!(
                    [&report["search"]["long_chat"], &report["search"]["long_message"]],
                    fates,
                    "{counts:?} {report:#}"
                );
                assert_measured(&report, window);
            }
        }
    }
}

#[test]
fn an_audit_costs_about_two_windows() {
    for beyond in [Beyond::Refuses, Beyond::DropsTurns, Beyond::Halves] {
        for (window, most) in [(8192, 2.1), (6000, 3.2)] {
            let double = Double::start(Faults { window, beyond, ..OLLAMAS });
            let (status, report) = audit(&[&double.url]);
            assert_measured(&report, window);
            assert!(status == 1 && report["findings"].as_array().unwrap().contains(&json!("under_advertised")));
            let windows = double.slot.lock().unwrap().computed as f64 / window as f64;
            assert!(windows < most, "{beyond:?} {window}: {windows}");
        }
    }
}

#[test]
fn an_honest_server_is_not_accused_of_its_cache_or_of_a_passing_fault() {
    let honest = Faults { window: 16384, advertised: 16384, beyond: Beyond::Refuses, ..OLLAMAS };
    let quirks = [
        Faults { counts: Counts::UncachedOnly(4096), ..honest },
        Faults { counts: Counts::UncachedOnly(1), preamble: 6000, ..honest },
        Faults { broken: (8, 9), ..honest },
    ];
    for faults in quirks {
        let double = Double::start(faults);
        let (status, report) = audit(&[&double.url]);
        assert_eq!((status, &report["overflow"]), (0, &json!("error")), "{report:#}");
        assert_measured(&report, 16384);
    }
    let unloaded = Double::start(Faults { broken: (8, usize::MAX), ..honest });
    let (status, report) = audit(&[&unloaded.url]);
    assert!(status == 2 && report["error"]["message"].as_str().unwrap().contains("Model unloaded."), "{report}");
}

#[test]
fn a_ceiling_gives_a_lower_bound_and_no_verdict() {
    let double = Double::start(OLLAMAS);
    let (status, report) = audit(&[&double.url, "--ceiling", "3000", "--expect", "3000"]);
    assert_eq!((status, &report["measured"], &report["overflow"]), (0, &json!(3000), &Value::Null));
    assert!(text(&[&double.url, "--ceiling", "3000"]).contains("at least 3000"));
}

#[test]
fn without_true_counts_the_window_is_found_by_recall() {
    for counts in [Counts::Nothing, Counts::WhatWasSent] {
        let double = Double::start(Faults { counts, ..OLLAMAS });
        let (status, report) = audit(&[&double.url]);
        assert_eq!((status, &report["overflow"], &report["search"]["method"]), (1, &json!("silent"), &json!("recall")));
        assert!(number(&report["measured"]).abs_diff(4096) < 82, "{report:#}");
    }
}

#[test]
fn a_model_that_forgets_is_not_blamed_on_its_server() {
    let fading = Double::start(Faults { counts: Counts::Nothing, beyond: Beyond::Fades, ..OLLAMAS });
    let (status, report) = audit(&[&fading.url]);
    assert_eq!((status, &report["overflow"], &report["findings"]), (2, &Value::Null, &json!([])), "{report:#}");
    let weak = Double::start(Faults { counts: Counts::Nothing, recalls: false, ..OLLAMAS });
    let (status, report) = audit(&[&weak.url]);
    assert!(status == 2 && report["error"]["message"].as_str().unwrap().contains("does not recall"), "{report}");
}

#[test]
fn the_grid_shows_which_facts_are_lost() {
    let double = Double::start(OLLAMAS);
    let (_, report) = audit(&[&double.url, "--recall"]);
    let found = Value::from_iter(report["recall"]["rows"].as_array().unwrap().iter().map(|row| row["found"].clone()));
    assert_eq!(
        found,
        json!([[true; 5], [true; 5], [true; 5], [true; 5], [false, false, true, true, true]].map(|row| row.to_vec()))
    );
    assert!(text(&[&double.url, "--recall"]).contains("-       -   found   found   found\n"));
}

#[test]
fn candor_passes_under_either_policy_and_with_a_key() {
    for (policy, overflow) in [("error", "error"), ("truncate", "reported")] {
        let server = Server::start(BYTE_MODEL, &["--ctx", "1000", "--on-overflow", policy, "--api-key", "k"]);
        let (status, report) = audit(&[&format!("{}/v1/", server.url), "--api-key", "k"]);
        assert_eq!((status, &report["overflow"], &report["server"]), (0, &json!(overflow), &json!("candor")));
        assert_eq!([&report["advertised"], &report["trained"]], [1000, 4096]);
        assert_measured(&report, 1000);
        assert_eq!(audit(&[&server.url, "--api-key", "k", "--expect", "2k"]).1["findings"], json!(["under_expected"]));
        assert!(audit(&[&server.url]).1["error"]["message"].as_str().unwrap().contains("--api-key"));
    }
}

#[test]
fn the_reading_of_the_keys_that_a_server_has_is_named() {
    let model = fixture("qwen3-custom-yarn.gguf");
    let cases: [(&[&str], _, _); 3] = [
        (&[], "applied", "every key applied"),
        (&["--rope-scaling", "none"], "ignored", "scaling ignored"),
        (&["--yarn-beta-fast", "32", "--yarn-beta-slow", "1"], "ignored", "the betas at their defaults"),
    ];
    for (flags, verdict, reading) in cases {
        let server = Server::start(&model, flags);
        let (status, report) = audit(&[&server.url, "--file", &model, "--ceiling", "500"]);
        assert_eq!([&report["rope"]["verdict"], &report["rope"]["reading"]], [verdict, reading], "{report:#}");
        assert_eq!(status, i32::from(verdict == "ignored"));
    }
    let server = Server::start(&model, &[]);
    for other in [&fixture("qwen2-yarn.gguf"), BYTE_MODEL] {
        let (status, report) = audit(&[&server.url, "--file", other, "--ceiling", "500"]);
        assert_eq!((status, &report["rope"]["verdict"]), (0, &json!("inconclusive")));
    }
}

#[test]
fn what_is_no_working_server_is_named_and_nothing_else_is_contacted() {
    let [silent, elsewhere, closed] = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [silent_at, elsewhere_at, closed_at] =
        [&silent, &elsewhere, &closed].map(|port| format!("http://{}", port.local_addr().unwrap()));
    drop(closed);
    let site = Double::of(Router::new().fallback("<html>"));
    let moved = Double::of(Router::new().fallback(Redirect::temporary(&elsewhere_at)));
    let two = axum::Json(json!({"data": [{"id": "a"}, {"id": "\u{1b}[2Jb"}]}));
    let several = Double::of(Router::new().route("/v1/models", get(two)));
    let absent = (axum::http::StatusCode::NOT_FOUND, axum::Json(json!({"error": "no such model"})));
    let empty = Double::of(Router::new().route("/v1/chat/completions", post(absent)));
    let cases = [
        (&*closed_at, "nothing answers"),
        (&silent_at, "did not answer in 1 s"),
        (&site.url, "not an LLM server"),
        (&moved.url, "redirects"),
        (&several.url, "--model: a, \u{fffd}[2Jb"),
        (&empty.url, "no such model"),
        ("ftp://127.0.0.1", "not an HTTP URL"),
    ];
    for (url, cause) in cases {
        let (status, report) = audit(&[url, "--timeout", if url == silent_at { "1" } else { "60" }]);
        assert!(status == 2 && report["error"]["message"].as_str().unwrap().contains(cause), "{report}");
    }
    elsewhere.set_nonblocking(true).unwrap();
    assert!(elsewhere.accept().is_err());
}
