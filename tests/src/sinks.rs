//! Destinations for the sink tests.
