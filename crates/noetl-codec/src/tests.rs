//! Golden values and properties of the encodings.
