SCRIPTS = .ci/run deploy/install deploy/install-deps deploy/package deploy/debian/p* lab/tests/e2e/systemctl
CLIPPY = MAKEFLAGS= chrt --idle 0 cargo clippy --quiet --target-dir target/lint --workspace --locked

.PHONY: build deb demo install lint run-tests soak test test-deps test-install

build:
	deploy/install-deps
	cargo build --release --locked

deb: build
	deploy/package

demo: test-deps build
	target/release/senic-demo

install:
	deploy/install

soak: test-deps build
	target/release/senic-soak

# The tests wait for much of their time, so the lints run beside them, on what CPU is left over.
test: test-deps
	cargo build --workspace --all-targets --locked --features dpdk
	$(MAKE) --no-print-directory --jobs 2 --keep-going lint run-tests

lint:
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	$(CLIPPY) --all-targets --features dpdk -- -D warnings
	$(CLIPPY) -- -D warnings

run-tests:
	MAKEFLAGS= cargo test --workspace --locked --features dpdk --no-fail-fast

test-deps:
	deploy/install-deps --test

# It builds what is committed once more, which takes too long for `test`.
test-install: test-deps
	cargo test --locked -p senic-lab --test e2e -- --ignored cargo_install
