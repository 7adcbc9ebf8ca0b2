# The bundle for a GPU machine. Paths are relative to the repository's root.

GPU_BUNDLE := target/gpu-bundle

.PHONY: gpu-bundle test-gpu-bundle

gpu-bundle: need-cargo cuda-stub $(LLAMA_SOURCE) $(PYTHON)
	$(WITH_CUDA_STUB) tests/gpu-bundle/assemble.sh $(LLAMA_SOURCE) $(PYTHON) $(GPU_BUNDLE)

test-gpu-bundle: gpu-bundle llama-next
	tests/gpu-bundle/rehearse.sh $(GPU_BUNDLE) $(LLAMA_NEXT) $(PYTHON)
