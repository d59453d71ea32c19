//! Tables by rank. Each has a plain form, for a client that shows only text.

pub(crate) mod by_rank;
mod table;
