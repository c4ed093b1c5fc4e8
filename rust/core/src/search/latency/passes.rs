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

#[derive(Clone, Copy)]
enum Manner {
    /// Leaving the last pass's device costs this many mean transfers.
    Toll(f64),
    /// As [`Bias::Rest`].
    Rest(f32),
    /// Transfers are taken to be this many times dearer, which clusters the tasks more.
    Markup(u64),
}

/// The most often useful first, as a large graph can afford only a few.
const MANNERS: [Manner; 5] = [
    Manner::Toll(0.0),
    Manner::Rest(0.3),
    Manner::Markup(3),
    Manner::Markup(10),
    Manner::Toll(1.0),
];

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
    let each = |manner| {
        firsts.iter().map(move |first| Series {
            manner,
            latest: first.clone(),
            best: first.clone(),
        })
    };
    let mut field: Vec<Series> =
        MANNERS.into_iter().flat_map(each).take((passes / 5).max(2)).collect();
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
        field.truncate(field.len().div_ceil(2).max(2));
        best.is_cut_short = Some(field[0].best.length) < before;
        let length = field[0].best.length;
        if !best.is_cut_short
            || length.0 <= bound.0 + bound.0 / budgets::NEAR_ENOUGH
            || search.control.is_stopped()
        {
            break;
        }
    }
    for series in field {
        if series.best.length.0 < best.value() {
            lister.offer(best, &series.best);
        }
    }
}

impl Series {
    fn pass(&mut self, lister: &Lister, price: Nanos, room: &PerDevice<Bytes>) -> Option<()> {
        let bias = match self.manner {
            Manner::Toll(share) => Bias::Toll(&self.latest, Nanos((price.as_f64() * share) as u64)),
            Manner::Rest(share) => Bias::Rest(&self.latest, share),
            Manner::Markup(_) => Bias::Toll(&self.latest, Nanos::ZERO),
        };
        // No sum of times may overflow.
        let transfer_weight = match self.manner {
            Manner::Markup(transfer_weight) if self.best.length.0 < 1 << 50 => transfer_weight,
            _ => 1,
        };
        self.latest = lister.schedule(
            !self.latest.is_backward,
            self.latest.turned(),
            bias,
            transfer_weight,
            room,
        )?;
        if self.latest.length < self.best.length {
            self.best.clone_from(&self.latest);
        }
        Some(())
    }
}
