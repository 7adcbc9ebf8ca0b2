//! Memory that comes and goes page by page: mapped on a GPU, or pinned on the host.

use std::ffi::c_void;
use std::mem;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute::*};
use kvkeep_engine::memory_limit;

use super::{Context, Current, Result, check, has_function};

/// How much of a GPU's memory there is, and how much of it no program uses.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub free: usize,
    pub total: usize,
}

impl Usage {
    pub fn of(current: &Current) -> Result<Self> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: a context is current, and the outputs are live integers.
        check("cuMemGetInfo", unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        // The driver counts the page cache as used, which the system would give up.
        let of_host = current.context().shares_host_memory().then(memory_limit::available);
        Ok(Self { free: of_host.flatten().map_or(free, |bytes| bytes as usize), total })
    }
}

/// Address space on a GPU. Whoever maps a page of it also unmaps it.
pub(crate) struct Reservation {
    address: sys::CUdeviceptr,
    bytes: usize,
    context: Arc<Context>,
}

impl Reservation {
    /// The least that can be mapped. `None` if this driver or GPU has no virtual memory.
    pub fn granularity(current: &Current) -> Option<usize> {
        let functions = [
            "cuMemGetAllocationGranularity",
            "cuMemAddressReserve",
            "cuMemAddressFree",
            "cuMemCreate",
            "cuMemRelease",
            "cuMemMap",
            "cuMemUnmap",
            "cuMemSetAccess",
        ];
        let context = current.context();
        let mut bytes = 0;
        let is_supported = context.has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
        if !is_supported || !functions.into_iter().all(has_function) {
            return None;
        }
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the function exists, and the output is a live integer.
        unsafe { sys::cuMemGetAllocationGranularity(&mut bytes, &properties(&context), least) };
        (bytes > 0).then_some(bytes)
    }

    /// `bytes` is a multiple of the granularity, and so is the address that it gets.
    pub fn new(current: &Current, bytes: usize, granularity: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the output is a live integer.
        check("cuMemAddressReserve", unsafe {
            sys::cuMemAddressReserve(&mut address, bytes, granularity, 0, 0)
        })?;
        Ok(Self { address, bytes, context: current.context() })
    }

    /// Puts new memory at an offset, and returns its address. Both numbers are multiples of the
    /// granularity.
    pub fn map(&self, _: &Current, offset: usize, bytes: usize) -> Result<usize> {
        assert!(offset + bytes <= self.bytes);
        let address = self.address + offset as u64;
        let properties = properties(&self.context);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: properties.location, flags };
        let mut handle = 0;
        // SAFETY: the range is ours, and the driver refuses it if it is mapped already.
        unsafe {
            check("cuMemCreate", sys::cuMemCreate(&mut handle, bytes, &properties, 0))?;
            let mapped = check("cuMemMap", sys::cuMemMap(address, bytes, 0, handle, 0));
            // From now on the memory lasts as long as its mapping.
            sys::cuMemRelease(handle);
            mapped?;
            check("cuMemSetAccess", sys::cuMemSetAccess(address, bytes, &access, 1))
                .inspect_err(|_| _ = sys::cuMemUnmap(address, bytes))?;
        }
        Ok(address as usize)
    }

    /// Frees what one call of [`Self::map`] has made.
    ///
    /// # Safety
    ///
    /// No work on that memory is under way, and none follows.
    pub unsafe fn unmap(&self, address: usize, bytes: usize) {
        // SAFETY: the caller's guarantees are passed on.
        self.context.destroy(|| unsafe { sys::cuMemUnmap(address as u64, bytes) });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is the range that was reserved.
        self.context.destroy(|| unsafe { sys::cuMemAddressFree(self.address, self.bytes) });
    }
}

/// Ordinary memory on the context's GPU.
fn properties(context: &Context) -> sys::CUmemAllocationProp {
    // SAFETY: all zeros are valid, and ask for nothing special.
    let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = context.device();
    properties
}

impl Context {
    /// Whether its GPU's memory is the host's, as on a DGX Spark or a Jetson.
    pub fn shares_host_memory(&self) -> bool {
        self.has(CU_DEVICE_ATTRIBUTE_INTEGRATED)
    }

    fn has(&self, attribute: sys::CUdevice_attribute) -> bool {
        let mut value = 0;
        // SAFETY: the device is the driver's own, and the output is a live integer.
        unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, self.device()) };
        value != 0
    }

    /// Page-locks host memory for all GPUs.
    ///
    /// # Safety
    ///
    /// The range stays mapped until [`Self::unpin`].
    pub unsafe fn pin(self: &Arc<Self>, address: usize, bytes: usize) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: a context is current. The caller answers for the range.
        check("cuMemHostRegister", unsafe {
            let start = address as *mut c_void;
            sys::cuMemHostRegister_v2(start, bytes, sys::CU_MEMHOSTREGISTER_PORTABLE)
        })
    }

    /// Undoes one call of [`Self::pin`].
    ///
    /// # Safety
    ///
    /// No copy to or from that memory is under way.
    pub unsafe fn unpin(self: &Arc<Self>, address: usize) {
        // SAFETY: the caller's guarantees are passed on.
        self.destroy(|| unsafe { sys::cuMemHostUnregister(address as *mut c_void) });
    }
}
