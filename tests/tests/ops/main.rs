//! Running a node in production: access, monitoring, configuration, retention, backups and the dashboard.

mod access;
mod backup;
mod config;
mod dashboard;
mod events;
mod retention;
mod support;
mod watch;
