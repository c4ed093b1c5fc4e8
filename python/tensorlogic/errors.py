"""The exceptions. A time or a size beyond 63 bits raises the built-in `OverflowError`."""

from typing import Any


class TensorLogicError(Exception):
    """Bad input. The message names the cause and a way out."""


class GraphError(TensorLogicError):
    """The graph, or an addition to it, is not valid."""


class EmptyGraphError(GraphError):
    """The graph has no nodes."""


class ShapeError(GraphError):
    """Shapes do not agree, or a dimension has no value."""


class FormatError(TensorLogicError):
    """A file or a device description cannot be read or written."""


class PlacementError(TensorLogicError):
    """The devices, the constraints or the options allow no plan."""


class DeviceConflictError(PlacementError):
    """Two requirements want one thing on different devices."""


class DoesNotFitError(PlacementError):
    """No plan within the devices' memory was found.

    `stopped` says why the search ended: `proved` if there is none, `budget` if more effort may
    find one, or `stalled`. From `plan_generation`, `needs` has the bytes by role of the device that
    is short, which has `capacity_bytes`, and each of `remedies` is arguments that would fit.
    """

    def __init__(
        self,
        message: str = "",
        stopped: str = "stalled",
        *,
        needs: dict[str, int] | None = None,
        capacity_bytes: int | None = None,
        remedies: list[dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(message)
        self.stopped, self.needs, self.capacity_bytes = stopped, needs, capacity_bytes
        self.remedies = remedies or []


class InvalidPlanError(TensorLogicError):
    """A plan does not hold for its graph, devices and constraints."""


class RunError(TensorLogicError):
    """ONNX Runtime could not load or run a model or a stage, or its workers were lost."""
