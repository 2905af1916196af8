# `make demo` and `make test` need only Python 3.11 or later. Both install into .venv, at the locked versions.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-dynamo test-trtllm-pins lock

demo: .venv/installed
	$(BIN)/dflash-trt demo

test: .venv/installed-for-tests
	$(BIN)/pytest -n 2 --dist loadfile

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

# Needs root, for a network namespace. Dynamo asks for a simulator that it does not use here, hence --no-deps.
test-dynamo: .venv-dynamo/layered
	.venv-dynamo/bin/python -m pip install --quiet --no-deps ai-dynamo==1.6.1
	.venv-dynamo/bin/python -m pip install --quiet --no-warn-conflicts --requirement runtime/dynamo-requirements.txt
	DYNAMO_PYTHON=$(CURDIR)/.venv-dynamo/bin/python $(BIN)/pytest tests/serve/test_dynamo.py

# The runtime under the versions that TensorRT-LLM 1.2.1 pins, without the families that it cannot run,
# or the drafters' heads that use neither Transformers nor ONNX.
# The pytest plugins of the newer ones stay off.
test-trtllm-pins: .venv-pins/layered
	.venv-pins/bin/python -m pip install --quiet --no-warn-conflicts transformers==4.57.3 "numpy<2" "onnx<1.20" "scipy<1.17"
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-pins/bin/python -m pytest -p xdist.plugin -n 2 --dist loadfile \
		-k "not (compiled or qwen3_5 or qwen3_moe or gemma4 or muse_glimmer or gpt_oss or dspark or domino)" \
		tests/backends/test_reference.py tests/runtime/test_stops.py tests/cache/test_slots.py tests/backends/test_trtllm.py

# Triton is left out, since a CUDA build of torch pins its own.
lock: .venv/installed-for-tests
	$(BIN)/python -m pip freeze --exclude-editable | sed -e 's/+cpu$$//' -e '/^triton==/d' > constraints.txt
