PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python --constraint requirements.lock
SCENES := gym-aloha gym-pusht

.PHONY: demo test lint installs browser opengl lock lerobot

demo: .venv/.train
	$(BIN)/kinelex demo --out out/demo

test: .venv/.dev browser opengl
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.core: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock uv
	$(INSTALL) --editable .
	touch $@

.venv/.train: .venv/.core
	$(INSTALL) --editable ".[train]"
	touch $@

# Without their dependencies: openpi-client pins NumPy below 2, and the others want packages with no build for 3.14.
.venv/.dev: .venv/.core
	$(INSTALL) --editable ".[vla,sim,serve,export,ray,dev]"
	$(INSTALL) --no-deps openpi-client dm-control $(SCENES)
	touch $@

# The tests use the Chromium or Chrome on PATH, or else Playwright's own.
browser: .venv/.dev
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get; then apt-get update -qq && apt-get install -y -qq chromium; \
	else $(BIN)/playwright install chromium; fi

# MuJoCo renders through EGL. Where that is missing and cannot be installed, the tests that render skip.
opengl:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! ldconfig -p | grep -q libEGL_mesa; then \
	apt-get update -qq && apt-get install -y -qq libegl1 libgl1-mesa-dri; fi

# Installs a git URL, and the wheel with each extra alone, each in a new environment.
installs: .venv/.dev
	$(BIN)/pytest -m installs tests/test_release.py

lock: .venv/.dev
	$(BIN)/python -m pip freeze --exclude-editable > requirements.lock

# Checks the plugin against real LeRobot, which does not run on Python 3.14: about 6 GB.
# diffusers, for LeRobot's diffusion policy, pins huggingface-hub below what transformers needs.
LEROBOT_PYTHON ?= python3.12
LEROBOT_VENV ?= .venv/lerobot
lerobot:
	test -d $(LEROBOT_VENV) || $(LEROBOT_PYTHON) -m venv --upgrade-deps $(LEROBOT_VENV)
	$(LEROBOT_VENV)/bin/python -m pip install --quiet pytest "lerobot[training,feetech]" --editable ".[train,sim]" --editable plugins/lerobot
	$(LEROBOT_VENV)/bin/python -m pip install --quiet --no-deps "diffusers<0.40" importlib_metadata zipp $(SCENES)
	$(LEROBOT_VENV)/bin/python -m pytest plugins/lerobot/tests
