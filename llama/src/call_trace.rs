//! Traces what llama.cpp does inside one call.
//!
//! The outer hooks wrap whole calls, such as a decode. The inner hooks sit on what llama.cpp calls
//! meanwhile on the same thread, and report here. Outside a traced call they only forward.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::Range;

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Token, WatchedFile};

use crate::api::{
    CellTable, DeviceBuffer, EMBEDDED, ElementType, Entering, FoundTable, Graph, Position,
    Scheduler, SeqId, StreamCells, Tensor, TensorId, UsedCells,
};
use crate::window_check::WindowCheck;

/// What is done with the graphs of a traced call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// They run.
    #[default]
    Observe,
    /// Those that compute tokens are skipped, so that the call only reserves cells.
    DryRun,
    /// As a dry run, with all inputs filled, so that they can be examined.
    Probe,
    /// They run for a test of ours, which must not draw the random numbers of the host's samplers.
    Test,
}

/// The most caches whose cells are followed in one graph.
pub const MAX_CACHES: usize = 4;

/// The tensors by which a context's graphs show their tokens and cells.
#[derive(Clone, Copy, Default)]
pub struct KnownTensors {
    /// The table of the tokens' embeddings.
    pub embeddings: Option<TensorId>,
    /// The first plane of each paged cache.
    pub caches: [Option<TensorId>; MAX_CACHES],
    /// The first plane of a sliding window.
    pub window: Option<TensorId>,
    /// Whether there is recurrent state too.
    pub is_recurrent: bool,
    /// Whether they export hidden states to a draft head.
    pub exports: bool,
}

impl KnownTensors {
    pub fn of_caches(mut planes: impl Iterator<Item = TensorId>) -> Self {
        Self { caches: std::array::from_fn(|_| planes.next()), ..Self::default() }
    }
}

type Examiner = Box<dyn FnOnce(Graph<'_>)>;

/// What was seen.
#[derive(Default)]
pub struct CallTrace {
    purpose: Purpose,
    /// Each decoded token with its cell, in the order of computation. The tokens mean nothing in a
    /// batch that has embeddings.
    pub placed: Vec<(Token, Cell)>,
    /// Their cells in each further cache.
    other_cells: [Vec<Cell>; MAX_CACHES - 1],
    /// How many of those each graph had, and of how many sequences if recurrent layers show that.
    pub graph_sizes: Vec<(usize, Option<usize>)>,
    /// The one that got the last graph.
    pub scheduler: Option<Scheduler>,
    known: KnownTensors,
    /// Whether the sequences had their windows.
    pub windows: WindowCheck,
    /// What is to be shown the first graph.
    examiner: Option<Examiner>,
    /// Whether llama.cpp fetched any result of a graph.
    pub fetched_results: bool,
    /// Where they export hidden states on a device.
    pub device_buffers: BTreeSet<DeviceBuffer>,
    /// Whether the host looks into graphs as they run.
    pub has_eval_callback: bool,
    /// Whether an older llama.cpp was kept from moving cells.
    pub stopped_defrag: bool,
    records_writes: bool,
    /// The tensors that were written, each with a number of bytes.
    pub touched: Vec<(TensorId, usize)>,
    /// For some tensors, the bytes that were set, in order.
    pub written: BTreeMap<TensorId, Vec<Range<usize>>>,
    /// The addresses that tensors of each type were read to, if that is asked for.
    pub reads: Option<Vec<(ElementType, Range<usize>)>>,
    /// The files that were opened; `None` for one that we could not keep open.
    pub files: Vec<Option<WatchedFile>>,
    /// The first token of a dry run that is to show a table of cells.
    first_token: Option<(SeqId, Position)>,
    /// The first table that it went into, if llama.cpp's arguments were understood.
    pub table: Option<FoundTable>,
    /// Each stream that has used cells, if that is all that is wanted of a state.
    pub used_cells: Option<Vec<Option<StreamCells>>>,
}

/// Some bytes of a tensor that are being set.
pub struct Write<'a> {
    /// The tensor, which may be a view.
    pub tensor: Tensor<'a>,
    /// Where they start in it.
    pub offset: usize,
    /// Their number.
    pub size: usize,
}

