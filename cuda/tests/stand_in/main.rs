//! The real launcher and the real `.cu` source, under the stand-in driver.

mod back_end;
mod child;
#[path = "../device/mod.rs"]
mod device;
mod planted_bugs;
#[path = "../pool_checks/mod.rs"]
mod pool_checks;
mod pools;
mod strictness;
#[path = "../../../engine/tests/suite/mod.rs"]
mod suite;
