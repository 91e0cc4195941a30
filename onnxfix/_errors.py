"""The exceptions for input that cannot be used. `RepairError` stands beside its `Report`."""


class OnnxfixError(Exception):
    """Base class of every error that onnxfix raises on purpose."""


class InputError(OnnxfixError):
    """The model, an option or a destination cannot be used as given."""


class OptionError(InputError):
    """Takes the keyword and what is wrong with it, so that the command can name its flag."""

    def __str__(self) -> str:
        return " ".join(self.args)


class RuntimeLostError(OnnxfixError):
    """ONNX Runtime's process cannot be started, or keeps being killed. It has given no verdict."""
