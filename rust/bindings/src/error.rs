//! The core's errors as Python exceptions.

use pyo3::exceptions::{PyKeyboardInterrupt, PyOverflowError, PyTypeError};
use pyo3::{PyErr, import_exception};
use tensorlogic_core::{Error, ErrorKind};

import_exception!(tensorlogic.errors, GraphError);
import_exception!(tensorlogic.errors, EmptyGraphError);
import_exception!(tensorlogic.errors, ShapeError);
import_exception!(tensorlogic.errors, FormatError);
import_exception!(tensorlogic.errors, PlacementError);
import_exception!(tensorlogic.errors, DeviceConflictError);
import_exception!(tensorlogic.errors, DoesNotFitError);
import_exception!(tensorlogic.errors, InvalidPlanError);

/// Lets `?` take errors from both sides.
#[derive(derive_more::From, derive_more::Into)]
#[from(PyErr, numpy::AsSliceError)]
pub struct Raised(PyErr);

pub type Result<T> = std::result::Result<T, Raised>;

impl From<Error> for Raised {
    fn from(Error { kind, message }: Error) -> Self {
        Self(match kind {
            ErrorKind::Graph => GraphError::new_err(message),
            ErrorKind::EmptyGraph => EmptyGraphError::new_err(message),
            ErrorKind::Shape => ShapeError::new_err(message),
            ErrorKind::Format => FormatError::new_err(message),
            ErrorKind::Placement => PlacementError::new_err(message),
            ErrorKind::Conflict => DeviceConflictError::new_err(message),
            ErrorKind::DoesNotFit(stop) => DoesNotFitError::new_err((message, stop.name())),
            ErrorKind::InvalidPlan => InvalidPlanError::new_err(message),
            ErrorKind::Overflow => PyOverflowError::new_err(message),
            ErrorKind::Type => PyTypeError::new_err(message),
            ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(message),
        })
    }
}
