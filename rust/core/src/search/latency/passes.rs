//! Forward-backward passes (after Li and Willis, 1992): schedule the reversed graph with what
//! finished last first, then turn round again. Each pass knows from the one before it what lies
//! ahead of a task, and so can keep it beside its successors where transfers are dear.
//!
//! Which bias helps depends on the graph. So several series race, and the worse half drops out
//! after each heat.

use rayon::prelude::*;

use super::list::{Bias, Lister, Schedule};
use crate::model::PerDevice;
use crate::search::{Best, budgets};
use crate::units::{Bytes, Nanos};

#[derive(Clone, Copy, Debug)]
enum Manner {
    /// In mean prices.
    Toll(f64),
    Rest(f32),
}

const MANNERS: [Manner; 6] = [Manner::Rest(1.0), Manner::Toll(1.0), Manner::Rest(0.5), Manner::Toll(0.0), Manner::Rest(2.0), Manner::Toll(0.3)];

#[derive(Clone)]
struct Series {
    manner: Manner,
    latest: Schedule,
    best: Schedule,
}

/// Improves on the first schedules.
pub fn race(best: &mut Best, lister: &Lister, firsts: Vec<Schedule>, room: &PerDevice<Bytes>) {
    let (search, bound, price) = (best.search, Nanos(best.bound), lister.mean_price());
    let size = search.problem.size() + search.problem.len() * search.problem.cluster.len() / 8;
    let passes = search.steps(budgets::PASSES.min(budgets::ALL_PASSES / size));
    let each = |manner| firsts.iter().map(move |first| Series { manner, latest: first.clone(), best: first.clone() });
    let mut field: Vec<Series> = MANNERS.into_iter().flat_map(each).take((passes / 6).max(2)).collect();
    let heats = field.len().next_power_of_two().ilog2() as usize;
    for _ in 0..heats {
        let laps = (passes / heats / field.len()).max(1);
        let before = field.iter().map(|series| series.best.length).min();
        field.par_iter_mut().for_each(|series| {
            for _ in 0..laps {
                if series.best.length <= bound || series.pass(lister, price, room).is_none() {
                    return;
                }
            }
        });
        field.sort_by_key(|series| series.best.length);
        if std::env::var("V").is_ok() { eprintln!("{:?}", field.iter().map(|s| (s.manner, s.best.length.0)).collect::<Vec<_>>()); }
        field.truncate(field.len().div_ceil(2).max(2));
        best.is_cut_short = Some(field[0].best.length) < before;
        let length = field[0].best.length;
        if length.0 <= bound.0 + bound.0 / budgets::NEAR_ENOUGH || search.control.is_stopped() {
            break;
        }
    }
    for series in field.iter().filter(|series| series.best.length.0 < best.value()).collect::<Vec<_>>() {
        if series.best.length.0 < best.value() {
            best.offer(lister.placement(&series.best));
        }
    }
}

impl Series {
    fn pass(&mut self, lister: &Lister, price: Nanos, room: &PerDevice<Bytes>) -> Option<()> {
        let bias = match self.manner {
            Manner::Toll(share) => Bias::Toll(&self.latest, Nanos((price.as_f64() * share) as u64)),
            Manner::Rest(share) => Bias::Rest(&self.latest, share),
        };
        self.latest = lister.schedule(!self.latest.is_backward, self.latest.turned(), bias, room)?;
        if self.latest.length < self.best.length {
            self.best.clone_from(&self.latest);
        }
        Some(())
    }
}
