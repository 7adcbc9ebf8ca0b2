//! llama.cpp's table of what each cell holds, which its C API neither shows nor lets us arrange.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use kvkeep_compat::layouts::{
    CellRanges, MicroBatch, Padded, SlotInfo, Vector, Writer, is_pointer,
};

use super::{Context, Entry, Position, SeqId};
use crate::sys::private;

/// A stream's number, and its used cells in ascending order.
pub type StreamCells = (usize, Vec<Range<u32>>);

/// In the place of a sequence's number: all of them.
const ALL: i32 = -1;

/// The table of a `llama_kv_cache`. Its cells are numbered within their streams.
#[derive(Clone, Copy)]
pub struct CellTable {
    context: Context,
    found: FoundTable,
    /// How much of [`Record::extra`] this version keeps for this model.
    extra_words: usize,
}

/// A table that llama.cpp was seen to enter a micro-batch into.
#[derive(Clone, Copy)]
pub struct FoundTable {
    address: usize,
    /// See [`MicroBatch::arrays`].
    other_inputs: usize,
}

/// What the table says of a used cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub cell: u32,
    pub position: Position,
    pub seq: SeqId,
    /// M-RoPE's x and y, and the token. Zeros where they are not kept.
    pub extra: [i32; 3],
}

/// llama.cpp's arguments as it enters a micro-batch into a table.
#[derive(Clone, Copy)]
pub struct Entering {
    table: usize,
    cells: *const SlotInfo<'static>,
    batch: *const MicroBatch,
}

