//! Many chats at once on a cache that is far too small for them.

use std::thread;

use kvkeep_tests::{Cache, Launch, Token, then, words};
use serde_json::json;

const CHATS: u64 = 240;
const CLIENTS: u64 = 12;

/// A system prompt that many share, a mark of the chat's own, and three turns.
fn turns(chat: u64) -> [Vec<Token>; 3] {
    let first = then(&words(chat % 3, 70), 1000 + chat, 60);
    let second = then(&first, 2000 + chat, 25);
    // The same words end every chat, so only the rows before them tell the chats apart.
    [then(&first, 5, 2), then(&second, 5, 2), then(&second, 6, 3)]
}

#[test]
fn hundreds_of_concurrent_chats_on_two_servers_never_mix() {
    let cache = Cache::default();
    let launch = Launch::new("plain").args("-c 1024 -np 4 -fa off -b 128");
    let options = "--disk 1500K --ram 300K --block-size 32";
    let servers = ["-kvu --cache-ram 1", "-no-kvu"]
        .map(|arguments| launch.clone().args(arguments).cached_with(&cache, options));
    let client = |first_chat: u64| {
        let chats = (first_chat..CHATS).step_by(CLIENTS as usize);
        let requests = chats.flat_map(|chat| (chat as usize..).zip(turns(chat)));
        let answer = |(server, prompt): (usize, Vec<Token>)| {
            (servers[server % 2].complete_with(&prompt, json!({"n_predict": 3})), prompt)
        };
        Vec::from_iter(requests.map(answer))
    };
    let replies = thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|first| scope.spawn(move || client(first))));
        Vec::from_iter(clients.into_iter().flat_map(|client| client.join().unwrap()))
    });
    assert!(servers.iter().all(|server| server.logged("warning") + server.logged("passing") == 0));
    servers.into_iter().for_each(|server| server.stop());
    assert!(cache.stat("hits") > CHATS && cache.stat("disk_bytes") <= 1_500_000);

    let stock = launch.stock();
    let controls = Vec::from_iter(replies.iter().map(|(_, prompt)| stock.complete(prompt)));
    for (index, (reply, _)) in replies.iter().enumerate() {
        assert!(reply.distance(&controls[index]) < 0.005, "request {index}");
        let same_turn_of_another_chat = &controls[(index + 3) % controls.len()];
        assert!(reply.distance(same_turn_of_another_chat) > 0.02, "a mix-up would not show");
    }
}
