//! The pools' backings, and what they do when the driver lacks or refuses something.

use std::path::PathBuf;
use std::time::Instant;
use std::{env, fs};

use cudarc::driver::{result, sys};
use kvkeep_cuda::CudaDriver;
use kvkeep_engine::config::GpuBudget;
use kvkeep_engine::kernels::Place;
use kvkeep_engine::pool::{Driver, Extent, Pool};
use kvkeep_engine::tier::Put;

use crate::child::{Child, set_fault};
use crate::device::in_context;
use crate::pool_checks::churn::{holds, id, put};
use crate::pool_checks::{self, MIB, free_bytes, on_gpu};

const CARD_BYTES: usize = 16 << 30;

#[test]
fn churn_on_a_gpu_keeps_to_the_model_with_and_without_virtual_memory() {
    Child::new().check(|| {
        for fault in ["", "no-vmm"] {
            set_fault(fault);
            pool_checks::churn_on_the_gpu(1);
            assert_eq!(free_bytes(1), CARD_BYTES, "{fault}");
        }
    });
}

#[test]
fn churn_in_pinned_memory_keeps_to_the_model() {
    Child::new().check(pool_checks::churn_in_pinned_memory);
}

#[test]
fn a_gpus_pool_is_compacted_by_its_kernel_with_and_without_virtual_memory() {
    Child::new().check(|| {
        for fault in ["", "no-vmm"] {
            set_fault(fault);
            pool_checks::compaction_on_the_gpu(1);
        }
    });
}

#[test]
fn pinned_memory_is_compacted_across_its_pieces() {
    Child::new().check(pool_checks::compaction_in_pinned_memory);
}

#[test]
fn a_pass_gives_the_driver_its_pages_back() {
    Child::new().check(pool_checks::memory_returns_after_a_pass);
}

#[test]
fn a_gpus_memory_is_mapped_as_needed_and_given_back() {
    Child::new().check(pool_checks::memory_follows_the_pool);
}

#[test]
fn what_is_read_from_pinned_memory_can_be_uploaded() {
    Child::new().check(pool_checks::what_is_read_from_pinned_memory_can_be_uploaded);
}

#[test]
fn the_kernels_reach_both_kinds_of_memory() {
    Child::new().check(|| pool_checks::kernels_reach_both_kinds_of_memory(1));
}

#[test]
fn pages_come_and_go_while_another_thread_captures_a_graph() {
    Child::new().env("STAND_IN_FAULT", "capture").check(|| {
        pool_checks::grow_and_drop_both_pools();
        assert_eq!(free_bytes(0), CARD_BYTES);
    });
}

#[test]
fn memory_that_cannot_be_pinned_serves_as_it_is() {
    Child::new().env("STAND_IN_FAULT", "no-pin").check(|| {
        assert_eq!(kvkeep_cuda::pinned(0, 100).unwrap().place(), Place::Heap);
        pool_checks::churn_in_pinned_memory();
    });
}

#[test]
fn a_crowded_card_gets_its_memory_back_with_and_without_virtual_memory() {
    Child::new().check(|| {
        for fault in ["", "no-vmm"] {
            set_fault(fault);
            let pool = Pool::new("gpu", on_gpu(0, 8 * MIB));
            put(&pool, 0, &[1; 100]);
            set_fault("crowded");
            pool.maintain(Instant::now());
            assert_eq!(put(&pool, 1, &[2; 100]), Put::Full);
            set_fault(fault);
            assert!(pool.get(id(0)).is_none() && free_bytes(0) == CARD_BYTES, "{fault}");
            put(&pool, 2, &[3; 100]);
            assert!(holds(&pool.get(id(2)).unwrap(), &[3; 100]));
        }
    });
}

#[test]
fn a_gpu_that_shares_the_hosts_memory_has_one_pool_which_goes_by_what_the_host_has_left() {
    let faults = tempfile::tempdir().unwrap();
    Child::new().env("STAND_IN_FAULTS", faults.path()).check(|| {
        let pinned = CudaDriver.pinned(0, 64 * MIB).unwrap();
        assert_eq!(pinned.allowance(0), None);
        let faults = PathBuf::from(env::var_os("STAND_IN_FAULTS").unwrap());
        // By the driver's count, nothing is free.
        for fault in ["integrated", "crowded"] {
            fs::write(faults.join(fault), []).unwrap();
        }
        assert_eq!(pinned.allowance(0), Some(64 * MIB));
        let refusal = CudaDriver.on_gpu(0, GpuBudget::Bytes(64 << 20)).err().unwrap();
        assert!(refusal.to_string().contains("the ram pool serves"), "{refusal}");
    });
}

#[test]
fn a_page_that_fails_at_any_step_leaves_nothing_behind() {
    Child::new().check(|| {
        for fault in ["oom", "no-access"] {
            set_fault(fault);
            assert_eq!(put(&Pool::new("gpu", on_gpu(0, 8 * MIB)), 0, &[1]), Put::Full);
            assert_eq!(free_bytes(0), CARD_BYTES, "{fault}");
        }
    });
}

#[test]
fn a_fraction_caps_what_all_programs_use_together() {
    Child::new().check(|| {
        let budget = GpuBudget::Fraction(1.0 / 1024.0);
        let pool = Pool::new("gpu", CudaDriver.on_gpu(0, budget).unwrap());
        put(&pool, 0, &[1]);
        pool.maintain(Instant::now());
        assert_eq!(pool.committed(), 16 * MIB);
        let _others = Extent::alone(on_gpu(0, 6 * MIB), 6 * MIB).unwrap();
        pool.maintain(Instant::now());
        assert_eq!((pool.committed(), free_bytes(0)), (10 * MIB, CARD_BYTES - 16 * MIB));
    });
}

#[test]
fn the_stand_in_refuses_a_copy_across_two_registrations() {
    Child::new().check(|| {
        let pinned = kvkeep_cuda::pinned(0, 33 * MIB).unwrap();
        let to = Extent::alone(on_gpu(0, 2 * MIB), 2).unwrap();
        // SAFETY: both sides have two bytes, and outlive the stream's work.
        let upload = |offset| unsafe {
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
            let from = (pinned.address() + offset) as *const _;
            sys::cuMemcpyHtoDAsync_v2(to.address() as u64, from, 2, stream).result()?;
            result::stream::synchronize(stream)
        };
        let copied = [2, 1, 0].map(|back| in_context(0, || upload(32 * MIB - back)).is_ok());
        assert_eq!(copied, [true, false, true]);
    });
}
