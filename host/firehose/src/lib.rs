//! Firehose's formats, sources, archive and server.
