//! Long calls that stop on Ctrl-C.

use std::time::Duration;

use pyo3::prelude::*;
use tensorlogic_core::control::Control;
use tensorlogic_core::graph::Graph;

use crate::error::Result;

/// As [`watch`] for work that takes a few passes over the graph. On a small one it is over before
/// a thread could be started.
pub fn watch_if_large<T: Send>(
    py: Python,
    graph: &Graph,
    work: impl FnOnce(&Control) -> tensorlogic_core::Result<T> + Send,
) -> Result<T> {
    const LARGE: usize = 20_000;
    if graph.num_nodes() >= LARGE {
        return watch(py, None, work);
    }
    Ok(py.detach(|| work(&Control::default()))?)
}

/// Runs `work` on another thread while this one looks for Ctrl-C and reports progress, because
/// Python handles signals only on its main thread.
pub fn watch<T: Send>(
    py: Python,
    progress: Option<&Bound<PyAny>>,
    work: impl FnOnce(&Control) -> tensorlogic_core::Result<T> + Send,
) -> Result<T> {
    let control = Control::default();
    let (finished, wait) = std::sync::mpsc::channel::<()>();
    let wait = std::sync::Mutex::new(wait);
    let is_running = || {
        let outcome = wait.lock().map(|wait| wait.recv_timeout(Duration::from_millis(50)));
        matches!(outcome, Ok(Err(std::sync::mpsc::RecvTimeoutError::Timeout)))
    };
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let _finished = finished;
            work(&control)
        });
        let mut watched = Ok(());
        while watched.is_ok() && py.detach(is_running) {
            let report =
                |()| progress.map_or(Ok(()), |report| report.call1((control.phase(),)).map(drop));
            watched = py.check_signals().and_then(report);
        }
        control.stop();
        let outcome =
            py.detach(|| worker.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        watched?;
        Ok(outcome?)
    })
}
