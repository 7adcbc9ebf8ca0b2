//! ggml's events, which tell when a device has done the work that was queued before them.

use std::ptr::with_exposed_provenance_mut as at;

use parking_lot::Mutex;

use super::Scheduler;
use crate::sys::real;

/// Events are never freed: by then the process may be exiting, and ggml aborts if its driver has gone.
static SPARE: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// By their addresses.
#[derive(Clone, Copy)]
struct Event {
    device: usize,
    event: usize,
}

/// An event behind the work on each of a scheduler's back ends.
pub struct Events(Vec<Event>);

impl Events {
    /// A back end that has no events is waited for at once.
    ///
    /// # Safety
    ///
    /// The scheduler is live, and no other thread uses it.
    pub unsafe fn record(scheduler: Scheduler) -> Self {
        let mut events = Vec::new();
        // SAFETY: the scheduler's back ends are live, and each event is of its back end's device.
        unsafe {
            for index in 0..real::ggml_backend_sched_get_n_backends(scheduler.raw()) {
                let backend = real::ggml_backend_sched_get_backend(scheduler.raw(), index);
                let device = real::ggml_backend_get_device(backend).expose_provenance();
                let spare = SPARE.lock().extract_if(.., |it| it.device == device).next();
                let create = || real::ggml_backend_event_new(at(device)).expose_provenance();
                match spare.map_or_else(create, |spare| spare.event) {
                    0 => real::ggml_backend_synchronize(backend),
                    event => {
                        real::ggml_backend_event_record(at(event), backend);
                        events.push(Event { device, event });
                    }
                }
            }
        }
        Self(events)
    }

    /// Waits for the work before them.
    pub fn wait(self) {
        for Event { event, .. } in &self.0 {
            // SAFETY: events are never freed.
            unsafe { real::ggml_backend_event_synchronize(at(*event)) };
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        SPARE.lock().append(&mut self.0);
    }
}
