//! The real launcher and the real `.cu` source, under the stand-in driver.

mod back_end;
mod child;
#[path = "../device/mod.rs"]
mod device;
mod planted_bugs;
mod strictness;
#[path = "../../../engine/tests/suite/mod.rs"]
mod suite;
