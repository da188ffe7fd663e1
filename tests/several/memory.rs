//! Which models stay loaded, and for how long.

use std::thread;

use serde_json::json;

use super::{Shelf, ask, endless, eventually, loaded, said};
use crate::harness::{Server, TempFile, number, used_bytes, user};

#[test]
fn the_least_recently_used_makes_room_and_the_log_has_the_sums() {
    let shelf = Shelf::of(&["red", "blue", "green"]);
    // Each takes its plan, and 128 MiB for requests.
    let server = shelf.serve(&["--memory-limit", "450MiB"]);
    for name in ["red", "blue", "red", "green"] {
        assert_eq!(said(&server, name), name);
    }
    assert_eq!(loaded(&server), "green red");
    server.wait_for_log("loading green");
    let log = server.log();
    let line = log.lines().find(|line| line.contains("unloading blue: green needs room; cpu: blue ")).expect(&log);
    assert!(line.contains(" MiB + red ") && line.ends_with(" MiB of 450.00 MiB"), "{line}");
}

#[test]
fn a_window_is_the_same_whatever_was_loaded_first() {
    let shelf = Shelf::of(&["long", "red"]);
    let server = shelf.serve(&["--memory-limit", "500MiB"]);
    let advertised = server.get("/v1/context?model=long").ok();
    assert!(advertised["limited_by"] == "memory" && used_bytes(&advertised["devices"][0]) > 499 << 20);
    said(&server, "red");
    assert_eq!(ask(&server, "long").ok()["context"]["window"], advertised["window"]);
    assert_eq!((loaded(&server), server.get("/v1/context?model=long").ok()), ("long".into(), advertised));
}

#[test]
fn a_pool_leaves_to_others_what_one_window_does_not_need() {
    let shelf = Shelf::of(&["long"]);
    let pool = |flags: &[&str]| number(&shelf.serve(flags).get("/v1/context").ok()["kv"]["pool_tokens"]) >> 10;
    assert_eq!([pool(&["--ctx", "64k"]), pool(&["--ctx", "16k"]), pool(&["--ctx", "64k", "-np", "2"])], [64, 32, 128]);
}

#[test]
fn a_busy_model_is_waited_for_and_takes_no_one_who_came_later() {
    let shelf = Shelf::of(&["long", "red"]);
    let server = shelf.serve(&["--models-max", "1"]);
    let reply = endless(&server, "long");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| said(&server, "red"));
        server.wait_for_log("waiting for the requests of long to end: red needs room");
        let later = scope.spawn(|| ask(&server, "long").status);
        assert!(server.get("/metrics?model=long").text.contains("llamacpp:requests_processing 1"));
        assert_eq!(loaded(&server), "long");
        drop(reply);
        assert_eq!((waiting.join().unwrap(), later.join().unwrap()), ("red".into(), 200));
    });
    eventually(|| server.log().matches("loading long;").count() == 2);
}

#[test]
fn a_model_that_fits_passes_one_that_waits_and_a_loaded_one_needs_no_place_in_the_queue() {
    let (shelf, presets) =
        (Shelf::of(&["long", "long2", "red"]), TempFile::new("p.ini", "[long]\nctx = 256k\n[long2]\nctx = 256k"));
    let server = shelf.serve(&["--memory-limit", "1100MiB", "--max-queue", "0", "--models-preset", &presets]);
    let reply = endless(&server, "long");
    thread::scope(|scope| {
        let mut waiting = vec![scope.spawn(|| ask(&server, "long2").status)];
        server.wait_for_log("waiting for the requests of long");
        assert_eq!((said(&server, "red"), loaded(&server)), ("red".into(), "long red".into()));
        waiting.extend([(); 4].map(|()| scope.spawn(|| ask(&server, "long2").status)));
        eventually(|| waiting.iter().any(|request| request.is_finished()));
        assert_eq!(said(&server, "red"), "red");
        drop(reply);
        let mut statuses = Vec::from_iter(waiting.into_iter().map(|request| request.join().unwrap()));
        statuses.sort();
        assert_eq!(statuses, [200, 200, 200, 200, 503]);
    });
}

#[test]
fn a_client_that_stops_waiting_leaves_the_busy_model_open() {
    let shelf = Shelf::of(&["long", "red"]);
    let server = shelf.serve(&["--models-max", "1"]);
    let _reply = endless(&server, "long");
    let mut socket = std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let request = "POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n{\"model\":\"red\"}";
    std::io::Write::write_all(&mut socket, request.as_bytes()).unwrap();
    server.wait_for_log("waiting for the requests of long");
    drop(socket);
    assert_eq!((ask(&server, "long").status, loaded(&server)), (200, "long".into()));
}

#[test]
fn many_clients_of_models_that_take_turns_all_get_their_own() {
    let names = ["red", "blue", "green"];
    let shelf = Shelf::of(&names);
    let server = &shelf.serve(&["--models-max", "2", "--keep-alive", "0"]);
    thread::scope(|scope| {
        for first in 0..9 {
            scope.spawn(move || {
                (first..first + 3).for_each(|nth| assert_eq!(said(server, names[nth % 3]), names[nth % 3]))
            });
        }
    });
    eventually(|| loaded(server).is_empty());
}

#[test]
fn keep_alive_comes_from_the_request_or_the_variable() {
    let shelf = Shelf::of(&["red", "blue"]);
    let mut command = shelf.command("serve", &[]);
    command.env("OLLAMA_KEEP_ALIVE", "\"100ms\"");
    let server = Server::spawn(command);
    let generate = |keep_alive| server.post("/api/generate", &json!({"model": "red", "keep_alive": keep_alive}));
    assert_eq!(generate(json!("2h")).ok()["done_reason"], "load");
    // A request that gives none leaves the last one standing.
    assert_eq!([said(&server, "red"), said(&server, "blue")], ["red", "blue"]);
    eventually(|| loaded(&server) == "red");
    let expiry =
        || server.get("/api/ps").ok()["models"][0]["expires_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(jiff::Timestamp::now().duration_until(expiry()).as_hours(), 1);
    server
        .post("/api/chat", &json!({"model": "red", "messages": [user("Hi")], "keep_alive": -1, "stream": false}))
        .ok();
    assert!(expiry().to_string().starts_with("2200"));

    assert!(generate(json!("soon")).error(400).as_str().unwrap().contains("`keep_alive` must be"));
    assert_eq!((generate(json!(0)).ok()["done_reason"].take(), loaded(&server)), (json!("unload"), String::new()));
}
