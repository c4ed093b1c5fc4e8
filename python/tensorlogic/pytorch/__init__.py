"""Plans for PyTorch models, in the forms that accelerate and `torch.distributed.pipelining` take.

`plan_generation`, `plan_serving` and `plan_training` need only a config. Each other function traces
the model on example inputs with `torch.export`, so give it the sizes that you mean to run.
Only `split` and `shard` need real weights; the rest work on the meta device.
"""

from tensorlogic._extras import needing

with needing("torch"):
    from tensorlogic.llm.generation import Generation, plan_generation
    from tensorlogic.llm.serving import Serving, plan_serving
    from tensorlogic.pytorch.dispatch import DeviceMap, device_map
    from tensorlogic.pytorch.pipelining import SplitSpec, split_spec
    from tensorlogic.pytorch.sharding.part import shard
    from tensorlogic.pytorch.stages import SplitModule, split
    from tensorlogic.pytorch.tracing import from_module
    from tensorlogic.training.recipe import Recipe, plan_training

__all__ = [
    "DeviceMap",
    "Generation",
    "Recipe",
    "Serving",
    "SplitModule",
    "SplitSpec",
    "device_map",
    "from_module",
    "plan_generation",
    "plan_serving",
    "plan_training",
    "shard",
    "split",
    "split_spec",
]
