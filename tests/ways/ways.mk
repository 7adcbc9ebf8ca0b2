# What the tests of the ways in need. Paths are relative to the repository's root.

.PHONY: llama-static
test-deps: llama-static

# Stock static libraries. Their objects, and those of the tests' own builds, come from ccache.
llama-static: llama
	@$(build_llama) .deps/llama-static all -C scripts/llama-tests.cmake -DBUILD_SHARED_LIBS=OFF
