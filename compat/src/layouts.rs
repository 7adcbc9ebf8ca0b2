//! The private C++ types that a `llama_kv_cache`'s table of cells is read and changed with, and the
//! server's list of tokens.
//!
//! None of them is handed to llama.cpp before one of llama.cpp's own was seen to have this layout.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::slice;

/// A `std::vector` that is only read. libstdc++ and libc++ agree on it.
#[repr(C)]
pub struct Vector<'a, T> {
    begin: *const T,
    end: *const T,
    capacity: *const T,
    elements: PhantomData<&'a [T]>,
}

impl<'a, T> Vector<'a, T> {
    /// A view of these elements.
    pub fn of(elements: &'a [T]) -> Self {
        let range = elements.as_ptr_range();
        Self { begin: range.start, end: range.end, capacity: range.end, elements: PhantomData }
    }

    /// Where its elements were allocated.
    pub fn allocation(&self) -> *const c_void {
        self.begin.cast()
    }

    /// Its elements, unless its three words are not those of a vector with 1 to `most` of them.
    ///
    /// # Safety
    ///
    /// If they are, it is a live vector.
    pub unsafe fn elements(&self, most: usize) -> Option<&'a [T]> {
        // SAFETY: the caller's guarantee is passed on.
        unsafe { self.elements_within(1..=most) }
    }

    /// The same for any bounds on their number.
    ///
    /// # Safety
    ///
    /// As for [`Self::elements`].
    pub unsafe fn elements_within(&self, lengths: RangeInclusive<usize>) -> Option<&'a [T]> {
        let bytes = self.end.addr().checked_sub(self.begin.addr())?;
        let len = bytes / size_of::<T>();
        let is_vector = is_pointer(self.begin)
            && self.end <= self.capacity
            && bytes.is_multiple_of(size_of::<T>())
            && lengths.contains(&len);
        // SAFETY: the caller vouches for what looks so much like a vector.
        is_vector.then(|| unsafe { slice::from_raw_parts(self.begin, len) })
    }
}

/// An argument or a result, with room for the fields that a version has behind those that we know.
#[repr(C)]
pub struct Padded<T>(pub T, [MaybeUninit<usize>; 32]);

impl<T> Padded<T> {
    /// An argument whose other fields are zeros.
    pub fn new(known: T) -> Self {
        Self(known, [MaybeUninit::zeroed(); 32])
    }
}

/// Whether a word can be a pointer to a `T`, rather than a count or two.
pub fn is_pointer<T>(word: *const T) -> bool {
    word.addr() >= 1 << 16 && word.is_aligned()
}

/// The start of llama-server's `server_tokens`, with libstdc++.
#[repr(C)]
pub struct ServerTokens<'a> {
    /// A flag, and a `std::map`.
    media: MaybeUninit<[usize; 7]>,
    /// Those of media are negative.
    pub tokens: Vector<'a, i32>,
}

/// The start of libstdc++'s `std::string`, which a symbol with the tag `cxx11` returns.
#[repr(C)]
pub struct StdString {
    /// Its bytes.
    pub bytes: *const u8,
    /// How many those are.
    pub len: usize,
}

impl StdString {
    /// No longer string has its bytes inside itself, where a move would leave them behind.
    pub const MAX_INLINE_BYTES: usize = 15;
}

/// `llama_kv_cache::cell_ranges_t`: some cells of one stream.
#[repr(C)]
pub struct CellRanges<'a> {
    /// The stream.
    pub stream: u32,
    /// The start and the end of each range.
    pub ranges: Vector<'a, [u32; 2]>,
}

/// `llama_kv_cache::slot_info`: the cells that were chosen for a micro-batch.
#[repr(C)]
pub struct SlotInfo<'a> {
    /// The lowest of the streams.
    pub first_stream: u32,
    /// The highest.
    pub last_stream: u32,
    /// The streams that the cells lie in.
    pub streams: Vector<'a, u32>,
    /// For each of the streams.
    pub cells: Vector<'a, Vector<'a, u32>>,
}

/// The start of a `llama_ubatch`. What follows differs between versions, and may be all zeros.
#[repr(C)]
pub struct MicroBatch {
    /// Whether each sequence has the same number of tokens.
    pub has_equal_sequences: u32,
    /// The number of tokens.
    pub token_count: u32,
    /// The tokens of each set of sequences.
    pub tokens_per_set: u32,
    /// The number of such sets.
    pub sets: u32,
    /// The number of sequences.
    pub distinct_sequences: u32,
    /// How many arrays the positions are, one behind the other: M-RoPE adds y, x and a fourth.
    pub axes: u32,
    /// The tokens.
    pub tokens: *const i32,
    /// A null for each other kind of input that this version has. Behind those come the positions,
    /// each token's number of sequences, each token's list of them, and the distinct sequences.
    pub arrays: [*const i32; 10],
}

impl MicroBatch {
    /// How many other kinds of input its version has, and its four arrays. It has tokens, and perhaps
    /// a draft head's hidden states, which `are_positions` has to tell from the first of the four.
    pub fn split_arrays(
        &self,
        are_positions: impl Fn(*const i32) -> bool,
    ) -> Option<(usize, [*const i32; 4])> {
        let mut given = (0..self.arrays.len()).filter(|&at| !self.arrays[at].is_null()).take(2);
        let other_inputs = given.find(|&at| are_positions(self.arrays[at]))?;
        Some((other_inputs, *self.arrays[other_inputs..].first_chunk()?))
    }

    /// The reverse of that.
    pub fn join_arrays(other_inputs: usize, four: [*const i32; 4]) -> [*const i32; 10] {
        let mut arrays = [std::ptr::null(); 10];
        arrays[other_inputs..][..four.len()].copy_from_slice(&four);
        arrays
    }
}

/// A `llama_io_write_i` that keeps all that is written to it, but for tensors.
#[repr(C)]
pub struct Writer {
    methods: &'static [Method; 8],
    /// What was written.
    pub bytes: Vec<u8>,
}

type Method = unsafe extern "C" fn(&mut Writer, *const u8, usize) -> usize;

impl Default for Writer {
    fn default() -> Self {
        unsafe extern "C" fn write(writer: &mut Writer, bytes: *const u8, len: usize) -> usize {
            // SAFETY: llama.cpp passes the address and the size of a value.
            writer.bytes.extend_from_slice(unsafe { slice::from_raw_parts(bytes, len) });
            0
        }
        unsafe extern "C" fn ignore(_: &mut Writer, _: *const u8, _: usize) -> usize {
            0
        }
        // A destructor takes the first two places.
        static METHODS: [Method; 8] =
            [ignore, ignore, write, ignore, ignore, ignore, ignore, ignore];
        Self { methods: &METHODS, bytes: Vec::new() }
    }
}

impl Writer {
    /// The pointer to pass to llama.cpp.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        std::ptr::from_mut(self).cast()
    }
}
