# `make demo` and `make test` need only Python 3.11 or later. Both install into .venv, at the locked versions.
PYTHON ?= python3
BIN := .venv/bin
# Most of what is installed is never imported, so Python compiles and keeps only what is.
QUIET := --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install $(QUIET) --constraint constraints.txt
ON_THE_OLDER_TORCH := test_simulated_card $(if $(EXHAUSTIVE),or spills) or \
	(test_tokens_and_rounds and onnxruntime and (dflash2 or qwen3_moe or qwen3_5) and not (qwen3_5_moe or mtp or vision))

.PHONY: demo test test-all test-gpu lint test-card test-dynamo test-trtllm-pins lock

demo: .venv/installed
	$(BIN)/dflash-trt demo

test: .venv/installed-for-tests
	$(BIN)/pytest -n 2 --dist loadfile

test-all: .venv/installed-for-tests
	EXHAUSTIVE=1 $(BIN)/pytest -n 2 --dist loadfile

# With the Python that it is given, which must have the dependencies, pytest and hypothesis. It installs nothing.
test-gpu:
	$(PYTHON) -m scripts.check_gpu gpu-results

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

# The authors' package pins an older torch, and works with ours. Of trl, the tests read only the chat templates.
.venv/installed-for-tests: .venv/installed
	$(INSTALL) --editable ".[test]"
	$(INSTALL) --no-deps dflash trl
	touch $@

# A venv for packages that must stay out of .venv. It finds everything else there.
.venv-%/layered: .venv/installed-for-tests
	$(BIN)/python -m venv --clear $(@D)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	touch $@

# The commands on a simulated card, under the versions that a rented GPU machine is likely to have: a CUDA build of an
# older torch with its Triton, and a Transformers that hands a CPU's tensors to fla-core.
test-card: .venv-card/layered
	.venv-card/bin/python -m pip install $(QUIET) --no-warn-conflicts torch==2.11.0 transformers==5.17.0 fla-core==0.6.2
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-card/bin/python -m pytest -k "$(ON_THE_OLDER_TORCH)" \
		tests/card tests/backends/test_reference.py tests/ops/test_compiled.py

# Needs root, for a network namespace. Dynamo asks for a simulator that it does not use here, hence --no-deps.
test-dynamo: .venv-dynamo/layered
	.venv-dynamo/bin/python -m pip install $(QUIET) --no-deps ai-dynamo==1.6.1
	.venv-dynamo/bin/python -m pip install $(QUIET) --no-warn-conflicts --requirement runtime/dynamo-requirements.txt
	DYNAMO_PYTHON=$(CURDIR)/.venv-dynamo/bin/python $(BIN)/pytest tests/serve/test_dynamo.py

# The lowest versions that pyproject.toml allows, among which are those that TensorRT-LLM 1.2.1 pins.
# The pytest plugins of the newer ones stay off.
test-trtllm-pins: .venv-pins/layered
	$(BIN)/python scripts/lowest_versions.py > .venv-pins/lowest.txt
	.venv-pins/bin/python -m pip install $(QUIET) --no-warn-conflicts --requirement .venv-pins/lowest.txt "scipy<1.17"
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-pins/bin/python -m pytest \
		-k "(test_reference and qwen3 and not qwen3_) or ragged_batch or (test_agents and not soak and not hostile)" \
		tests/backends/test_reference.py tests/backends/test_trtllm.py tests/serve/test_agents.py

# Triton is left out, since a CUDA build of torch pins its own.
lock: .venv/installed-for-tests
	$(BIN)/python -m pip freeze --exclude-editable | sed -e 's/+cpu$$//' -e '/^triton==/d' > constraints.txt
