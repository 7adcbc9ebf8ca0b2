# What the tests of the ways in need. Paths are relative to the repository's root.

.PHONY: ways-deps llama-static
test-deps: ways-deps

# conda-forge's llama-cpp-python brings b6191 with it.
ways-deps: llama-static
	@scripts/conda-env.sh .deps/llama-8606 'llama.cpp=8606=cpu*'
	@scripts/conda-env.sh .deps/llama-5649 'llama.cpp=5649=cpu*'
	@scripts/conda-env.sh .deps/llama-python 'llama-cpp-python=0.3.16' 'llama.cpp=6191=cpu*' 'python=3.11'

# Stock static libraries. The tests' own builds of the same tree find its objects in ccache.
llama-static: $(LLAMA_SOURCE) $(BUILD_TOOLS)
	@scripts/conda-env.sh .deps/ccache ccache
	@$(with_build_tools) scripts/build-llama.sh $(LLAMA_SOURCE) .deps/llama-static \
	    -C tests/ways/quick.cmake -DBUILD_SHARED_LIBS=OFF
