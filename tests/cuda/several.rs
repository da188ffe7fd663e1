//! Several models on a card, each in a process of its own.

use super::with_double;
use crate::harness::Server;
use crate::several::{Shelf, loaded, said};

#[test]
#[ignore = "slow"]
fn a_card_holds_as_many_models_as_their_plans_allow() {
    let shelf = Shelf::of(&["red", "blue"]);
    for (flags, staying) in [(&[][..], "blue red"), (&["--memory-limit", "600MiB"], "blue")] {
        let server = Server::spawn(with_double("MIB=4096", shelf.command("serve", flags)));
        let is_estimate = || server.get("/v1/context?model=red").ok()["devices"][0]["reserve_is_estimate"].take();
        assert_eq!(is_estimate(), true);
        assert_eq!(
            [said(&server, "red"), said(&server, "blue"), loaded(&server)],
            ["red", "blue", staying],
            "{}",
            server.log()
        );
        assert_eq!(is_estimate(), false);
        server.wait_for_log("[blue] blue: llama, 2 layers, all on GPU");
    }
}
