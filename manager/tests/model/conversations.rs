//! Where a conversation's checkpoints lie, and when they are written.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvkeep_engine::config::Config;
use kvkeep_engine::{Key, Spacing, Store, Token, folder};
use kvkeep_manager::{
    Batch, CacheManager, DecodeMode, Edit, Entry, Host, Limits, Loaded, Options, PassLog, Position,
    Positions, Requests, SavedState, Scope, SeqId, Streams,
};
use tempfile::TempDir;

use crate::PLAIN;
use crate::fake_host::{ASSISTANT, FakeHost, NEWLINE, START, TOOL_RESULT, USER};
use crate::model::Kind;
use crate::server::NoGpu;

const HYBRID: Kind = Kind { is_recurrent: true, ..PLAIN };
const SEQ: SeqId = SeqId(0);
const CELLS: usize = 4096;
const BATCH: usize = 256;
const SYSTEM: usize = 700;
/// Ends a prompt. A reply keeps its last token, which opens the reasoning, until the next question.
const OPENING: [Token; 4] = [START, ASSISTANT, NEWLINE, 9];

/// A server with one slot, whose checkpoints are so large that none is periodic.
struct Server {
    dir: Arc<TempDir>,
    host: Arc<FakeHost>,
    manager: CacheManager,
    held: Vec<Token>,
    /// Its own partial states, each with its number of rows.
    states: Vec<(usize, Vec<u8>)>,
    /// The rows of a prompt at which it begins a batch, besides where one is full.
    cuts: Vec<usize>,
}

impl Server {
    fn new() -> Self {
        Self::on(tempfile::tempdir().unwrap().into())
    }

    fn on(dir: Arc<TempDir>) -> Self {
        let limits = Limits {
            sequences: 1,
            cells: CELLS,
            batch: BATCH,
            micro_batch: BATCH,
            words: i32::MAX,
        };
        let streams = Streams { count: 1, cells: CELLS };
        let host = FakeHost::new(HYBRID, streams, limits, Rng::with_seed(0));
        let mut layout = host.layout(false);
        layout.state.as_mut().unwrap().spacing = Spacing::new(1 << 20, 8);
        let config = Config { ram: Some(0), ..crate::config(dir.path()) };
        let store = Store::open(&config).unwrap().for_cache(&layout.rows, &NoGpu);
        let options =
            Options { root: Key([1; 32]), on_request: false, shifting: None, defrag_thold: -1.0 };
        let manager = CacheManager::new(host.clone(), layout, options, store, PassLog::default());
        Self { dir, host, manager, held: Vec::new(), states: Vec::new(), cuts: Vec::new() }
    }

    fn restart(&mut self) {
        self.manager.finish();
        *self = Self::on(self.dir.clone());
    }

    /// Answers a prompt with a reply, and returns how many tokens of the prompt were computed.
    fn ask(&mut self, prompt: &[Token], reply: &[Token]) -> usize {
        self.roll_back_for(prompt);
        let before = self.host.state().computed_tokens;
        let tail = prompt.len() - 4;
        while self.held.len() < tail {
            let start = self.held.len();
            let cuts = self.cuts.iter().copied().filter(|row| *row > start);
            let end = cuts.fold(tail.min(start + BATCH), usize::min);
            self.decode(&prompt[start..end], false);
        }
        self.save_state();
        self.decode(&prompt[tail..], true);
        let logits = self.host.logits(self.manager.output_index(3)).unwrap();
        assert_eq!(
            bytemuck::pod_read_unaligned::<u64>(bytemuck::cast_slice(&logits)),
            HYBRID.logits(prompt, None)[tail + 3]
        );
        let computed = self.host.state().computed_tokens - before;
        for token in reply {
            self.decode(&[*token], true);
        }
        self.wait(1);
        computed
    }

    fn decode(&mut self, tokens: &[Token], has_output: bool) {
        let mut entries = Entry::consecutive(SEQ, Position::of_row(self.held.len()), tokens);
        entries.last_mut().unwrap().output = has_output;
        self.manager.decode(Batch::new(entries, DecodeMode::causal(None)), None).unwrap();
        self.held.extend(tokens);
        while self.manager.write_next() {}
    }

    fn save_state(&mut self) {
        let state = std::cell::OnceCell::new();
        let give = |placeholder: &[u8]| state.get_or_init(|| placeholder.to_vec()).len();
        self.manager.save(SEQ, Scope::Unpaged, give, || {
            let state = state.get_or_init(|| self.host.state().memory.save(SEQ, true));
            (state.len(), Some(SavedState::Bytes(state)))
        });
        self.states.push((self.held.len(), state.into_inner().unwrap()));
    }

