//! Keeps two copies of one catalog from sharing an object store, where each would delete the other's
//! objects as garbage. A copied data directory and a restored backup are such copies.
//!
//! The store holds numbered claims, `claims/<number>`, and the catalog holds the newest that it has
//! made. To renew, a process commits the next number with a random token to the catalog, and then
//! creates that object. Only one copy can create it. Every other then finds a claim in the store
//! that its catalog does not hold, and is fenced.
//!
//! A cluster renews when a worker starts, soon after it writes, and before it deletes a run. So a
//! copy that can still renew has every run that its catalog names. No clock or path takes part.

use std::{cmp::Ordering, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::{Context, Error, Result};
use noetl_meta_client::Client;
use noetl_pb::{LookupRequest, TransactRequest};
use object_store::{ObjectStore, ObjectStoreExt, PutMode, path::Path};
use parking_lot::Mutex;
use tokio::sync::watch;

/// The key of the newest claim in meta's registry.
pub const CLAIM_KEY: &str = "store-claim";
pub(crate) const FOLDER: &str = "claims";
const FORMAT: &str = "noetl-claim v1 ";
/// Older claims are deleted in batches, down to this many. Keeping some lets a listing that races
/// with renewals still see a recent one.
const KEPT_CLAIMS: usize = 8;
/// An attempt is repeated only if another process of this cluster renewed meanwhile.
const MAX_ATTEMPTS: usize = 20;
/// Longer than an election. A check must not hold a write for as long as meta is down.
const META_TIMEOUT: Duration = Duration::from_secs(5);

/// Number 0 stands for no claim, which is what release 0.1.0 left.
#[derive(Clone, Copy, Default, PartialEq)]
struct Claim {
    number: u64,
    token: u128,
}

impl Claim {
    fn after(number: u64) -> Self {
        Self { number: number.saturating_add(1), token: rand::random() }
    }

    fn encode(self) -> String {
        format!("{FORMAT}{} {:032x}\n", self.number, self.token)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let fields = str::from_utf8(bytes).ok()?.strip_prefix(FORMAT)?.trim_end();
            let (number, token) = fields.split_once(' ')?;
            Some(Self {
                number: number.parse().ok()?,
                token: u128::from_str_radix(token, 16).ok()?,
            })
        };
        parse().ok_or_else(|| Error::corrupt("the claim has an unknown format"))
    }

    /// Returns false if the store has a claim with this number already.
    async fn create(self, store: &dyn ObjectStore) -> Result<bool> {
        let (path, text) = (claim_path(self.number), self.encode());
        match store.put_opts(&path, text.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            created => Ok(created.map(|_| true)?),
        }
    }

    async fn read(store: &dyn ObjectStore, number: u64) -> Result<Option<Self>> {
        let path = claim_path(number);
        match store.get(&path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Self::decode(&found?.bytes().await?).context(path).map(Some),
        }
    }
}

fn claim_path(number: u64) -> Path {
    Path::from(format!("{FOLDER}/{number:020}"))
}

