"""The recorded phases of generation."""

from tensorlogic.pytorch.phases import END, START, Phase, Visit, record_generate
from tensorlogic.pytorch.recorder import Call, Operand

Step = Call

__all__ = ["END", "START", "Operand", "Phase", "Step", "Visit", "record_generate"]