    fn roll_back_for(&mut self, prompt: &[Token]) {
        if prompt.starts_with(&self.held) {
            return;
        }
        self.states.retain(|(len, _)| prompt.starts_with(&self.held[..*len]));
        let len = self.states.last().map_or(0, |(len, state)| {
            self.manager.load(SEQ, Scope::Unpaged, state, || {
                let cells = self.host.state().memory.load(SEQ, state, true);
                Loaded { size: state.len(), state: Some(SavedState::Bytes(state)), cells }
            });
            *len
        });
        let edit = Edit::Remove(SEQ, Positions(len as i32, -1));
        assert!(self.manager.edit(edit, || self.host.state().memory.edit(edit)));
        self.held.truncate(len);
    }

    fn wait(&mut self, seconds: u64) {
        self.host.state().now += Duration::from_secs(seconds);
        while self.manager.write_next() {}
    }

    /// A turn of 24 tokens without any template, and a reply of 8.
    fn quick_turn(&mut self, chat: &mut Vec<Token>) -> usize {
        chat.extend(text(chat.len(), 24));
        let reply = text(chat.len(), 8);
        let computed = self.ask(chat, &reply);
        chat.extend(reply);
        computed
    }

    /// Has a question answered after some calls of tools, and does something after each. `chat`
    /// gets the turn without its reasoning. Returns what the question cost.
    fn agent_turn(&mut self, chat: &mut Vec<Token>, calls: usize, between: fn(&mut Self)) -> usize {
        chat.extend(question(chat.len(), 100));
        let mut prompt = chat.clone();
        let mut costs = Vec::new();
        for call in 0..=calls {
            let reply = text(prompt.len(), 40);
            prompt.extend(OPENING);
            costs.push(self.ask(&prompt, &reply));
            between(self);
            prompt.extend(&reply);
            chat.extend(OPENING[..3].iter().chain(&reply[30..]));
            if call < calls {
                let result = [&[START, USER, NEWLINE, TOOL_RESULT][..], &text(call, 30)].concat();
                prompt.extend(&result);
                chat.extend(&result);
            }
        }
        costs[0]
    }

    fn stats(&self) -> folder::Stats {
        folder::stats(self.dir.path()).unwrap()
    }

    fn written(&self) -> u64 {
        self.stats().checkpoints_written
    }
}

fn text(seed: usize, len: usize) -> Vec<Token> {
    let mut random = Rng::with_seed(seed as u64);
    (0..len).map(|_| random.i32(10..1000)).collect()
}

/// It has 3 tokens more than its text.
fn question(seed: usize, len: usize) -> Vec<Token> {
    [&[START, USER, NEWLINE][..], &text(seed, len)].concat()
}

#[test]
fn a_second_conversation_computes_nothing_of_the_system_prompt() {
    // A batch may also end within the header.
    for (cuts, cost) in [(vec![], 107), (vec![SYSTEM], 107), (vec![SYSTEM + 2], 105)] {
        let mut server = Server { cuts, ..Server::new() };
        server.agent_turn(&mut text(0, SYSTEM), 4, |_| ());
        server.restart();
        let prompt = [text(0, SYSTEM), question(1, 100), OPENING.into()].concat();
        assert_eq!(server.ask(&prompt, &[]), cost);
    }
}

#[test]
fn the_next_question_resumes_behind_the_last_however_many_calls_and_restarts_lie_between() {
    for between in [|_: &mut Server| (), Server::restart] {
        let mut server = Server::new();
        let mut chat = text(0, SYSTEM);
        server.agent_turn(&mut chat, 1, between);
        let asked = chat.len() + 103;
        server.agent_turn(&mut chat, 12, between);
        server.restart();
        let expected = chat.len() - asked + 107;
        assert_eq!(server.agent_turn(&mut chat, 0, between), expected);
    }
}

#[test]
fn an_edit_of_the_latest_question_computes_just_that() {
    let mut server = Server::new();
    let mut chat = text(0, SYSTEM);
    server.agent_turn(&mut chat, 2, |_| ());
    let edited = [chat.clone(), question(1, 50), OPENING.into()].concat();
    server.agent_turn(&mut chat, 8, Server::restart);
    assert_eq!(server.ask(&edited, &[]), 57);
}

#[test]
fn a_question_supersedes_the_checkpoints_of_the_turns_before_it() {
    let mut server = Server::new();
    let mut chat = text(0, SYSTEM);
    for _ in 0..8 {
        server.agent_turn(&mut chat, 5, |server| server.wait(30));
        assert!(server.stats().checkpoints <= 7, "{:?}", server.stats());
    }
}

