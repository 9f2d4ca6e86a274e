//! Firehose data and clients for the tests.
