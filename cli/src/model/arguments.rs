//! The options of llama.cpp's programs that decide whether a model is cached.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::settings::variable;

/// A program's arguments. As in llama.cpp, a later option overrides an earlier one, and any
/// overrides its variable.
pub struct Arguments<'a>(pub &'a [OsString]);

impl Arguments<'_> {
    pub fn model(&self) -> Option<PathBuf> {
        self.value(&["-m", "--model"]).or_else(|| variable("LLAMA_ARG_MODEL")).map(PathBuf::from)
    }

    /// `None` leaves it to the model.
    pub fn pools(&self) -> Option<bool> {
        let pooling = self.value(&["--pooling"]).or_else(|| variable("LLAMA_ARG_POOLING"));
        pooling.map(|pooling| pooling != "none")
    }

    /// `None` leaves it to the model.
    pub fn is_causal(&self) -> Option<bool> {
        self.value(&["--attention"]).map(|attention| attention == "causal")
    }

    pub fn wants_embeddings(&self) -> bool {
        let options = ["--embedding", "--embeddings", "--rerank", "--reranking"];
        let is_on = |name| {
            variable(name)
                .is_some_and(|value| ["1", "on", "true", "enabled"].iter().any(|on| value == *on))
        };
        self.0.iter().any(|argument| options.iter().any(|option| argument == option))
            || is_on("LLAMA_ARG_EMBEDDINGS")
            || is_on("LLAMA_ARG_RERANKING")
    }

    fn value(&self, options: &[&str]) -> Option<OsString> {
        let is_named = |pair: &&[OsString]| options.iter().any(|option| pair[0] == *option);
        self.0.windows(2).rfind(is_named).map(|pair| pair[1].clone())
    }
}
