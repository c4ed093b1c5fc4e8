//! Parsing a spec, and binding it to its operands' shapes.

use std::fmt;

use itertools::Itertools;
use serde::Deserialize;
use serde_with::SerializeDisplay;

use crate::limits::MAX_OPERANDS;
use crate::units::format_shape;
use crate::{Error, Result, bail};

/// Letters are their ASCII codes. The axes that an ellipsis covers are 0 (the last), 1, 2, ...
type Label = u8;

/// Stands for `...` in a term. Like the axes it expands to, it is below every letter.
const ELLIPSIS: Label = 0;

#[derive(Clone, Debug, PartialEq, Eq, Hash, SerializeDisplay, Deserialize)]
#[serde(try_from = "String")]
pub struct Spec {
    pub(super) operands: Vec<Vec<Label>>,
    pub(super) result: Vec<Label>,
    /// The letters in the spec as it was written.
    pub(crate) letter_count: u64,
    pub(super) explicit: bool,
}

/// A spec with its ellipses expanded and every extent known.
pub struct Contraction {
    /// Each operand's labels as a bit set, without those that it only broadcasts.
    pub spans: Vec<u128>,
    pub result: Vec<Label>,
    pub(super) extents: [u64; 128],
}

fn parse_term(term: &str, spec: &str) -> Result<Vec<Label>> {
    let pieces: Vec<_> = term.split("...").map(|piece| piece.replace(' ', "")).collect();
    if pieces.len() > 2 {
        bail!(Graph, "The einsum '{spec}' has two ellipses in '{term}'. Keep one.");
    }
    if let Some(stray) = pieces.iter().flat_map(|p| p.chars()).find(|c| !c.is_ascii_alphabetic()) {
        bail!(Graph, "The einsum '{spec}' has a stray '{stray}'. Write it like 'ij,jk->ik'.");
    }
    Ok(pieces.iter().map(|piece| piece.as_bytes()).collect::<Vec<_>>().join(&ELLIPSIS))
}

impl std::str::FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let spec = Self::broadcasting(text)?;
        if let Some((_, label)) = spec.broadcast_axes().next() {
            bail!(Shape, "The einsum '{text}' has '{label}' in its result but in no operand.");
        }
        Ok(spec)
    }
}

impl Spec {
    /// Beyond NumPy's syntax, the result may have labels that no operand has.
    pub fn broadcasting(text: &str) -> Result<Self> {
        let (left, right) = match text.split_once("->") {
            Some((left, right)) => (left, Some(right)),
            None => (text, None),
        };
        let operands: Vec<_> = left.split(',').map(|term| parse_term(term, text)).try_collect()?;
        if operands.len() > MAX_OPERANDS {
            bail!(Graph, "An einsum has {} operands; the limit is {MAX_OPERANDS}.", operands.len());
        }
        let uses = operands.iter().flatten().copied().counts();
        let result = match right {
            Some(term) => parse_term(term, text)?,
            None => {
                let kept = uses.iter().filter(|&(&label, &uses)| uses == 1 || label == ELLIPSIS);
                kept.map(|(&label, _)| label).sorted().collect()
            }
        };
        if let Some(&label) = result.iter().duplicates().next() {
            bail!(Graph, "The einsum '{text}' repeats '{}' in its result.", label as char);
        }
        let letter_count = text.bytes().filter(u8::is_ascii_alphabetic).count() as u64;
        Ok(Self { operands, result, letter_count, explicit: right.is_some() })
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |labels: &Vec<Label>| String::from_utf8_lossy(labels).replace('\0', "...");
        write!(f, "{}", self.operands.iter().map(term).format(","))?;
        if self.explicit { write!(f, "->{}", term(&self.result)) } else { Ok(()) }
    }
}

impl TryFrom<String> for Spec {
    type Error = Error;
    fn try_from(text: String) -> Result<Self> {
        Self::broadcasting(&text)
    }
}

/// The term with its ellipsis, if it has one, replaced by that many axes.
fn expand(term: &[Label], axes: usize) -> impl Iterator<Item = Label> + Clone {
    term.iter().flat_map(move |&label| {
        (if label == ELLIPSIS { 0..axes as Label } else { label..label + 1 }).rev()
    })
}

impl Spec {
    pub fn arity(&self) -> usize {
        self.operands.len()
    }

