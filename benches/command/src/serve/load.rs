//! Sends a workload's requests when they arrive, however slow the servers are.
//!
//! One thread keeps the schedule, and each open request has a thread of its own. A request waits
//! only for the concurrency cap, or for the reply to its conversation's last turn. Its arrival
//! stays what it was, so the wait is on record.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use kvkeep_cli_common::output;

use super::endpoint::{Endpoint, Exchange};
use super::record::{Record, Status};
use super::workload::{Request, Vocabulary, Workload};
use crate::interrupt::Interrupt;

/// The most requests that are open at once, or that wait for an earlier turn.
pub const MAX_CONCURRENCY: u32 = 10_000;
/// How long open requests may go on after the time limit.
const GRACE: Duration = Duration::from_secs(10);
/// How often a wait looks for a signal.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const STACK_BYTES: usize = 512 << 10;

/// A request's index, and how it went.
type Answer = (usize, Exchange);

/// What holds for every run of a workload.
pub struct Rules {
    pub concurrency: usize,
    pub time_limit: Option<Duration>,
    /// Whether all turns of a conversation go to one server.
    pub is_sticky: bool,
}

/// Where requests go.
#[derive(Clone)]
pub struct Target {
    pub endpoints: Arc<[Endpoint]>,
    pub vocabulary: Option<Arc<Vocabulary>>,
}

/// One pass through a workload.
pub struct Load<'a> {
    rules: &'a Rules,
    interrupt: &'a Interrupt,
    requests: Box<dyn Iterator<Item = Result<Request>> + 'a>,
    /// The request to arrive next, and how many have arrived before it.
    next: Option<Request>,
    arrived: usize,
    /// The conversations with a turn under way, and their later turns that have arrived.
    conversations: HashMap<u64, VecDeque<(usize, Request)>>,
    held: usize,
    /// The requests that wait for nothing but the cap.
    ready: BTreeMap<usize, Request>,
    open: HashMap<usize, Record>,
    records: Vec<Record>,
    failed: usize,
    replies: (Sender<Answer>, Receiver<Answer>),
    start: Instant,
    /// How long the schedule has stood still.
    pause: Duration,
    bar: ProgressBar,
}

impl<'a> Load<'a> {
    /// Starts the clock.
    pub fn new(
        label: &str,
        workload: &'a Workload,
        rules: &'a Rules,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        let mut requests = Box::new(workload.requests()?);
        Ok(Self {
            rules,
            interrupt,
            next: requests.next().transpose()?,
            requests,
            arrived: 0,
            conversations: HashMap::new(),
            held: 0,
            ready: BTreeMap::new(),
            open: HashMap::new(),
            records: Vec::new(),
            failed: 0,
            replies: mpsc::channel(),
            bar: output::progress_bar(label, workload.count, "requests"),
            start: Instant::now(),
            pause: Duration::ZERO,
        })
    }

    /// The time since the start.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Whether no request is open.
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// Sends requests until `count` have been answered since the start, and tells whether there is
    /// more to do. A signal or the time limit ends it sooner.
    pub fn run(&mut self, target: &Target, count: usize) -> Result<bool> {
        loop {
            let now = self.elapsed();
            let overtime = self.rules.time_limit.and_then(|it| (now - self.pause).checked_sub(it));
            if self.interrupt.exit_code().is_some() || overtime >= Some(GRACE) {
                return Ok(false);
            }
            let has_room = overtime.is_none() && self.open.len() < self.rules.concurrency;
            if has_room && let Some((index, request)) = self.ready.pop_first() {
                self.send(target, index, request)?;
                continue;
            }

            let arrival = self.next.as_ref().map(|request| request.arrival);
            let arrival = arrival.filter(|it| self.rules.time_limit.is_none_or(|end| *it < end));
            let has_more = arrival.is_some() && overtime.is_none();
            if self.open.is_empty() && (!has_more || self.arrived == count) {
                return Ok(has_more);
            }
            let admits = has_room && self.arrived < count && self.held < MAX_CONCURRENCY as usize;
            match arrival.filter(|_| admits).map(|it| (it + self.pause).saturating_sub(now)) {
                Some(Duration::ZERO) => self.admit()?,
                wait => self.listen(wait.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL)),
            }
        }
    }

    /// Goes on after a restart. The next request has waited for none of it, and the gaps between
    /// the later ones stay as they are.
    pub fn resume(&mut self) {
        let last_sent = self.records.iter().map(Record::sent_ms).fold(0.0, f64::max);
        let due = self.next.as_ref().map_or(Duration::ZERO, |request| request.arrival);
        // A backlog behind the cap is not forgiven.
        let stopped = due.max(Duration::from_secs_f64(last_sent / 1e3));
        self.pause = self.elapsed().saturating_sub(stopped);
    }

    /// All requests that were sent, in order of arrival. Open ones are cancelled.
    pub fn finish(mut self) -> Vec<Record> {
        self.bar.finish_and_clear();
        while let Ok((index, exchange)) = self.replies.1.try_recv() {
            self.complete(index, exchange);
        }
        let elapsed = self.elapsed();
        for record in self.open.values_mut() {
            record.cancel(elapsed);
        }
        self.records.extend(self.open.into_values());
        self.records.sort_unstable_by_key(|record| record.index);
        self.records
    }

    fn admit(&mut self) -> Result<()> {
        let Some(mut request) = self.next.take() else { return Ok(()) };
        request.arrival += self.pause;
        match self.conversations.entry(request.conversation) {
            Entry::Occupied(mut turns) => {
                turns.get_mut().push_back((self.arrived, request));
                self.held += 1;
            }
            Entry::Vacant(turns) => {
                turns.insert(VecDeque::new());
                self.ready.insert(self.arrived, request);
            }
        }
        self.arrived += 1;
        self.next = self.requests.next().transpose()?;
        Ok(())
    }

    fn send(&mut self, target: &Target, index: usize, request: Request) -> Result<()> {
        let lot = if self.rules.is_sticky { request.conversation as usize } else { index };
        let server = lot % target.endpoints.len();
        self.open.insert(index, Record::new(index, &request, server, self.elapsed()));
        let target = target.clone();
        let replies = self.replies.0.clone();
        // A thread whose request is cancelled is left behind, and ends with its server or with us.
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
            let exchange =
                target.endpoints[server].exchange(&request, target.vocabulary.as_deref());
            let _ = replies.send((index, exchange));
        });
        thread.map(drop).context("cannot start a thread for a request; lower --concurrency")
    }

    fn listen(&mut self, wait: Duration) {
        if let Ok((index, exchange)) = self.replies.1.recv_timeout(wait) {
            self.complete(index, exchange);
        }
        let open = self.open.len();
        let failed = self.failed;
        self.bar.set_message(format!("{open} open, {failed} failed"));
    }

    fn complete(&mut self, index: usize, exchange: Exchange) {
        let Some(mut record) = self.open.remove(&index) else { return };
        record.complete(exchange, self.start);
        match self.conversations.get_mut(&record.conversation).and_then(VecDeque::pop_front) {
            Some((index, request)) => {
                self.ready.insert(index, request);
                self.held -= 1;
            }
            None => drop(self.conversations.remove(&record.conversation)),
        }
        self.failed += usize::from(record.status == Status::Failed);
        self.records.push(record);
        self.bar.inc(1);
    }
}
