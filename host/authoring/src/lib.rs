//! Creates, builds and tests plugin projects.
