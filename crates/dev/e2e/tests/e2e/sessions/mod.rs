//! What a SQL session may do, and what it can do to the server and to other sessions.

mod protocol;
mod read_only;
mod reads;
mod roles;
mod runaway;
mod transactions;
mod workers;
