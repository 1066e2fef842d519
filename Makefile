# `make demo` and `make test` need only Python 3.10+ and make. Environments are kept outside the checkout.
PYTHON ?= python3
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tensortap
BIN := $(CACHE)/environments/pytorch/bin
PEER := $(CACHE)/peer
WHEELS := $(CACHE)/wheels
PYTEST := -m pytest -q -n 2 --dist worksteal
# A command that runs its arguments beside a Docker engine with no network, such as `.ci/docker-sandbox run`.
ENGINE ?=

# $(call environment,NAME,GROUPS,MORE_ROWS) follows the row NAME of the table of pins.
environment = PYTHON="$(PYTHON)" scripts/environment "$(CACHE)/environments/$(1)" "$(strip $(1) $(3))" $(2)

.PHONY: help demo environments versions peer test test-all test-rest test-versions lint format bench check-gpu

help:
	@echo "make demo      train a small model under tensortap, and show what was recorded"
	@echo "make test      run the tests of the core and of PyTorch"
	@echo "make test-all  run all tests: also other frameworks and versions, S3, Docker and a browser"
	@echo "make lint      run ruff, mypy and import-linter"
	@echo "make format    format the code"
	@echo "make bench     measure the overhead of recording"
	@echo "make check-gpu check recording on a CUDA GPU, and measure its overhead there"

demo:
	@$(call environment,pytorch,demo)
	@"$(BIN)/python" examples/digits/launch.py

# The tests run in the first, and start scripts in the others.
# Little of the sagemaker package is ever imported. To pip, NO_COMPILE=0 means not to compile.
environments:
	@$(call environment,pytorch,test-all)
	@$(call environment,tensorflow,test-tensorflow,jax pytorch)
	@$(call environment,tensorflow-estimator)
	@$(call environment,mxnet)
	@$(call environment,jax,demo,flax)
	@$(call environment,boosting,demo)
	@$(call environment,ray,demo,pytorch)
	@$(call environment,trackers,test-trackers,pytorch)
	@PIP_NO_COMPILE=0 $(call environment,sagemaker)
	@PIP_NO_COMPILE=0 $(call environment,sagemaker-v2)

# The two ends of PyTorch's supported range. These need micromamba.
versions:
	@$(call environment,pytorch-oldest,test)
	@$(call environment,pytorch-newest,test)

# The real smdebug, which the benchmarks and the differential test run beside us.
peer:
	@cmp -s benchmarks/smdebug-requirements.txt "$(PEER)/.installed" || { "$(PYTHON)" -m venv --clear "$(PEER)" && \
	  "$(PEER)/bin/python" -m pip install --quiet -r benchmarks/smdebug-requirements.txt && \
	  cp benchmarks/smdebug-requirements.txt "$(PEER)/.installed"; }

# tests/support/tiers.py says which tests are in which tier.
test:
	@$(call environment,pytorch,test)
	"$(BIN)/python" $(PYTEST) --tier quick

test-all: test test-rest

test-rest: test-versions environments peer $(if $(ENGINE),wheels-pytorch wheels-tensorflow wheels-mxnet wheels-xgboost)
	"$(BIN)/python" $(PYTEST) --tier slow
	$(if $(ENGINE),TENSORTAP_TEST_WHEELS="$(WHEELS)" $(ENGINE)) "$(BIN)/python" $(PYTEST) --tier docker

test-versions: versions
	"$(CACHE)/environments/pytorch-oldest/bin/python" $(PYTEST) --tier versions
	"$(CACHE)/environments/pytorch-newest/bin/python" $(PYTEST) --tier versions

lint:
	@$(call environment,pytorch,test-all lint)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --cache-dir "$(CACHE)/mypy"
	"$(BIN)/lint-imports" --no-cache

format:
	@$(call environment,pytorch,lint)
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

bench: environments peer
	@$(call environment,profilers,,pytorch)
	"$(BIN)/python" benchmarks/overhead.py --by-hand --smdebug "$(PEER)/bin/python"
	"$(BIN)/python" benchmarks/profiling/peers.py "$(CACHE)/environments/profilers/bin/python"
	"$(BIN)/python" benchmarks/footprint.py
	"$(BIN)/python" -m benchmarks.scale --smdebug "$(PEER)/bin/python"
	"$(CACHE)/environments/tensorflow/bin/python" benchmarks/other_frameworks.py keras keras-xla
	"$(CACHE)/environments/mxnet/bin/python" benchmarks/other_frameworks.py mxnet mxnet-hybridized
	"$(CACHE)/environments/jax/bin/python" benchmarks/other_frameworks.py jax jax-waiting
	"$(CACHE)/environments/boosting/bin/python" benchmarks/boosting/overhead.py

# The pinned PyTorch may have no CUDA, so this uses $(PYTHON), in which your own PyTorch and tensortap are installed.
check-gpu:
	"$(PYTHON)" benchmarks/check_gpu.py

# What `tensortap build FRAMEWORK --wheels` needs. Kept until the requirements change, so that Docker's cache holds.
wheels-%: environments
	@inputs="$$(cksum <pyproject.toml) $$(scripts/pins $*)"; \
	[ "$$(cat "$(WHEELS)/$*/.inputs" 2>/dev/null)" = "$$inputs" ] || { \
	  rm -rf "$(WHEELS)/$*" && \
	  "$(BIN)/python" -m pip wheel --quiet --wheel-dir "$(WHEELS)/$*" ".[$*]" $$(scripts/pins $*) && \
	  echo "$$inputs" >"$(WHEELS)/$*/.inputs"; }
