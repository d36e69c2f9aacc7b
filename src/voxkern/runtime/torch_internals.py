"""Every private name of PyTorch's that we use, with the reasons that no public ones serve.

A name is looked up on first use. If a release has dropped it, only the feature that calls it fails,
with an error that says so, and `import voxkern` still works.
"""

import contextlib
import operator
import pkgutil
from typing import Any, NoReturn, TypeVar

import torch

_Function = TypeVar("_Function")

PATHS = {
    # The public forms take a microsecond or more, and these are called for every launch.
    "current_device": "torch._C:_accelerator_getDeviceIndex",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "cudnn_enabled": "torch._C:_get_cudnn_enabled",
    "cudnn_deterministic": "torch._C:_get_cudnn_deterministic",
    "fp32_precision": "torch._C:_get_fp32_precision_getter",
    # The public setters raise once a program has called `disable_global_flags`.
    "set_cudnn_enabled": "torch._C:_set_cudnn_enabled",
    "set_cudnn_deterministic": "torch._C:_set_cudnn_deterministic",
    "set_fp32_precision": "torch._C:_set_fp32_precision_setter",
    # Nothing public says whether a mode, a transform or a hook would see an op.
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "FAKE_MODE": "torch._C:_TorchDispatchModeKey.FAKE",
    "has_transforms": "torch._C:_are_functorch_transforms_active",
    "has_storage": "torch._C:_has_storage",
    "is_jit_tracing": "torch._C:_is_tracing",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    # The functions of `torch`, in a namespace that a program cannot patch.
    "functions": "torch._C:_VariableFunctions",
    "nn_functions": "torch._C:_nn",
    # Nothing public reads this state, or suspends other code's modes.
    "enabled_sdpa_backends": "torch.nn.attention:_cur_sdpa_kernel_backends",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "is_fx_tracing": "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "is_forward_ad_enabled": "torch._C:_is_fwd_grad_enabled",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_transforms": "torch._C:_DisableFuncTorch",
    # For tensors with no memory. The public `swap_tensors` refuses one that C++ code holds.
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "forbid_data_ptr": "torch._C:_set_throw_on_mutable_data_ptr",
    "swap_tensor_impl": "torch._C:_swap_tensor_impl",
    "use_count": "torch:Tensor._use_count",
    # Nothing public says what an op writes, or a convolution's output format, without running it.
    "schemas_for": "torch._C:_jit_get_schemas_for_operator",
    "select_conv_backend": "torch._C:_select_conv_backend",
    "conv_memory_format": "torch._C:_conv_determine_backend_memory_format",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",  # other libraries subclass it directly
    # The public way to pick an attention kernel sets flags for every thread, and nothing public
    # returns the sums of the softmax.
    "sdpa_choice": "torch:_fused_sdp_choice",
    "flash_attention": "torch:_scaled_dot_product_flash_attention",
    "cpu_flash_attention": "torch:_scaled_dot_product_flash_attention_for_cpu",
    "cudnn_attention": "torch:_scaled_dot_product_cudnn_attention",
    "efficient_attention": "torch:_scaled_dot_product_efficient_attention",
    "spin_gpu": "torch.cuda:_sleep",  # nothing public delays a stream and touches no memory
    # Dynamo, Inductor and fake tensors have no public interface for a backend such as ours.
    "dynamo_config": "torch._dynamo:config",
    "dynamo_backends": "torch._dynamo.eval_frame:cached_backends",
    "dynamo_callbacks": "torch._dynamo.callback:callback_handler",
    "dynamo_rules": "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "dynamo_translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "tracing_context": "torch._guards:TracingContext.get",
    "script_isinstance": "torch._jit_internal:_isinstance",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "inductor": "torch:_TorchCompileInductorWrapper",
    "make_fallback": "torch._inductor.lowering:make_fallback",
    "constrain_to_fake_tensors": "torch._inductor.lowering:constrain_to_fake_tensors",
}

# Attributes and methods that have no public form.
schema_of = operator.attrgetter("_schema")
version_of = operator.attrgetter("_version")
base_of = operator.attrgetter("_base")
default_validate_args = operator.attrgetter("_validate_args")
replica_of = operator.methodcaller("_replicate_for_data_parallel")
# The `__module__` of a tensor's Python methods, and of the builtins in `torch.nn.functional`.
TENSOR_MODULE, NN_MODULE = "torch._tensor", "torch._C._nn"
# The calls with which a graph of Dynamo's enters a `torch.func` transform or forward-mode autograd.
TRANSFORM_ENTRIES = {"_grad_increment_nesting", "_vmap_increment_nesting", "_enter_dual_level"}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    try:
        found = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        found = _Missing(PATHS[name], error)
    globals()[name] = found
    return found


class _Missing:
    """Stands for a dropped name and its attributes. A module may store it, but using it raises."""

    def __init__(self, path: str, cause: Exception) -> None:
        self._message = f"voxkern needs {path}, which torch {torch.__version__} does not have"
        self._cause = cause

    def __getattr__(self, name: str) -> "_Missing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(self._message) from self._cause

    __bool__ = __len__ = __iter__ = __instancecheck__ = __call__


def has_forward_ad_level() -> bool:
    """The public `unpack_dual` asks about one tensor, and takes a microsecond for each."""
    return torch.autograd.forward_ad._current_level >= 0


def has_global_module_hooks() -> bool:
    module = torch.nn.modules.module
    forward = module._global_forward_pre_hooks or module._global_forward_hooks
    return bool(forward or module._global_backward_pre_hooks or module._global_backward_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    return bool(module._compiled_call_impl) or "_orig_mod" in module._modules


def is_replica(module: torch.nn.Module) -> bool:
    """Whether `DataParallel` has made this copy."""
    return getattr(module, "_is_replica", False)


def has_submodule_table(module: torch.nn.Module) -> bool:
    """False while a module is still being unpickled or copied."""
    return "_modules" in vars(module)


def synchronize_functions() -> list[tuple[object, str]]:
    """Where to patch `synchronize`. A program may hold its own reference to the public function."""
    return [(torch._C, "_cuda_synchronize"), (torch._C, "_accelerator_synchronizeDevice")]


def constant_for_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hidden_from_dynamo(function: _Function) -> _Function:
    """Dynamo looks at neither its frames nor those that it calls.

    `torch.compiler.disable` would import Dynamo. If a release lacks these names, it does nothing.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        code = function.__code__  # type: ignore[attr-defined]
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return function
