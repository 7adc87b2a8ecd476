"""A linear layer for large inputs."""

import torch
from torch import Tensor, nn


class WideLinear(nn.Linear):
    """Uses oneDNN for CPU inference, which torch does not select for float32."""

    def forward(self, rows: Tensor) -> Tensor:
        """Map [n, in_features] to [n, out_features]."""
        is_unsupported = (
            torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not len(rows)
        )
        if is_unsupported or not (rows.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(rows)
        return super().forward(rows.to_mkldnn()).to_dense()
