//! Arrays in and out, and the few plain functions that Python shares with the core.

use numpy::{PyArray1, PyReadonlyArrayDyn};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorlogic_core::tables::Key;
use tensorlogic_core::{error, units};

use crate::error::Result;

/// A contiguous `int64` array.
pub type Ints<'py> = PyReadonlyArrayDyn<'py, i64>;
/// An `int64` array for Python.
pub type Column = Py<PyArray1<i64>>;

pub fn column<T, V: Into<u64>>(py: Python, items: &[T], value: impl Fn(&T) -> V) -> Column {
    PyArray1::from_iter(py, items.iter().map(|item| value(item).into() as i64)).unbind()
}

/// Ids as plain numbers.
pub fn indices<K: Key>(ids: &[K]) -> Vec<u32> {
    ids.iter().map(|id| id.at() as u32).collect()
}

/// Copies indices, so that Python may change the array while the core works.
pub fn ids<T>(indices: &Ints, what: &str, id: impl Fn(u32) -> T) -> Result<Vec<T>> {
    let indices = indices.as_slice()?;
    let mut bits = 0;
    let ids =
        indices.iter().inspect(|&&index| bits |= index).map(|&index| id(index as u32)).collect();
    let is_bad = |index: &i64| u32::try_from(*index).is_err();
    match is_bad(&bits).then(|| indices.iter().position(is_bad)).flatten() {
        Some(at) => Err(error!(
            Placement,
            "Entry {at} of {what} is {}, which is out of range.", indices[at]
        )
        .into()),
        None => Ok(ids),
    }
}

/// One of the core's structs, from a dictionary or a `NamedTuple` of its fields.
pub fn deserialize<T: serde::de::DeserializeOwned>(fields: &Bound<PyAny>) -> PyResult<T> {
    if fields.is_instance_of::<PyTuple>() {
        return deserialize(&fields.call_method0("_asdict")?);
    }
    Ok(pythonize::depythonize(fields)?)
}

#[pyfunction]
pub fn format_bytes(nbytes: u64) -> String {
    units::Bytes(nbytes).to_string()
}

#[pyfunction]
pub fn suggest(name: &str, candidates: Vec<String>) -> String {
    tensorlogic_core::suggest(name, candidates)
}
