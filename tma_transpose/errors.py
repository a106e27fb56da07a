"""The errors that the package raises on purpose."""


class Unsupported(Exception):
    """The TMA transpose scheduler does not take this fusion, or these inputs. The message says why."""


class InvalidParams(Unsupported, ValueError):
    """The TransposeParams contradict each other, the problem or the GPU."""


class NoKernels(Unsupported):
    """PyTorch is the expected way to run these tensors, even under `strict`."""


class CannotWrite(Unsupported):
    """A kernel may not write into these inputs. Nothing is written yet."""


class AlwaysNew(Unsupported):
    """Something that a fused function's Python reads is new on every call."""


class InputMismatch(Unsupported, ValueError):
    """The inputs are not what the fusion declares."""


class ValidationError(Unsupported, ValueError):
    """A validator found that a kernel would fault or give wrong values."""


class RejectedParams(InvalidParams, ValidationError):
    """A validator rejected the plan that the user's parameters give."""


class SetupError(RuntimeError):
    """The machine lacks something. The message says what to install."""


class CudaError(RuntimeError):
    """NVRTC or the CUDA driver reported a failure."""


class KernelFault(RuntimeError):
    """A bug of this package: its own plan is not valid, or did not render or compile."""

    @classmethod
    def to_report(cls, cause: Exception | str, facts: str) -> "KernelFault":
        return cls(f"{cause}\nThis is a bug in tma_transpose. Please report it with: {facts}")


class FaultWarning(UserWarning):
    """A call met a KernelFault, and let PyTorch or nvFuser do the work."""
