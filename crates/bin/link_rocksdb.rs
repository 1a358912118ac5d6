//! The build script of each program. With a prebuilt RocksDB, it records where that library is, so
//! that a program from `cargo install` runs with no `LD_LIBRARY_PATH`.

fn main() {
    println!("cargo:rerun-if-env-changed=ROCKSDB_LIB_DIR");
    if let Ok(folder) = std::env::var("ROCKSDB_LIB_DIR") {
        println!("cargo:rustc-link-arg-bins=-Wl,-rpath,{folder}");
    }
}
