# The bundle for a GPU machine. Paths are relative to the repository's root.

GGML_CUDA := .deps/ggml-cuda
assemble = $(WITH_CUDA_STUB) tests/gpu-bundle/assemble.sh $(LLAMA) $(PYTHON)

.PHONY: gpu-bundle test-gpu-bundle ggml-cuda

gpu-bundle: need-cargo cuda-stub llama ggml-cuda $(PYTHON)
	$(assemble) target/gpu-bundle $(GGML_CUDA)/bin/libggml-cuda.so

ggml-cuda: $(LLAMA_SOURCE) build-tools ccache
	$(with_build_tools) tests/gpu-bundle/build-ggml-cuda.sh $(LLAMA_SOURCE) $(GGML_CUDA)

# A rehearsal needs no CUDA back end.
test-gpu-bundle: need-cargo cuda-stub llama $(PYTHON)
	$(assemble) target/cpu-bundle
	tests/gpu-bundle/rehearse.sh target/cpu-bundle $(PYTHON)
