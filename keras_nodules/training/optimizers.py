"""The optimizers that a recipe can name."""

import keras
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError

_MIN_MUON_UNITS = 8  # A kernel with fewer output units belongs to an output layer, which trains better with Adam.


class ConvMuon(keras.optimizers.Muon):
    """Muon that also orthogonalizes convolution kernels, reshaped to matrices.

    Keras's Muon uses AdamW for every variable that is not a matrix. Its public arguments can only exclude more
    variables from Muon, so this class overrides the private method that selects them.
    """

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return len(variable.shape) < 2 or variable.shape[-1] < _MIN_MUON_UNITS

    def zeropower_via_newtonschulz5(self, x: KerasTensor, steps: int) -> KerasTensor:
        """Returns the update `x`, orthogonalized as a matrix in `steps` Newton-Schulz iterations."""
        return ops.reshape(super().zeropower_via_newtonschulz5(_reshape_to_matrix(x), steps), x.shape)

    def lr_adjust(self, x: KerasTensor) -> KerasTensor:
        """Returns the update `x`, scaled to the RMS of an Adam update by its shape as a matrix."""
        return x * (max(_reshape_to_matrix(x).shape) ** 0.5 * self.rms_rate)


def _reshape_to_matrix(kernel: KerasTensor) -> KerasTensor:
    return ops.reshape(kernel, (-1, kernel.shape[-1]))


def build_optimizer(name: str, weight_decay: float, *, loss_scaling: bool = False) -> keras.optimizers.Optimizer:
    """Creates an optimizer by name.

    Args:
        name: `muon`, `adam`, or `sgd` with momentum 0.9.
        weight_decay: The decoupled weight decay, or 0 for none.
        loss_scaling: Whether to wrap it in a `LossScaleOptimizer`, for mixed precision.

    Returns:
        An optimizer whose variables are not yet built.

    Raises:
        UsageError: If `name` is unknown.
    """
    decay = weight_decay or None
    factories = {
        "muon": lambda: ConvMuon(weight_decay=decay, adam_weight_decay=None),
        "adam": lambda: keras.optimizers.Adam(weight_decay=decay),
        "sgd": lambda: keras.optimizers.SGD(momentum=0.9, weight_decay=decay),
    }
    if name not in factories:
        raise UsageError(f"optimizer must be one of {', '.join(factories)}; received {name!r}")
    optimizer = factories[name]()
    return keras.optimizers.LossScaleOptimizer(optimizer) if loss_scaling else optimizer
