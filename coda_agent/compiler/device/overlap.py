"""Programmatic dependent launch, on sm_90 and later: a kernel starts up while the one before it is still running."""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous():
    """Returns once the stream's earlier kernels have ended. Until then a thread may not touch global memory."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def admit_next():
    """The next kernel may start up once every program of this one has called this, or has ended."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
