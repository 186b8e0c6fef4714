"""The projections of the multi-head layer."""

from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FORMATS
from vkattn.integers import ceil_div, spans
from vkattn.ports.ncnn.budget import PROJECTION_TILE, SIDE, projection_piece


def project(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """y [tokens, outputs] = x [tokens, depth] · weightᵀ + bias. All are dense, each in any float type."""
    device = x.device
    (tokens, depth), outputs = x.shape, weight.shape[0]
    formats = {"X_FORMAT": x, "WEIGHT_FORMAT": weight, "BIAS_FORMAT": weight if bias is None else bias, "Y_FORMAT": y}
    kernel = specialize("cross_project", {name: FORMATS[tensor.dtype] for name, tensor in formats.items()})
    token_step, output_step = projection_piece(device.capabilities.limits, depth, outputs)
    for token, rows in spans(tokens, token_step):
        for output, columns in spans(outputs, output_step):
            launch(
                device,
                kernel,
                (ceil_div(columns, PROJECTION_TILE), ceil_div(rows, PROJECTION_TILE), 1),
                {
                    "x": x.narrow(0, token, rows),
                    "weight": weight.narrow(0, output, columns),
                    "bias": None if bias is None else bias.narrow(0, output, columns),
                    "y": y.narrow(0, token, rows).narrow(1, output, columns),
                },
                {"tokens": rows, "outputs": columns, "depth": depth, "y_stride": outputs, "has_bias": bias is not None},
                loops=ceil_div(depth, SIDE) + 18,
                work=2 * rows * columns * depth,
            )
