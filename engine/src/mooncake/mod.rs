//! Mooncake Store behind the [remote tier](crate::remote_tier). Its wheel has no C API, so a
//! [bridge] in Python runs beside the host, and is called over [channels](channel).

mod bridge;
mod channel;
mod memory;
mod store;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, UNIX_EPOCH};
use std::{fmt, iter, process};

use parking_lot::{Condvar, Mutex};

use self::bridge::{Bridge, Control};
use self::channel::Channel;
use crate::config::{RemoteConfig, RemoteUrl};
use crate::remote_tier::prober::Prober;
use crate::remote_tier::value::KEY_START;
use crate::tier::{Deadline, MAX_TRANSFERS};

/// The host waits this long for Python to load, so that its first prompt can hit.
const LOADING_WAIT: Duration = Duration::from_secs(5);

pub struct Mooncake {
    prober: Arc<Prober<Link>>,
    /// Whether the last write found no room.
    is_full: AtomicBool,
}

/// A bridge whose master has just answered.
struct Link {
    url: RemoteUrl,
    control: Control,
    idle: Mutex<Vec<Channel>>,
}

/// A channel that a call has taken. It is given back when dropped, unless it has failed.
struct PooledChannel {
    channel: Option<Channel>,
    link: Arc<Link>,
    prober: Arc<Prober<Link>>,
}

impl Mooncake {
    /// Starts a bridge, which connects in the background.
    pub fn open(config: &RemoteConfig) -> io::Result<Self> {
        let loading = Arc::new((Mutex::new(true), Condvar::new()));
        let shared = Arc::clone(&loading);
        let start = move |config: &RemoteConfig| {
            let bridge = Bridge::start(config);
            let (is_loading, loaded) = &*shared;
            *is_loading.lock() = false;
            loaded.notify_one();
            bridge?.joined(config)
        };
        let mut running: Option<Bridge> = None;
        let prober = Prober::start(config, move |config, _| {
            // A bridge holds other hosts' values, so it stays through an outage of the store.
            let answering = running.take().filter(|bridge| answers(bridge, config));
            Link::over(running.insert(answering.map_or_else(|| start(config), Ok)?), config)
        })?;
        let (is_loading, loaded) = &*loading;
        loaded.wait_while_for(&mut is_loading.lock(), |is_loading| *is_loading, LOADING_WAIT);
        Ok(Self { prober, is_full: AtomicBool::default() })
    }

    /// Joins the store, and writes a value to it.
    pub fn examine(config: &RemoteConfig) -> io::Result<String> {
        // Other hosts' values would end with any memory that was given here.
        let guest = RemoteConfig { mooncake_memory: 0, ..config.clone() };
        let bridge = Bridge::start(&guest)?.joined(&guest)?;
        let link = Link::over(&bridge, config)?;
        let mut channel = link.take(&Deadline::in_background(config.deadline))?;
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let key = format!("{KEY_START}{}-{time}.probe", process::id());
        let copies = match store::put(&mut channel, &key, &[], b".") {
            Err(error) if error.kind() == ErrorKind::StorageFull => 0,
            copies => copies?.unwrap_or(0),
        };
        channel.call_one("remove", &key, 0..0)?;
        let advice = match copies as usize + usize::from(config.mooncake_memory > 0) {
            0 => "; it has no free memory, and --mooncake-memory gives it none".into(),
            all if all < config.replicas => {
                format!("; it has {all} replicas, fewer than --replicas")
            }
            _ if copies == 0 => {
                "; no other process has room for values, so they end with this one".into()
            }
            _ => String::new(),
        };
        Ok(format!("{link}{advice}"))
    }

    fn channel(&self, deadline: &Deadline) -> io::Result<PooledChannel> {
        let link = self.prober.link(deadline)?;
        let channel = link.take(deadline).inspect_err(|error| self.prober.fail(&link, error))?;
        Ok(PooledChannel { channel: Some(channel), link, prober: Arc::clone(&self.prober) })
    }
}

impl Drop for Mooncake {
    fn drop(&mut self) {
        self.prober.close();
    }
}

fn answers(bridge: &Bridge, config: &RemoteConfig) -> bool {
    let channel = Channel::open(&bridge.control, &Deadline::in_background(config.deadline));
    channel.and_then(|mut channel| channel.call_one("ping", KEY_START, 0..0)).is_ok()
}

impl Link {
    fn over(bridge: &Bridge, config: &RemoteConfig) -> io::Result<Self> {
        let control = Arc::clone(&bridge.control);
        let mut channel = Channel::open(&control, &Deadline::new(config.deadline, f64::INFINITY))?;
        channel.call_one("touch", KEY_START, 0..0)?;
        Ok(Self { url: config.url.clone(), control, idle: Mutex::new(vec![channel]) })
    }

    fn take(&self, deadline: &Deadline) -> io::Result<Channel> {
        let mut idle = iter::from_fn(|| self.idle.lock().pop());
        let Some(mut channel) = idle.find(|channel| channel.socket.is_quiet()) else {
            return Channel::open(&self.control, deadline);
        };
        channel.socket.renew(deadline);
        Ok(channel)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is a Mooncake master", self.url)
    }
}

impl PooledChannel {
    /// After an error the store is left alone, unless it is only full.
    fn with<T>(&mut self, work: impl FnOnce(&mut Channel) -> io::Result<T>) -> io::Result<T> {
        let outcome = work(self.channel.as_mut().ok_or(ErrorKind::NotConnected)?);
        if let Err(error) = &outcome
            && error.kind() != ErrorKind::StorageFull
        {
            self.channel = None;
            self.prober.fail(&self.link, error);
        }
        outcome
    }
}

impl Drop for PooledChannel {
    fn drop(&mut self) {
        let mut idle = self.link.idle.lock();
        if idle.len() <= MAX_TRANSFERS {
            idle.extend(self.channel.take());
        }
    }
}
