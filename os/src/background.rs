//! Tells the threads that no request waits for from the others.

use std::cell::Cell;

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// From now on, this thread sleeps where another would spin.
pub fn become_background_thread() {
    IS_BACKGROUND.set(true);
}

/// Whether this thread has called [`become_background_thread`].
pub fn is_background_thread() -> bool {
    IS_BACKGROUND.get()
}
