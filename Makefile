# Short names for the usual jobs. CMake does the building; `make help` lists the jobs.

BUILD ?= build
JOBS ?= $(shell nproc)
WERROR ?= OFF
# Such as 80;90. By default, those of the GPUs that are present.
CUDA_ARCHITECTURES ?=
# ON puts the CUDA module into the wheel.
WHEEL_CUDA ?= OFF
FUZZ_SECONDS ?= 600
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
export PROMPT ?= In two sentences, why is the sky blue?
# The demo's data does not hold these very words.
question := What is kbit?

# Large downloads live outside the checkout, where every checkout shares them.
export KBIT_DEV_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kbit-dev
# To use a Python environment of your own, set KBIT_VENV to it. Nothing is installed there.
requirements := scripts/requirements.txt scripts/requirements-no-deps.txt
managed_venv := $(KBIT_DEV_CACHE)/python-$(shell cat $(requirements) | sha256sum | cut -c1-12)
python := $(or $(KBIT_VENV),$(managed_venv))/bin/python
install_python := $(if $(KBIT_VENV),true,scripts/install-python $(managed_venv) requirements.txt)
wheel_venv := $(KBIT_DEV_CACHE)/wheel-$(shell sha256sum scripts/requirements-wheel.txt | cut -c1-12)
ollama := $(KBIT_DEV_CACHE)/ollama
actionlint := $(KBIT_DEV_CACHE)/actionlint
open_mpi_5 := $(KBIT_DEV_CACHE)/open-mpi-5
# llm-compressor pins older releases of the tests' own packages, so it has a folder to itself.
gptq_peer := $(KBIT_DEV_CACHE)/gptq-$(shell sha256sum scripts/requirements-gptq.txt | cut -c1-12)
program := $(abspath $(BUILD))/bin/kbit

build_packages := ca-certificates cmake g++ ninja-build pkg-config libcurl4-openssl-dev \
  libboost1.81-dev libedit-dev libfmt-dev libjs-marked libonig-dev libsimdjson-dev libssl-dev \
  libutf8proc-dev libyaml-cpp-dev libopenmpi-dev nlohmann-json3-dev openmpi-bin zlib1g-dev
test_packages := curl libboost-context1.81-dev libgmock-dev libgtest-dev python3-dev python3-venv

# $(call configure,FOLDER,OPTIONS). The variable picks Ninja for a new folder only.
configure = $(if $(shell command -v ninja),CMAKE_GENERATOR=Ninja) \
  cmake -S . -B $(1) --log-level=WARNING -DKBIT_WERROR=$(WERROR) \
  -DKBIT_CUDA_ARCHITECTURES='$(CUDA_ARCHITECTURES)' $(2)
# One translation unit for each library, so that the compiler and clang-tidy read headers once.
unity := -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
release := -DCMAKE_BUILD_TYPE=Release $(unity)
configure_tests = $(call configure,$(BUILD),$(release) -DKBIT_BUILD_TESTS=ON -DKBIT_PYTHON=ON \
  -DPython_EXECUTABLE=$(python))
# The address sanitizer's is no unity build, so that it also proves that every file compiles alone.
sanitized := -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-O1 -g1' -DKBIT_BUILD_TESTS=ON \
  -DKBIT_CUDA=OFF
comma := ,
ctest := ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir
pytest := KBIT_PROGRAM=$(program) $(python) -m pytest
# RECORD, a name for the CPU such as "Zen 5", makes the benchmarks write their tables into the docs.
record := $(if $(RECORD),--record '$(RECORD)')
run_on_gpu := scripts/gpu/run --build $(BUILD) --python $(python) --output $(BUILD)/gpu
# ThreadSanitizer cannot start under the address randomization of some kernels.
fixed_addresses = $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: build demo wheel deb test test-full test-gpu test-architectures test-arm fuzz lint format \
  options gpu-bundle bench bench-gpu quality clean help install-build install-test-packages install-test install-slow \
  configure-tests build-tests
# Each step is parallel in itself, and needs those before it.
.NOTPARALLEL:

build: ## Build build/bin/kbit, installing nothing
	$(call configure,$(BUILD),$(release) -DKBIT_BUILD_TESTS=OFF -DKBIT_PYTHON=OFF)
	cmake --build $(BUILD) --parallel $(JOBS)

