//! Compares what came of a script with what came of it in stock.

use kvkeep_tests::Reply;

use super::play::{Failure, Outcome};

/// The most by which another order of summing changes a log-probability.
const NOISE: f64 = 0.01;

/// How a run went, beside stock's.
#[derive(Debug, Default)]
pub struct Verdict {
    pub wrong_answers: Vec<String>,
    pub failures: Vec<String>,
    pub excesses: Vec<String>,
    pub largest_distance: f64,
    pub failed_in_stock: usize,
    pub computed: usize,
    pub computed_in_stock: usize,
}

/// Judges each step's outcome, ours and then stock's. In it, a prompt may compute `allowance` tokens more than in stock.
pub fn judge(steps: &[[Outcome; 2]], allowance: usize) -> Verdict {
    let mut verdict = Verdict::default();
    for (index, [ours, stock]) in steps.iter().enumerate() {
        let step = format!("step {index}, {:?}", ours.action);
        verdict.computed += ours.computed;
        verdict.computed_in_stock += stock.computed;
        let (replies, controls) = match (&ours.replies, &stock.replies) {
            (Ok(replies), Ok(controls)) => (replies, controls),
            (Err(Failure::Died(how)), Err(Failure::Refused(_))) => {
                verdict.failures.push(format!("{step}: died where stock only refuses: {how}"));
                continue;
            }
            (_, Err(_)) => {
                verdict.failed_in_stock += 1;
                continue;
            }
            (Err(error), Ok(_)) => {
                verdict.failures.push(format!("{step}: {error:?}"));
                continue;
            }
        };
        assert_eq!(replies.len(), controls.len());
        for distance in
            replies.iter().zip(controls).map(|(reply, control)| distance(reply, control))
        {
            verdict.largest_distance = verdict.largest_distance.max(distance);
            if distance > NOISE {
                verdict.wrong_answers.push(format!("{step}: off by {distance}"));
            }
        }
        if ours.computed > stock.computed + allowance * replies.len().max(1) {
            verdict.excesses.push(format!("{step}: {} against {}", ours.computed, stock.computed));
        }
    }
    verdict
}

/// The largest distance at any of a reply's tokens.
fn distance(reply: &Reply, control: &Reply) -> f64 {
    assert!(!control.top.is_empty(), "the control has no log-probabilities");
    if (&reply.tokens, reply.top.len()) != (&control.tokens, control.top.len()) {
        return f64::INFINITY;
    }
    (0..reply.top.len()).map(|step| reply.distance_at(step, control)).fold(0.0, f64::max)
}
