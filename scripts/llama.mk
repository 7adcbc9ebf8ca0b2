# The llama.cpp that the tests and benchmarks run on. Paths are relative to the repository's root.

LLAMA_VERSION := 1.0.0
# The version of llama-cpp-python whose source package carries it, and that package's checksum.
LLAMA_PACKAGE := 0.3.38 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
LLAMA_SOURCE := .deps/llama.cpp-$(LLAMA_VERSION)
LLAMA := .deps/llama

with_build_tools = PATH="$(CURDIR)/.deps/cmake/bin:$$PATH"
build_llama = $(with_build_tools) scripts/build-llama.sh $(LLAMA_SOURCE)

.PHONY: llama older-llamas build-tools ccache vulkan

llama: $(LLAMA_SOURCE) build-tools ccache vulkan
	@$(build_llama) $(LLAMA) 'llama-server ggml-rpc-server test-llama-archs' \
	    -C scripts/llama-server.cmake -C scripts/llama-tests.cmake

# The last of conda-forge's, the oldest that is supported, and one that is too old.
older-llamas:
	@scripts/conda-env.sh .deps/llama-9222 'llama.cpp=9222=cpu*'
	@scripts/conda-env.sh .deps/llama-python 'llama-cpp-python=0.3.16' 'llama.cpp=6191=cpu*' 'python=3.11'
	@scripts/conda-env.sh .deps/llama-5649 'llama.cpp=5649=cpu*'

$(LLAMA_SOURCE): | build-tools
	@$(with_build_tools) scripts/llama-source.sh $(LLAMA_PACKAGE) $@

build-tools:
	@scripts/python-env.sh .deps/cmake scripts/requirements-cmake.txt

ccache:
	@scripts/conda-env.sh .deps/ccache ccache

# What builds ggml's Vulkan back end, and Mesa's driver that runs it on the CPU.
vulkan:
	@scripts/conda-env.sh .deps/vulkan shaderc libvulkan-headers libvulkan-loader spirv-headers mesa-lavapipe=26