thread_local! {
    static TRACE: RefCell<Option<CallTrace>> = const { RefCell::new(None) };
}

impl CallTrace {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, ..Self::default() }
    }

    pub fn of_writes_to(targets: &[TensorId]) -> Self {
        let written = targets.iter().map(|target| (*target, Vec::new())).collect();
        Self { records_writes: true, written, ..Self::default() }
    }

    pub fn of_reads() -> Self {
        Self { reads: Some(Vec::new()), ..Self::default() }
    }

    /// For a dry run of tokens 0. Beside a window's table, the paged cells' one comes first.
    pub fn finding_table(self, seq: SeqId, start: Position) -> Self {
        Self { first_token: Some((seq, start)), ..self }
    }

    pub fn knowing(self, known: KnownTensors) -> Self {
        Self { known, ..self }
    }

    pub fn examining(self, examiner: impl FnOnce(Graph<'_>) + 'static) -> Self {
        Self { examiner: Some(Box::new(examiner)), ..self }
    }

    pub fn checking(self, windows: WindowCheck) -> Self {
        Self { windows, ..self }
    }

    /// Runs a call to llama.cpp, and returns its result with what was seen.
    pub fn during<T>(self, call: impl FnOnce() -> T) -> (T, Self) {
        /// The trace of an outer call: one of its callbacks is using another context.
        struct Outer(Option<CallTrace>);
        impl Drop for Outer {
            fn drop(&mut self) {
                let _ = TRACE.try_with(|trace| trace.replace(self.0.take()));
            }
        }
        // A static destructor may call us after this thread's variables are gone. We see nothing
        // then, which every caller has to expect anyway.
        let _outer = Outer(TRACE.try_with(|trace| trace.replace(Some(self))).ok().flatten());
        (call(), TRACE.try_with(RefCell::take).ok().flatten().unwrap_or_default())
    }

    pub fn is_dry_run(&self) -> bool {
        matches!(self.purpose, Purpose::DryRun | Purpose::Probe)
    }

    /// Whether llama.cpp has fetched a result that neither the logits nor a draft head account for.
    pub fn has_other_results(&self) -> bool {
        self.fetched_results && !self.known.exports
    }

    pub fn is_test(&self) -> bool {
        self.purpose == Purpose::Test
    }

    /// A probe reads the attention mask. For other dry runs, filling it is most of the cost.
    pub fn skips_mask(&self) -> bool {
        self.purpose == Purpose::DryRun
    }

    pub fn see_entering(&mut self, entering: Entering) {
        if let Some((seq, start)) = self.first_token.take() {
            self.table = entering.table_if_it_reads_as(seq, start);
        }
    }

    /// False if these cells are all that is wanted of a state.
    pub fn see_used_cells(&mut self, cells: UsedCells) -> bool {
        self.used_cells.as_mut().map(|streams| streams.push(cells.read())).is_none()
    }

    /// Records where a graph puts its tokens. False if it has none, like that of a context shift.
    pub fn see_graph(&mut self, graph: Graph<'_>) -> bool {
        if !graph.nodes().any(|node| matches!(node.operation(), "GET_ROWS" | "SET_ROWS")) {
            return false;
        }
        if let Some(examine) = self.examiner.take() {
            examine(graph);
        }
        if let Some(window) = self.known.window {
            self.windows.check(graph, window);
        }
        if self.known.exports {
            self.device_buffers.extend(DeviceBuffer::in_graph(graph));
        }
        let before = self.placed.len();
        let [first, others @ ..] = self.known.caches;
        self.placed.extend(tokens_in(graph, self.known).zip(cells_in(graph, first)));
        for (cells, plane) in self.other_cells.iter_mut().zip(others) {
            cells.extend(cells_in(graph, plane));
        }
        let is_convolution = |node: &Tensor<'_>| node.operation() == "SSM_CONV";
        let convolution = self.known.is_recurrent.then(|| graph.nodes().find(is_convolution));
        let sequences = convolution.flatten().map(|node| node.extents()[2]);
        self.graph_sizes.push((self.placed.len() - before, sequences));
        true
    }

    /// What [`Self::placed`] is in each known cache.
    pub fn placed_in_each(&self) -> impl Iterator<Item = Vec<(Token, Cell)>> {
        let tokens = || self.placed.iter().map(|(token, _)| *token);
        let others = self.other_cells.iter().map(move |it| tokens().zip(it.clone()).collect());
        iter::once(self.placed.clone()).chain(others).take(self.cache_count())
    }

    /// Whether all known caches gave each token the same cell.
    pub fn has_same_cells(&self) -> bool {
        let mut others = self.other_cells.iter().take(self.cache_count().saturating_sub(1));
        others.all(|cells| cells.iter().eq(self.placed.iter().map(|(_, cell)| cell)))
    }

    fn cache_count(&self) -> usize {
        self.known.caches.iter().flatten().count()
    }

    /// Records reads of tensors to these addresses. False if nobody asks for those.
    pub fn see_reads<'a>(
        &mut self,
        reads: impl Iterator<Item = (Tensor<'a>, Range<usize>)>,
    ) -> bool {
        let typed = reads.map(|(tensor, addresses)| (tensor.element_type(), addresses));
        self.reads.as_mut().map(|reads| reads.extend(typed)).is_some()
    }

    /// Records writes of some bytes to tensors. False if nobody asks for those.
    pub fn see_writes<'a>(&mut self, writes: impl Iterator<Item = Write<'a>>) -> bool {
        if self.records_writes {
            for write in writes {
                self.see_write(write);
            }
        }
        self.records_writes
    }

    fn see_write(&mut self, Write { tensor, offset, size }: Write<'_>) {
        let id = tensor.owner().id();
        match self.touched.iter_mut().rev().find(|(known, _)| *known == id) {
            Some((_, bytes)) => *bytes += size,
            None => self.touched.push((id, size)),
        }
        if let Some(written) = self.written.get_mut(&id) {
            let start = tensor.offset_in_owner() + offset;
            match written.last_mut() {
                Some(last) if last.end == start => last.end += size,
                _ => written.push(start..start + size),
            }
        }
    }
}

