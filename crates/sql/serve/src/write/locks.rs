//! Makes writes to a table take turns. A statement that knows its few keys locks only those.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

use tokio::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::keys::KeySet;

/// Keys share this many locks, by their hash.
const KEY_LOCKS: usize = 64;

pub(super) struct Locks {
    table: RwLock<()>,
    keys: [Mutex<()>; KEY_LOCKS],
    hasher: RandomState,
}

pub(super) enum Held<'a> {
    Table { _table: RwLockWriteGuard<'a, ()> },
    Keys { _table: RwLockReadGuard<'a, ()>, _keys: Vec<MutexGuard<'a, ()>> },
}

impl Default for Locks {
    fn default() -> Self {
        let keys = std::array::from_fn(|_| Mutex::default());
        Self { table: RwLock::default(), keys, hasher: RandomState::new() }
    }
}

impl Locks {
    /// With no keys given, it locks the whole table.
    pub(super) async fn lock(&self, keys: Option<&KeySet>) -> Held<'_> {
        let Some(keys) = keys else { return Held::Table { _table: self.table.write().await } };
        let table = self.table.read().await;
        // Taken in ascending order, so that no two statements wait for each other.
        let numbers: BTreeSet<_> =
            keys.iter().map(|key| self.hasher.hash_one(key) as usize % KEY_LOCKS).collect();
        let mut held = Vec::with_capacity(numbers.len());
        for number in numbers {
            held.push(self.keys[number].lock().await);
        }
        Held::Keys { _table: table, _keys: held }
    }
}
