//! Reducing the middle axis of an (outer, rows, columns) array that is never stored.
//!
//! Totals are `f64`, with the rounding errors of sums of `f64` kept beside them (Knuth's two-sum).
//! The rows are cut into tasks by their number alone, and the tasks' totals are combined in order.

use rayon::prelude::*;
use tensorlogic_core::graph::ReduceOp;

use crate::machine::{Machine, Program};
use crate::math::{Real, maximum, minimum, with_simd};
use crate::{BLOCK, TASK};

/// Narrow rows are accumulated several abreast, to fill the vector registers.
const LANES: usize = 64;

#[derive(Clone, Copy)]
pub struct Reduction {
    pub op: ReduceOp,
    pub rows: usize,
    pub columns: usize,
}

struct Totals {
    op: ReduceOp,
    values: Vec<f64>,
    errors: Vec<f64>,
}

impl Totals {
    fn new(op: ReduceOp, width: usize) -> Self {
        let mut totals = Self { op, values: Vec::new(), errors: Vec::new() };
        totals.reset(width);
        totals
    }

    fn reset(&mut self, width: usize) {
        let identity = match self.op {
            ReduceOp::Sum | ReduceOp::Mean => 0.0,
            ReduceOp::Product => 1.0,
            ReduceOp::Max => f64::NEG_INFINITY,
            ReduceOp::Min => f64::INFINITY,
        };
        self.values.clear();
        self.values.resize(width, identity);
        self.errors.clear();
        self.errors.resize(width, 0.0);
    }

    /// Takes in rows as wide as the totals. The last may be short.
    fn add<T: Real>(&mut self, rows: &[T]) {
        match self.op {
            ReduceOp::Sum | ReduceOp::Mean if T::IS_WIDE => self.each(rows, |total, error, x| {
                let sum = *total + x;
                let added = sum - *total;
                *error += (*total - (sum - added)) + (x - added);
                *total = sum;
            }),
            ReduceOp::Sum | ReduceOp::Mean => self.each(rows, |total, _, x| *total += x),
            ReduceOp::Product => self.each(rows, |total, _, x| *total *= x),
            ReduceOp::Max => self.each(rows, |total, _, x| *total = maximum(*total, x)),
            ReduceOp::Min => self.each(rows, |total, _, x| *total = minimum(*total, x)),
        }
    }

    fn each<T: Real>(&mut self, rows: &[T], update: impl Fn(&mut f64, &mut f64, f64)) {
        with_simd(
            #[inline(always)]
            || {
                let mut rows = rows;
                // With a width that is known, the totals stay in registers from row to row.
                if let Ok(mut values) = <[f64; LANES]>::try_from(&self.values[..])
                    && !T::IS_WIDE
                {
                    let whole;
                    (whole, rows) = rows.as_chunks::<LANES>();
                    for row in whole {
                        values
                            .iter_mut()
                            .zip(row)
                            .for_each(|(total, &x)| update(total, &mut 0.0, x.into()));
                    }
                    self.values.copy_from_slice(&values);
                }
                for row in rows.chunks(self.values.len()) {
                    for ((total, error), &x) in
                        self.values.iter_mut().zip(&mut self.errors).zip(row)
                    {
                        update(total, error, x.into());
                    }
                }
            },
        );
    }

    fn merge(&mut self, other: &Self) {
        self.add(&other.values);
        for errors in other.errors.chunks(self.errors.len()) {
            self.errors.iter_mut().zip(errors).for_each(|(error, more)| *error += more);
        }
    }

    fn write<T: Real>(&self, rows: usize, out: &mut [T]) {
        let divisor = if self.op == ReduceOp::Mean { rows as f64 } else { 1.0 };
        for ((out, &total), error) in out.iter_mut().zip(&self.values).zip(&self.errors) {
            *out = T::of(if total.is_finite() { total + error } else { total } / divisor);
        }
    }
}

