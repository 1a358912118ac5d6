//! Holds no code: the tests are in `tests/e2e`.
