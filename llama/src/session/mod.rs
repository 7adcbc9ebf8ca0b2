//! A context that is cached: which tokens its cells hold, restoring rows, and saving them.
//!
//! The host's thread drives a [`Session`] from inside our hooks. A saver thread copies rows out in
//! the background. The two meet at the tracker's lock, and whoever also needs the gate takes that
//! first.

mod decode;
mod origins;
mod receipts;
mod restore;
mod run;
mod saver;
mod sequence;
mod state_format;
mod tracker;

use std::io;
use std::sync::Arc;

use kvkeep_engine::Store;
use parking_lot::{Condvar, Mutex};

pub use self::decode::{Decode, Skipped};
pub use self::origins::Setting;
use self::receipts::Receipts;
pub use self::receipts::State;
pub use self::state_format::positions_in_state;
pub use self::tracker::Edit;
use self::tracker::Tracker;
use crate::attach::Attachment;

/// The host's side of a cached context. Dropping it ends all access to the context at once.
pub struct Session {
    shared: Arc<Shared>,
    receipts: Receipts,
}

/// What the host's thread and the saver share.
struct Shared {
    attachment: Attachment,
    store: Store,
    tracker: Mutex<Tracker>,
    /// Tells the saver that there is work, and the host that work was done.
    changed: Condvar,
}

impl Session {
    pub fn start(attachment: Attachment, store: Store) -> io::Result<Self> {
        let tracker = Mutex::new(Tracker::new(attachment.root));
        let shared = Arc::new(Shared { attachment, store, tracker, changed: Condvar::new() });
        saver::spawn(&shared)?;
        Ok(Self { shared, receipts: Receipts::default() })
    }

    /// Whether a back end has failed for good, so that rows can no longer be moved.
    pub fn is_off(&self) -> bool {
        self.shared.attachment.cache.is_off()
    }

    /// To be called before the host changes the memory.
    pub fn edit(&self, edit: Edit) {
        if self.shared.tracker.lock().apply(edit, &self.shared.attachment) {
            self.shared.changed.notify_all();
        }
    }

    /// Waits until all rows are saved. The caller must not hold the gate.
    pub fn finish(self) {
        saver::flush(&self.shared);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The saver touches the context only under this lock, and only while it is open.
        self.shared.tracker.lock().closed = true;
        self.shared.changed.notify_all();
        // Not left to the saver: the host may go on to load another model, or to exit.
        self.shared.store.leave_gpus();
    }
}
