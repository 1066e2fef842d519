# Needs only Python 3.10+ and make. Environments are kept outside the checkout, one for each framework.
PYTHON ?= python3
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tensortap
BIN := $(CACHE)/environments/pytorch/bin
PEER := $(CACHE)/peer
WHEELS := $(CACHE)/wheels
PYTEST := "$(BIN)/python" -m pytest -q -n 2 --dist worksteal
# A command that runs its arguments beside a Docker engine with no network, such as `.ci/docker-sandbox run`.
ENGINE ?=

# For the sagemaker package, little of which is ever imported. To pip, NO_COMPILE=0 means not to compile.
QUICKLY := PIP_NO_COMPILE=0 PIP_CONSTRAINT="$${PIP_CONSTRAINT:-} tests/official/constraints.txt"
# $(call environment,FRAMEWORK,GROUPS)
environment = PYTHON="$(PYTHON)" scripts/environment "$(CACHE)/environments/$(1)" $(1) $(2)

.PHONY: help demo environments peer test lint format bench

help:
	@echo "make demo    train a small model under tensortap, and show what was recorded"
	@echo "make test    run the tests"
	@echo "make lint    run ruff, mypy and import-linter"
	@echo "make format  format the code"
	@echo "make bench   measure the overhead of recording"

demo:
	@$(call environment,pytorch,demo)
	@"$(BIN)/python" examples/digits/launch.py

# One for each extra in pyproject.toml. The tests run in the first, and start scripts in the others.
environments:
	@$(call environment,pytorch,test-pytorch)
	@$(call environment,tensorflow,test-tensorflow)
	@$(call environment,tensorflow-estimator)
	@$(call environment,mxnet)
	@$(call environment,ray,demo)
	@$(QUICKLY) $(call environment,sagemaker)
	@$(QUICKLY) $(call environment,sagemaker-v2)

# The real smdebug, which the benchmarks and the differential test run beside us.
peer:
	@test -e "$(PEER)/.installed" || { "$(PYTHON)" -m venv --clear "$(PEER)" && \
	  "$(PEER)/bin/python" -m pip install --quiet -r benchmarks/smdebug-requirements.txt && touch "$(PEER)/.installed"; }

test: environments peer $(if $(ENGINE),wheels-pytorch wheels-tensorflow wheels-mxnet)
	$(PYTEST) -m "not docker"
	$(if $(ENGINE),TENSORTAP_TEST_WHEELS="$(WHEELS)" $(ENGINE)) $(PYTEST) -m docker

lint:
	@$(call environment,pytorch,test-pytorch lint)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --cache-dir "$(CACHE)/mypy"
	"$(BIN)/lint-imports" --no-cache

format:
	@$(call environment,pytorch,lint)
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

bench: environments peer
	"$(BIN)/python" benchmarks/overhead.py --by-hand --smdebug "$(PEER)/bin/python"
	"$(BIN)/python" benchmarks/footprint.py
	"$(BIN)/python" -m benchmarks.scale --smdebug "$(PEER)/bin/python"
	"$(CACHE)/environments/tensorflow/bin/python" benchmarks/other_frameworks.py keras keras-xla
	"$(CACHE)/environments/mxnet/bin/python" benchmarks/other_frameworks.py mxnet mxnet-hybridized

# What `tensortap build FRAMEWORK --wheels` needs. Kept until pyproject.toml changes, so that Docker's cache holds.
wheels-%:
	@$(call environment,$*)
	@cmp -s pyproject.toml "$(WHEELS)/$*/pyproject.toml" || { \
	  rm -rf "$(WHEELS)/$*" && \
	  "$(CACHE)/environments/$*/bin/python" -m pip wheel --quiet --wheel-dir "$(WHEELS)/$*" ".[$*]" && \
	  cp pyproject.toml "$(WHEELS)/$*/"; }
