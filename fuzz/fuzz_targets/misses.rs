//! Fuzzes the parser of this name.
#![no_main]

kvkeep_fuzz::target!();
