//! Tables and plots. Each has a plain form, for a client that shows only text.

pub(crate) mod by_rank;
mod curves;
mod plot;
mod table;

pub(crate) use curves::Curves;
pub(crate) use plot::plot;