/// The numbers of the store's claims, in order.
async fn list_claims(store: &dyn ObjectStore) -> Result<Vec<u64>> {
    let objects: Vec<_> = store.list(Some(&FOLDER.into())).try_collect().await?;
    let names = objects.iter().filter_map(|object| object.location.filename());
    let mut numbers: Vec<_> = names.filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn contended() -> Error {
    Error::unavailable("the claim on the object store keeps changing")
}

/// Fences every catalog that uses the store, for one that is being restored. Returns what that one
/// must hold under [`CLAIM_KEY`].
pub async fn take_over(store: &dyn ObjectStore) -> Result<String> {
    for _ in 0..MAX_ATTEMPTS {
        let claim = Claim::after(list_claims(store).await?.pop().unwrap_or_default());
        if claim.create(store).await? {
            return Ok(claim.encode());
        }
    }
    Err(contended())
}

/// One process's handle on its cluster's claim.
pub struct Fence {
    store: Arc<dyn ObjectStore>,
    meta: Client,
    /// The last claim that was seen both in the catalog and as the store's newest.
    confirmed: Mutex<Option<Claim>>,
    fenced: watch::Sender<Option<Error>>,
}

impl Fence {
    pub fn new(store: Arc<dyn ObjectStore>, meta: &Client) -> Self {
        let (confirmed, fenced) = Default::default();
        Self { store, meta: meta.with_patience(META_TIMEOUT), confirmed, fenced }
    }

    /// Resolves once a check has found that another copy of the catalog owns the store.
    pub async fn fenced(&self) -> Error {
        let mut fenced = self.fenced.subscribe();
        let error = fenced.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        error.expect("the sender lives as long as `self`")
    }

    pub(crate) fn refuse_if_fenced(&self) -> Result<()> {
        self.fenced.borrow().clone().map_or(Ok(()), Err)
    }

    /// Fails if another copy of the catalog owns the store.
    pub async fn check(&self) -> Result<()> {
        self.confirm(0).await
    }

    /// A cheaper check, for a process that has made a full one within the last few seconds.
    pub(crate) async fn check_next_claim(&self) -> Result<()> {
        let Some(confirmed) = self.confirmed() else { return self.check().await };
        match self.store.head(&claim_path(confirmed.number.saturating_add(1))).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(error.into()),
            Ok(_) => self.check().await,
        }
    }

    /// Fences every copy of the catalog that was made before this call, or fails if this is fenced.
    pub async fn renew(&self) -> Result<()> {
        self.refuse_if_fenced()?;
        let (current, revision) = self.read_catalog().await?;
        // Only a confirmed claim may be followed, or a fenced catalog could count its way back.
        if self.confirmed() != Some(current) {
            self.confirm(current.number).await?;
        }
        let next = Claim::after(current.number);
        let request = TransactRequest {
            expect: [(CLAIM_KEY.to_owned(), revision)].into(),
            put: [(CLAIM_KEY.to_owned(), next.encode().into())].into(),
            ..Default::default()
        };
        // If it is declined, another process of this cluster has just renewed, which serves as well.
        if self.meta.transact(request).await?.applied {
            next.create(&*self.store).await.with_context(|| self.place())?;
        }
        self.confirm(next.number).await
    }

    fn confirmed(&self) -> Option<Claim> {
        *self.confirmed.lock()
    }

    /// The catalog's claim, and the revision of its record.
    async fn read_catalog(&self) -> Result<(Claim, u64)> {
        let request = LookupRequest { key: CLAIM_KEY.to_owned(), ..Default::default() };
        match self.meta.lookup(request).await?.records.pop() {
            Some(record) => Ok((Claim::decode(&record.value)?, record.revision)),
            None => Ok(Default::default()),
        }
    }

    /// Makes sure that the store's newest claim is the catalog's, which is known to have reached
    /// the number `at_least`.
    async fn confirm(&self, at_least: u64) -> Result<()> {
        self.refuse_if_fenced()?;
        let store = &*self.store;
        for _ in 0..MAX_ATTEMPTS {
            let numbers = list_claims(store).await.with_context(|| self.place())?;
            let newest = numbers.last().copied().unwrap_or_default();
            if newest >= at_least && self.confirmed().is_some_and(|claim| claim.number == newest) {
                return Ok(());
            }
            // Read after the listing, so it is at least as new as any listed claim of this cluster.
            let (ours, _) = self.read_catalog().await?;
            let stored = match newest.cmp(&ours.number) {
                Ordering::Greater => return Err(self.fence()),
                Ordering::Equal if newest == 0 => Some(ours),
                Ordering::Equal => {
                    Claim::read(store, newest).await.with_context(|| self.place())?
                }
                // Whoever committed it has not created it yet, or has crashed.
                Ordering::Less => {
                    ours.create(store).await.with_context(|| self.place())?;
                    None
                }
            };
            match stored {
                Some(stored) if stored != ours => return Err(self.fence()),
                Some(_) => {
                    *self.confirmed.lock() = Some(ours);
                    self.delete_old_claims(&numbers).await;
                    return Ok(());
                }
                None => {}
            }
        }
        Err(contended())
    }

    /// At best effort: a later call deletes what this one leaves.
    async fn delete_old_claims(&self, numbers: &[u64]) {
        if numbers.len() >= 2 * KEPT_CLAIMS {
            let old = numbers[..numbers.len() - KEPT_CLAIMS].to_vec();
            let paths = stream::iter(old).map(|number| Ok(claim_path(number)));
            self.store.delete_stream(paths.boxed()).count().await;
        }
    }

    fn place(&self) -> String {
        format!("object store {}", self.store)
    }

    fn fence(&self) -> Error {
        let error = Error::failed(format!(
            "{} is in use by another copy of this catalog, such as a copied data directory or a \
             restored backup, so this one is out of date and must stop: use the other, or give \
             each its own bucket, prefix or folder",
            self.place()
        ));
        self.fenced.send_replace(Some(error.clone()));
        error
    }
}
