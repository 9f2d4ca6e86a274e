//! What fuzzing has found.
