from .analysis.advice import Recommendation, RecommendationCategory
from .analysis.memory import (
    Allocation,
    Arena,
    MemoryAnalysis,
    allocate,
    analyze_memory,
    memory_order,
)
from .analysis.overview import AnalysisReport, analyze, quick_analyze
from .analysis.parallelism import (
    ParallelizationAnalysis,
    ParallelOpportunity,
    analyze_parallelization,
)
from .analysis.timing import NodeInfo, Timing, analyze_timing
from .constraints import Constraints
from .devices import Cluster, Device, DeviceType
from .errors import (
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
from .evaluator import run
from .formats.profile import Profile
from .fusion import FusionStats, fuse_all, fuse_einsum, fuse_elementwise, fuse_map_reduce
from .graph import Graph
from .graph.handles import Node, Tensor
from .importers import load, load_workload
from .onnx.profiling import calibrate, profile
from .onnx.serving import Pipeline
from .onnx.stages import Split, split
from .planning import (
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
