//! A store's health. After one failure the store is left alone, until a thread that probes it has
//! reached it again.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::socket::too_slow;
use crate::config::RemoteConfig;
use crate::counters::{self, Counter, Fault};
use crate::gauges;
use crate::parallel::OwnerProcess;
use crate::tier::Deadline;

/// The pause before a probe doubles from the first to the last of these.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];
/// A store that fails again sooner is still in the same outage, of which the log has told.
const STEADY: Duration = Duration::from_secs(30);

/// Keeps a link to a store: what calls need to reach it. The link's text describes the store.
pub struct Prober<Link> {
    pub config: RemoteConfig,
    state: Mutex<State<Link>>,
    changed: Condvar,
    process: OwnerProcess,
    /// Whether the last write reached fewer replicas than it should.
    lacks_replicas: AtomicBool,
}

enum Health<Link> {
    /// At the start, and when the link is in doubt. Calls wait for the probe.
    Unknown,
    Up(Arc<Link>),
    Down,
    Closed,
}

struct State<Link> {
    health: Health<Link>,
    /// Whether the link still works, but a new one would be better.
    is_stale: bool,
    /// What the log has said of this outage.
    logged: Logged,
    pause: Duration,
    up_since: Option<Instant>,
}

#[derive(Default)]
struct Logged {
    failure: bool,
    password: bool,
    recovery: bool,
}

impl<Link: Display + Send + Sync + 'static> Prober<Link> {
    /// `probe` makes a link, given the last one. It is called and dropped on the prober's thread.
    pub fn start(
        config: &RemoteConfig,
        probe: impl FnMut(&RemoteConfig, Option<&Link>) -> io::Result<Link> + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let state = Mutex::new(State {
            health: Health::Unknown,
            is_stale: false,
            logged: Logged::default(),
            pause: PAUSES[0],
            up_since: None,
        });
        let prober = Arc::new(Self {
            config: config.clone(),
            state,
            changed: Condvar::new(),
            process: OwnerProcess::now(),
            lacks_replicas: AtomicBool::default(),
        });
        gauges::set_remote_up(false);
        let ours = Arc::clone(&prober);
        kvkeep_os::spawn("kvkeep-probe", move || ours.watch(probe))?;
        Ok(prober)
    }

    /// Ends the probes, without waiting for one that is under way.
    pub fn close(&self) {
        if !self.process.is_forked() {
            self.state.lock().health = Health::Closed;
            self.changed.notify_all();
        }
    }

    /// Whether a call may succeed.
    pub fn is_available(&self) -> bool {
        matches!(self.state.lock().health, Health::Unknown | Health::Up(_))
    }

    /// The link, unless the store is down.
    pub fn link(&self, deadline: &Deadline) -> io::Result<Arc<Link>> {
        let mut state = self.state.lock();
        let transfer = deadline.transfer();
        loop {
            match (&state.health, transfer.time_left()) {
                (Health::Up(link), _) => return Ok(Arc::clone(link)),
                (Health::Unknown, Some(left)) => _ = self.changed.wait_for(&mut state, left),
                (Health::Unknown, None) => self.go_down(&mut state, &too_slow()),
                (Health::Down | Health::Closed, _) => return Err(ErrorKind::NotConnected.into()),
            }
        }
    }

    /// Leaves the store alone, since a call over this link has failed.
    pub fn fail(&self, link: &Arc<Link>, error: &io::Error) {
        if let Some(mut state) = self.state_with(link) {
            self.go_down(&mut state, error);
        }
    }

    /// Has calls wait for a new link in the place of this one.
    pub fn doubt(&self, link: &Arc<Link>) {
        if let Some(mut state) = self.state_with(link) {
            state.health = Health::Unknown;
            self.changed.notify_all();
        }
    }

    /// Has a new link made soon. Calls use the present one meanwhile.
    pub fn refresh(&self) {
        self.state.lock().is_stale = true;
        self.changed.notify_all();
    }

    pub fn lacks_replicas(&self) -> bool {
        self.lacks_replicas.load(Ordering::Relaxed)
    }

    /// Takes note of how many replicas a write has reached.
    pub fn check_replicas(&self, reached: i64) {
        let wanted = self.config.replicas;
        let is_short = reached < wanted as i64;
        counters::add(Counter::Errors(Fault::Remote), is_short.into());
        if !self.lacks_replicas.swap(is_short, Ordering::Relaxed) && is_short {
            log::warn!("a write has reached {reached} of {wanted} replicas of the remote store");
        }
    }

    /// What becomes of a link that has been replaced says nothing new.
    fn state_with(&self, link: &Arc<Link>) -> Option<MutexGuard<'_, State<Link>>> {
        let state = self.state.lock();
        matches!(&state.health, Health::Up(present) if Arc::ptr_eq(present, link)).then_some(state)
    }

    fn go_down(&self, state: &mut State<Link>, error: &io::Error) {
        if state.up_since.take().is_some_and(|since| since.elapsed() > STEADY) {
            state.logged = Logged::default();
            state.pause = PAUSES[0];
        }
        let logged = &mut state.logged;
        let is_password = error.kind() == ErrorKind::PermissionDenied;
        if !logged.failure || is_password && !logged.password {
            let url = &self.config.url;
            log::warn!("cannot use the remote store {url}: {error}; going on with the local tiers");
        }
        logged.failure = true;
        logged.password |= is_password;
        state.health = Health::Down;
        counters::add(Counter::Errors(Fault::Remote), 1);
        gauges::set_remote_up(false);
        self.changed.notify_all();
    }

    fn go_up(&self, state: &mut State<Link>, link: &Arc<Link>, is_first: bool) {
        if is_first || state.logged.failure && !state.logged.recovery {
            let news = if state.logged.failure { ", and is back in use" } else { "" };
            log::info!("the remote store {link}{news}");
        }
        state.logged.recovery = state.logged.failure;
        state.health = Health::Up(Arc::clone(link));
        state.up_since.get_or_insert_with(Instant::now);
        gauges::set_remote_up(true);
        self.changed.notify_all();
    }

    fn watch(&self, mut probe: impl FnMut(&RemoteConfig, Option<&Link>) -> io::Result<Link>) {
        let mut state = self.state.lock();
        let mut last = None;
        loop {
            match state.health {
                Health::Closed => return,
                // Changes come many at a time, so the probe follows only after a pause.
                Health::Up(_) if state.is_stale => {
                    let is_up = |state: &mut State<Link>| matches!(state.health, Health::Up(_));
                    if !self.changed.wait_while_for(&mut state, is_up, PAUSES[0]).timed_out() {
                        continue;
                    }
                }
                Health::Up(_) => {
                    self.changed.wait(&mut state);
                    continue;
                }
                Health::Down => {
                    let pause = state.pause;
                    state.pause = PAUSES[1].min(2 * pause);
                    let is_open = |state: &mut State<Link>| !matches!(state.health, Health::Closed);
                    if !self.changed.wait_while_for(&mut state, is_open, pause).timed_out() {
                        return;
                    }
                }
                Health::Unknown => {}
            }
            state.is_stale = false;
            let outcome = MutexGuard::unlocked(&mut state, || probe(&self.config, last.as_deref()));
            match (outcome, &state.health) {
                (_, Health::Closed) => return,
                (Ok(link), _) => {
                    let is_first = last.is_none();
                    self.go_up(&mut state, last.insert(Arc::new(link)), is_first);
                }
                (Err(error), _) => self.go_down(&mut state, &error),
            }
        }
    }
}
