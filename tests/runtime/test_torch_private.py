"""Each private name of PyTorch does what we rely on. CI runs this on the oldest torch and on the newest."""

import ast

import pytest
import torch
from support import ROOT
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tma_transpose.runtime import dispatcher_private as dispatcher
from tma_transpose.runtime import torch_private as private
from tma_transpose.runtime.signature import has_memory


class Noting(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class NotingOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.last = op
        return op(*args, **(kwargs or {}))


def test_no_other_module_uses_a_private_name_of_torch():
    def private_names(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                yield from (name for name in names if name.startswith("torch") and "._" in name)
            is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and ast.unparse(node.value) not in ("self", "fd", "definition"):  # nvFuser's
                yield ast.unparse(node)

    found = {path.name: names for path in (ROOT / "tma_transpose").rglob("*.py") if (names := [*private_names(path)])}
    assert sorted(found) == ["dispatcher_private.py", "dynamo_private.py", "torch_private.py"], found


def test_every_kind_of_watcher_is_seen():
    seen = []

    def look(x):
        seen.append((private.is_observed(), private.is_transformed()))
        return x + 1

    x = look(torch.ones(2))
    for watcher in (torch.device("cpu"), Noting(), NotingOps(), forward_ad.dual_level()):
        with watcher:
            look(x)
    torch.vmap(look)(x)
    assert seen == [*[(False, False)] * 2, *[(True, False)] * 2, *[(True, True)] * 2]
    if hasattr(torch.jit, "trace"):  # the newest torch has dropped it
        torch.jit.trace(look, x, check_trace=False)
        assert seen[-1] == (True, False)


def test_a_function_mode_is_listed():
    with Noting() as mode:
        assert private.function_modes() == [mode]


def test_a_hollow_tensor_has_a_layout_and_no_values():
    layout = dispatcher.set_signs(torch.empty(9, 6, dtype=torch.complex64, device="meta")[1:5].T, True, True)
    x = dispatcher.Hollow.like(layout, torch.device("cpu"))
    assert (x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg(), x.is_cpu) == (
        (6, 4),
        (1, 6),
        6,
        *[True] * 3,
    )
    with pytest.raises(RuntimeError, match="needs the values"):
        x.clone()


def test_a_mode_is_pushed_for_one_thread_and_can_be_passed_by():
    x = torch.ones(2)
    with dispatcher.dispatching_to(mode := NotingOps()):
        view = x[1:]
        with dispatcher.without_modes():
            x.neg()
        assert private.is_observed() and not is_in_torch_dispatch_mode()
    assert mode.last is torch.ops.aten.slice.Tensor and not private.is_observed()
    assert private.base_of(view) is private.base_of(x) is x
    assert dispatcher.is_mutating(torch.ops.aten.neg_.default) and not dispatcher.is_mutating(
        torch.ops.aten.neg.default
    )


def test_tensors_with_no_memory():
    x = torch.ones(2, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert private.is_zero(zeros) and not private.is_zero(zeros.clone())
    assert [has_memory(one) for one in (x, zeros, x.to_sparse())] == [True, False, False]


def test_autocast_can_be_passed_by():
    with torch.autocast("cpu"), dispatcher.without_autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_the_fast_paths_exist_in_a_build_for_cuda():
    assert callable(private.empty_strided_cuda)
    assert callable(private.current_stream) == callable(private.current_device) == bool(torch.version.cuda)
    with pytest.raises((TypeError, RuntimeError), match=r"(?i)3|arg"):
        private.empty_strided_cuda((2,), (1,))


@pytest.mark.gpu
def test_the_fast_paths_agree_with_the_public_ones():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_device() == torch.cuda.current_device()
        assert private.current_stream(private.current_device()) == stream.cuda_stream != 0
    x = private.empty_strided_cuda((4, 6), (1, 8), torch.float16)
    assert (x.shape, x.stride(), x.dtype, x.is_cuda) == ((4, 6), (1, 8), torch.float16, True)


def test_only_a_selective_checkpoint_is_passed_by():
    caching, _ = create_selective_checkpoint_contexts([])
    with caching:
        assert private.is_observed() and not private.is_watched()
        with NotingOps():
            assert private.is_watched()
    with NotingOps(), caching:
        assert private.is_watched()
    assert not private.is_observed()
