//! Following a chain through its forks.
