.DEFAULT_GOAL := help
.PHONY: help setup setup-mindspore docker demo train lora dpo grpo qlora full pictures qwen3.5 deepseek 310p mindspore pairs preview sweep compare evaluate predict chat merge export-onnx export-gguf export-w8a8 doctor report monitor test test-slow test-lowest-torch lint bench bench-quality bench-dpo bench-grpo bench-pictures bench-gpu bench-shares bench-families bench-data bench-corpus bench-dealing bench-predict bench-npu-costs bench-long npu-operators

BIN := .venv/bin
READY := .venv/ready
TEST_READY := $(READY:ready=ready-test)
LINT_READY := $(READY:ready=ready-lint)
MINDSPORE_READY := .venv-mindspore/ready
LOWEST_READY := .venv-lowest/ready
lowest = $(shell sed -n 's/^$(1)>=\([0-9.]*\),.*/\1/p' requirements.txt)
RUN ?= output/qwen2.5-7b-lora
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_DATA := data_samples/tickets_en.jsonl
# With CANN sourced. RUN, OUT, DATA and RECIPE go by way of the environment, so that any character in them stays as it is.
TOOL := PYTHON=$(BIN)/python NPROC=1 NNODES=1 bash -c 'source common/env.sh && launch "$$@"' -
export RUN OUT DATA RECIPE
# As flags, they come only from the command line: a variable of the shell with such a name must not choose a run's data.
given = $(filter command,$(origin $(1)))
ifneq ($(and $(call given,RECIPE),$(filter 0,$(MAKELEVEL)),$(filter-out train sweep,$(MAKECMDGOALS))),)
$(error Only `make train` and `make sweep` take RECIPE, as in: make train RECIPE=mine)
endif
DATA_FLAG = $(if $(call given,DATA),--data "$$DATA")
AS_FLAGS = $(DATA_FLAG) $(if $(call given,OUT),--output_dir "$$OUT") $(ARGS)
# One thread each: threads that wait for a busy core slow torch down tenfold.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal --durations 15
DOCTOR := $(or $(wildcard $(BIN)/python),python3)
WORKLOADS ?= $(or $(wildcard ../shared/bench/*.jsonl),data_samples/tickets_en.jsonl)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / {printf "  make %-18s %s\n", $$1, $$2}' Makefile

setup: ## Build .venv, with the right torch for this machine
	bash scripts/setup.sh
	@touch $(READY)
	@echo 'The set-up is done. To check this machine: `make doctor`' >&2

$(READY): requirements.txt pyproject.toml
	@$(MAKE) --no-print-directory setup

.venv/ready-%: $(READY)
	bash scripts/add-tools.sh $*
	@touch $@

$(LOWEST_READY): requirements.txt pyproject.toml
	TORCH=$(call lowest,torch) NUMPY=$(call lowest,numpy) bash scripts/setup.sh --venv $(@D)
	bash scripts/add-tools.sh test $(@D)
	@touch $@

setup-mindspore: ## Build .venv-mindspore, for the MindSpore recipe
	bash scripts/setup-mindspore.sh
	@touch $(MINDSPORE_READY)

$(MINDSPORE_READY): requirements-mindspore.txt scripts/setup-mindspore.sh
	@$(MAKE) --no-print-directory setup-mindspore

docker: ## Build the image, and open a shell in it with the cards: make docker CHIP=910b CARDS=0,1
	bash scripts/docker.sh $(ARGS)

demo: $(READY) ## Fine-tune a small real model, in about five minutes on two CPU cores
	@$(BIN)/python scripts/clear_demo.py output/demo $(DEMO_MODEL) $(DEMO_DATA) $(AS_FLAGS)
	PYTHON=$(BIN)/python bash recipes/qwen2.5-7b-lora/run.sh --model $(DEMO_MODEL) \
	  --data $(DEMO_DATA) --output_dir output/demo --num_train_epochs 4 --eval_fraction 0.1 --eval_strategy epoch \
	  --save_strategy epoch $(AS_FLAGS)

# A copy of the MindSpore recipe chooses its own environment.
train: $(READY) ## Run your own copy of a recipe: make train RECIPE=mine DATA=chats.xlsx
	@[ -n "$$RECIPE" ] || { echo "Error: name the recipe's folder, as in: make train RECIPE=mine" >&2; exit 1; }
	@[ -f "$$RECIPE/run.sh" ] || { echo "Error: $$RECIPE has no run.sh. Name a copy of a folder in recipes/." >&2; exit 1; }
	@PYTHON=$$(grep -q venv-mindspore -- "$$RECIPE/run.sh" || echo $(BIN)/python) bash -- "$$RECIPE/run.sh" $(AS_FLAGS)

lora: $(READY) ## LoRA on Qwen2.5-7B-Instruct: make lora DATA=chats.xlsx
	@PYTHON=$(BIN)/python bash recipes/qwen2.5-7b-lora/run.sh $(AS_FLAGS)

dpo: $(READY) ## Learn from pairs or ratings: make dpo DATA=pairs.xlsx ARGS="--adapter output/qwen2.5-7b-lora"
	@PYTHON=$(BIN)/python bash recipes/qwen2.5-7b-dpo/run.sh $(AS_FLAGS)

grpo: $(READY) ## Learn from a reward: make grpo DATA=problems.xlsx ARGS="--reward final_number"
	@PYTHON=$(BIN)/python bash recipes/qwen2.5-1.5b-grpo/run.sh $(AS_FLAGS)

qlora: $(READY) ## QLoRA on Qwen3-32B, on two cards: make qlora DATA=chats.xlsx
	@PYTHON=$(BIN)/python bash recipes/qwen3-32b-qlora-2card/run.sh $(AS_FLAGS)

full: $(READY) ## Every weight of Qwen2-7B: make full NPROC=8 DATA=handbook.txt
	@PYTHON=$(BIN)/python bash recipes/qwen2-7b-full/run.sh $(AS_FLAGS)

pictures: $(READY) ## Learn from scans and photos, on Qwen3-VL-4B: make pictures DATA=receipts.xlsx
	@PYTHON=$(BIN)/python bash recipes/qwen3-vl-4b-lora/run.sh $(AS_FLAGS)

qwen3.5: $(READY) ## LoRA on Qwen3.5-0.8B, on one card: make qwen3.5 DATA=chats.xlsx
	@PYTHON=$(BIN)/python bash recipes/qwen3.5-0.8b-lora/run.sh $(AS_FLAGS)

deepseek: $(READY) ## LoRA on DeepSeek-V2-Lite, on eight cards: make deepseek DATA=chats.xlsx
	@PYTHON=$(BIN)/python bash recipes/deepseek-v2-lite-lora/run.sh $(AS_FLAGS)

310p: $(READY) ## Experimental, LoRA on a 310P or an old 910: make 310p ARGS=--probe
	@PYTHON=$(BIN)/python bash recipes/qwen2.5-7b-lora-310p/run.sh $(AS_FLAGS)

mindspore: $(MINDSPORE_READY) ## LoRA on Qwen3-32B in MindSpore, on two cards: make mindspore DATA=chats.xlsx
	@PYTHON=.venv-mindspore/bin/python bash recipes/qwen3-32b-mindspore/run.sh $(AS_FLAGS)

pairs: $(READY) ## Questions and answers from documents: make pairs DATA=handbook.pdf ARGS="--endpoint URL"
	@[ -n "$$DATA" ] || { echo "Error: name the document, as in: make pairs DATA=handbook.pdf" >&2; exit 1; }
	@$(TOOL) tools/make_pairs.py "$$DATA" --output "$${OUT:-pairs.xlsx}" $(ARGS)

preview: $(READY) ## See what will be trained, token by token: make preview DATA=chats.xlsx
	@[ -n "$$DATA" ] || { echo "Error: name the file, as in: make preview DATA=chats.xlsx" >&2; exit 1; }
	@$(BIN)/python tools/preview.py "$$DATA" $(ARGS)

sweep: $(READY) ## Try a few learning rates, and keep the best run: make sweep DATA=chats.xlsx OUT=output/best
	@$(BIN)/python tools/sweep.py "$(if $(call given,RECIPE),$$RECIPE,recipes/qwen2.5-7b-lora)" --output_dir output/sweep $(AS_FLAGS)

compare: $(READY) ## List runs side by side: make compare ARGS="output/first output/second"
	@$(TOOL) tools/compare.py $(or $(ARGS),output/*)

evaluate: $(READY) ## Did it help? make evaluate RUN=output/demo
	@$(TOOL) tools/evaluate.py "$$RUN" $(DATA_FLAG) $(ARGS)

predict: $(READY) ## Answer every row of a file: make predict RUN=output/demo DATA=new.xlsx OUT=answered.xlsx
	@[ -n "$$DATA" ] || { echo "Error: name the file to answer, as in: make predict DATA=new.xlsx" >&2; exit 1; }
	@bash -c 'source common/env.sh && source_cann && tune_for_ascend && tune_for_a_cpu && exec "$$@"' - \
	  $(BIN)/python tools/predict.py "$$RUN" "$$DATA" $${OUT:+--output "$$OUT"} $(ARGS)

chat: $(READY) ## Talk to the result: make chat RUN=output/demo
	@$(TOOL) tools/chat.py "$$RUN" $(ARGS)

merge: $(READY) ## Write a standalone model: make merge RUN=output/demo OUT=my-model
	@$(TOOL) tools/merge.py "$$RUN" "$${OUT:-$${RUN%/}-merged}" $(ARGS)

export-onnx: $(READY) ## Write ONNX and the atc command: make export-onnx RUN=output/demo OUT=my-onnx
	@$(TOOL) tools/export_onnx.py "$$RUN" "$${OUT:-$${RUN%/}-onnx}" $(ARGS)

export-gguf: $(READY) ## Write a file for Ollama and llama.cpp: make export-gguf RUN=output/demo OUT=my-gguf
	@$(TOOL) tools/export_gguf.py "$$RUN" "$${OUT:-$${RUN%/}-gguf}" $(ARGS)

export-w8a8: $(READY) ## Write 8-bit weights for vllm-ascend: make export-w8a8 RUN=output/demo OUT=my-w8a8
	@$(TOOL) tools/export_w8a8.py "$$RUN" "$${OUT:-$${RUN%/}-w8a8}" $(DATA_FLAG) $(ARGS)

doctor: ## Check this machine, even a broken one: make doctor ARGS=--full
	@$(DOCTOR) -c 'import sys; sys.exit(sys.version_info < (3, 8) and "Install Python 3.11 or later, then run: make setup")'
	@bash -c 'source common/env.sh && source_cann && tune_for_ascend && exec "$$@"' - \
	  $(DOCTOR) tools/doctor.py $(ARGS)

report: ## Try everything on this machine's cards, and write one file to send us
	@$(MAKE) --no-print-directory doctor ARGS='--report "$$$${OUT:-hardware-report.json}"'

monitor: $(READY) ## Watch the cards' memory, utilisation and temperature
	@$(BIN)/python tools/monitor.py $(ARGS)

test: $(TEST_READY) ## Run the tests that need no download, in about eight minutes on two cores
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow"

test-slow: $(TEST_READY) $(MINDSPORE_READY) ## Run the other tests, the demo and MindSpore's among them
	$(PYTEST) -m slow

test-lowest-torch: BIN := .venv-lowest/bin
test-lowest-torch: $(LOWEST_READY) ## Test the reference recipe and the fast path on the lowest torch and NumPy that we install
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow or lowest_torch" \
	  $(addprefix tests/,devices/test_npu.py devices/test_npu_limits.py devices/test_rendezvous.py recipes/test_recipe.py fast data/batches common/training)

lint: $(LINT_READY) ## Run ruff, import-linter, mypy and shellcheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# import-linter passes over a folder with a dot or a dash in its name, so it gets a link to each recipe.
	rm -rf build/lint && mkdir -p build/lint/recipes
	for recipe in recipes/*; do ln -s "../../../$$recipe" "build/lint/$$(echo "$$recipe" | tr .- __)"; done
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy ascend_recipes common tools scripts
	for recipe in recipes/*/; do $(BIN)/mypy $$recipe*.py || exit; done
	@[ -x $(BIN)/shellcheck ] || command -v shellcheck >/dev/null || \
	  { echo "Error: pip has no shellcheck for this processor. Install the system's package of it." >&2; exit 1; }
	PATH="$(BIN):$$PATH" shellcheck -x .ci/run common/*.sh scripts/*.sh recipes/*/run.sh tests/benchmarks/peers/*.sh

bench: $(TEST_READY) ## Time training beside ms-swift, LLaMA-Factory and TRL, in about 40 minutes
	$(BIN)/python -m tests.benchmarks.training $(WORKLOADS) $(ARGS)

bench-quality: $(TEST_READY) ## Judge the command with no flags beside a sweep and ms-swift's defaults, in some hours
	$(BIN)/python -m tests.benchmarks.quality $(ARGS)

bench-dpo: $(TEST_READY) ## Time DPO beside ms-swift and TRL, with the reference's pass
	$(BIN)/python -m tests.benchmarks.preferences $(ARGS)

bench-grpo: $(TEST_READY) ## Time GRPO beside TRL, with the generating
	$(BIN)/python -m tests.benchmarks.rewards $(ARGS)

bench-pictures: $(TEST_READY) ## Time three epochs on receipts beside ms-swift and TRL, and ten times the pictures
	$(BIN)/python -m tests.benchmarks.pictures.receipts $(ARGS)

bench-gpu: $(TEST_READY) ## Time training on one CUDA card, at the size of Qwen2.5-7B
	$(BIN)/python -m tests.benchmarks.gpu $(ARGS)

bench-shares: $(TEST_READY) ## Time each technique of the fast path, and ten times the rows
	bash -c 'source common/env.sh && tune_for_a_cpu && exec "$$@"' - \
	  $(BIN)/python -m tests.benchmarks.shares $(WORKLOADS) $(ARGS)

bench-families: $(TEST_READY) ## Time a tiny mixture of experts and a tiny Qwen3.5 beside stock PEFT
	SKIP_OPERATORS=onednn_products bash -c 'source common/env.sh && tune_for_a_cpu && exec "$$@"' - \
	  $(BIN)/python -m tests.benchmarks.families $(WORKLOADS) $(ARGS)

bench-npu-costs: $(TEST_READY) ## Count FLOPs, bytes, launches and waits on the simulated NPU, beside stock PEFT
	$(BIN)/python -m tests.benchmarks.npu_costs $(WORKLOADS) $(ARGS)

npu-operators: $(TEST_READY) ## Record every operator that the recipes and tools send to the simulated NPU
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m tests.listings.npu_operators $(ARGS)

bench-long: $(TEST_READY) ## Measure how a CPU run's memory grows from 2,048 to 16,384 tokens
	$(BIN)/python -m tests.benchmarks.long_samples $(ARGS)

bench-data: $(TEST_READY) ## Time the preparation of 50,000 and 500,000 rows beside datasets.map
	$(BIN)/python -m tests.benchmarks.preparing $(ARGS)

bench-corpus: $(TEST_READY) ## Measure the memory of preparing 100 MB and 1 GB of text, and starting on it
	$(BIN)/python -m tests.benchmarks.corpus $(ARGS)

bench-predict: $(TEST_READY) ## Time predicting beside transformers' batched generate, and ten times the rows
	bash -c 'source common/env.sh && tune_for_a_cpu && exec "$$@"' - $(BIN)/python -m tests.benchmarks.predicting $(ARGS)

bench-dealing: $(TEST_READY) ## Measure how evenly a step's work is split over eight ranks
	$(BIN)/python -m tests.benchmarks.dealing $(ARGS)
