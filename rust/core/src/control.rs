//! The threads of a long call, and how a caller watches and stops it from another.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{channel, sync_channel};

use rayon::prelude::*;

use crate::{Result, bail, error};

#[derive(Default)]
pub struct Control {
    stopped: AtomicBool,
    phase: Mutex<&'static str>,
}

impl Control {
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    /// Loops poll this and return early with whatever they have; [`Self::check`] discards it.
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_stopped() {
            bail!(Interrupted, "The search was interrupted.");
        }
        Ok(())
    }

    /// Announces the next phase, unless the search has been stopped.
    pub fn enter(&self, phase: &'static str) -> Result<()> {
        if let Ok(mut current) = self.phase.lock() {
            *current = phase;
        }
        self.check()
    }

    pub fn phase(&self) -> &'static str {
        self.phase.lock().map_or("", |phase| *phase)
    }
}

/// Runs `work` in a pool that ends with it, so that the process can still fork safely.
///
/// By default there is a thread per core. There are never more than the `most` that can be used.
pub fn with_threads<T: Send>(
    threads: Option<usize>,
    most: usize,
    work: impl FnOnce() -> T + Send,
) -> Result<T> {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    rayon::ThreadPoolBuilder::new()
        .num_threads(if most > 1 { threads.unwrap_or_else(cores).clamp(1, most) } else { 1 })
        .build_scoped(|thread| thread.run(), |pool| pool.install(work))
        .map_err(|cause| error!(Placement, "Could not start threads: {cause}."))
}

/// Whether this thread is one of several in a pool.
fn is_in_thread_pool() -> bool {
    rayon::current_thread_index().is_some() && rayon::current_num_threads() > 1
}

/// Runs both, side by side within [`with_threads`]. Elsewhere it starts no threads.
pub fn join<A: Send, B: Send>(
    a: impl FnOnce() -> A + Send,
    b: impl FnOnce() -> B + Send,
) -> (A, B) {
    if is_in_thread_pool() { rayon::join(a, b) } else { (a(), b()) }
}

/// Maps each stretch of so many of `count` positions, as [`join`] would.
pub fn map_stretches<T: Send>(
    count: usize,
    each: usize,
    map: impl Fn(Range<usize>) -> T + Sync,
) -> Vec<T> {
    let stretch = |at: usize| map(at * each..count.min((at + 1) * each));
    let stretches = 0..count.div_ceil(each);
    match count > each && is_in_thread_pool() {
        true => stretches.into_par_iter().map(stretch).collect(),
        false => stretches.map(stretch).collect(),
    }
}

/// Runs `produce`, which fills one item after another and passes each on to `consume`. If the work
/// `is_long` and [`with_threads`] allows, they run side by side.
pub fn pipe<Item: Default + Send, T>(
    is_long: bool,
    produce: impl FnOnce(&mut dyn FnMut(&mut Item) -> Result<()>) -> Result<T>,
    mut consume: impl FnMut(&mut Item) -> Result<()> + Send,
) -> Result<T> {
    const MOST_WAITING: usize = 4;
    if !is_long || !is_in_thread_pool() {
        return produce(&mut |item| consume(item));
    }
    let ((send, filled), (give_back, spare)) = (sync_channel(MOST_WAITING), channel());
    std::thread::scope(|scope| {
        let consumer = scope.spawn(move || {
            filled
                .into_iter()
                .try_for_each(|mut item| consume(&mut item).map(|()| _ = give_back.send(item)))
        });
        let produced = produce(&mut move |item| {
            let full = std::mem::replace(item, spare.try_recv().unwrap_or_default());
            send.send(full).map_err(|_| error!(Interrupted, "The consumer has stopped."))
        });
        consumer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(produced)
    })
}
