# See docs/development.md.

IMAGE ?= holdfast:$(shell sed -n 's/^appVersion: //p' charts/holdfast/Chart.yaml)
export HOLDFAST_BIN VALUES

# The AWS SDK takes minutes to build, so only what needs it gets it.
LEAN := --no-default-features
AWS ?= $(and $(VALUES),$(if $(HOLDFAST_BIN),,$(shell grep -s awsGC "$(VALUES)")))
UP_FEATURES := $(if $(AWS),,$(LEAN))
SANDBOX := --locked --example sandbox
SERVER := $(if $(HOLDFAST_BIN),,--bin holdfast)
INSTALL := tests/sandbox/install-tools.sh

.PHONY: help demo test lint up down bench image tools
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-6s %s\n", $$1, $$2 }'

demo: ## Show refusals and confirmed deletions on a throwaway control plane
	@$(INSTALL) cluster
	@cargo build $(SANDBOX) $(SERVER) $(LEAN)
	@cargo run --quiet $(SANDBOX) $(LEAN) -- demo

test: tools ## Run every test, or those whose name has FILTER
	cargo test --locked --no-fail-fast -- --test-threads=4 $(FILTER)
	$(if $(FILTER),,cargo test --locked $(LEAN) --test without_aws)

lint: ## Check formatting, Rust with and without AWS, the shell scripts and the chart
	@$(INSTALL) cluster lint
	cargo fmt --check
	cargo clippy --locked --all-targets $(LEAN) -- --deny warnings
	cargo clippy --locked --all-targets -- --deny warnings
	.local/bin/shellcheck .ci/run $(wildcard certs/*.sh tests/*/*.sh)
	.local/bin/helm lint --strict --quiet charts/holdfast

up: ## Leave a sandbox running; takes VALUES=file, HOLDFAST_BIN=path and AWS=1
	@$(INSTALL) cluster
	@cargo build $(SANDBOX) $(SERVER) $(UP_FEATURES)
	@cargo run --quiet $(SANDBOX) $(UP_FEATURES) -- up $${VALUES:+"$$VALUES"}

# The sandbox runs while .local/env exists, and holds the lock until it has stopped.
down: ## Stop that sandbox
	@rm -f .local/env
	@test ! -e .local/sandbox.lock || flock .local/sandbox.lock true

bench: ## Measure the release build against its targets, or only ROWS
	@$(INSTALL) cluster
	cargo bench --locked $(LEAN) --bench performance -- $(ROWS)

image: ## Build the container image, named IMAGE
	docker build --tag "$(IMAGE)" .

tools: ## Install what the tests run into .local, the last release included
	@$(INSTALL) cluster helm3 moto prometheus
	@tests/sandbox/build-released.sh
