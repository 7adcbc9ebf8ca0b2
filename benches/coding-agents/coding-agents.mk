# The figures in docs/agents.md. BENCH_ARGS goes to measure.py.

.PHONY: bench-coding-agents

CODING_AGENTS := @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5
# Outside the repository, since the agents read instructions from the folders above their project.
CODING_AGENTS_DIR ?= /var/tmp/kvkeep-coding-agents

.deps/models/qwen-tokens.gguf: benches/coding-agents/qwen_model.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON) $(LLAMA_SOURCE)
	PYTHONPATH=scripts $(PYTHON) $< $(LLAMA_SOURCE) $@

# It needs npm, iproute2 and user namespaces.
bench-coding-agents: build $(TEST_SERVER) .deps/models/qwen-tokens.gguf
	npm install --prefix "$(CODING_AGENTS_DIR)" --no-audit --no-fund $(CODING_AGENTS)
	cc -shared -fPIC -I $(LLAMA)/include tests/c/count_only.c benches/coding-agents/dictate.c -o target/dictate.so
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
	    python3 benches/coding-agents/measure.py --kvkeep target/release/kvkeep \
	    --llama-server $(TEST_SERVER) --model .deps/models/qwen-tokens.gguf --preload target/dictate.so \
	    --agents "$(CODING_AGENTS_DIR)/node_modules/.bin" --out "$(CODING_AGENTS_DIR)/out" $(BENCH_ARGS)
