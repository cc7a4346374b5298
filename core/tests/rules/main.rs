//! The core through its public face, on virtual time and the in-memory store.

mod attempts;
mod backlog;
mod clock;
mod cluster;
mod commit_sizes;
mod dead_letters;
mod dispatch;
mod expiry;
mod fairness;
mod faults;
mod gate;
mod handles;
mod last_value;
mod layers;
mod limits;
mod memory;
mod metered;
mod policies;
mod removals;
mod routes;
mod simulation;
mod stalls;
mod transactions;
mod triggers;
mod upkeep;
mod world;
