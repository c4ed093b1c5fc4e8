"""Language models: planning a Transformers model's `generate()`, from its config alone."""

# It names `plan_generation` publicly, and so must be imported before any module here.
import tensorlogic.pytorch  # noqa: F401
