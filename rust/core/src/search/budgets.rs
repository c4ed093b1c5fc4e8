//! How hard each search tries at effort 1.
//!
//! Budgets count steps, never time, so a plan is the same on any machine. A step is about one visit
//! to a task, an edge or a pin. Together they keep a default search to a few seconds.

/// Branch and bound before local search: enough to prove a graph of about ten tasks at once.
pub const QUICK_PROOF: usize = 50_000;
/// Branch and bound afterwards, when a good schedule prunes most of the tree.
pub const PROOF: usize = 3_000_000;
/// The forward and backward passes of the list scheduler, and their steps in all on a large graph.
pub const PASSES: usize = 50;
pub const ALL_PASSES: usize = 60_000_000;
/// A plan that is within one part in this many of its bound is not worth more passes.
pub const NEAR_ENOUGH: u64 = 2_000;
/// The most tasks for which annealing still adds to the passes, on equal devices.
pub const MOST_ANNEALED: usize = 300;
/// One annealing run on a schedule. Each trial takes a pass over the graph.
pub const SCHEDULE_WALK: usize = 12_000_000;
/// A small graph has settled after this many trials for each task.
pub const TRIALS_PER_TASK: usize = 600;
/// With fewer trials than this, a run is not worth starting.
pub const FEWEST_TRIALS: usize = 50;

/// Under `workers`, a transfer takes as long to simulate as this many steps.
pub const TRIP: usize = 25;
/// The list schedules and partitions that are tried, and the orders for given devices.
pub const STARTS: usize = 45_000_000;
pub const ORDERS: usize = 10_000_000;
/// One local search among those plans, and its moves for each task of a small graph.
pub const WORKERS_WALK: usize = 10_000_000;
pub const MOVES_PER_TASK: usize = 60;
/// The most of those plans that are scored with their memory, while none fits.
pub const MOST_JUDGED: usize = 6;

/// Halvings of the ratio between a greedy pipeline's period and its bound, to well within 0.1%.
pub const BISECTIONS: usize = 12;
/// One run of the pipeline's dynamic program, whose steps are very cheap.
pub const CHAIN: usize = 150_000_000;
/// The most cuts to list for a proof. Pairs of them are priced, so the cost grows faster than this.
pub const CUTS: usize = 100_000;
/// The same when each stage's activations must be measured, and the least at any effort.
pub const FEW_CUTS: usize = 2_000;
/// The most at any effort, as the table of cuts must fit in memory.
pub const MOST_CUTS: usize = 4_000_000;

/// All multilevel runs together: this many passes over the graph, and twice as many again for each
/// halving of the devices, up to a limit. Two runs are made however large the graph.
pub const PARTITION_PASSES: usize = 30;
pub const PARTITIONS: usize = 150_000_000;
/// Refining one level of one run; that on a large graph, whose steps miss the cache; and at any effort.
pub const REFINEMENT: usize = 4_000_000;
pub const LARGE_REFINEMENT: usize = 700_000;
pub const LEAST_REFINEMENT: usize = 100_000;
/// From this size on, a graph gets no communities, and only an order that promises a thin cut is cut.
pub const LARGE_PARTITION: usize = 1_500_000;
/// The flows that bound a partition's volume, for each step of a pass over the graph and in all.
pub const FLOW_PASSES: usize = 400;
pub const FLOWS: usize = 2_000_000;
/// The fewest passes in a budget for which runs are combined in a tournament.
pub const TOURNAMENT: usize = 60;
/// Below this size, runs are so cheap and differ so much that several times as many are made.
pub const SMALL_PARTITION: usize = 10_000;
/// Beyond this many, further runs only find the same few partitions again. The second holds at any effort.
pub const PARTITION_RUNS: usize = 48;
pub const MOST_PARTITION_RUNS: usize = 2_000;
/// Up to this size, single vertices are heavy, and annealing packs them better than refinement.
pub const MOST_PARTITION_WALKED: usize = 3_000;
/// One annealing run on a partition, and that for each step of a pass over a small graph.
pub const PARTITION_WALK: usize = 3_000_000;
pub const PARTITION_SWEEPS: usize = 1_000;
/// The largest graph, in steps of one pass, on which fresh walks find more than partitioning.
pub const MOST_WALKED: usize = 12_000;
/// The rounds that even out the loads of a partition, each counted as one pass.
pub const LEVELLING: usize = 2_000_000;
/// One of the many short walks that look for the basin of a low period, and one of the few long
/// ones that descend it.
pub const SHORT_PERIOD_WALK: usize = 1_400_000;
pub const LONG_PERIOD_WALK: usize = 6_000_000;

/// Every assignment is tried if there are no more than those of eight free vertices on four devices.
pub const ASSIGNMENTS: usize = 65_536;
/// The walk from the nearest miss to a placement that fits. Each move takes a simulation.
pub const REPAIR: usize = 8_000_000;
/// How often a search is run again with less room for weights. The room mostly settles in two.
pub const ROOM_TRIES: usize = 4;

/// One descent on stages. Each trial takes a simulation, whose steps are dear.
pub const DESCENT: usize = 6_000_000;
/// The quick searches for a plan that is tied with the best, each counted as one pass.
pub const TIES: usize = 600_000;

/// The minimum cuts around the heaviest vertices, for the bound on the period.
pub const STAGE_BOUND: usize = 200_000;
/// Tuning the devices' speeds for the bound on work, at any effort.
pub const SPEED_TUNING: usize = 4_000_000;

/// The entries of all tables together while layouts are solved exactly, and of any one table.
pub const ELIMINATION: usize = 50_000_000;
pub const WIDEST_TABLE: usize = 1 << 20;
/// The entries of a table for a graph that is too wide to solve exactly.
pub const NARROW_TABLE: usize = 1_024;
/// Halvings of the logarithm of the price of memory, to within 1%.
pub const PRICES: usize = 12;
/// Branch and bound on the layouts of the weights, where memory binds. Each step is a variable.
pub const STORAGE_PROOF: usize = 100_000;

/// The ways of grouping devices into replicas that get a quick search, and their steps in all.
pub const GROUPINGS: usize = 64;
pub const REPLICAS: usize = 4_000_000;
