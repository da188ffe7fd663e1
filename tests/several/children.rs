//! The processes: who can reach them, and how they end.

use std::fs;
use std::io::Read;
use std::process::Command;

use serde_json::json;

use super::{Shelf, ask, endless, eventually, loaded, said};
use crate::harness::{Reply, Server, fixture};

/// The id of the process that serves a loaded model.
fn child(server: &Server, name: &str) -> u32 {
    let ids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok());
    let is_it = |id: &u32| {
        let read = |file| fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default();
        read("status").contains(&format!("PPid:\t{}\n", server.process.id()))
            && read("cmdline") == format!("candor\0child\0--\0{name}\0")
    };
    ids.into_iter().find(is_it).unwrap()
}

fn has_ended(id: u32) -> bool {
    !fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|status| !status.contains("State:\tZ"))
}

fn signal(id: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status().unwrap().success());
}

#[test]
fn one_that_dies_takes_no_other_with_it_and_comes_back() {
    let shelf = Shelf::of(&["long", "red"]);
    let server = shelf.serve(&[]);
    said(&server, "red");
    let (mut reply, red) = (endless(&server, "long"), child(&server, "red"));
    signal(child(&server, "long"), "KILL");
    let mut text = String::new();
    reply.read_to_string(&mut text).unwrap();
    assert!(
        text.trim_end().lines().last().unwrap().starts_with(r#"data: {"error":{"message":"the process of long"#),
        "{text}"
    );
    server.wait_for_log("the process of long has ended");
    assert_eq!((said(&server, "red"), child(&server, "red"), ask(&server, "long").status), ("red".into(), red, 200));
}

#[test]
fn a_client_that_leaves_cancels_its_reply() {
    let shelf = Shelf::of(&["long"]);
    let server = shelf.serve(&[]);
    let reply = endless(&server, "long");
    assert_eq!(server.metric("llamacpp:requests_processing"), 1.0);
    drop(reply);
    eventually(|| server.metric("llamacpp:requests_processing") == 0.0);
    assert_eq!(loaded(&server), "long");
}

#[test]
fn children_end_with_their_supervisor_however_it_ends() {
    let shelf = Shelf::of(&["long"]);
    for name in ["KILL", "TERM"] {
        let mut server = shelf.serve(&["--drain-seconds", "0"]);
        let (mut reply, id, mut text) = (endless(&server, "long"), child(&server, "long"), String::new());
        signal(server.process.id(), name);
        let is_told = reply.read_to_string(&mut text).is_ok() && text.contains("the server shut down");
        assert_eq!([is_told, server.process.wait().unwrap().success()], [name == "TERM"; 2]);
        eventually(|| has_ended(id));
    }
}

#[test]
fn a_child_answers_only_its_supervisor() {
    let shelf = Shelf::of(&["red"]);
    let server = shelf.serve(&[]);
    said(&server, "red");
    let files = fs::read_dir(format!("/proc/{}/fd", child(&server, "red"))).unwrap();
    let files = Vec::from_iter(files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()));
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    let mut sockets = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let listening =
        sockets.find(|row| row[3] == "0A" && files.contains(&format!("socket:[{}]", row[9]).into())).unwrap();
    let port = u16::from_str_radix(listening[1].strip_prefix("0100007F:").unwrap(), 16).unwrap();
    for path in ["/health", "/", "/v1/models"] {
        let request = || server.client.get(format!("http://127.0.0.1:{port}{path}"));
        assert_eq!(
            [request(), request().header("x-candor-supervisor", "")].map(|request| Reply::to(request).status),
            [401; 2]
        );
    }
}

#[test]
fn one_whose_later_shard_is_written_to_is_started_again() {
    let shelf = Shelf::of(&[]);
    let shards = [1, 2, 3].map(|nth| format!("laguna-s-0000{nth}-of-00003.gguf"));
    let copy = |shard: &String| fs::write(shelf.0.path().join(shard), fs::read(fixture(shard)).unwrap()).unwrap();
    shards.iter().for_each(copy);
    let server = shelf.serve(&["--ctx", "64"]);
    server.complete("x", json!({})).ok();
    let first = child(&server, "laguna-s");
    copy(&shards[1]);
    eventually(|| has_ended(first));
    server.complete("x", json!({})).ok();
}
