//! The settings of KVCOMM.

use std::ffi::OsStr;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::thread;
use std::time::Duration;

use super::source::Source;
use super::{
    ConfigError, StoreType, default_pinned_ram, parse_duration, parse_size, parse_store_type,
};

const MAX_ANCHORS: usize = 128;
const MAX_WORKERS: usize = 256;
/// More would only queue for memory.
const DEFAULT_MOST_WORKERS: usize = 4;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// How anchors are kept and used.
#[derive(Clone, Debug, PartialEq)]
pub struct AnchorConfig {
    /// Content is shared while its entropy is at most this part of the largest possible.
    pub threshold: f64,
    /// The most anchors of one placeholder.
    pub max_anchors: usize,
    /// The anchor that goes is the least used among this many oldest.
    pub window: usize,
    /// The number of worker threads.
    pub workers: usize,
    /// How long a call waits for them.
    pub timeout: Duration,
    /// The most bytes in all rows together.
    pub memory: u64,
    /// How those rows are kept.
    pub store_type: StoreType,
}

impl AnchorConfig {
    /// Reads these settings, and the `KVKEEP_KV_*` variables for the others.
    pub fn from_settings(settings: &[(&str, &OsStr)]) -> Result<Self, ConfigError> {
        let mut source = Source(settings.into());
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let config = Self {
            threshold: source.parsed("KVKEEP_KV_THRESHOLD", parse_threshold)?.unwrap_or(0.3),
            max_anchors: source
                .parsed("KVKEEP_KV_MAX_ANCHOR_NUM", number_in(1..=MAX_ANCHORS))?
                .unwrap_or(20),
            window: source
                .parsed("KVKEEP_KV_WINDOW_SIZE", number_in(1..=MAX_ANCHORS))?
                .unwrap_or(5),
            workers: source
                .parsed("KVKEEP_KV_THREAD_WORKERS", number_in(1..=MAX_WORKERS))?
                .unwrap_or(cores.min(DEFAULT_MOST_WORKERS)),
            timeout: source
                .parsed("KVKEEP_KV_WORKER_TIMEOUT", parse_timeout)?
                .unwrap_or(Duration::from_secs(30)),
            memory: source
                .parsed("KVKEEP_KV_MEMORY", parse_size)?
                .unwrap_or_else(default_pinned_ram),
            store_type: source
                .parsed("KVKEEP_KV_STORE_TYPE", parse_store_type)?
                .unwrap_or_default(),
        };
        let problem = "no such setting: anchors take kv-threshold, kv-max-anchor-num, \
            kv-window-size, kv-thread-workers, kv-worker-timeout, kv-memory and kv-store-type";
        source.finish().map_err(|error| ConfigError { problem: problem.into(), ..error })?;
        Ok(config)
    }
}

fn parse_threshold(text: &str) -> Result<f64, String> {
    let share = text.trim().parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "expected a number from 0 to 1".into())
}

fn number_in(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

/// Reads a time with its unit, or a number of seconds.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    let time = seconds.or_else(|| parse_duration(text).ok());
    time.filter(|time| !time.is_zero() && *time <= MAX_TIMEOUT)
        .ok_or_else(|| "expected a time above 0 and up to a day, such as 30s or 500ms".into())
}
