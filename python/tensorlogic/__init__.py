"""Plans where and when each operation of a tensor graph runs."""

from tensorlogic.analysis.advice import Recommendation, RecommendationCategory
from tensorlogic.analysis.memory import (
    Allocation,
    Arena,
    MemoryAnalysis,
    allocate,
    analyze_memory,
    memory_order,
)
from tensorlogic.analysis.overview import AnalysisReport, analyze, quick_analyze
from tensorlogic.analysis.parallelism import (
    ParallelizationAnalysis,
    ParallelOpportunity,
    analyze_parallelization,
)
from tensorlogic.analysis.timing import NodeInfo, Timing, analyze_timing
from tensorlogic.constraints import Constraints
from tensorlogic.devices import Cluster, Device, DeviceType
from tensorlogic.errors import (
    DeviceConflictError,
    DoesNotFitError,
    EmptyGraphError,
    FormatError,
    GraphError,
    InvalidPlanError,
    PlacementError,
    RunError,
    ShapeError,
    TensorLogicError,
)
from tensorlogic.evaluator import run
from tensorlogic.formats.profile import Profile
from tensorlogic.fusion import FusionStats, fuse_all, fuse_einsum, fuse_elementwise, fuse_map_reduce
from tensorlogic.graph import Graph
from tensorlogic.graph.handles import Node, Tensor
from tensorlogic.importers import load, load_workload
from tensorlogic.onnx.profiling import calibrate, profile
from tensorlogic.onnx.serving import Pipeline
from tensorlogic.onnx.stages import Split, split
from tensorlogic.planning import (
    PlacementStrategy,
    Plan,
    Transfer,
    count_transfers,
    evaluate,
    plan,
)

__all__ = [
    "Allocation",
    "AnalysisReport",
    "Arena",
    "Cluster",
    "Constraints",
    "Device",
    "DeviceConflictError",
    "DeviceType",
    "DoesNotFitError",
    "EmptyGraphError",
    "FormatError",
    "FusionStats",
    "Graph",
    "GraphError",
    "InvalidPlanError",
    "MemoryAnalysis",
    "Node",
    "NodeInfo",
    "ParallelOpportunity",
    "ParallelizationAnalysis",
    "Pipeline",
    "PlacementError",
    "PlacementStrategy",
    "Plan",
    "Profile",
    "Recommendation",
    "RecommendationCategory",
    "RunError",
    "ShapeError",
    "Split",
    "Tensor",
    "TensorLogicError",
    "Timing",
    "Transfer",
    "allocate",
    "analyze",
    "analyze_memory",
    "analyze_parallelization",
    "analyze_timing",
    "calibrate",
    "count_transfers",
    "evaluate",
    "fuse_all",
    "fuse_einsum",
    "fuse_elementwise",
    "fuse_map_reduce",
    "load",
    "load_workload",
    "memory_order",
    "plan",
    "profile",
    "quick_analyze",
    "run",
    "split",
]
