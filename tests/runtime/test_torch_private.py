"""Each private name of PyTorch does what we rely on. CI runs this on the oldest torch and on the newest."""

import ast

import pytest
import torch
from support import ROOT
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from tma_transpose.runtime import torch_private as private


class Noting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class NotingOps(private.TorchDispatchMode):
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
    assert list(found) == ["torch_private.py"], found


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
    torch.jit.trace(look, x, check_trace=False)
    assert seen == [
        (False, False),
        (False, False),
        (True, False),
        (True, False),
        (True, True),
        (True, True),
        (True, False),
    ]


def test_a_function_mode_is_listed_and_sees_no_grad():
    with Noting() as mode:
        assert private.function_modes() == [mode]
        with torch.no_grad():
            pass
    assert private.set_grad_enabled in mode.seen


def test_fake_tensors_have_layouts_storages_and_ops():
    with private.FakeTensorMode():
        x = torch.empty_strided((4, 6), (1, 4), device="cuda")
        with NotingOps() as mode:
            y = x.neg()
    assert type(y) is private.FakeTensor and y.stride() == (1, 4) and y.is_cuda
    assert private.storage_identity(x) == private.storage_identity(x.T) != private.storage_identity(y)
    assert hasattr(mode.last, "overloadpacket")
    assert private.is_mutating(torch.ops.aten.neg_.default) and not private.is_mutating(torch.ops.aten.neg.default)


def test_trees():
    leaves, structure = private.tree_flatten(private.tree_map_only(int, lambda n: -n, {"a": [1, "b"], "c": (2,)}))
    assert leaves == [-1, "b", -2] and private.tree_unflatten([7, 8, 9], structure) == {"a": [7, 8], "c": (9,)}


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
