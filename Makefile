VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

.PHONY: demo test test-long test-gpu test-newest test-oldest resolve-arm lint

demo: $(INSTALLED)
	$(BIN)/tma-transpose demo

# The tests that need a GPU are skipped where there is none.
test: $(INSTALLED)
	$(BIN)/pytest -n auto -m "not profiler and not long"

test-long: $(INSTALLED)
	$(BIN)/pytest -n auto -m "not profiler and long"

# Everything, and it fails where there is no GPU. Each profiler takes minutes, so no worker is handed several at once.
# The counters run alone, since other processes add to them.
test-gpu: $(INSTALLED)
	$(BIN)/pytest -n auto --require-gpu -m "not profiler"
	$(BIN)/pytest -n auto --require-gpu -m profiler --maxschedchunk 1 -k "not wavefronts"
	$(BIN)/pytest --require-gpu -m profiler -k wavefronts

# The two ends of the range of torch, with no nvFuser. Only the emulator has a compiler: the product would take CXX.
test-newest: .venv-newest/installed
	CXX=no-compiler .venv-newest/bin/pytest -n auto -m "not profiler"

test-oldest: .venv-oldest/installed
	CXX=no-compiler .venv-oldest/bin/pytest -n auto tests/runtime tests/pytorch tests/kernels/test_rendering.py

resolve-arm: $(INSTALLED)
	for python in 3.10 3.13; do \
		$(BIN)/uv pip compile pyproject.toml --extra nvfuser --only-binary :all: --quiet \
			--python-platform aarch64-manylinux_2_28 --python-version $$python | grep '^torch==' || exit 1; \
	done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# 3.12 is the newest Python for which nvFuser has a wheel.
$(INSTALLED): SETUP = 3.12 dev
.venv-newest/installed: SETUP = 3.13 newest
.venv-oldest/installed: SETUP = 3.10 oldest

$(INSTALLED) .venv-newest/installed .venv-oldest/installed: pyproject.toml
	test -x $(@D)/bin/python || scripts/make_venv.sh $(@D) $(word 1,$(SETUP))
	$(@D)/bin/python -m pip install --quiet --editable ".[$(word 2,$(SETUP))]"
	touch $@
