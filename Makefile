# Needs only Python 3.10+. See docs/development.md.
PYTHON ?= python3
# LANES is another name for CONFIGS.
CONFIGS ?= $(LANES)

.PHONY: demo test lint shaders vendors

demo:
	@$(PYTHON) -m tools.harness demo

test:
	@$(PYTHON) -m tools.harness test --configs "$(CONFIGS)" --pytest="$$PYTEST_ARGS"

lint:
	@$(PYTHON) -m tools.harness lint

shaders:
	@$(PYTHON) -m tools.harness shaders

vendors:
	@$(PYTHON) -m tools.vendors --gpus "$(GPUS)" --work "$(WORK)"
