"""The recorded phases of generation."""

from tensorlogic.pytorch.phases import END, START, Operand, Phase, Step, Visit, record_generate

__all__ = ["END", "START", "Operand", "Phase", "Step", "Visit", "record_generate"]