/// The used cells of each stream that has any. This is one scan of the table.
pub fn used_cells(table: CellTable) -> Option<Vec<StreamCells>> {
    let trace = CallTrace { used_cells: Some(Vec::new()), ..CallTrace::default() };
    trace.during(|| table.show_used_cells()).1.used_cells?.into_iter().collect()
}

/// Reports to the trace on this thread, if there is one.
pub fn report<T>(see: impl FnOnce(&mut CallTrace) -> T) -> Option<T> {
    TRACE.try_with(|trace| trace.try_borrow_mut().ok()?.as_mut().map(see)).ok().flatten()
}

/// A graph's tokens, from the input of its embedding, and then no end of [`EMBEDDED`].
fn tokens_in(graph: Graph<'_>, known: KnownTensors) -> impl Iterator<Item = Token> {
    let embeds = |node: &Tensor<'_>| {
        node.source(0).map(Tensor::id) == known.embeddings && node.operation() == "GET_ROWS"
    };
    let node = known.embeddings.and_then(|_| graph.nodes().find(embeds));
    let tokens = node.and_then(|node| indices(node, "i32")).unwrap_or_default();
    tokens.as_chunks().0.iter().copied().map(Token::from_ne_bytes).chain(iter::repeat(EMBEDDED))
}

/// Their cells in a plane of keys.
fn cells_in(graph: Graph<'_>, plane: Option<TensorId>) -> impl Iterator<Item = Cell> {
    let write = plane.and_then(|plane| graph.nodes().find(|node| node.writes_rows_of(plane)));
    let cells = write.and_then(|write| indices(write, "i64")).unwrap_or_default();
    let cell = |cell: &[u8; 8]| Cell(u32::try_from(i64::from_ne_bytes(*cell)).unwrap_or(u32::MAX));
    cells.as_chunks().0.iter().map(cell)
}

/// The rows that a node gets or sets, if they are an input of this type.
pub fn indices<'a>(node: Tensor<'a>, element_type: &str) -> Option<&'a [u8]> {
    let (tensor, bytes) = node.source(1)?.input()?;
    (tensor.element_type().name() == element_type).then_some(bytes)
}
