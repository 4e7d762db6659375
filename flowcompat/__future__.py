"""Switches for how `nn.Module` puts converted or loaded values into its parameters."""

_overwrite_module_params_on_conversion = False
_swap_module_params_on_conversion = False


def set_overwrite_module_params_on_conversion(value: bool) -> None:
    """Choose whether `Module.to` and its kin make new Parameter objects."""
    global _overwrite_module_params_on_conversion
    _overwrite_module_params_on_conversion = value


def get_overwrite_module_params_on_conversion() -> bool:
    """Whether `Module.to` and its kin make new Parameter objects."""
    return _overwrite_module_params_on_conversion


def set_swap_module_params_on_conversion(value: bool) -> None:
    """Choose whether Parameter objects keep their identity through every conversion and `assign=True` load."""
    global _swap_module_params_on_conversion
    _swap_module_params_on_conversion = value


def get_swap_module_params_on_conversion() -> bool:
    """Whether Parameter objects keep their identity through every conversion and `assign=True` load."""
    return _swap_module_params_on_conversion
