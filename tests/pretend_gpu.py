"""A pretend CUDA device, whose tensors hold CPU data, report cuda:0 and follow CUDA's autocast.

As on a card, it is an error to mix devices, to call `.numpy()`, to draw with a CPU's generator, or
to give a fused optimiser tensors of different layouts. Whatever would make the host wait for the
device is recorded in `waits`, and each float64 tensor on it in `doubles`, since Apple's GPUs have
none. Real kernels, NCCL and pinned memory are not covered.

It patches PyTorch for good, so it needs a process to itself.
"""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
CPU, GPU, META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")
ROOT = f"{Path(__file__).parents[1]}/"
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
# Each of these gives the host a value, or a tensor whose size depends on values.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "nms"}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
CUDA_ANSWERS = {
    "_lazy_init": None,
    "current_device": 0,
    "device_count": 1,
    "empty_cache": None,
    "get_device_properties": SimpleNamespace(name="a pretend GPU", total_memory=0),
    "get_rng_state": None,
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "manual_seed": None,
    "manual_seed_all": None,
    "max_memory_allocated": 0,
    "reset_peak_memory_stats": None,
    "set_device": None,
    "set_rng_state": None,
    "synchronize": None,
}

waits = []  # "file:line why" for each
doubles = set()  # "file:line" for each
state = SimpleNamespace(in_backward=False)


def product_line():
    frame = sys._getframe(1)
    while frame.f_back:  # up to the innermost line of the product
        file = frame.f_code.co_filename
        if file.startswith(ROOT) and "site-packages" not in file and file != __file__:
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(ROOT)}:{frame.f_lineno}"


def record_wait(why):
    waits.append(f"{product_line()} {why}")


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, on_cpu):
        layout = on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=on_cpu.dtype, device=GPU, dispatch_device=True
        )
        self.on_cpu = on_cpu
        if on_cpu.dtype == torch.float64:
            doubles.add(product_line())
        return self

    def __repr__(self):
        return f"OnGpu({self.on_cpu})"

    def tolist(self):
        record_wait("tolist")
        return self.on_cpu.tolist()

    def __reduce_ex__(self, protocol):
        return self.on_cpu.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = OnGpu(self.on_cpu.clone()).requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Interception(TorchDispatchMode):
    """Sees the calls that make a tensor on the GPU from none that is there."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def check_one_device(function, args, on_cpu):
    """Raises as CUDA does. Scalars and indices may stay on the CPU, unless they are written to."""
    indices = args[1] if function.overloadpacket in INDEXING and isinstance(args[0], OnGpu) else ()
    for tensor in on_cpu:
        is_written = function._schema.is_mutable and tensor is args[0]
        if any(tensor is index for index in indices):
            record_wait("upload of an index")
        elif tensor.ndim or is_written:
            raise RuntimeError(f"{function}: expected one device, but found cuda:0 and cpu")


def check_fused_layouts(args):
    for together in zip(*args[:4], strict=True):
        steps = [zip(tensor.stride(), tensor.shape, strict=True) for tensor in together]
        if len({tuple(stride for stride, size in pairs if size > 1) for pairs in steps}) > 1:
            raise RuntimeError("a fused optimiser's tensors must have one layout")


def record_waits(function, args, kwargs, to_gpu):
    op = function.overloadpacket
    if op in COPIES:
        source = args[1] if op is aten.copy_ else args[0]
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        if isinstance(source, OnGpu) != to_gpu and source.numel() and not non_blocking:
            record_wait("blocking upload" if to_gpu else "download")
    elif op in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1]):
        record_wait("mask")
    elif op.__name__ in WAITING:
        record_wait(op.__name__)
    elif function is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
        record_wait("repeat_interleave")


def run_on_cpu(function, args, kwargs):
    op = function.overloadpacket
    if op in (aten._softmax, aten._log_softmax) and args[2]:  # only CUDA goes from half to float
        return function(args[0].float(), args[1], False)
    if op in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return function(*args[:3], args[0].dtype).to(args[3])
    return function(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))


def dispatch(function, args, kwargs):
    if function is torch.ops.prim.device.default:  # autograd would ask a CUDA device for its stream
        return META if state.in_backward else GPU
    on_gpu, on_cpu = [], []

    def unwrap(tensor):
        (on_gpu if isinstance(tensor, OnGpu) else on_cpu).append(tensor)
        return tensor.on_cpu if isinstance(tensor, OnGpu) else tensor

    cpu_args, cpu_kwargs = map_tensors(unwrap, (args, kwargs))
    op, target = function.overloadpacket, kwargs.get("device")
    to_gpu = target.type == "cuda" or state.in_backward and target == META if target else on_gpu
    to_gpu = isinstance(args[0], OnGpu) if op is aten.copy_ else bool(to_gpu)
    if not on_gpu and not to_gpu:
        return function(*args, **kwargs)

    if on_gpu and op not in COPIES:
        check_one_device(function, args, on_cpu)
    if to_gpu and kwargs.get("generator") is not None:
        raise RuntimeError(f"{function}: expected a CUDA generator, but found a CPU's")
    if op.__name__.startswith("_fused_adam"):
        check_fused_layouts(args)
    record_waits(function, args, kwargs, to_gpu)

    result = run_on_cpu(function, cpu_args, cpu_kwargs)
    if not to_gpu:
        return result
    result = map_tensors(OnGpu, result)
    may_alias = function.is_view or function._schema.is_mutable and function._schema.returns
    if on_gpu and may_alias and function.namespace == "aten":
        return return_and_correct_aliasing(function, args, kwargs, result)
    return result


def attention(query, key, value, attn_mask=None, dropout_p=0.0):
    """Stands in for PyTorch's, which asks the driver which kernel to take."""
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return F.dropout(scores.softmax(-1).to(value.dtype), dropout_p) @ value


def marking_backward(run_backward):
    def run(*args, **kwargs):
        state.in_backward = True
        try:
            return run_backward(*args, **kwargs)
        finally:
            state.in_backward = False

    return run


@contextmanager
def pretend_gpu():
    for name, answer in CUDA_ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    # With another accelerator registered, autograd asks nothing of CUDA's driver.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("decoy")
    torch.accelerator.is_available = lambda: False  # so nothing is pinned
    torch.accelerator.current_accelerator = lambda *_, **__: None
    torch.autograd._engine_run_backward = marking_backward(torch.autograd._engine_run_backward)
    torch.backends.cudnn.enabled = False
    F.scaled_dot_product_attention = attention
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    with torch.autograd.set_multithreading_enabled(False), Interception():
        yield
