//! Stored encodings of keys and rows, and the vnode hash.
