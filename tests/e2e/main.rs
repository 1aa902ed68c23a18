//! End-to-end tests: the real programs, on the real backends. `tests/run` builds them and gets the tools.

#[macro_use]
mod world;

mod api;
mod approvals;
mod audit;
mod backup;
mod changes;
mod checks;
mod confinement;
mod daemon;
mod damage;
mod environments;
mod fleet;
mod git;
mod images;
mod import_ahead;
mod languages;
mod library;
mod life_cycle;
mod limits;
mod load;
mod machine;
mod manual;
mod mcp;
mod mirrors;
mod nats;
mod network;
mod no_namespaces;
mod ordinary;
mod output;
mod playbooks;
mod policy;
mod pool;
mod registries;
mod running;
mod secrets;
mod servers;
mod service;
mod skill_edits;
mod skills;
mod terminal;
mod trust;
mod versions;
mod views;
mod workers;
