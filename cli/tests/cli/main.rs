//! The `kvkeep` command as a user meets it.

mod bench;
mod doctor;
mod library;
mod run;
mod sandbox;
mod setup;
mod stats;
