# Every path here is relative, so the checkout's own path may hold spaces.
BIN := .venv/bin
INSTALLED := .venv/.installed
REHEARSAL := .rehearsal/venv
# pyenv's python3.12 runs only if that version is the selected one.
PYTHON_312 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)

.PHONY: tune test test-all test-quick lint install install-check gpu-check rehearse

tune: install
	$(BIN)/workbench tune attention

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-all: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-quick: install
	$(BIN)/python -m pytest -n 2 --dist worksteal tests/unit

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# FROM=git installs from this clone's last commit, by its URL.
install-check: install
	scripts/check_install.sh $(BIN)/python $(FROM)

# Installs nothing: a GPU machine may have no network.
gpu-check:
	"$(PYTHON)" -m workbench gpu-check

# All of gpu-check against a stand-in GPU, in the oldest supported environment. ARGS are passed on to gpu-check.
rehearse: $(REHEARSAL)/.installed
	$(REHEARSAL)/bin/python tests/rehearse.py $(ARGS)

$(REHEARSAL)/.installed: scripts/rehearsal-requirements.txt
	@"$(PYTHON_312)" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null || { \
		echo "The rehearsal needs Python 3.12. Install it, or name it: make rehearse PYTHON_312=/path/to/python" >&2; \
		exit 2; \
	}
	"$(PYTHON_312)" -m venv $(REHEARSAL)
	$(REHEARSAL)/bin/python -m pip install --disable-pip-version-check -r $<
	@touch $@

$(INSTALLED): pyproject.toml scripts/install.py
	@for python in "$(PYTHON)" python3.12 python3.11 python3.13 python3.14; do \
		if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
			exec "$$python" scripts/install.py; \
		fi; \
	done; \
	echo "Workbench needs Python 3.11 or later. Install it, or name it: make PYTHON=/path/to/python" >&2; \
	exit 2
	@touch $@
