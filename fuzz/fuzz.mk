# Fuzzes every parser under AddressSanitizer. Paths are relative to the repository's root.

FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
CARGO_FUZZ := .deps/cargo-fuzz/bin/cargo-fuzz

.PHONY: fuzz

# Sanitizers are not a stable feature of Rust yet. No input is large enough to need 16 MiB at once.
fuzz: need-cargo $(CARGO_FUZZ)
	for target in $(FUZZ_TARGETS); do \
	    RUSTC_BOOTSTRAP=1 $(CARGO_FUZZ) run --dev --features libfuzzer --codegen-units 16 \
	        --target-dir target/fuzz $$target -- \
	        -max_total_time=$(FUZZ_SECONDS) -malloc_limit_mb=16 -timeout=30 || exit; \
	done

$(CARGO_FUZZ):
	cargo install --locked --debug --root .deps/cargo-fuzz cargo-fuzz@0.13.2
