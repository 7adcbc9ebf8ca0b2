//! Plays a script to servers side by side, so that their batches do not depend on timing.

use std::{io, thread};

use kvkeep_tests::{Reply, Server};
use serde_json::{Value, json};

use super::script::{Action, Request, Step};

/// What came of a step on one server.
pub struct Outcome {
    pub action: Action,
    /// A reply to each prompt.
    pub replies: Result<Vec<Reply>, Failure>,
    /// The tokens that were really computed, generated ones included.
    pub computed: usize,
}

#[derive(Debug)]
pub enum Failure {
    Refused(Value),
    /// Stock aborts if a sliding window's checkpoint does not fit beside the other slots.
    Died(String),
}

/// The outcomes of each step, on the servers that `starts` start.
pub fn play<const N: usize>(
    script: &[(Action, Step)],
    starts: [&dyn Fn() -> Server; N],
) -> Vec<[Outcome; N]> {
    let mut servers = starts.map(|start| start());
    let mut steps = Vec::new();
    for (action, step) in script {
        let outcomes = thread::scope(|scope| {
            let threads =
                servers.each_mut().map(|server| scope.spawn(|| take(server, *action, step)));
            threads.map(|thread| thread.join().unwrap())
        });
        let have_died = outcomes.each_ref().map(|o| matches!(o.replies, Err(Failure::Died(_))));
        // Servers whose slots hold other chats could no longer be compared.
        let have_parted = outcomes.iter().any(|o| o.replies.is_ok() != outcomes[0].replies.is_ok());
        if matches!(step, Step::Restart) || have_parted || have_died.contains(&true) {
            servers
                .into_iter()
                .zip(have_died)
                .filter(|(_, has_died)| !has_died)
                .for_each(|(server, _)| stop(server));
            servers = starts.map(|start| start());
        }
        steps.push(outcomes);
    }
    servers.into_iter().for_each(stop);
    steps
}

fn take(server: &mut Server, action: Action, step: &Step) -> Outcome {
    let before = server.counted();
    let replies = match send(server, step) {
        Ok(Value::Array(all)) => Ok(all.into_iter().map(|json| Reply::new(json, 0)).collect()),
        Ok(json) if json["error"].is_null() => Ok(vec![Reply::new(json, 0)]),
        Ok(error) => Err(Failure::Refused(error)),
        Err(error) => {
            let log = server.log();
            let tail = Vec::from_iter(log.lines().rev().take(5));
            Err(Failure::Died(format!("{error}; the log, backwards: {tail:?}")))
        }
    };
    Outcome { action, replies, computed: server.counted() - before }
}

fn send(server: &mut Server, step: &Step) -> io::Result<Value> {
    let answer = match step {
        Step::Ask(request) => server.try_request("/completion", Some(&body(request)))?,
        Step::HangUp(request, batches) => {
            server.hang_up(&body(request), *batches).map(|()| json!([]))?
        }
        Step::Restart => json!([]),
    };
    server.wait_until_idle()?;
    Ok(answer)
}

fn stop(server: Server) {
    assert_eq!(server.logged("warning"), 0);
    server.stop();
}

fn body(request: &Request) -> Value {
    // The log-probabilities are those before the bias.
    let fields = json!({
        "n_predict": request.reply_length,
        "logit_bias": [[request.word, 1000]],
        "id_slot": request.slot.map_or(json!(-1), Value::from),
    });
    Server::completion(json!(request.prompts), fields)
}
