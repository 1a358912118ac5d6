//! Small records of progress that outlive a process, as versioned JSON.

use bytes::Bytes;
use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    at: T,
}

pub fn encode(at: &impl Serialize) -> Result<Bytes> {
    Ok(serde_json::to_vec(&Stored { version: VERSION, at }).map_err(Error::internal)?.into())
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match serde_json::from_slice::<Stored<T>>(bytes) {
        Ok(Stored { version: VERSION, at }) => Ok(at),
        _ => Err(Error::corrupt("the record of progress is damaged, or of an unknown version")),
    }
}
