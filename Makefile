PYTHON ?= python3
DEV := .venv-dev/bin
DEMO := .venv-demo/bin
OLDEST := .venv-oldest/bin
RELEASE := .venv-release/bin
PYTEST_FLAGS := -q -n 2 --dist worksteal --durations=25
RUN_TESTS = $(DEV)/pytest $(PYTEST_FLAGS) $(CHOSEN) $(TESTS)
# pytest's status when none of TESTS is among those for a GPU.
MAY_FIND_NONE := $(if $(TESTS),|| [ $$? = 5 ])
REAL_GPUS := $(shell nvidia-smi -L 2>/dev/null | grep ^GPU)
CORE_TESTS := $(patsubst %,tests/%.py,test_compat graph/test_decay rules/test_rules state/test_saving \
	$(addprefix step/test_,accumulation bad_input precision sparse))
NATIVE_SOURCES = $(shell find custom_ops tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

export TF_CPP_MIN_LOG_LEVEL ?= 2
export TF_FUSEDOPT_CUDA_ARCHS ?= all

.PHONY: demo test test-all test-oldest built lint format library library-oldest softgpu horovod wheel benchmark gpu-check clean

# Installs as a user would. It trains on the CPU, with one TensorFlow, so it builds no more.
demo: .venv-demo/.ready
	TF_FUSEDOPT_CUDA=0 TF_FUSEDOPT_TENSORFLOW=2.22 $(DEMO)/pip install --quiet .
	$(DEMO)/python examples/digits.py

test: CHOSEN := -m "sampled or not long"
test: export TF_FUSEDOPT_CUDA_ARCHS := 75 90
test test-all: built
	CUDA_VISIBLE_DEVICES= $(RUN_TESTS)
	SOFTGPU_DEVICES=2 $(DEV)/python -m tests.softgpu $(RUN_TESTS) $(MAY_FIND_NONE)
	$(if $(REAL_GPUS),$(RUN_TESTS) $(MAY_FIND_NONE))

test-all: $(if $(TESTS),,test-oldest)

test-oldest: library-oldest
	CUDA_VISIBLE_DEVICES= $(OLDEST)/pytest $(PYTEST_FLAGS) $(or $(TESTS),$(CORE_TESTS))

# Side by side, as each spends much of its time on one core.
built:
	$(MAKE) -j3 --output-sync $(if $(TESTS),,lint) library softgpu horovod $(if $(REAL_GPUS),.venv-dev/.cuda)

lint: .venv-dev/.ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/clang-format --dry-run -Werror $(NATIVE_SOURCES)

format: .venv-dev/.ready
	$(DEV)/ruff format .
	$(DEV)/clang-format -i $(NATIVE_SOURCES)

# Builds into the checkout. Only what has changed is compiled again.
library: .venv-dev/.ready
	$(DEV)/python -m custom_ops.builder

# After `library`, whose kernels it shares.
library-oldest: .venv-oldest/.ready library
	$(OLDEST)/python -m custom_ops.builder

# After `library`, whose objects it links once more.
softgpu: library
	$(DEV)/python -m tests.softgpu

# Without NVIDIA's libraries, TensorFlow would pass over a real GPU with only a warning.
.venv-dev/.cuda: .venv-dev/.ready
	$(DEV)/pip install --quiet -r requirements/demo.txt 'tensorflow[and-cuda]'
	$(DEV)/python -c 'import tensorflow as tf; assert tf.config.list_physical_devices("GPU")'
	touch $@

# The wheel is cached outside the checkout.
horovod: .venv-dev/.horovod
.venv-dev/.horovod: .venv-dev/.ready $(addprefix tf_fusedopt/_commands/,install_horovod.py horovod.patch)
	PATH="$(abspath $(DEV)):$$PATH" $(DEV)/python -m tf_fusedopt install-horovod
	touch $@

wheel: .venv-release/.ready
	PATH="$(abspath $(RELEASE)):$$PATH" $(RELEASE)/python -m custom_ops.builder.release

# Rewrites the tables and the charts in docs/.
benchmark: library horovod .venv-h100/.ready
	$(DEV)/python -m benchmarks $(ARGS)

# Makes no environment: it is meant for a GPU machine as it is, without a network.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)

.PRECIOUS: .venv-%/.ready
.venv-%/.ready: requirements/%.txt requirements/demo.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -r $<
	touch $@

clean:
	rm -rf .venv-* build dist *.egg-info tf_fusedopt/*.so
