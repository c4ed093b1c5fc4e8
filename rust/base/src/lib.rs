//! What the planners of graphs and of programs share: ids and their [`tables`], the one [`Error`],
//! [`named!`] enums, and the one unifier, in [`unify`].

mod error;
mod named;
pub mod tables;
pub mod unify;

pub use error::{Error, ErrorKind, Result, Stop, suggest};
