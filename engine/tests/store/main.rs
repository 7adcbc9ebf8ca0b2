//! The store and its tiers, with a KV cache in plain memory in the place of llama.cpp.

mod agents;
mod budgets;
mod checkpoints;
#[path = "../churn/mod.rs"]
mod churn;
mod clears;
mod compaction;
mod devices;
mod eviction;
mod faults;
mod folder;
mod identity;
mod leases;
mod lookup;
mod moved;
mod ownership;
mod pool;
mod remote;
mod support;
mod tiers;
mod traffic;
