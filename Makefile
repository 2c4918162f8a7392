SCRIPTS = .ci/run deploy/install-deps

.PHONY: build demo test test-deps

build:
	deploy/install-deps
	cargo build --release --locked

demo: test-deps build
	target/release/senic-demo

test: test-deps
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo test --workspace --locked --no-fail-fast

test-deps:
	deploy/install-deps --test
