//! A block's stamp: its file's time of modification, which says all that changes about a block.
//!
//! | Part | Content |
//! |---|---|
//! | The seconds | When it was last used, by the wall clock. Ages and expiry go by this alone. |
//! | The nanoseconds / 100 | The [tick](crate::eviction::Priority::tick) of that use, modulo 10,000,000 |
//! | The nanoseconds % 100 | 63 less the level of its [pause](Pause), modulo 100 |
//!
//! One call thus reads or writes all of it, and no index can disagree with the files. Any time is a
//! valid stamp. Where a file system keeps whole seconds only, blocks go in the order of their use.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};

use crate::eviction::{Pause, Priority};

pub(super) const TICKS: u32 = 10_000_000;
const CODES: u32 = Pause::LEVELS as u32;
/// Others may have moved the folder's clock on by this much since it was read.
const MAX_LEAD: i64 = 4096;

pub(super) fn new(used: SystemTime, priority: Priority) -> SystemTime {
    let tick = priority.tick.rem_euclid(TICKS.into()) as u32;
    let code = mirrored(priority.pause.level().into());
    UNIX_EPOCH + Duration::new(seconds(used), tick * CODES + code)
}

/// The priority in a stamp, given the folder's time not long ago.
pub(super) fn priority(stamp: SystemTime, now: i64) -> Priority {
    let nanos = since_epoch(stamp).subsec_nanos();
    let latest = now + MAX_LEAD;
    let tick = latest - (latest - i64::from(nanos / CODES)).rem_euclid(TICKS.into());
    Priority { tick, pause: Pause::at(mirrored(nanos % CODES) as u8) }
}

/// Turns a level into its code, and back. Stamps of the first release thus keep parents above
/// their children: its best code is 63, and those from 64 on are of new text.
fn mirrored(number: u32) -> u32 {
    (CODES + 63 - number) % CODES
}

/// The second of a stamp that has nothing else, as where a file system keeps no more.
pub(super) fn bare_second(stamp: SystemTime) -> Option<u64> {
    (since_epoch(stamp).subsec_nanos() == 0).then(|| seconds(stamp))
}

/// The time of the last use, which is known to the second. This is that second's end, or now.
pub(super) fn used(stamp: SystemTime) -> SystemTime {
    let start = UNIX_EPOCH + Duration::from_secs(seconds(stamp));
    let now = SystemTime::now();
    start.checked_add(Duration::from_secs(1)).map_or(start, |end| now.clamp(start, end))
}

pub(super) fn seconds(stamp: SystemTime) -> u64 {
    since_epoch(stamp).as_secs()
}

/// Stamps a file, and follows no link.
pub(super) fn set(path: &Path, stamp: SystemTime) -> io::Result<()> {
    let time = since_epoch(stamp);
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec::try_from(time).map_err(io::Error::other)?,
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause_of(code: u32) -> Pause {
        priority(UNIX_EPOCH + Duration::new(1, 700 + code), 7).pause
    }

    #[test]
    fn a_priority_comes_back_from_its_stamp() {
        for (level, tick) in (0..Pause::LEVELS).zip(i64::from(TICKS) - 50..) {
            let stamped = Priority { tick, pause: Pause::at(level) };
            assert_eq!(priority(new(SystemTime::now(), stamped), tick + 1000), stamped);
        }
    }

    #[test]
    fn the_codes_of_the_first_release_keep_their_order() {
        let best_first = (0..64).rev().chain((64..96).rev());
        assert!(best_first.map(pause_of).is_sorted_by(|a, b| a < b));
    }
}
