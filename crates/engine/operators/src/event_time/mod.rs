//! Operators that go by the time of rows. They cache nothing: an epoch's changes are gathered by key,
//! and at the barrier each key reads just the stored rows that its changes can reach.

mod as_of;
mod hold_back;
mod lookup;
mod pairs;
mod session;
mod timeline;
mod timers;

pub(crate) use self::{as_of::AsOfJoin, hold_back::HoldBack, lookup::LookupJoin, session::Session};
