CARGO ?= cargo
CARGO_TARGET_DIR ?= target
FUZZ_SECONDS ?= 60
PREFIX ?= /usr/local
PROFILE ?= release

# Nothing that is run from here opens a port beyond loopback, unless it has network namespaces of its own.
export NEARWIRE_INTERFACES ?= lo

BUILT = $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
# Only bash expands the tilde in `make install PREFIX=~/.local`.
ROOT = $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))
VERSION = $(shell sed -n '/^version = /{s/[^0-9.]//gp;q}' Cargo.toml)
SONAME = libnearwire.so.0
PRIVATE_LIBS = -lhwloc -ludev -libverbs -lpthread -ldl -lm
FILL_IN = sed -e 's/@VERSION@/$(VERSION)/' -e 's/@SONAME@/$(SONAME)/' -e 's/@PRIVATE_LIBS@/$(PRIVATE_LIBS)/'
# The tests share one set of features, because each other set would build the crate again.
FEATURES = $(if $(filter dev,$(PROFILE)),--all-features,--features capi$(comma)libfabric$(comma)ucp)
comma = ,
TEST = $(CARGO) test --locked --all-features --no-fail-fast
TEST_TREE = $(CARGO_TARGET_DIR)/installed
C_SOURCES = $(wildcard benches/*.c benches/*/*.c examples/c/*.c examples/c/*.cpp tests/*/*.c tests/*/*/*.c tests/gpu/stand_in/*.cpp)

.PHONY: build library demo test test-install test-guest test-hardware test-gpu test-full soak soak-guest sanitize \
	check-cuda check-orderings header fuzz lint-fuzz mutants bench bench-instructions bench-guest install deb lint help

build: ## Build the Rust library and the command
	@scripts/prerequisites build
	$(CARGO) build --release --locked

library: ## Build the command, the C library, libucp and the libfabric provider
	@scripts/prerequisites library
	$(CARGO) build --locked --profile $(PROFILE) $(FEATURES) --bins --example nearwire-c
	$(CARGO) rustc --locked --profile $(PROFILE) $(FEATURES) --example nearwire-c -- \
		-C link-arg=-Wl,-soname,$(SONAME)
	install -D "$(BUILT)/examples/libnearwire_c.so" "$(BUILT)/libfabric/libnearwire-fi.so"
	ln -sf examples/libnearwire_c.so "$(BUILT)/$(SONAME)"
	scripts/build-libucp "$(BUILT)/ucp"

demo: build ## Run two ranks over a range of sizes
	"$(CARGO_TARGET_DIR)/release/nearwire" demo

test: ## Run the tests, those in the emulated guest included
	@scripts/prerequisites test
	scripts/with-launchers $(TEST)
	@$(MAKE) --no-print-directory test-install
	@scripts/test-devices guest

test-install: ## Install to a scratch tree, and run C and C++ programs that are built from it
	@scripts/prerequisites test
	rm -rf "$(TEST_TREE)"
	@$(MAKE) --no-print-directory install PROFILE=dev PREFIX="$(TEST_TREE)" DESTDIR=
	scripts/test-installed "$(TEST_TREE)"

test-guest: ## Run the RDMA and NUMA tests, or those that match FILTER, in an emulated guest
	@scripts/prerequisites test
	@scripts/test-devices guest $(FILTER)

test-hardware: ## Run the RDMA tests, or those that match FILTER, on this machine's own devices
	@scripts/prerequisites test
	@scripts/test-devices hardware $(FILTER)

test-gpu: ## Check and time the puts of kernels, and check libucp's staging, on GPU 0
	@scripts/prerequisites test
	scripts/with-cuda gpu sh -c '$(TEST) --test gpu -- --test-threads 1 && $(CARGO) bench --locked --bench gpu'
	scripts/with-cuda gpu scripts/with-launchers sh -c '$(CARGO) build --locked --all-features --example nearwire-c && \
		$(TEST) --test mpi gpu_memory'

test-full: ## Run the slow tests too; they need 9 GiB of memory
	@scripts/prerequisites test
	scripts/with-launchers $(TEST) -- --include-ignored
	@$(MAKE) --no-print-directory test-install check-cuda
	@scripts/test-devices guest --include-ignored
	scripts/test-deb "$(TEST_TREE)"
	scripts/test-two-guests "$(TEST_TREE)/bin/nearwire"
	scripts/with-launchers scripts/test-mpi-guests "$(TEST_TREE)/bin/nearwire"
	scripts/with-launchers scripts/test-check-guests "$(TEST_TREE)/bin/nearwire"
	scripts/check-orderings

soak: ## Run 16 processes for SOAK_SECONDS, while ranks are killed, stopped and restarted
	@scripts/prerequisites test
	SOAK_SECONDS=$(or $(SOAK_SECONDS),1200) $(TEST) --test soak -- --nocapture

soak-guest: ## The same over RDMA in the guest, with rails flapping
	@scripts/prerequisites test
	@SOAK_SECONDS=$(or $(SOAK_SECONDS),300) scripts/test-devices guest --nocapture

sanitize: ## Run the tests under AddressSanitizer and ThreadSanitizer; it needs rustup's rust-src
	@scripts/prerequisites test
	scripts/with-launchers scripts/sanitize address
	scripts/with-launchers scripts/sanitize thread

check-cuda: ## Compile every kernel at every level with NVRTC; it needs no GPU
	@scripts/prerequisites test
	scripts/with-cuda nvrtc $(TEST) --test gpu compiled::

header: ## Write include/nearwire.h again
	WRITE_HEADER=1 $(TEST) --test header

check-orderings: ## Weaken each atomic ordering in turn, and see loom object
	@scripts/prerequisites build
	scripts/check-orderings

fuzz: ## Run each fuzz target, or those in FUZZ_TARGETS, for FUZZ_SECONDS
	@scripts/prerequisites fuzz
	scripts/fuzz "$(FUZZ_SECONDS)" $(FUZZ_TARGETS)

lint-fuzz: ## Lint the fuzz targets, and their part of the library
	@scripts/prerequisites library
	$(CARGO) fmt --check --manifest-path fuzz/Cargo.toml
	$(CARGO) clippy --locked --lib --all-features -- --cfg fuzzing -D warnings
	RUSTFLAGS="--cfg fuzzing" $(CARGO) clippy --manifest-path fuzz/Cargo.toml \
		--no-default-features -- -D warnings

mutants: ## Mutate src/protocol, and see its tests object
	scripts/mutants

bench bench-instructions bench-guest: FEATURES += --features tokio

bench: library ## Compare with UCX, Open MPI and the machine's limits; BENCH_ARGS=--help lists the options
	@scripts/prerequisites bench
	scripts/with-launchers $(CARGO) bench --locked $(FEATURES) --bench compare -- $(BENCH_ARGS)
	$(if $(BENCH_ARGS),,@$(MAKE) --no-print-directory bench-guest)
	$(if $(BENCH_ARGS),,$(CARGO) bench --locked $(FEATURES) --bench growth)
	$(if $(BENCH_ARGS),,$(CARGO) bench --locked --features sim --bench simulation)
	$(if $(BENCH_ARGS),,@$(MAKE) --no-print-directory bench-instructions)

bench-instructions: library ## Count the instructions of short messages, or of those in CASES, beside UCX's
	@scripts/prerequisites bench
	$(CARGO) bench --locked $(FEATURES) --bench instructions -- $(CASES)

bench-guest: library ## Measure messages and collectives over rate-limited rails, in an emulated guest
	@scripts/prerequisites guest
	scripts/bench-rails "$(BUILT)/nearwire" $(or $(UCX_PERFTEST),$(wildcard $(CARGO_TARGET_DIR)/bench/ucx-env/bin/ucx_perftest))
	scripts/with-launchers scripts/bench-collectives "$(BUILT)/nearwire"

install: library ## Install the command, C library, libucp and provider under PREFIX, staged in DESTDIR if that is set
	install -D -m 755 -t "$(ROOT)/bin" "$(BUILT)/nearwire"
	install -D -m 755 -t "$(ROOT)/lib/libfabric" "$(BUILT)/libfabric/libnearwire-fi.so"
	install -D -m 755 -t "$(ROOT)/lib/nearwire" "$(BUILT)/ucp/libucp.so.0"
	install -m 755 "$(BUILT)/examples/libnearwire_c.so" "$(ROOT)/lib/libnearwire.so.$(VERSION)"
	install -m 644 "$(BUILT)/examples/libnearwire_c.a" "$(ROOT)/lib/libnearwire.a"
	ln -sf libnearwire.so.$(VERSION) "$(ROOT)/lib/$(SONAME)"
	ln -sf $(SONAME) "$(ROOT)/lib/libnearwire.so"
	install -D -m 644 -t "$(ROOT)/include" include/*
	install -d "$(ROOT)/lib/pkgconfig" "$(ROOT)/lib/cmake/nearwire"
	$(FILL_IN) packaging/nearwire.pc >"$(ROOT)/lib/pkgconfig/nearwire.pc"
	$(FILL_IN) packaging/nearwire-config.cmake >"$(ROOT)/lib/cmake/nearwire/nearwire-config.cmake"
	$(FILL_IN) packaging/nearwire-config-version.cmake >"$(ROOT)/lib/cmake/nearwire/nearwire-config-version.cmake"
	install -d "$(ROOT)/share/bash-completion/completions"
	"$(BUILT)/nearwire" completions bash >"$(ROOT)/share/bash-completion/completions/nearwire"
	install -D -m 644 -t "$(ROOT)/share/doc/nearwire" LICENSE-APACHE LICENSE-MIT

deb: ## Make a Debian package of all that `make install` installs
	@scripts/prerequisites deb
	rm -rf "$(CARGO_TARGET_DIR)/deb"
	@$(MAKE) --no-print-directory install PREFIX="$(CARGO_TARGET_DIR)/deb" DESTDIR=
	scripts/build-deb "$(CARGO_TARGET_DIR)/deb" $(VERSION) "$(CARGO_TARGET_DIR)"

lint: ## Check the format, lints, documentation, scripts and C
	@scripts/prerequisites lint
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets --all-features -- -D warnings
	$(CARGO) clippy --locked --lib --no-default-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --no-deps --all-features --lib
	scripts/check-api
	shellcheck .ci/run scripts/*
	pyflakes3 tests/c
	$(if $(C_SOURCES),cppcheck --quiet --error-exitcode=1 --inline-suppr \
		--enable=warning --enable=performance --enable=portability $(C_SOURCES))

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile
