//! Holds no code. Cargo unifies features only among the packages that a command selects, so
//! `ci/dev cargo` selects this one too, and `-p` never rebuilds a library with other features.
