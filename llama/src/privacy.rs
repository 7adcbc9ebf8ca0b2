//! Which sequences serve a request that is not to be cached.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use kvkeep_engine::Token;
use kvkeep_manager::Edit;

use crate::api::{Context, SeqId};
use crate::server::{self, Beginning, Privacy};

/// The privacy of each sequence's present request.
pub struct Privacies {
    /// That of a sequence in which no prompt was seen to begin.
    pub default: Privacy,
    seen: BTreeMap<SeqId, Privacy>,
    /// The text of the prompt that began last. The server removes rows again for each of its batches.
    latest: Arc<[Token]>,
}

impl Default for Privacies {
    fn default() -> Self {
        Self { default: Privacy::Cached, seen: BTreeMap::new(), latest: Arc::default() }
    }
}

impl Privacies {
    pub fn of(&self, seq: SeqId) -> Privacy {
        self.seen.get(&seq).copied().unwrap_or(self.default)
    }

    /// To be called when the host changes the memory. If that begins a prompt which may be cached,
    /// this returns its text.
    pub fn follow(&mut self, context: Context, edit: Edit) -> Option<Arc<[Token]>> {
        match edit {
            Edit::Remove(seq, _) => {
                let Beginning { privacy, text } = server::removes_from(context, seq)?;
                self.seen.insert(seq, privacy);
                let is_new = !Arc::ptr_eq(&mem::replace(&mut self.latest, text.clone()), &text);
                return (is_new && !text.is_empty()).then_some(text);
            }
            Edit::Copy(from, to, _) => _ = self.seen.insert(to, self.of(from)),
            Edit::Keep(_) | Edit::Shift(..) | Edit::Divide(..) => {}
        }
        None
    }
}