/// llama.cpp's list of the used cells of one stream.
#[derive(Clone, Copy)]
pub struct UsedCells(*const CellRanges<'static>);

impl Entering {
    /// # Safety
    ///
    /// These are the arguments of a call to `llama_kv_cache::apply_ubatch`, which outlasts `Self`.
    pub unsafe fn from_raw(table: *mut c_void, cells: *const c_void, batch: *const c_void) -> Self {
        Self { table: table.expose_provenance(), cells: cells.cast(), batch: batch.cast() }
    }

    /// The table, if the arguments read as tokens 0 of one sequence from `start` on. No
    /// pointer is followed before all that is beside it has the expected values.
    pub(crate) fn table_if_it_reads_as(self, seq: SeqId, start: Position) -> Option<FoundTable> {
        // SAFETY: both objects are live, and have been no smaller in any version.
        let (slots, batch) = unsafe { (&*self.cells, &*self.batch) };
        let count = batch.token_count as usize;
        // SAFETY: all that has ever followed the tokens is arrays with an element for each.
        let are_positions = |array: *const i32| is_pointer(array) && unsafe { *array } == start.0;
        let (other_inputs, [positions, sequence_counts, sequences, distinct]) =
            batch.split_arrays(are_positions)?;
        let arrays = [batch.tokens, positions, sequence_counts, distinct];
        let sequences = sequences.cast::<*const i32>();
        let is_plausible = slots.first_stream == slots.last_stream
            && batch.tokens_per_set.checked_mul(batch.sets) == Some(batch.token_count)
            && batch.distinct_sequences == 1
            && arrays.into_iter().all(is_pointer)
            && is_pointer(sequences);
        // SAFETY: each step rests on the checks before it, which a changed layout does not pass.
        let is_as_expected = is_plausible
            && unsafe {
                slots.streams.elements(1)? == [slots.first_stream]
                    && slots.cells.elements(1)?[0].elements(count)?.len() == count
                    && arrays.map(|array| *array) == [0, start.0, 1, seq.0]
                    && is_pointer(*sequences)
                    && **sequences == seq.0
            };
        is_as_expected.then_some(FoundTable { address: self.table, other_inputs })
    }
}

impl UsedCells {
    /// # Safety
    ///
    /// This is the argument of a call to `llama_kv_cache::state_write_data`, which outlasts `Self`.
    pub unsafe fn from_raw(ranges: *const c_void) -> Self {
        Self(ranges.cast())
    }

    pub(crate) fn read(self) -> Option<StreamCells> {
        // SAFETY: the object is live, and its vector is checked before it is followed.
        let (stream, ranges) = unsafe { ((*self.0).stream, (*self.0).ranges.elements(1 << 30)?) };
        Some((stream as usize, ranges.iter().map(|&[start, end]| start..end).collect()))
    }
}

impl CellTable {
    /// The table that [`Entering`] has found for this context, unless its records
    /// are not understood or leave something out.
    pub(crate) fn of(
        context: Context,
        found: FoundTable,
        used_cells: fn(Self) -> Option<Vec<StreamCells>>,
    ) -> Option<Self> {
        private::table_methods_are_exported().then_some(())?;
        let table = Self { context, found, extra_words: 0 };
        let (stream, used) = used_cells(table)?.pop()?;
        let first = used.first()?.start;
        let words = table.words(stream, &[[first, first + 1]]);
        let extra_words = words.len().checked_sub(2 + usize::try_from(*words.get(1)?).ok()?)?;
        let is_known = matches!(extra_words, 2 | 3) || extra_words == 0 && !context.has_mrope();
        is_known.then_some(Self { extra_words, ..table })
    }

    pub(crate) fn extra_words(self) -> usize {
        self.extra_words
    }

    /// Has llama.cpp begin to write a state of all sequences, which shows its used cells to our hooks.
    pub(crate) fn show_used_cells(self) {
        // SAFETY: the table lives as long as its context, and the writer outlasts the call.
        unsafe { private::state_write(self.raw(), Writer::default().as_mut_ptr(), ALL, 0) };
    }

    /// The records of cells that have just been shown to be used. A shared cell has one for each of
    /// its sequences.
    pub(crate) fn records(self, stream: usize, cells: &[Range<u32>]) -> Option<Vec<Record>> {
        let words = self.words(stream, &Vec::from_iter(cells.iter().map(|r| [r.start, r.end])));
        let mut rest = &words[..];
        let mut records = Vec::new();
        for cell in cells.iter().cloned().flatten() {
            let &[position, count] = rest.split_off(..2)? else { return None };
            let mut extra = [0; 3];
            extra[..self.extra_words].copy_from_slice(rest.split_off(..self.extra_words)?);
            let seqs = rest.split_off(..usize::try_from(count).ok().filter(|count| *count > 0)?)?;
            let position = Position(position);
            records.extend(seqs.iter().map(|&id| Record { cell, position, seq: SeqId(id), extra }));
        }
        rest.is_empty().then_some(records)
    }

    /// Whether keys are still to be turned to the positions that their records have.
    pub(crate) fn has_shift(self) -> bool {
        // SAFETY: the table is live.
        unsafe { private::get_has_shift(self.raw()) }
    }

    /// A table of one stream takes sequences beyond the context's own, but records omit those.
    pub(crate) fn has_unlisted_sequences(self) -> bool {
        // SAFETY: the table is live, and with one stream it knows every number below that limit.
        unsafe {
            let ids = self.context.sequences().count()..private::max_parallel_sequences();
            private::get_n_stream(self.raw()) == 1
                && ids.into_iter().any(|id| private::seq_pos_max(self.raw(), id as i32) >= 0)
        }
    }

    /// Removes positions of sequences, and then enters records into cells that are free by then.
    /// llama.cpp looks for the next free cell behind the last of them.
    pub(crate) fn rewrite(
        self,
        stream: usize,
        removed: &[(SeqId, Range<Position>)],
        entered: &[Record],
    ) {
        for (seq, positions) in removed {
            // SAFETY: the table is live, and the sequence comes from its records.
            unsafe { private::seq_rm(self.raw(), seq.0, positions.start.0, positions.end.0) };
        }
        let stream = stream as u32;
        let streams = [stream];
        let cells = Vec::from_iter(entered.iter().map(|record| record.cell));
        let cells = [Vector::of(&cells)];
        let streams = Vector::of(&streams);
        let cells = Vector::of(&cells);
        let slots =
            Padded::new(SlotInfo { first_stream: stream, last_stream: stream, streams, cells });
        // SAFETY: the table is live, and its own arguments had these layouts.
        self.with_micro_batch(entered, |batch| unsafe {
            private::apply_ubatch(self.raw(), (&raw const slots).cast(), batch);
        });
    }

    /// Enters tokens of one sequence into the cells that llama.cpp chooses for them, and returns
    /// their stream and those cells. `None` if they do not fit.
    pub(crate) fn append(self, entries: &[Entry]) -> Option<(usize, Vec<u32>)> {
        private::can_find_slots().then_some(())?;
        let has_mrope = self.context.has_mrope();
        let records =
            Vec::from_iter(entries.iter().map(|&Entry { seq, position, token, .. }| {
                let coordinate = if has_mrope { position.0 } else { 0 };
                Record { cell: 0, position, seq, extra: [coordinate, coordinate, token] }
            }));
        // SAFETY: the table is live, and its own arguments had these layouts. The result's vectors
        // are ours, and each is freed after its last use.
        self.with_micro_batch(&records, |batch| unsafe {
            let slots = private::find_slot(self.raw(), batch, false);
            let SlotInfo { first_stream, streams, cells, .. } = &slots.0;
            let in_stream = &cells.elements(1)?[0];
            let chosen = in_stream.elements(entries.len()).filter(|it| it.len() == entries.len());
            let chosen = chosen.map(<[u32]>::to_vec);
            if chosen.is_some() {
                private::apply_ubatch(self.raw(), (&raw const slots).cast(), batch);
            }
            for allocation in [in_stream.allocation(), cells.allocation(), streams.allocation()] {
                private::operator_delete(allocation);
            }
            Some((*first_stream as usize, chosen?))
        })?
    }

    /// Makes a call with a micro-batch of some records, unless there are none. Every array has what is
    /// read for each of them.
    fn with_micro_batch<T>(
        self,
        records: &[Record],
        call: impl FnOnce(*const c_void) -> T,
    ) -> Option<T> {
        let first_seq = &raw const records.first()?.seq.0;
        let column = |field: fn(&Record) -> i32| Vec::from_iter(records.iter().map(field));
        let axes = [column(|r| r.position.0), column(|r| r.extra[1]), column(|r| r.extra[0])];
        let positions = [axes.concat(), column(|_| 0)].concat();
        let tokens = column(|r| r.extra[2]);
        let sequence_counts = column(|_| 1);
        let sequences = Vec::from_iter(records.iter().map(|record| &raw const record.seq.0));
        let count = records.len() as u32;
        let batch = Padded::new(MicroBatch {
            has_equal_sequences: 0,
            token_count: count,
            tokens_per_set: 1,
            sets: count,
            // Only the search for cells reads this, and that gets one sequence.
            distinct_sequences: 1,
            axes: if self.extra_words > 0 { 4 } else { 1 },
            tokens: tokens.as_ptr(),
            arrays: MicroBatch::join_arrays(
                self.found.other_inputs,
                [
                    positions.as_ptr(),
                    sequence_counts.as_ptr(),
                    sequences.as_ptr().cast(),
                    first_seq,
                ],
            ),
        });
        Some(call((&raw const batch).cast()))
    }

    fn words(self, stream: usize, cells: &[[u32; 2]]) -> Vec<i32> {
        let ranges = Padded::new(CellRanges { stream: stream as u32, ranges: Vector::of(cells) });
        let mut writer = Writer::default();
        // SAFETY: the table is live, and has just listed these cells in an object of this layout.
        unsafe {
            private::state_write_meta(
                self.raw(),
                writer.as_mut_ptr(),
                (&raw const ranges).cast(),
                ALL,
            )
        };
        writer.bytes.as_chunks().0.iter().copied().map(i32::from_ne_bytes).collect()
    }

    fn raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.found.address)
    }
}
