//! Whether anchors can work on a context's rows.

use kvkeep_engine::anchors::{Allocator, Medium};
use kvkeep_engine::config::StoreType;
use kvkeep_engine::segments::{Role, Side};

use super::anatomy::{CacheTensor, kind_and_layer};
use super::{Attachment, Probe, Refusal, shift_test};
use crate::api::{Position, SeqId};
use crate::reserve::FULL;
use crate::watch::{Purpose, Watch};

/// A GPU that cannot spare this many rows leaves the anchors to the host.
const LEAST_GPU_ROWS: usize = 16 << 10;

impl Attachment {
    /// Borrows an empty sequence, to try whether its rows can be moved.
    pub fn try_shifting(&self, seq: SeqId) -> Result<(), Refusal> {
        let probe = Probe { context: self.context, seq };
        if probe.ghost(Position::FIRST, 1, Watch::new(Purpose::Ghost)).0 == FULL {
            return Err(Refusal::NotYet);
        }
        Ok(shift_test::by_trial(&probe, &self.anatomy, &self.cache.stored_as(StoreType::Native))?)
    }

    /// The error says why anchors cannot work.
    pub fn medium(&self) -> Result<Medium, String> {
        self.cannot_shift.clone().map_or(Ok(()), Err)?;
        let role = |plane: &CacheTensor| {
            let (kind, layer) = kind_and_layer(&plane.name)?;
            let side = if kind == "k" { Side::Keys } else { Side::Values };
            Some(Role { side, takes_offsets: layer > 0 })
        };
        let mut roles = Vec::from_iter(self.anatomy.planes.iter().filter_map(role));
        // MLA has no planes of values: they are the latent part of its keys.
        if roles.iter().all(|role| role.side == Side::Keys) {
            roles.iter_mut().for_each(|role| role.side = Side::Values);
        }
        let least = self.cache.shape(LEAST_GPU_ROWS).bytes();
        let has_room = self.cache.gpu().is_some_and(|gpu| kvkeep_cuda::can_spare(gpu, least));
        let allocator = has_room.then_some(kvkeep_cuda::allocate as Allocator);
        Medium::new(&self.cache, &roles, allocator).map_err(|error| error.0)
    }
}
