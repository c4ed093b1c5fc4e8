//! An expression as a program for a register machine whose registers are blocks.

use std::collections::HashMap;

use ndarray::ArrayViewD;
use tensorlogic_core::graph::{BinaryOp, UnaryOp};
use tensorlogic_core::{Result, bail};

use crate::BLOCK;
use crate::math::{self, Operand, Real};
use crate::stream::Stream;

/// A step reads an operand of the program, or the values of earlier steps. The last is the result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Load(usize),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
}

impl Step {
    fn reads(self) -> impl Iterator<Item = usize> {
        match self {
            Self::Load(_) => [None, None],
            Self::Unary(_, a) => [Some(a), None],
            Self::Binary(_, a, b) => [Some(a), Some(b).filter(|&b| b != a)],
        }
        .into_iter()
        .flatten()
    }
}

/// Each distinct step once, so that `(a - b) * (a - b)` subtracts once. The last stays last.
fn without_repeats(steps: &[Step]) -> Vec<Step> {
    let (mut distinct, mut places, mut known) = (Vec::new(), Vec::new(), HashMap::new());
    for (at, &step) in steps.iter().enumerate() {
        let step = match step {
            Step::Load(_) => step,
            Step::Unary(op, a) => Step::Unary(op, places[a]),
            Step::Binary(op, a, b) => Step::Binary(op, places[a], places[b]),
        };
        places.push(*known.entry(step).or_insert(distinct.len()));
        if places[at] == distinct.len() || at + 1 == steps.len() {
            distinct.push(step);
        }
    }
    distinct
}

pub struct Program<'a, T> {
    steps: Vec<Step>,
    /// Per step. A register is used again once its value has been read for the last time.
    registers: Vec<usize>,
    streams: Vec<Stream<'a, T>>,
    /// The first few operands that are contiguous.
    flat: Vec<usize>,
    len: usize,
}

/// What one thread needs to run a program.
pub struct Machine<'a, T> {
    program: &'a Program<'a, T>,
    blocks: Vec<Vec<T>>,
    /// Per register, its value if that is not in its block.
    elsewhere: Vec<Option<Operand<'a, T>>>,
}

impl<'a, T: Real> Program<'a, T> {
    /// The operands must already be broadcast to one shape.
    pub fn new(steps: Vec<Step>, operands: Vec<ArrayViewD<'a, T>>) -> Result<Self> {
        let is_sound = |(at, step): (usize, &Step)| match *step {
            Step::Load(operand) => {
                operands.get(operand).is_some_and(|o| o.shape() == operands[0].shape())
            }
            _ => step.reads().all(|read| read < at),
        };
        if steps.is_empty() || !steps.iter().enumerate().all(is_sound) {
            bail!(Graph, "A fused program reads a value that it does not have.");
        }
        let steps = without_repeats(&steps);
        let mut last_read = vec![0; steps.len()];
        for (at, step) in steps.iter().enumerate() {
            step.reads().for_each(|read| last_read[read] = at);
        }
        let (mut registers, mut free, mut unused) = (Vec::new(), Vec::new(), 0..);
        for (at, step) in steps.iter().enumerate() {
            registers.extend(free.pop().or_else(|| unused.next()));
            free.extend(step.reads().filter(|&read| last_read[read] == at).map(|r| registers[r]));
        }
        let len = operands[0].len();
        let streams: Vec<_> = operands.into_iter().map(Stream::new).collect();
        let flat = (0..streams.len()).filter(|&at| streams[at].is_flat()).take(6).collect();
        Ok(Self { steps, registers, streams, flat, len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn machine(&self) -> Machine<'_, T> {
        let count = self.registers.iter().max().map_or(0, |last| last + 1);
        let blocks = vec![vec![T::zero(); BLOCK.min(self.len)]; count];
        Machine { program: self, blocks, elsewhere: vec![None; count] }
    }
}

impl<'a, T: Real> Machine<'a, T> {
    #[inline(always)]
    fn value(&self, step: usize, len: usize) -> Operand<'_, T> {
        let register = self.program.registers[step];
        self.elsewhere[register].unwrap_or(Operand::Block(&self.blocks[register][..len]))
    }

    /// Runs one step. Its value is in `out`, unless it is returned.
    #[inline(always)]
    fn apply(&self, step: Step, start: usize, out: &mut [T]) -> Option<Operand<'a, T>> {
        let (len, mut one) = (out.len(), [T::zero()]);
        match step {
            Step::Load(operand) => return self.program.streams[operand].read(start, out),
            Step::Unary(op, a) => match self.value(a, len) {
                Operand::Block(a) => math::unary(op, a, out),
                Operand::Scalar(a) => {
                    math::unary(op, &[a], &mut one);
                    return Some(Operand::Scalar(one[0]));
                }
            },
            Step::Binary(op, a, b) => match [self.value(a, len), self.value(b, len)] {
                operands @ [Operand::Scalar(_), Operand::Scalar(_)] => {
                    math::binary(op, operands, &mut one);
                    return Some(Operand::Scalar(one[0]));
                }
                operands => math::binary(op, operands, out),
            },
        }
        None
    }

    /// The elements from `start` on, at most a block of them: in `out`, or in place in an operand.
    pub fn evaluate<'b>(&mut self, start: usize, out: &'b mut [T]) -> &'b [T]
    where
        'a: 'b,
    {
        self.finish(start, out).unwrap_or(out)
    }

    pub fn evaluate_into(&mut self, start: usize, out: &mut [T]) {
        if let Some(block) = self.finish(start, out) {
            out.copy_from_slice(block);
        }
    }

    fn finish(&mut self, start: usize, out: &mut [T]) -> Option<&'a [T]> {
        let Program { steps, registers, streams, flat, .. } = self.program;
        let (&last, earlier) = steps.split_last()?;
        // Each step fetches its share of the next block, so that memory works while it computes.
        let share =
            (out.len() / steps.len().saturating_sub(streams.len()).max(1)).next_multiple_of(16);
        let mut ahead = start + out.len();
        let mut prefetch = |step: Step| {
            if !matches!(step, Step::Load(_)) {
                flat.iter().for_each(|&operand| streams[operand].prefetch(ahead..ahead + share));
                ahead += share;
            }
        };
        for (&step, &register) in earlier.iter().zip(registers) {
            prefetch(step);
            let mut block = std::mem::take(&mut self.blocks[register]);
            self.elsewhere[register] = self.apply(step, start, &mut block[..out.len()]);
            self.blocks[register] = block;
        }
        prefetch(last);
        match self.apply(last, start, out)? {
            Operand::Block(block) => return Some(block),
            Operand::Scalar(value) => out.fill(value),
        }
        None
    }
}
