//! The words through which a loaded file calls other files' functions.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Object;

/// An entry of a file's global offset table, or a pointer in its data, such as a virtual method's.
pub struct Slot<'a> {
    /// The function that the loader was asked for.
    pub name: &'a CStr,
    object: Object<'a>,
    word: &'a AtomicUsize,
}

impl<'a> Slot<'a> {
    /// The slots of a file that the loader has finished relocating.
    pub fn all(
        object: Object<'a>,
        is_wanted: impl Fn(&CStr) -> bool,
    ) -> impl Iterator<Item = Self> {
        let is_slot = move |&(address, name): &(usize, &CStr)| {
            is_wanted(name) && address % align_of::<AtomicUsize>() == 0 && object.is_data(address)
        };
        object.references().filter(is_slot).map(move |(address, name)| {
            // SAFETY: it is an aligned word of the file, which others only read or bind lazily.
            Self { name, object, word: unsafe { AtomicUsize::from_ptr(address as *mut usize) } }
        })
    }

    /// Where its calls go. `None` if the loader leaves that to the first call.
    pub fn target(&self) -> Option<usize> {
        let target = self.word.load(Ordering::Relaxed);
        let is_stub = self.object.holds(target) && self.object.exports(self.name) != Some(target);
        (!is_stub).then_some(target)
    }

    /// Sends its calls elsewhere. False if the system does not allow that.
    ///
    /// # Safety
    ///
    /// `function` does what the slot's name promises, and stays loaded as long as the file does.
    /// No other thread is pointing a slot.
    pub unsafe fn point_to(&self, function: usize) -> bool {
        // SAFETY: the call takes any number.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = self.word.as_ptr().addr() / page * page;
        // The loader protects each page whose end lies in this segment.
        let mut protected = self.object.memory(libc::PT_GNU_RELRO);
        let is_protected = protected.any(|segment| segment.contains(&(start + page - 1)));
        // SAFETY: the page holds data, and stays readable.
        let allow = |access| unsafe { libc::mprotect(start as *mut c_void, page, access) == 0 };
        if is_protected && !allow(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        self.word.store(function, Ordering::Relaxed);
        !is_protected || allow(libc::PROT_READ)
    }
}
