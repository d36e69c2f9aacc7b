PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed
# Their own requirements would bring torchvision, and with it another torch.
NNUNET := nnunetv2==2.8.1 dynamic-network-architectures==0.4.4

# Bytecode is written on first import, not on installing: most modules are never imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint stacks

demo: $(READY)
	$(BIN)/python examples/segment_mri.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)
	$(BIN)/python -m pytest --only-huge $(ARGS) || test $$? = 5 # ARGS may select none of them

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The oldest Triton and NVRTC that torch 2.11 brings, and the newest Triton, each in its own folder.
stacks: INSTALL := $(BIN)/python -m pip install --quiet --no-compile --no-deps --target
stacks: NVRTC := $(CURDIR)/.venv/oldest/nvidia/cuda_nvrtc/lib
stacks: OLDEST = PYTHONPATH=.venv/oldest LD_LIBRARY_PATH=$(NVRTC) LD_PRELOAD=libnvrtc.so.12
stacks: $(READY)
	rm -rf .venv/oldest .venv/newest
	$(INSTALL) .venv/oldest triton==3.6.0 'numpy<2.4' 'nvidia-cuda-nvrtc-cu12==12.6.*' cuda-bindings==12.9.4
	$(INSTALL) .venv/newest triton
	PYTHONPATH=.venv/oldest $(BIN)/voxkern doctor
	PYTHONPATH=.venv/newest $(BIN)/voxkern doctor
	PYTHONPATH=.venv/newest $(BIN)/python -m pytest --quiet tests/test_compile.py -k every_address
	$(OLDEST) $(BIN)/python -c 'from voxkern.runtime.cuda import nvrtc; assert nvrtc.version() == (12, 6)'
	$(OLDEST) $(BIN)/python -m pytest --quiet tests/test_compile.py tests/test_triton_spills.py \
		tests/test_triton_threads.py -k 'normalized or miscompile or triton_spills or triton_threads'

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv --upgrade-deps .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps $(NNUNET)
	touch $@
