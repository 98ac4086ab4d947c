"""The floating-point type in which each device computes by default."""

import re
from typing import Any

MIN_BFLOAT16_COMPUTE_CAPABILITY = 8


def get_default_dtype(device: Any) -> str:
    """Return "bfloat16" if `device` supports it in hardware, else "float32".

    float16 is never the default: the activations of models trained in bfloat16, such as Gemma, overflow it.
    """
    if device.platform != "gpu":
        return "bfloat16" if device.platform == "tpu" else "float32"
    # CUDA reports a version such as "7.5". ROCm reports an architecture name such as "gfx90a".
    cuda_version = re.fullmatch(r"(\d+)\.\d+", str(getattr(device, "compute_capability", "")))
    return "float32" if cuda_version and int(cuda_version[1]) < MIN_BFLOAT16_COMPUTE_CAPABILITY else "bfloat16"
