//! The few calls of DuckDB's C API that NoETL makes, behind types that free what they hold.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_char, c_void},
    marker::PhantomData,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr::{null, null_mut},
    slice,
};

use bytes::Bytes;
use libloading::Library;
use noetl_core::{Error, MB, Result, Settings};
use parking_lot::Mutex;

type Handle = *mut c_void;
/// 0 is success.
type State = u32;

const TYPE_VARCHAR: u32 = 17;
const TYPE_BLOB: u32 = 18;

/// `duckdb_result`, which only DuckDB looks into.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawResult([u64; 6]);

/// `duckdb_string_t`: up to 12 bytes follow the length, and longer strings are pointed to.
#[repr(C)]
struct RawString {
    length: u32,
    prefix: [u8; 4],
    pointer: *const u8,
}

macro_rules! api {
    ($($name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
            _library: Library,
        }

        impl Api {
            fn load(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the operator names this file as DuckDB, whose header gives these types.
                unsafe {
                    let library = Library::new(path)?;
                    Ok(Self {
                        $($name: *library.get(concat!("duckdb_", stringify!($name)).as_bytes())?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

api! {
    create_config(*mut Handle) -> State;
    set_config(Handle, *const c_char, *const c_char) -> State;
    destroy_config(*mut Handle);
    open_ext(*const c_char, *mut Handle, Handle, *mut *mut c_char) -> State;
    close(*mut Handle);
    connect(Handle, *mut Handle) -> State;
    disconnect(*mut Handle);
    free(*mut c_void);
    query(Handle, *const c_char, *mut RawResult) -> State;
    extract_statements(Handle, *const c_char, *mut Handle) -> u64;
    destroy_extracted(*mut Handle);
    prepare(Handle, *const c_char, *mut Handle) -> State;
    prepare_error(Handle) -> *const c_char;
    destroy_prepare(*mut Handle);
    bind_varchar_length(Handle, u64, *const u8, u64) -> State;
    bind_blob(Handle, u64, *const u8, u64) -> State;
    execute_prepared(Handle, *mut RawResult) -> State;
    result_error(*mut RawResult) -> *const c_char;
    rows_changed(*mut RawResult) -> u64;
    column_type(*mut RawResult, u64) -> u32;
    destroy_result(*mut RawResult);
    fetch_chunk(RawResult) -> Handle;
    data_chunk_get_size(Handle) -> u64;
    data_chunk_get_vector(Handle, u64) -> Handle;
    destroy_data_chunk(*mut Handle);
    vector_get_data(Handle) -> *const RawString;
    vector_get_validity(Handle) -> *const u64;
    validity_row_is_valid(*const u64, u64) -> bool;
}

/// Loads the library once, and never unloads it.
fn api(settings: &Settings) -> Result<&'static Api> {
    static LOADED: Mutex<BTreeMap<PathBuf, &Api>> = Mutex::new(BTreeMap::new());
    let path = settings.duckdb_library.clone();
    let path = path.unwrap_or_else(|| libloading::library_filename("duckdb").into());
    let mut loaded = LOADED.lock();
    if let Some(api) = loaded.get(&path) {
        return Ok(api);
    }
    let api = Api::load(&path).map_err(|error| {
        Error::failed(format!(
            "DuckDB's library cannot be loaded: install libduckdb 1.0 or later, and put it on the \
             library path or name it in NOETL_DUCKDB_LIBRARY ({error})"
        ))
    })?;
    Ok(loaded.entry(path).or_insert(Box::leak(Box::new(api))))
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid("DuckDB: the text has a NUL in it"))
}

/// # Safety
/// `message` is null or a C string.
unsafe fn failure(message: *const c_char) -> Error {
    // SAFETY: the caller's promise.
    let text = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) }.to_string_lossy());
    Error::failed(format!("DuckDB: {}", text.unwrap_or("the call failed".into())))
}

pub enum Parameter {
    Text(String),
    Blob(Bytes),
}

pub struct Connection {
    api: &'static Api,
    database: Handle,
    connection: Handle,
}

impl Connection {
    /// Without `file_access`, SQL reaches no file but the database, and cannot change that.
    pub fn open(settings: &Settings, file: Option<&Path>, file_access: bool) -> Result<Self> {
        let api = api(settings)?;
        let file = file.map(|file| c_string(file.as_os_str().as_bytes())).transpose()?;
        let memory = c_string(format!("{}MiB", settings.memory_limit().duckdb() / MB))?;
        let mut options =
            vec![(c"autoinstall_known_extensions", c"false"), (c"max_memory", &memory)];
        if !file_access {
            options
                .extend([(c"enable_external_access", c"false"), (c"lock_configuration", c"true")]);
        }
        let mut this = Self { api, database: null_mut(), connection: null_mut() };
        let (mut config, mut message) = (null_mut(), null_mut());
        let file = file.as_ref().map_or(null(), |file| file.as_ptr());
        // SAFETY: each call gets live strings and handles, and DuckDB frees a null one as nothing.
        unsafe {
            let opened = (api.create_config)(&mut config) == 0
                && options
                    .iter()
                    .all(|(k, v)| (api.set_config)(config, k.as_ptr(), v.as_ptr()) == 0)
                && (api.open_ext)(file, &mut this.database, config, &mut message) == 0
                && (api.connect)(this.database, &mut this.connection) == 0;
            let outcome = if opened { Ok(this) } else { Err(failure(message)) };
            (api.free)(message.cast());
            (api.destroy_config)(&mut config);
            outcome
        }
    }

    /// Runs any number of statements.
    pub fn run_script(&self, sql: &str) -> Result<Rows<'_>> {
        let sql = c_string(sql)?;
        // SAFETY: the connection is open, and `Rows` frees the result.
        Rows::from(self.api, |result| unsafe {
            (self.api.query)(self.connection, sql.as_ptr(), result)
        })
    }

    /// 0 if the text does not parse.
    pub fn count_statements(&self, sql: &str) -> u64 {
        let (Ok(sql), mut parsed) = (c_string(sql), null_mut()) else { return 0 };
        // SAFETY: the connection is open, and what the call makes is freed at once.
        unsafe {
            let count = (self.api.extract_statements)(self.connection, sql.as_ptr(), &mut parsed);
            (self.api.destroy_extracted)(&mut parsed);
            count
        }
    }

    pub fn prepare(&self, sql: &str) -> Result<Statement<'_>> {
        let (sql, mut statement) = (c_string(sql)?, Statement { on: self, handle: null_mut() });
        // SAFETY: the connection is open. The handle is set even on failure, and freed on drop.
        unsafe {
            match (self.api.prepare)(self.connection, sql.as_ptr(), &mut statement.handle) {
                0 => Ok(statement),
                _ => Err(failure((self.api.prepare_error)(statement.handle))),
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the handles are ours or null, and nothing that borrows them is left.
        unsafe {
            (self.api.disconnect)(&mut self.connection);
            (self.api.close)(&mut self.database);
        }
    }
}

pub struct Statement<'a> {
    on: &'a Connection,
    handle: Handle,
}

impl<'a> Statement<'a> {
    pub fn run(self, parameters: &[Parameter]) -> Result<Rows<'a>> {
        let api = self.on.api;
        for (number, parameter) in (1..).zip(parameters) {
            let (bind, bytes) = match parameter {
                Parameter::Text(text) => (api.bind_varchar_length, text.as_bytes()),
                Parameter::Blob(bytes) => (api.bind_blob, &bytes[..]),
            };
            // SAFETY: DuckDB copies the bytes. If it refuses them, running the statement says so.
            unsafe { bind(self.handle, number, bytes.as_ptr(), bytes.len() as u64) };
        }
        // SAFETY: the statement was prepared, and `Rows` frees the result.
        Rows::from(api, |result| unsafe { (api.execute_prepared)(self.handle, result) })
    }
}

impl Drop for Statement<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours or null.
        unsafe { (self.on.api.destroy_prepare)(&mut self.handle) }
    }
}

pub struct Rows<'a> {
    api: &'static Api,
    result: RawResult,
    _on: PhantomData<&'a Connection>,
}

impl Rows<'_> {
    fn from(api: &'static Api, run: impl FnOnce(*mut RawResult) -> State) -> Result<Self> {
        let mut rows = Self { api, result: RawResult::default(), _on: PhantomData };
        match run(&mut rows.result) {
            0 => Ok(rows),
            // SAFETY: the result holds its message until it is freed.
            _ => Err(unsafe { failure((api.result_error)(&mut rows.result)) }),
        }
    }

    pub fn rows_changed(mut self) -> u64 {
        // SAFETY: the result is live.
        unsafe { (self.api.rows_changed)(&mut self.result) }
    }

    /// The values of the first column that are not NULL, if it is text or bytes.
    pub fn strings(mut self) -> Vec<Vec<u8>> {
        let (api, mut strings) = (self.api, Vec::new());
        // SAFETY: the result is live, the column's type is checked, each row is below the chunk's
        // size and not NULL, and the bytes are copied before the chunk is freed.
        unsafe {
            if !matches!((api.column_type)(&mut self.result, 0), TYPE_VARCHAR | TYPE_BLOB) {
                return strings;
            }
            while let mut chunk = (api.fetch_chunk)(self.result)
                && !chunk.is_null()
            {
                let column = (api.data_chunk_get_vector)(chunk, 0);
                let (values, valid) =
                    ((api.vector_get_data)(column), (api.vector_get_validity)(column));
                let rows = 0..(api.data_chunk_get_size)(chunk);
                for row in rows.filter(|row| (api.validity_row_is_valid)(valid, *row)) {
                    let value = values.add(row as usize);
                    let length = (*value).length as usize;
                    let start =
                        if length <= 12 { value.cast::<u8>().add(4) } else { (*value).pointer };
                    strings.push(slice::from_raw_parts(start, length).to_vec());
                }
                (api.destroy_data_chunk)(&mut chunk);
            }
        }
        strings
    }
}

impl Drop for Rows<'_> {
    fn drop(&mut self) {
        // SAFETY: the result is ours, and freeing a zeroed one does nothing.
        unsafe { (self.api.destroy_result)(&mut self.result) }
    }
}
