//! Plays a program that knows nothing of kvkeep's driver layer: cust makes the context and all
//! buffers, and reads them back. kvkeep only gets their addresses. Panics if anything is amiss.

mod twins;

use std::ptr;

use cust::context::{Context, CurrentContext};
use cust::device::Device;
use cust::memory::{DeviceBuffer, LockedBuffer};
use cust::{CudaFlags, sys};
use kvkeep_engine::kernels::{Cell, Codec, KernelError, Move, MovePlan, Place};
use kvkeep_engine::{KvCache, Payload, PayloadMut, Rows};

use twins::Twins;

/// A page and a half.
const ROWS: u32 = 96;

fn main() {
    cust::init(CudaFlags::empty()).unwrap();
    let device = Device::get_device(0).unwrap();
    eprintln!("testing on {}", device.name().unwrap());
    let context = Context::new(device).unwrap();
    let pattern = Vec::from_iter((0..=u8::MAX).cycle().take(1 << 16));
    let bystander = DeviceBuffer::from_slice(&pattern).unwrap();

    for codec in [Codec::Native, Codec::Q8_0] {
        let twins = Twins::new(codec);
        run_kernels(&twins, &context);
        twins.free();
    }

    assert!(bystander.as_host_vec().unwrap() == pattern, "another buffer was written");
    DeviceBuffer::drop(bystander).unwrap();
    CurrentContext::synchronize().unwrap();
    Context::drop(context).unwrap();
    eprintln!("cust's context and buffers are intact");
}

fn run_kernels(twins: &Twins, context: &Context) {
    let check = |what: &str| {
        assert_eq!(current_context(), context.as_raw(), "{what} changed the current context");
        twins.assert_equal(what);
    };
    let on_both = |what: &str, call: &dyn Fn(&KvCache) -> Result<(), KernelError>| {
        call(&twins.on_gpu).and(call(&twins.on_host)).unwrap();
        check(what);
    };

    let cells = &Vec::from_iter((0..ROWS).map(|row| Cell(row * 5 % 128)));
    let bytes = twins.on_host.shape(cells.len()).bytes();
    let mut expected = vec![0; bytes];
    twins.on_host.gather(cells, &mut expected).unwrap();

    let mut heap = vec![0; bytes];
    let mut pinned = LockedBuffer::new(&0u8, bytes).unwrap();
    let device = twins::upload(&heap);
    let payloads = [
        (heap.as_mut_ptr() as usize, Place::Heap),
        (pinned.as_mut_ptr() as usize, Place::Pinned),
        (twins::address(&device), Place::Gpu(0)),
    ];
    // SAFETY: each buffer has that size and place, and is not used during the call.
    let targets =
        payloads.map(|(at, place)| (&cells[..], unsafe { PayloadMut::at(at, bytes, place) }));
    twins.on_gpu.gather_all(targets.into()).unwrap();
    check("gather");

    for ((at, place), shift) in payloads.into_iter().zip([0, 28_930, -1]) {
        let first = 130 + shift as u32 % 7;
        let cells = &Vec::from_iter((first..first + ROWS).map(Cell));
        let rows = |payload| [Rows { payload, first_row: 0, cells }];
        // SAFETY: the buffer has that size and place, and nobody writes it.
        twins.on_gpu.scatter_all(&rows(unsafe { Payload::at(at, bytes, place) }), shift).unwrap();
        twins.on_host.scatter_all(&rows(expected[..].into()), shift).unwrap();
        check("scatter");
    }
    for payload in [&heap, &pinned[..], &device.as_host_vec().unwrap()] {
        assert!(payload == expected, "wrong byte in a payload");
    }

    on_both("rope", &|cache| cache.rope(cells, 1_000_000));
    let ring = (0..ROWS).map(|cell| Move { from: Cell(cell), to: Cell((cell + 1) % ROWS) });
    let plan = MovePlan::new(&Vec::from_iter(ring)).unwrap();
    on_both("defrag", &|cache| cache.defrag(&plan));

    DeviceBuffer::drop(device).unwrap();
    LockedBuffer::drop(pinned).unwrap();
}

fn current_context() -> sys::CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the output is a live pointer.
    assert_eq!(unsafe { sys::cuCtxGetCurrent(&mut context) }, sys::CUresult::CUDA_SUCCESS);
    context
}
