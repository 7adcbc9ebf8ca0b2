//! Plays a script to a server, in such a way that its batches do not depend on timing.

use kvkeep_tests::{Reply, Server};
use serde_json::{Value, json};

use super::script::{Action, Request, Step};

/// What came of a step.
pub struct Outcome {
    pub action: Action,
    /// A reply to each prompt, or the server's error.
    pub replies: Result<Vec<Reply>, Value>,
    /// The tokens that were really computed, generated ones included.
    pub computed: usize,
}

/// The outcome of each step, on servers that `start` starts.
pub fn play(script: &[(Action, Step)], start: impl Fn() -> Server) -> Vec<Outcome> {
    let mut server = start();
    let mut outcomes = Vec::new();
    for (action, step) in script {
        let mut before = server.counted();
        let replies = match step {
            Step::Ask(request) => ask(&mut server, request),
            Step::HangUp(request, batches) => {
                server.hang_up(&body(request), *batches);
                Ok(Vec::new())
            }
            Step::Restart => {
                stop(server);
                server = start();
                before = server.counted();
                Ok(Vec::new())
            }
        };
        outcomes.push(Outcome { action: *action, replies, computed: server.counted() - before });
    }
    stop(server);
    outcomes
}

fn stop(server: Server) {
    assert_eq!(server.logged("warning"), 0);
    server.stop();
}

fn ask(server: &mut Server, request: &Request) -> Result<Vec<Reply>, Value> {
    let answer = server.request("/completion", Some(&body(request)));
    server.wait_until_idle();
    match answer {
        Value::Array(answers) => Ok(answers.into_iter().map(|json| Reply::new(json, 0)).collect()),
        json if json["error"].is_null() => Ok(vec![Reply::new(json, 0)]),
        error => Err(error),
    }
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