#[test]
fn another_conversation_in_the_slot_supersedes_nothing() {
    let mut server = Server::new();
    let examples = [text(0, SYSTEM), question(1, 50), text(2, 50)].concat();
    let mut first = [examples.clone(), question(3, 100), OPENING.into()].concat();
    server.ask(&first, &text(4, 40));
    first.extend([text(4, 40), text(5, 20)].concat());
    let mut second = examples;
    for _ in 0..3 {
        server.agent_turn(&mut second, 2, |_| ());
    }
    server.restart();
    assert_eq!(server.ask(&first, &[]), 20);
}

#[test]
fn a_history_has_no_checkpoints_between_the_messages_at_which_the_host_cuts_it() {
    let history = (1..=10).flat_map(|turn| question(turn, 97));
    let prompt = Vec::from_iter(text(0, SYSTEM).into_iter().chain(history).chain(OPENING));
    let mut server = Server { cuts: vec![SYSTEM, SYSTEM + 900], ..Server::new() };
    server.ask(&prompt, &[]);
    server.restart();
    assert_eq!(server.written(), 3, "the system prompt, and both ends of the latest question");
}

#[test]
fn quick_turns_write_five_checkpoints_and_a_restart_computes_only_the_new_turn() {
    let mut server = Server::new();
    let mut chat = Vec::new();
    for _ in 0..30 {
        server.quick_turn(&mut chat);
        assert_eq!(server.written(), 1);
        server.wait(25);
    }
    server.restart();
    assert_eq!((server.written(), server.stats().checkpoints), (5, 4));
    assert_eq!(server.quick_turn(&mut chat), 24);
}

#[test]
fn so_do_those_of_a_chat_behind_a_system_prompt() {
    for reply in [text(1, 8), text(1, 60)] {
        let mut server = Server::new();
        let mut chat = text(0, SYSTEM);
        for turn in 0..30 {
            chat.extend(question(turn, 24).into_iter().chain(OPENING));
            server.ask(&chat, &reply);
            chat.extend(&reply);
            assert_eq!(server.written(), 2);
        }
        server.restart();
        // Behind a short reply, the prompt before it serves for an edit of the question too.
        assert_eq!(server.written(), if reply.len() == 8 { 5 } else { 6 });
    }
}

#[test]
fn a_pause_of_30_seconds_or_a_flush_writes_what_waits() {
    let ends: [fn(&mut Server); 2] =
        [|server| server.wait(2), |server| Requests(&mut server.manager).flush().unwrap()];
    for end in ends {
        let mut server = Server::new();
        let mut chat = Vec::new();
        (0..5).for_each(|_| _ = server.quick_turn(&mut chat));
        server.wait(28);
        assert_eq!(server.written(), 1);
        end(&mut server);
        // The process is killed.
        assert_eq!(Server::on(server.dir.clone()).quick_turn(&mut chat), 24);
    }
}

#[test]
fn a_long_reply_is_no_pause() {
    let mut server = Server::new();
    let mut chat = Vec::new();
    (0..5).for_each(|_| _ = server.quick_turn(&mut chat));
    for token in text(0, 1000) {
        server.host.state().now += Duration::from_millis(90);
        server.decode(&[token], true);
    }
    assert_eq!(server.written(), 1);
}

#[test]
fn nothing_waits_while_another_process_is_on_the_folder() {
    let mut server = Server::new();
    let mut chat = Vec::new();
    (0..5).for_each(|_| _ = server.quick_turn(&mut chat));
    let processes = server.dir.path().join("processes");
    std::fs::create_dir_all(&processes).unwrap();
    let mut status = File::create(processes.join("1-0-1000000000000000000.status")).unwrap();
    status.write_all(b"status").unwrap();
    server.wait(0);
    assert_eq!(server.written(), 1, "that process is dead");
    status.lock().unwrap();
    server.wait(0);
    assert_eq!(server.written(), 5);
    server.quick_turn(&mut chat);
    assert_eq!(server.written(), 7);
}

/// Eviction counts time in requests, and takes each for one use of its blocks.
#[test]
fn all_batches_checkpoints_and_reply_of_a_request_are_one_tick_of_the_folder() {
    let mut server = Server::new();
    let mut chat = text(0, SYSTEM);
    let ticks = [(); 4].map(|()| {
        chat.extend(question(chat.len(), 2 * BATCH));
        let reply = text(chat.len(), 300);
        server.ask(&chat, &reply);
        chat.extend(reply);
        let ledger = std::fs::read(server.dir.path().join("kvkeep.ledger")).unwrap();
        bytemuck::pod_read_unaligned::<u64>(&ledger[136..144]) >> 20
    });
    assert_eq!(ticks.map(|tick| tick - ticks[0]), [0, 1, 2, 3]);
}
