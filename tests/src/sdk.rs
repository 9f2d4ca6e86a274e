//! Plugin projects for the authoring tests.
