//! What the agents are told and asked.

use crate::options::Kind;

/// What sets agents of one kind apart on natural text.
const MANNERS: [&str; 5] = [
    "Work step by step, write down each calculation, and end with the answer on a line of its own.",
    "Begin by listing the facts that are given. Say what is asked, and only then work it out.",
    "You check other people's work. Look for slips in their arithmetic, and correct any that you find.",
    "Explain things as you would to a child of ten, in short sentences and with everyday words.",
    "You have the last word. Weigh what the others have said, and state the result briefly.",
];

/// Questions in natural language, one to a line.
pub fn questions() -> impl Iterator<Item = &'static str> {
    include_str!("../texts/questions.txt").lines()
}

/// How a system prompt begins.
pub fn introduction(kind: Kind) -> &'static str {
    match kind {
        Kind::CopyMachine => "You are an assistant in a team.",
        Kind::AnalyzeAgent => "You analyze questions, and judge the replies of others.",
        Kind::MathSolver => "You are a mathematician who solves word problems.",
        Kind::CodeWriting => "You are a programmer who answers with a short Python function.",
    }
}

/// An agent's system prompt on natural text.
pub fn role(agent: usize, kind: Kind) -> String {
    let manner = MANNERS[agent % MANNERS.len()];
    format!("{} You are agent {}. {manner}", introduction(kind), agent + 1)
}
