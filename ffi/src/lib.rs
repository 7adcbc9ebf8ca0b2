//! libkvkeep: the library that is loaded into llama.cpp's programs.
//!
//! It converts and forwards. Every decision is made in `kvkeep-llama`.

#![warn(clippy::disallowed_types)]

#[macro_use(private_symbol)]
extern crate kvkeep_compat;

mod api;
mod preload;