    /// The result's labels that no operand has, each with its distance from the last axis.
    pub fn broadcast_axes(&self) -> impl Iterator<Item = (usize, char)> {
        let is_new = |label: &Label| !self.operands.iter().any(|term| term.contains(label));
        let axes = self.result.iter().rev().enumerate();
        axes.filter(move |&(_, label)| *label != ELLIPSIS && is_new(label))
            .map(|(axis, &label)| (axis, label as char))
    }

    /// Whether it names every axis, and its result has only its operands' labels.
    pub fn is_plain(&self) -> bool {
        !self.operands.iter().chain([&self.result]).any(|term| term.contains(&ELLIPSIS))
            && self.broadcast_axes().next().is_none()
    }

    /// Whether it does nothing but copy one operand, with its axes in some order.
    pub fn only_permutes(&self) -> bool {
        matches!(&self.operands[..], [term] if term.iter().sorted().eq(self.result.iter().sorted()))
    }

    /// The axes that it sums, if it does nothing but drop some labels of one operand.
    pub fn summed_axes(&self) -> Option<Vec<i64>> {
        let [term] = &self.operands[..] else { return None };
        let is_kept = |label: &Label| self.result.contains(label);
        let only_drops = self.result.len() < term.len()
            && term.iter().filter(|label| is_kept(label)).eq(&self.result)
            && term.iter().all_unique()
            && self.is_plain();
        only_drops
            .then(|| term.iter().positions(|label| !is_kept(label)).map(|at| at as i64).collect())
    }

    /// The label of each axis of an operand of this rank, which [`Self::bind`] has accepted.
    pub fn term(&self, operand: usize, rank: usize) -> Vec<Label> {
        let term = &self.operands[operand];
        expand(term, (rank + 1).saturating_sub(term.len())).collect()
    }

    /// A label that only the result has gets an extent of 1.
    pub fn bind(&self, shapes: &[&[u64]]) -> Result<Contraction> {
        let mut extents = [1; 128];
        let mut most_axes = 0;
        for (i, (term, shape)) in self.operands.iter().zip(shapes).enumerate() {
            let letters = term.iter().filter(|&&label| label != ELLIPSIS).count();
            if shape.len() < letters || (shape.len() > letters && letters == term.len()) {
                let shape = format_shape(shape);
                bail!(
                    Shape,
                    "The einsum '{self}' gives operand {i} {letters} axes, but its shape is {shape}."
                );
            }
            most_axes = most_axes.max(shape.len() - letters);
            let axes = expand(term, shape.len() - letters).zip(shape.iter().copied());
            for (axis, (label, extent)) in axes.clone().enumerate() {
                let known = &mut extents[label as usize];
                // An extent of 1 broadcasts between operands, but not along a diagonal.
                let mut earlier = axes.clone().take(axis);
                let diagonal = earlier.find(|&(l, e)| l == label && e != extent).map(|(_, e)| e);
                let clash = (extent != *known && extent != 1 && *known != 1).then_some(*known);
                if let Some(other) = diagonal.or(clash) {
                    let label =
                        if label < b'A' { "...".into() } else { (label as char).to_string() };
                    bail!(
                        Shape,
                        "In the einsum '{self}', '{label}' has extent {other}, but {extent} in \
                         operand {i} of shape {}.",
                        format_shape(shape)
                    );
                }
                if extent != 1 {
                    *known = extent;
                }
            }
        }
        if most_axes > 0 && !self.result.contains(&ELLIPSIS) {
            bail!(
                Shape,
                "The einsum '{self}' needs '...' in its result for the axes it leaves unnamed."
            );
        }
        let span = |(term, shape): (&Vec<Label>, &&[u64])| {
            let axes = expand(term, (shape.len() + 1).saturating_sub(term.len())).zip(*shape);
            let whole = axes.filter(|&(label, &extent)| extent == extents[label as usize]);
            whole.fold(0, |labels, (label, _)| labels | 1 << label)
        };
        let spans = self.operands.iter().zip(shapes).map(span).collect();
        Ok(Contraction { spans, result: expand(&self.result, most_axes).collect(), extents })
    }
}

impl Contraction {
    pub fn result_shape(&self) -> Vec<u64> {
        self.result.iter().map(|&label| self.extents[label as usize]).collect()
    }
}
