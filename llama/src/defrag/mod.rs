//! Moves stranded rows down in llama.cpp's live KV cache, whose attention runs over every cell up
//! to the highest used one.

mod plan;
mod threshold;

use kvkeep_engine::KvCache;
use kvkeep_engine::kernels::{Cell, KernelError, Move, MovePlan};

pub use self::plan::{Occupancy, Step};
pub use self::threshold::of_program as threshold_of_program;
use crate::api::CellTable;
use crate::attach::Streams;

impl Step {
    /// Copies the rows to free cells, and only then tells llama.cpp, so a failure changes nothing
    /// that it reads. Returns the moves, by the cells' numbers in the whole cache.
    pub fn make(
        &self,
        table: CellTable,
        cache: &KvCache,
        streams: Streams,
    ) -> Result<Vec<Move>, KernelError> {
        let whole = |cell: u32| Cell((self.stream * streams.cells) as u32 + cell);
        let moves = self.moves.iter().map(|&(from, to)| Move { from: whole(from), to: whole(to) });
        let moves = Vec::from_iter(moves);
        cache.defrag(&MovePlan::new(&moves)?)?;
        table.rewrite(self.stream, &self.removed, &self.entered);
        Ok(moves)
    }
}
