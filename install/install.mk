# Installing. Paths are relative to the repository's root.

PREFIX ?= /usr/local
DESTDIR ?=
# The libraries' folder under PREFIX, such as lib64.
LIBDIR ?= lib

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
# Not every shell expands `PREFIX=~/.local`.
ROOT = $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))
ROOT_LIBDIR = $(patsubst $(PREFIX)/%,%,$(LIBDIR))
DIST = kvkeep-$$($(TARGET_DIR)/release/kvkeep --version | cut -d ' ' -f 2)-$$(uname -m)-linux

.PHONY: install uninstall dist build-command

# Root seldom has Cargo, so `sudo make install` takes what `make` has built.
build-command:
	@if command -v cargo >/dev/null || [ ! -x "$(TARGET_DIR)/release/kvkeep" ]; then \
	    $(MAKE) --no-print-directory need-cargo && cargo build --release --locked --package kvkeep; \
	fi

install: build-command
	install/install.sh "$(TARGET_DIR)" "$(ROOT)" "$(ROOT_LIBDIR)"

uninstall:
	cd "$(ROOT)" && rm -rf bin/kvkeep include/kvkeep.h share/kvkeep share/doc/kvkeep \
	    $(addprefix "$(ROOT_LIBDIR)"/,libkvkeep.so libkvkeep.so.0 libkvkeep.a cmake/kvkeep pkgconfig/kvkeep.pc) \
	    share/bash-completion/completions/kvkeep share/zsh/site-functions/_kvkeep \
	    share/fish/vendor_completions.d/kvkeep.fish share/man/man1/kvkeep.1 share/man/man1/kvkeep-*.1

# A tarball of all that `install` installs, which works wherever it is unpacked.
dist: build-command
	name=$(DIST) && rm -rf "dist/$$name" && \
	    install/install.sh "$(TARGET_DIR)" "dist/$$name" lib && \
	    tar -C dist --owner=0 --group=0 --sort=name -czf "dist/$$name.tar.gz" "$$name" && \
	    rm -r "dist/$$name" && echo "dist/$$name.tar.gz"
