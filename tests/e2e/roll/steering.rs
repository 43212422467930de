//! Soaks, rollbacks, pauses and limits.
