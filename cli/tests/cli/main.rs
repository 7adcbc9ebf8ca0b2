//! The `kvkeep` command as a user meets it.

mod bench;
mod doctor;
mod doctor_model;
mod doctor_trial;
mod library;
mod loading;
mod ollama;
mod remote;
mod replay;
mod run;
mod sandbox;
mod serve;
mod setup;
mod stats;
mod top;
mod upkeep;
