SCRIPTS = .ci/run deploy/install deploy/install-deps

.PHONY: build demo install test test-deps

build:
	deploy/install-deps
	cargo build --release --locked

demo: test-deps build
	target/release/senic-demo

install:
	deploy/install

test: test-deps
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	cargo clippy --workspace --all-targets --locked --features dpdk -- -D warnings
	cargo clippy --workspace --locked -- -D warnings
	cargo build --workspace --all-targets --locked --features dpdk
	cargo test --workspace --locked --features dpdk --no-fail-fast

test-deps:
	deploy/install-deps --test