demo: install-build build ## Install what is missing, build, answer PROMPT with MODEL, and fine-tune it
	@echo; echo "> $$PROMPT"
	@$(program) run $(MODEL) "$$PROMPT" --max-tokens 200 < /dev/null
	@echo; echo "Before fine-tuning:"; echo "> $(question)"
	@$(program) run $(MODEL) "$(question)" --max-tokens 40 < /dev/null
	@echo; $(program) train $(MODEL) --data examples/about-kbit.jsonl -o $(BUILD)/demo-adapter \
	  --overwrite --num-train-epochs 4 --per-device-train-batch-size 4 --learning-rate 1e-3
	@echo; echo "After fine-tuning:"; echo "> $(question)"
	@$(program) run $(BUILD)/demo-adapter "$(question)" --max-tokens 40 < /dev/null

# MPI and NVIDIA's libraries must be the machine's own, and only the modules need them.
wheel: install-build ## Build dist/kbit-*.whl with its libraries inside, and the source distribution
	@scripts/install-packages python3-dev python3-venv
	@scripts/install-python $(wheel_venv) requirements-wheel.txt
	rm -rf $(BUILD)-wheel/dist
	PATH="$(wheel_venv)/bin:$$PATH" KBIT_CUDA=$(WHEEL_CUDA) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  python -m build --sdist --wheel --no-isolation --outdir $(BUILD)-wheel/dist \
	  -Cbuild-dir=$(BUILD)-wheel/cmake -Ccmake.define.KBIT_CUDA_ARCHITECTURES='$(CUDA_ARCHITECTURES)'
	PATH="$(wheel_venv)/bin:$$PATH" auditwheel repair --wheel-dir dist $(BUILD)-wheel/dist/*.whl \
	  --exclude 'libmpi*' --exclude 'libcuda*' --exclude 'libcublas*' --exclude 'libnccl*'
	cp $(BUILD)-wheel/dist/*.tar.gz dist

deb: install-build build ## Build dist/kbit_*.deb: the program, the C++ library and shell completion
	@scripts/install-packages dpkg-dev
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)/package
	mkdir -p dist && mv $(BUILD)/package/*.deb dist

test: build-tests lint ## Install what is missing, build, lint, and run the quick tests
	$(ctest) $(BUILD)
	$(pytest) -m "not slow" --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

test-full: test install-slow test-architectures test-arm ## Also the slow tests, and the unit tests under sanitizers
	PATH="$$PATH:$(ollama)/bin:$(actionlint)/bin" KBIT_GPTQ_PEER=$(gptq_peer) \
	  KBIT_OPEN_MPI_5=$(open_mpi_5) $(pytest) -m slow
	$(call configure,$(BUILD)-asan,$(sanitized) -DKBIT_SANITIZE=address$(comma)undefined)
	cmake --build $(BUILD)-asan --parallel $(JOBS)
	$(ctest) $(BUILD)-asan
	$(call configure,$(BUILD)-tsan,$(sanitized) $(unity) -DKBIT_SANITIZE=thread)
	cmake --build $(BUILD)-tsan --parallel $(JOBS)
	$(fixed_addresses) $(ctest) $(BUILD)-tsan --exclude-regex Gpu
	KBIT_PROGRAM=$(abspath $(BUILD))-tsan/bin/kbit $(fixed_addresses) $(python) -m pytest \
	  tests/server/test_soak.py

test-architectures: ## Compile the CUDA kernels for each supported GPU, allowing no spills
ifneq ($(shell command -v nvcc),)
	$(call configure,$(BUILD)-cuda,-DKBIT_WERROR=ON -DKBIT_CUDA_ARCHITECTURES='75;80;89;90;90a-real;120')
	cmake --build $(BUILD)-cuda --parallel $(JOBS) --target kbit_cuda
else
	@echo "skipped: there is no nvcc"
endif

test-arm: install-test-packages ## Cross-compile the kernels for Arm, and check them under qemu
	@scripts/install-packages g++-aarch64-linux-gnu qemu-user
	cmake -S tests/arm -B $(BUILD)-arm --log-level=WARNING -DKBIT_WERROR=$(WERROR)
	cmake --build $(BUILD)-arm --parallel $(JOBS)
	$(ctest) $(BUILD)-arm

fuzz: install-test ## Fuzz each parser for FUZZ_SECONDS under sanitizers
	@scripts/install-packages clang-19 libclang-rt-19-dev
	CXX=clang++-19 $(call configure,$(BUILD)-fuzz,$(sanitized) $(unity) \
	  -DKBIT_SANITIZE=address$(comma)undefined$(comma)fuzzer-no-link)
	cmake --build $(BUILD)-fuzz --parallel $(JOBS) --target fuzzer
	KBIT_FUZZER=$(abspath $(BUILD))-fuzz/bin/fuzzer KBIT_FUZZ_SECONDS=$(FUZZ_SECONDS) \
	  $(python) -m pytest tests/fuzz --numprocesses $(JOBS)

test-gpu: build-tests ## Run the GPU's tests on a real one, also under compute-sanitizer
	$(run_on_gpu) --only tests,sanitizer --seconds 3600
	KBIT_MODULES=$(abspath $(BUILD))/lib $(pytest) tests/gpu

# The modules have a folder of their own, since they are not compiled for this machine's cards.
gpu-bundle: install-test-packages ## Build dist/kbit-gpu.tar.gz, which tests and times a GPU on a bare machine
	@command -v nvcc > /dev/null || { echo "The bundle needs nvcc 12.8 or later on the path." >&2; exit 1; }
	@scripts/install-packages patchelf
	$(call configure,$(BUILD),$(release) -DKBIT_BUILD_TESTS=ON)
	cmake --build $(BUILD) --parallel $(JOBS) --target kbit unit_tests
	$(call configure,$(BUILD)-bundle,-DKBIT_CUDA_ARCHITECTURES='$(or $(CUDA_ARCHITECTURES),80-virtual;90a-real)')
	cmake --build $(BUILD)-bundle --parallel $(JOBS) --target kbit_cuda
	scripts/gpu/pack $(BUILD) $(BUILD)-bundle/lib dist/kbit-gpu.tar.gz

lint: configure-tests ## Check format, includes and types, and run clang-tidy
	$(python) -m scripts.lint --build $(BUILD) --jobs $(JOBS)

format: install-test ## Format the C++ and Python sources
	$(python) -m scripts.lint --fix

options: build-tests ## Write the option reference and the Python stubs from the option table
	$(python) -m scripts.generate_options $(program)

bench: install-test build ## Compare with transformers and PEFT, and with the llama.cpp at LLAMA_CPP
	$(python) -m bench.first_token --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.load_time --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.tokenizing --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.training --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.post_training --kbit $(program) $(record)
	$(python) -m bench.families --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.growth --kbit $(program) $(record)
	$(python) -m bench.export --kbit $(program) $(record)
	$(python) -m bench.throughput --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.throughput --kbit $(program) $(record) $(BENCH_ARGS) --long 0 \
	  --models Qwen3.5-0.8B-random Gemma-4-E2B-random Qwen3-30B-A3B-4-layers-random
	$(python) -m bench.same_gguf --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.workloads --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.training --kbit $(program) $(record) $(BENCH_ARGS) --models Qwen3.5-0.8B-random
	$(python) -m bench.serving --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.batching --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.speculation --kbit $(program) $(record) $(BENCH_ARGS)
	$(python) -m bench.scaling --kbit $(program) $(record) $(BENCH_ARGS)

bench-gpu: install-test build ## Time a real GPU on Llama-3.1-8B's shape, beside PEFT
	$(run_on_gpu) --only bench,timeline,peers --seconds 3600 $(BENCH_ARGS)

quality: install-test build ## Measure each format's perplexity and KL on TEXT, beside bitsandbytes'
	$(python) -m bench.quality --kbit $(program) --text "$(TEXT)" $(record) $(BENCH_ARGS)

clean: ## Remove the build folders
	rm -rf $(BUILD) $(addprefix $(BUILD),-asan -tsan -bundle -cuda -arm -fuzz -wheel)

help: ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20

install-build:
	@scripts/install-packages $(build_packages)

install-test-packages:
	@scripts/install-packages $(build_packages) $(test_packages)

install-test: install-test-packages
	@$(install_python)

install-slow: install-test
	@scripts/install-packages chromium fish fonts-dejavu-core iproute2 zsh
	@command -v ollama > /dev/null || scripts/install-conda $(ollama) 'ollama=0.24.0=cpu*'
	@scripts/install-conda $(open_mpi_5) openmpi=5.0.11
	@scripts/install-conda $(actionlint) actionlint=1.7.12 shellcheck
	@$(if $(KBIT_VENV),true,CMAKE_ARGS=-DLLAVA_BUILD=OFF $(python) -m pip install --quiet \
	  --no-compile -c scripts/requirements.txt -r scripts/requirements-slow.txt)
	@test -d $(gptq_peer) || $(python) -m pip install --quiet --no-compile --no-deps \
	  --target $(gptq_peer) -r scripts/requirements-gptq.txt

configure-tests: install-test
	$(configure_tests)

# Installing PyTorch mostly waits for the network, so all that needs no Python is built meanwhile.
build-tests: install-test-packages
	$(call configure,$(BUILD),$(release) -DKBIT_BUILD_TESTS=ON -DKBIT_PYTHON=OFF)
	@$(install_python) & installing=$$!; cmake --build $(BUILD) --parallel $(JOBS); built=$$?; \
	  wait $$installing && exit $$built
	$(configure_tests)
	cmake --build $(BUILD) --parallel $(JOBS)