/// What one thread needs.
struct Worker<'a, T> {
    machine: Machine<'a, T>,
    block: Vec<T>,
    lanes: Totals,
    totals: Totals,
}

impl Reduction {
    pub(crate) fn run<T: Real>(self, program: &Program<T>, out: &mut [T]) {
        let Self { op, rows, columns } = self;
        let worker = || Worker {
            machine: program.machine(),
            block: vec![T::zero(); BLOCK],
            lanes: Totals::new(op, 0),
            totals: Totals::new(op, 0),
        };
        match rows * columns {
            0 => out.chunks_mut(BLOCK).for_each(|out| Totals::new(op, BLOCK).write(rows, out)),
            1..=BLOCK => {
                let per_block = BLOCK / (rows * columns) * columns;
                let blocks = out.par_chunks_mut(per_block).enumerate().with_min_len(TASK / BLOCK);
                blocks.for_each_init(worker, |worker, (at, out)| {
                    self.reduce_slabs(worker, at * per_block * rows, out);
                });
            }
            slab => {
                let tiles = out.par_chunks_mut(columns).enumerate().flat_map(|(outer, row)| {
                    let start = move |(tile, out)| (outer * slab + tile * BLOCK, out);
                    row.par_chunks_mut(BLOCK).enumerate().map(start)
                });
                tiles.for_each_init(worker, |own, (start, out): (usize, &mut [T])| {
                    let (width, height) = (out.len(), TASK / out.len());
                    if rows <= height {
                        self.reduce_rows(own, start, 0..rows, width);
                        return own.totals.write(rows, out);
                    }
                    let task = |worker: &mut Worker<T>, first: usize| {
                        self.reduce_rows(worker, start, first..rows.min(first + height), width);
                        std::mem::replace(&mut worker.totals, Totals::new(op, 0))
                    };
                    let firsts = (0..rows).into_par_iter().step_by(height);
                    let parts: Vec<_> = firsts.map_init(worker, task).collect();
                    own.totals.reset(width);
                    parts.iter().for_each(|part| own.totals.merge(part));
                    own.totals.write(rows, out);
                });
            }
        }
    }

    /// Several whole (rows, columns) slabs that fit in one block.
    fn reduce_slabs<T: Real>(self, worker: &mut Worker<T>, start: usize, out: &mut [T]) {
        let Worker { machine, block, lanes, totals } = worker;
        let values = machine.evaluate(start, &mut block[..out.len() * self.rows]);
        let slabs = values.chunks(self.rows * self.columns);
        if self.columns == 1 && self.rows < 4 * LANES {
            // Short rows are turned, so that the vectors run across the results.
            totals.reset(out.len());
            for row in 0..self.rows {
                out.iter_mut().zip(slabs.clone()).for_each(|(slot, slab)| *slot = slab[row]);
                totals.add(out);
            }
            return totals.write(self.rows, out);
        }
        for (slab, out) in slabs.zip(out.chunks_mut(self.columns)) {
            lanes.reset(self.columns * (LANES.min(slab.len() / 8) / self.columns).max(1));
            lanes.add(slab);
            totals.reset(self.columns);
            totals.merge(lanes);
            totals.write(self.rows, out);
        }
    }

    /// Leaves in `worker.totals` those of `width` columns, whose first row is at `start`.
    fn reduce_rows<T: Real>(
        self,
        worker: &mut Worker<T>,
        start: usize,
        rows: std::ops::Range<usize>,
        width: usize,
    ) {
        let Worker { machine, block, lanes, totals } = worker;
        // Whole rows follow each other, so a block can hold several.
        let at_once = if width == self.columns { BLOCK / width } else { 1 };
        lanes.reset(width * (LANES / width).clamp(1, at_once));
        for row in rows.clone().step_by(at_once) {
            let len = width * at_once.min(rows.end - row);
            lanes.add(machine.evaluate(start + row * self.columns, &mut block[..len]));
        }
        totals.reset(width);
        totals.merge(lanes);
    }
}
