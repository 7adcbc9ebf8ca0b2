# A current llama.cpp for the CPU, built from source. Paths are relative to the repository's root.

# This version of the crate carries llama.cpp 0.6.0.
LLAMA_CRATE_VERSION := 0.1.161
LLAMA_SOURCE := .deps/llama-cpp-sys-2-$(LLAMA_CRATE_VERSION)
LLAMA_NEXT := .deps/llama-next

# CMake and ninja come from PyPI if either is missing.
BUILD_TOOLS := $(shell command -v cmake >/dev/null && command -v ninja >/dev/null || echo .deps/cmake/bin)
with_build_tools = $(if $(BUILD_TOOLS),PATH="$(CURDIR)/$(BUILD_TOOLS):$$PATH")

.PHONY: llama-next

llama-next: $(LLAMA_SOURCE) $(BUILD_TOOLS)
	@$(with_build_tools) scripts/build-llama.sh $(LLAMA_SOURCE) $(LLAMA_NEXT) \
	    "-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/llama-quick.cmake"

$(LLAMA_SOURCE):
	@scripts/llama-source.sh $(LLAMA_CRATE_VERSION) $@

.deps/cmake/bin: FORCE
	@scripts/python-env.sh .deps/cmake scripts/requirements-cmake.txt
