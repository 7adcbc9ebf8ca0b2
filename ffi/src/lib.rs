//! libkvkeep: the library that is loaded into llama.cpp's programs.
//!
//! It converts and forwards. Every decision is made in `kvkeep-llama`.

mod api;
mod preload;
