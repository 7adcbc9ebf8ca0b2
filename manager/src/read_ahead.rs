//! The host shows a whole prompt before its first batch, so its files can be on their way meanwhile.

use kvkeep_engine::Token;

use crate::batch::Position;
use crate::manager::CacheManager;
use crate::requests::Requests;
use crate::sequence::Salt;

impl CacheManager {
    /// The host is about to send a prompt's tokens from a position on. This is only a hint: no row
    /// depends on it.
    pub fn expect_prompt(&mut self, tokens: &[Token], from: Position) {
        let from = usize::try_from(from.0).unwrap_or(0);
        let has_checkpoints = self.layout.state.is_some();
        if !self.options.on_request
            && let Ok(prefix) = Requests(self).prefix_of(tokens, Salt::new(&[]))
        {
            self.cache.ask(|cache| cache.store.start_reading_prompt(prefix, from, has_checkpoints));
        }
    }
}
