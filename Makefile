SCRIPTS = .ci/run deploy/install deploy/install-deps deploy/package deploy/debian/p* lab/build-releases \
	lab/fetch-mpi lab/fetch-promtool lab/fetch-python-tools lab/guest/* lab/tests/e2e/systemctl
CLIPPY = MAKEFLAGS= chrt --idle 0 cargo clippy --quiet --target-dir target/lint --workspace --locked
PYTHON_TOOLS = target/python/bin
PYTHON_SOURCES = python/senic bench/src/python
TEST = cargo test --workspace --locked --features dpdk

.PHONY: build build-tests deb demo fetch-kernels install lint run-tests simulate soak test test-deps \
	test-drivers test-install test-mpi wheel

build:
	deploy/install-deps
	cargo build --release --locked

deb: build
	deploy/package

wheel:
	lab/fetch-python-tools
	rm -rf target/wheels
	$(PYTHON_TOOLS)/maturin build --release --manifest-path python/Cargo.toml --out target/wheels

demo: test-deps build
	target/release/senic-demo

install:
	deploy/install

soak: test-deps build
	cargo build --workspace --all-targets --locked --features dpdk
	$(TEST) --test e2e -- --ignored cluster:: copy:: scale:: upgrade::
	target/release/senic-soak

# The tests wait for much of their time, so the lints and the simulator run beside them, on what CPU
# is left over.
test: test-deps
	$(MAKE) --no-print-directory --jobs 2 fetch-kernels build-tests
	$(MAKE) --no-print-directory --jobs 3 --keep-going lint simulate run-tests

fetch-kernels:
	lab/guest/fetch 5.10 6.12 6.18

build-tests:
	lab/build-releases
	MAKEFLAGS= cargo build --workspace --all-targets --locked --features dpdk

lint:
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	$(PYTHON_TOOLS)/ruff check --no-cache --config python/pyproject.toml $(PYTHON_SOURCES) python/tests
	$(PYTHON_TOOLS)/ruff format --no-cache --config python/pyproject.toml --check $(PYTHON_SOURCES) python/tests
	$(PYTHON_TOOLS)/mypy --strict --cache-dir target/mypy $(PYTHON_SOURCES)
	$(CLIPPY) --all-targets --features dpdk -- -D warnings
	$(CLIPPY) -- -D warnings

run-tests:
	MAKEFLAGS= $(TEST) --exclude senic-sim --no-fail-fast

simulate:
	MAKEFLAGS= chrt --idle 0 $(TEST) --test sim --test endpoint_memory --no-fail-fast

# Every row of the table in docs/nics.md, of which `test` runs a few.
test-drivers: test-deps
	lab/guest/fetch 5.10 6.1 6.12 6.18
	cargo build --workspace --all-targets --locked --features dpdk
	$(TEST) --test e2e -- --include-ignored drivers:: modes:: pci:: routing:: systemd::

# Three MPIs and other people's MPI programs on the libfabric provider, of which `test` runs a few.
test-mpi: test-deps
	deploy/install-deps --mpi
	lab/fetch-mpi
	lab/build-releases
	cargo build --workspace --all-targets --locked --features dpdk
	$(TEST) --test e2e -- --include-ignored libfabric:: mpi::

test-deps:
	deploy/install-deps --test
	lab/fetch-promtool
	lab/fetch-python-tools

# It builds what is committed once more, which takes too long for `test`.
test-install: test-deps wheel
	cargo build --workspace --all-targets --locked --features dpdk
	$(TEST) --test e2e -- --ignored cargo_install python::
