# The C header, which is generated and committed. Paths are relative to the repository's root.

HEADER := ffi/include/kvkeep.h
# An exact version, since another might write other text.
CBINDGEN_VERSION := 0.29.4
CBINDGEN := .deps/cbindgen-$(CBINDGEN_VERSION)/bin/cbindgen
write_header = $(CBINDGEN) --quiet --config ffi/cbindgen.toml ffi/src/api/mod.rs

.PHONY: header check-header

header: $(CBINDGEN)
	$(write_header) --output $(HEADER)

check-header: $(CBINDGEN)
	@$(write_header) | diff -u $(HEADER) - || \
		{ echo "$(HEADER) is out of date: run 'make header'" >&2; exit 1; }

$(CBINDGEN):
	cargo install cbindgen --version $(CBINDGEN_VERSION) --locked --debug --root $(dir $(@D))
