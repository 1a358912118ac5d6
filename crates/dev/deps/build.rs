//! Makes Cargo count the build dependencies.

fn main() {}
