PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The last release of TRL that has PPO.
OLD_TRL := $(VENV)/trl-1.12
SPEED := -m benchmarks.speed --old-trl $(OLD_TRL)
VLLM := $(VENV)/vllm
BY_FILE := --dist loadfile --no-loadscope-reorder

# Those of `make gpu`: two halves of the tests, and then the benchmark's.
PARTS := kernels methods sft dpo grpo long generate ppo head
GPU_TESTS := $(PYTHON) -m pytest -v -m gpu tests/engine/test_gpu.py tests/engine/test_offload.py
METHOD_TESTS := algorithm or methods
WHEEL := $(PYTHON) -m pip wheel --quiet --no-deps
UNPACK := $(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target
CARRIED := $(VENV)/wheels

LOWEST := $(VENV)/lowest
TEST_TOOLS = $(shell grep -E '^(hypothesis|openai|peft|pillow|pytest|sentencepiece|trl)==' constraints.txt)
# These use every dependency and extra. An old wandb reads WANDB_MODE once, so test_loop.py precedes its file.
LOWEST_TESTS := $(addprefix tests/,cli/test_cli.py commands/test_inspect.py data/test_formats.py data/test_sources.py \
    data/test_replies.py rewards/test_math_reward.py rollout/test_episodes.py serve/test_tool_calls.py \
    training/test_loop.py runs/test_wandb.py algorithms/test_ppo.py::test_two_steps_match_a_plain_implementation \
    engine/test_megatron.py::test_scoring_and_generation \
    models/test_nemo.py::test_a_sentencepiece_tokenizer_and_nemos_chat_format \
    models/test_quantized.py::test_a_step_is_pefts_on_bitsandbytes \
    serve/test_serve_reward.py::test_stock_clients_get_the_scores_of_the_score_command)

.PHONY: demo test test-slow test-exhaustive test-cluster test-long test-image test-openenv test-gpu test-vllm test-lowest wheels gpu lint docs models benchmark benchmark-server

demo: $(VENV)/.core
	$(BIN)/nemo-aligner demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(BY_FILE)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(BY_FILE) -m slow

test-exhaustive: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(BY_FILE) -m exhaustive

test-cluster: $(VENV)/.dev
	$(BIN)/python -m pytest -m cluster

# The third worker uses the time that the cluster's tests and the servers' spend waiting.
test-long: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 $(BY_FILE) -m 'slow or cluster' --durations 30

test-image: $(VENV)/.dev
	$(BIN)/python -m pytest -m image

test-openenv: $(VENV)/.dev
	$(PYTHON) -m venv $(VENV)/openenv
	$(VENV)/openenv/bin/pip install --quiet openenv==0.10.0
	OPENENV_PYTHON=$(VENV)/openenv/bin/python $(BIN)/python -m pytest -m openenv

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -m gpu

test-vllm: $(VENV)/.dev $(VLLM)/.installed
	VLLM_PYTHON=$(abspath $(VLLM))/bin/python $(BIN)/python -m pytest -m vllm tests/rollout/test_vllm.py

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest -m 'not exhaustive and not openenv' $(LOWEST_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.core
	$(BIN)/python docs/make_keys.py > docs/reference/keys.md

models: $(VENV)/.dev
	$(BIN)/python -m tests.models.sweep > docs/reference/models.md

benchmark: $(VENV)/.dev $(OLD_TRL)
	$(BIN)/python $(SPEED) --data $(or $(DATA),$(error set DATA to the folder of the data files in docs/scale/speed.md)) $(ARGS)

# For a GPU machine without a network. Run it with that machine's version of Python, on its kind of processor.
wheels:
	rm -rf wheels
	$(WHEEL) --wheel-dir wheels --constraint constraints.txt --requirement benchmarks/gpu-requirements.txt
	$(WHEEL) --wheel-dir wheels/old-trl trl==1.12.0

# It runs in the machine's own Python, which has its build of PyTorch. A part that fails does not stop the others.
gpu: $(if $(wildcard wheels/*.whl),$(CARRIED)/.installed)
	@export PYTHONPATH=$(abspath $(CARRIED))/packages$${PYTHONPATH:+:$$PYTHONPATH} PYTHONUNBUFFERED=1; failed=; \
	for part in $(PARTS); do \
	    started=$$(date +%s); \
	    case $$part in \
	        kernels) $(GPU_TESTS) -k 'not ($(METHOD_TESTS))' ;; \
	        methods) $(GPU_TESTS) -k '$(METHOD_TESTS)' ;; \
	        *) $(PYTHON) -m benchmarks.speed --old-trl $(CARRIED)/old-trl --random 1b --only $$part $(ARGS) ;; \
	    esac || failed="$$failed $$part"; \
	    echo "The part $$part took $$(($$(date +%s) - started)) seconds."; \
	done; \
	[ -z "$$failed" ] || { echo "These parts failed:$$failed"; exit 1; }

benchmark-server: $(VENV)/.dev
	$(BIN)/python benchmarks/reward_server.py $(or $(DATA),$(error set DATA to a JSONL file of rows to score))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(OLD_TRL): | $(BIN)/python
	-$(BIN)/python -m pip install --quiet --retries 0 --no-deps --target $@ trl==1.12.0

$(CARRIED)/.installed: $(wildcard wheels/*.whl)
	rm -rf $(CARRIED)
	$(UNPACK) $(CARRIED)/packages wheels/*.whl
	$(UNPACK) $(CARRIED)/old-trl wheels/old-trl/*.whl
	touch $@

$(LOWEST)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
	    --editable '.[megatron,pytriton,qlora,serve,wandb]' $(TEST_TOOLS)
	touch $@

$(VLLM)/.installed: tests/rollout/vllm-requirements.txt | $(BIN)/python
	$(PYTHON) -m venv --clear $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet --require-hashes --no-deps --only-binary :all: --requirement $<
	touch $@

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# pip would compile on one core. A few files are for a later Python, and fail.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@ $(VENV)/.core
