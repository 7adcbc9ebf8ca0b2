# Builds, tests and demonstrates kvkeep. All that is downloaded or generated goes into .deps.

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.PHONY: build demo top-picture check test test-cuda test-deps bench lint need-cargo FORCE

include scripts/llama.mk

TEST_SERVER := $(LLAMA)/bin/llama-server
VALKEY := .deps/valkey
MOONCAKE := .deps/mooncake
TEST_MODELS := plain plain-other plain-lora plain-cvec yarn moe mla smollm2
TEST_MODELS += swa all-swa hybrid hybrid-lora hybrid-swa recurrent agent
TEST_MODELS += $(addprefix rope-,factors linear partial sparse sections interleaved)
TEST_MODELS += $(addprefix rope-,single single-sections expanded normed tempered absolute)
TEST_MODELS += $(addprefix shape-,sinks chunked shared granite rwkv)
TEST_MODELS += $(addprefix projector-,whole mrope audio)
TEST_MODELS += $(addprefix nan-,plain swa recurrent)
TEST_MODELS += $(addprefix lasting-,plain plain-lora hybrid swa)
TEST_MODELS += $(addprefix draft-,full swa hybrid mtp-full mtp-swa mtp-chain mtp-sliding mtp-local)
TEST_MODELS += $(addprefix draft-,eagle3 dflash dflash-swa dflash-local assistant)
PYTHON := .deps/venv/bin/python
LINTERS := .deps/linters/bin

# The demo's settings. BENCH_ARGS goes to `kvkeep bench agents`.
MODEL ?= .deps/models/smollm2.gguf
LLAMA_SERVER ?= $(or $(shell command -v llama-server),$(TEST_SERVER))
BENCH_ARGS ?=

# The project's files whose names match a pattern.
sources = $(shell find . \( -name '.?*' -o -name target \) -prune -o -name '$(1)' -print)

build: need-cargo
	cargo build --release --locked

demo: need-cargo $(filter .deps/%,$(LLAMA_SERVER) $(MODEL))
	cargo run --release --locked --package kvkeep -- \
	    bench agents --llama-server "$(LLAMA_SERVER)" --model "$(MODEL)" $(BENCH_ARGS)

# It needs tmux.
top-picture: need-cargo $(TEST_SERVER) .deps/models/smollm2.gguf
	cargo build --release --locked --package kvkeep
	python3 scripts/top_picture.py target/release/kvkeep $(TEST_SERVER) .deps/models/smollm2.gguf docs/top.svg

# For everyday work: the engine, the table without its slowest device, and the main promises.
check: need-cargo test-deps
	cargo test --workspace --locked --test kernels --test store --test table -- --skip on_vulkan
	cargo test --workspace --locked --test e2e -- exports:: guards:: restore:: stored:: checkpoints::a_ \
	    --skip on_every_device --skip 4000_tokens

# `cargo test` includes the other tests of `test-cuda`.
test: need-cargo test-deps check-fatbin check-header check-bindings test-cust test-rust-api test-gpu-bundle
	cargo test --workspace --locked

test-cuda: need-cargo test-deps check-fatbin test-cuda-kernels test-cust
	cargo test --locked --package kvkeep-tests cuda::

test-deps: llama older-llamas $(VALKEY) $(MOONCAKE) $(TEST_MODELS:%=.deps/models/%.gguf)
test-deps: .deps/prometheus/bin/python
test-deps: $(patsubst %,.deps/models/uncached-%.gguf,encoder encoder-decoder pooled non-causal)

bench: .deps/models/conversation.gguf .deps/models/draft-hybrid.gguf $(VALKEY) $(MOONCAKE)
bench: export KVKEEP_BENCH_LLAMA := $(CURDIR)/.deps/llama
bench: export KVKEEP_BENCH_MODEL := $(CURDIR)/.deps/models/qwen7b-shape.gguf
bench: need-cargo $(TEST_SERVER) .deps/models/smollm2.gguf .deps/models/qwen7b-shape.gguf
	cargo bench --locked --package kvkeep-benches

lint: need-cargo lint-rust-api cuda-stub $(PYTHON) $(LINTERS)/python
	cargo fmt --all --check
	$(WITH_CUDA_STUB) cargo clippy --workspace --all-targets --features kvkeep-cust/cust \
	    --features kvkeep-fuzz/libfuzzer --locked -- -D warnings
	$(LINTERS)/ruff format --check $(call sources,*.py)
	$(LINTERS)/ruff check $(call sources,*.py)
	$(LINTERS)/mypy --python-executable $(PYTHON) $(call sources,*.py)
	$(LINTERS)/shellcheck .ci/run $(call sources,*.sh)

need-cargo:
	@command -v cargo >/dev/null || { echo "cargo is not on PATH: install Rust with rustup" >&2; exit 1; }
	@command -v cc >/dev/null || { echo "cc is not on PATH: install gcc or clang, which Rust links with" >&2; exit 1; }

$(TEST_SERVER): llama

# Only the scripts can tell a finished environment from an interrupted one, so they always run.
$(VALKEY): FORCE
	@scripts/conda-env.sh $@ 'valkey-server=9'

# The wheel looks among its own libraries first, so the system needs none of these.
$(MOONCAKE): FORCE
	@scripts/conda-env.sh $@-libraries rdma-core libnuma
	@scripts/python-env.sh $@ scripts/requirements-mooncake.txt
	@for name in ibverbs numa nl-3 nl-route-3; do \
	    ln -sf "$$(realpath $@-libraries)"/lib/lib$$name.so.* $@/lib/python3*/site-packages/mooncake_*.libs/ || exit; done

$(PYTHON): FORCE
	@scripts/python-env.sh .deps/venv scripts/requirements.txt

.deps/prometheus/bin/python: FORCE
	@scripts/python-env.sh .deps/prometheus scripts/requirements-metrics.txt

$(LINTERS)/python: FORCE
	@scripts/python-env.sh .deps/linters scripts/requirements-lint.txt

.deps/models/smollm2.gguf: scripts/convert_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/convert_model.py HuggingFaceTB/SmolLM2-135M-Instruct $@

.deps/models/conversation.gguf: scripts/conversation_model.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/conversation_model.py $@

.deps/models/uncached-%.gguf: scripts/uncached_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/uncached_model.py $* $@

.deps/models/rope-%.gguf: scripts/rope_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/rope_model.py $* $@

.deps/models/shape-%.gguf: scripts/shape_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/shape_model.py $* $@

.deps/models/draft-%.gguf: scripts/draft_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/draft_model.py $* $@

.deps/models/agent.gguf: scripts/agent_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/agent_model.py agent $@

.deps/models/nan-%.gguf: scripts/nan_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/nan_model.py $* $@

.deps/models/lasting-%.gguf: scripts/lasting_model.py scripts/model_command.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/lasting_model.py $* $@

.deps/models/projector-%.gguf: scripts/projector_model.py scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/projector_model.py $* $@

.deps/models/%.gguf: scripts/random_model.py scripts/gguf_file.py | $(PYTHON)
	$(PYTHON) scripts/random_model.py $* $@

include benches/serve/serve.mk
include cuda/cuda.mk
include install/install.mk
include fuzz/fuzz.mk
include tests/gpu-bundle/bundle.mk
include ffi/header.mk
include rust/bindings.mk
include rust/rust.mk
include tests/ways/ways.mk
