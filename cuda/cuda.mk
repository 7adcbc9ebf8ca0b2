# The CUDA targets. Paths are relative to the repository's root, whose Makefile includes this file.

CUDA_ENV := .deps/cuda
# Exact versions, since another compiler would write other bytes.
CUDA_PACKAGES := cuda-version=12.9 cuda-nvcc-tools=12.9.86 cuda-nvcc-dev_linux-64=12.9.86 cuda-cudart-dev=12.9.79

# cust links libcuda when it is built, and looks for it beside cuda.h. NVIDIA's stub serves.
CUDA_STUB := .deps/cuda-stub
CUDA_STUB_PACKAGES := cuda-version=12.9 cuda-driver-dev_linux-64 cuda-cudart-dev_linux-64
WITH_CUDA_STUB := CUDA_LIBRARY_PATH="$(abspath $(CUDA_STUB))"

# Machine code runs on later cards of the same major version. The driver compiles PTX for the rest.
CUDA_ARCHITECTURES := 60 61 70 75 80 86 87 89 90 100 120 121

# A register spill, or any other use of local memory, fails the build.
NVCC_FLAGS := --fatbin -std=c++17 -O3 -Wno-deprecated-gpu-targets --Werror all-warnings \
	-Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error -Xfatbin -compress-all \
	$(foreach sm,$(CUDA_ARCHITECTURES),-gencode arch=compute_$(sm),code=sm_$(sm)) \
	-gencode arch=compute_61,code=compute_61

FATBINS := $(patsubst cuda/kernels/%.cu,%.fatbin,$(wildcard cuda/kernels/*.cu))
FRESH_FATBINS := $(addprefix target/fatbin/,$(FATBINS))

.PHONY: fatbin check-fatbin test-cuda-kernels test-cust cuda-toolkit cuda-stub

fatbin: $(FRESH_FATBINS)
	cp $^ cuda/kernels/

check-fatbin: $(FRESH_FATBINS)
	@for name in $(FATBINS); do \
		cmp target/fatbin/$$name cuda/kernels/$$name || \
			{ echo "cuda/kernels/$$name is out of date: run 'make fatbin'" >&2; exit 1; }; \
	done

test-cuda-kernels:
	cargo test --locked --package kvkeep-cuda

test-cust: cuda-stub
	$(WITH_CUDA_STUB) cargo test --locked --package kvkeep-cust --features cust

# Always rebuilt, so that no timestamp can vouch for a stale file.
target/fatbin/%.fatbin: cuda/kernels/%.cu cuda-toolkit
	@mkdir -p $(@D)
	$(CUDA_ENV)/bin/nvcc $(NVCC_FLAGS) -o $@ $<

cuda-toolkit:
	@scripts/conda-env.sh $(CUDA_ENV) $(CUDA_PACKAGES)

cuda-stub:
	@scripts/conda-env.sh $(CUDA_STUB) $(CUDA_STUB_PACKAGES)
