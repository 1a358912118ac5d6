//! Three members, and Raft's storage.

use std::{collections::BTreeMap, fs};

use futures::{StreamExt, stream};
use noetl_core::version::FEATURE_LEVEL;
use noetl_state::run_path;
use noetl_testkit::{Network, Trouble};
use object_store::ObjectStoreExt;
use openraft::{
    EntryPayload, LogId, RaftLogReader, StorageError,
    storage::RaftLogStorage,
    testing::{StoreBuilder, Suite},
};
use prost::Message;

use super::{
    plans::run,
    worker::{FakeWorker, complete},
    *,
};
use crate::{
    backup,
    raft::{Disk, LogStore, Machine, Types},
};

struct Group {
    dir: TempDir,
    security: Security,
    feature_level: u32,
    peers: BTreeMap<u16, String>,
    /// Where each member listens, which is its address in `peers` unless that is a proxy's.
    listeners: BTreeMap<u16, String>,
    members: BTreeMap<u16, Meta>,
}

impl Group {
    fn new() -> Self {
        let peers = (1..=3).map(|id| (id, format!("localhost:{}", noetl_testkit::free_port())));
        let (dir, security) = (TempDir::new().unwrap(), Security::private());
        let peers: BTreeMap<_, _> = peers.collect();
        let (listeners, members) = (peers.clone(), BTreeMap::new());
        Self { dir, security, feature_level: FEATURE_LEVEL, peers, listeners, members }
    }

    /// Members reach each other through the network's proxies.
    fn behind(network: &Network) -> Self {
        let mut group = Self::new();
        for id in 1..=3 {
            let port = noetl_testkit::free_port();
            group.listeners.insert(id, format!("127.0.0.1:{port}"));
            group.peers.insert(id, format!("127.0.0.1:{}", network.proxy(id.into(), port)));
        }
        group
    }

    fn settings(&self, id: u16) -> Settings {
        let object_dir = Some(self.dir.path().join("objects"));
        Settings {
            object_dir,
            feature_level: self.feature_level,
            ..settings(&self.dir.path().join(id.to_string()))
        }
    }

    async fn start(&mut self, ids: &[u16]) {
        for id in ids {
            let options = MetaOptions {
                id: *id,
                listen: self.listeners[id].clone(),
                peers: self.peers.clone(),
                ..MetaOptions::local(self.settings(*id), self.security.clone())
            };
            self.members.insert(*id, Meta::start(options).await.unwrap());
        }
        eventually("all are ready", async || self.members.values().all(|m| m.node.is_ready()))
            .await;
    }

    async fn stop(&mut self, id: u16) {
        self.members.remove(&id).unwrap().shutdown().await;
    }

    async fn wipe(&mut self, id: u16) {
        self.stop(id).await;
        fs::remove_dir_all(self.settings(id).data_dir).unwrap();
    }

    fn client(&self) -> Client {
        let addresses: Vec<_> = self.peers.values().cloned().collect();
        Client::new(&addresses, self.security.clone()).with_patience(LIMIT)
    }

    async fn leader(&self) -> u16 {
        let members = self.client().status(StatusRequest {}).await.unwrap().members;
        members.iter().find(|member| member.leader).unwrap().id as u16
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_leader_hears_from_an_old_compactor_before_it_starts_a_feature() {
    let mut group = Group { feature_level: 2, ..Group::new() };
    group.start(&[1, 2, 3]).await;
    let addresses: Vec<_> = group.peers.values().cloned().collect();
    let old = Client::new(&addresses, group.security.clone().with_feature_level(2));
    let apply = |pipeline| ApplyRequest { put: vec![pipeline], ..Default::default() };
    let revision = old.apply(apply(playbook_pipeline())).await.unwrap().revision;
    for id in 1..=3 {
        group.stop(id).await;
    }
    group.feature_level = FEATURE_LEVEL;
    group.start(&[1, 2, 3]).await;

    let client = group.client();
    let limited = client.apply(apply(Pipeline { revision, parallelism: 1, ..playbook_pipeline() }));
    let compactor = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        while old.lease_task(LeaseTaskRequest { compactor: "old".into() }).await.is_ok() {}
    };
    tokio::select! {
        outcome = limited => assert!(outcome.unwrap_err().message().ends_with("compactor `old`")),
        () = compactor => panic!("the compactor was refused"),
    }
}

#[test]
fn the_store_passes_openrafts_suite() {
    struct Builder;
    impl StoreBuilder<Types, LogStore, Machine, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<u64>> {
            let dir = TempDir::new().unwrap();
            let disk = Disk::open(dir.path(), 1).unwrap();
            // The suite purges entries that no snapshot covers.
            let log = LogStore::new(disk.clone(), tokio::sync::watch::channel(u64::MAX).1);
            Ok((dir, log, Machine::open(disk).unwrap()))
        }
    }
    Suite::test_all(Builder).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn barriers_survive_the_leader_and_nothing_commits_without_a_quorum() {
    let mut group = Group::new();
    group.start(&[1, 2, 3]).await;
    for address in group.peers.values() {
        let client = Client::new(std::slice::from_ref(address), group.security.clone());
        put(&client, address, "any member leads the way").await.unwrap();
    }
    let client = group.client();
    let worker = FakeWorker::join(&client, "a").await;
    start_execution(&client).await;
    let mut views = client.watch_view(WatchViewRequest {}).await.unwrap();

    let first = group.leader().await;
    group.stop(first).await;
    let revision = client.flush(FlushRequest {}).await.unwrap().revision;
    while views.next().await.unwrap().unwrap().revision < revision {}
    assert!(worker.calls.lock().barriers.is_sorted_by(|a, b| a.epoch < b.epoch));

    let leader = group.leader().await;
    let second = 6 - first - leader;
    group.stop(second).await;
    eventually("the leader gives way", async || !group.members[&leader].node.is_ready()).await;
    let refusal =
        put(&client.with_patience(Duration::from_millis(300)), "lost", "").await.unwrap_err();
    assert!(refusal.message().contains("no quorum"), "{refusal}");

    group.start(&[first, second]).await;
    assert_eq!(keys(&client, "lo").await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_hears_no_leader_calls_no_election_while_the_others_have_one() {
    let network = Network::default();
    let mut group = Group::behind(&network);
    group.start(&[1, 2, 3]).await;
    let follower = group.leader().await % 3 + 1;
    let vote = |id| group.members[&id].node.raft.metrics().borrow().vote;
    let before = vote(follower);
    // It can call the others, but they cannot call it, as while its new name does not resolve.
    network.trouble(follower.into(), Trouble::Cut);
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(vote(follower), before);
    assert!(!group.members[&follower].node.is_ready());
    network.heal();
    put(&group.client(), "after", "").await.unwrap();

    // A leader that comes back at once must win an election like any other member.
    let leader = group.leader().await;
    let term = vote(leader).leader_id.term;
    group.stop(leader).await;
    group.start(&[leader]).await;
    assert!(group.members[&leader].node.raft.metrics().borrow().current_term > term);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_member_in_turn_loses_its_disk_and_is_rebuilt_from_a_snapshot() {
    let mut group = Group::new();
    group.start(&[1, 2, 3]).await;
    let client = group.client();
    let writes =
        stream::iter(0..1100).map(async |n| put(&client, &format!("k{n}"), "v").await.unwrap());
    writes.buffer_unordered(32).count().await;
    let purged = |meta: &Meta| meta.node.raft.metrics().borrow().purged.is_some();
    eventually("the logs are purged", async || group.members.values().all(purged)).await;

    for id in 1..=3 {
        group.wipe(id).await;
        group.start(&[id]).await;
        let settled = |meta: &Meta| {
            let members = meta.node.raft.metrics().borrow().membership_config.clone();
            meta.node.is_ready() && members.nodes().count() == 3
        };
        eventually("the old node is out", async || group.members.values().all(settled)).await;
    }
    assert_eq!(keys(&client, "k").await.len(), 1100);

    for id in 1..=3 {
        group.stop(id).await;
    }
    let alone = MetaOptions::local(group.settings(1), group.security.clone());
    assert!(Meta::start(alone).await.err().unwrap().message().contains("--peers"));
    group.start(&[1, 2, 3]).await;
    assert_eq!(keys(&client, "k").await.len(), 1100);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_brings_back_the_catalog_and_the_runs_that_were_collected_since() {
    let mut group = Group::new();
    group.start(&[1, 2, 3]).await;
    let client = group.client();
    let worker = FakeWorker::join(&client, "a").await;
    let mut runs = vec![run(5, 1)];
    worker
        .script(move |_, _| Some(BarrierReport { runs: std::mem::take(&mut runs), ..complete() }));
    let (objects, path) = (noetl_objects::cloud(&group.settings(1)).unwrap(), run_path(5, 1));
    let cluster_id = client.status(StatusRequest {}).await.unwrap().cluster_id;
    noetl_objects::claim(&*objects, &cluster_id).await.unwrap();
    objects.put(&path, "rows".into()).await.unwrap();
    start_execution(&client).await;
    client.flush(FlushRequest {}).await.unwrap();
    put(&client, "before", "").await.unwrap();

    let made = backup::create(&group.settings(1), &client, Some("nightly")).await.unwrap();
    assert_eq!((made.pipelines, made.objects), (1, 1));
    put(&client, "after", "").await.unwrap();
    let used = client.allocate_ids(AllocateIdsRequest { count: 1 }).await.unwrap().first;
    objects.delete(&path).await.unwrap();
    drop(worker);
    group.stop(3).await;
    let refusal = backup::restore(&group.settings(3), 3, None).await.unwrap_err();
    assert!(refusal.message().contains("holds a catalog already"), "{refusal}");
    fs::remove_dir_all(group.settings(3).data_dir).unwrap();
    group.wipe(1).await;
    group.wipe(2).await;

    assert_eq!(backup::restore(&group.settings(2), 2, None).await.unwrap().name, "nightly");
    group.start(&[1, 2, 3]).await;
    let agreed = |meta: &Meta| {
        let members = meta.node.raft.metrics().borrow().membership_config.clone();
        members.membership().get_joint_config().iter().map(|voters| voters.len()).eq([3])
    };
    eventually("all three vote", async || group.members.values().all(agreed)).await;
    group.stop(2).await;
    assert_eq!(keys(&client, "").await, ["before", noetl_objects::CLAIM_KEY]);
    assert_eq!(objects.get(&path).await.unwrap().bytes().await.unwrap(), "rows");
    assert!(client.allocate_ids(AllocateIdsRequest { count: 1 }).await.unwrap().first > used);
}

#[tokio::test(flavor = "multi_thread")]
async fn entries_that_take_longer_than_a_heartbeat_to_send_commit_once() {
    let network = Network::default();
    let mut group = Group::behind(&network);
    group.start(&[1, 2, 3]).await;
    let (client, leader) = (group.client(), group.leader().await);
    let slow_down = |millis| {
        for follower in (1..=3).filter(|id| *id != usize::from(leader)) {
            network.trouble(follower, Trouble::Slow(Duration::from_millis(millis)));
        }
    };

    // A proxy waits once for each 256 KB, so this takes longer than an election's timeout, and than
    // the client waits before it sends a call again.
    slow_down(60);
    let values = (0..20).map(|n| (format!("large{n}"), vec![b'x'; 250_000].into()));
    let large = TransactRequest { put: values.collect(), ..Default::default() };
    assert!(client.transact(large).await.unwrap().applied);
    let mut log = Machine::open(group.members[&leader].disk.clone()).unwrap().log_store();
    let entries = log.try_get_log_entries(..).await.unwrap();
    let tenures_of_copies: Vec<_> = entries
        .iter()
        .filter_map(|entry| match &entry.payload {
            EntryPayload::Normal(proposal) if proposal.encoded_len() > 1 << 20 => {
                Some(proposal.tenure)
            }
            _ => None,
        })
        .collect();
    assert!(!tenures_of_copies.is_empty());
    assert!(tenures_of_copies.windows(2).all(|pair| pair[0] != pair[1]), "it was appended again");

    // Now even an empty append takes longer than a heartbeat.
    slow_down(100);
    put(&client, "small", "").await.unwrap();
    assert_eq!(keys(&client, "").await.len(), 21);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_whose_log_was_purged_before_its_snapshot_was_saved_joins_again() {
    let mut group = Group::new();
    group.start(&[1, 2, 3]).await;
    let client = group.client();
    put(&client, "kept", "").await.unwrap();
    let old_node = group.members[&3].disk.node();
    group.stop(3).await;

    // What release 0.1.0 left: no count of writes, and a purge that no snapshot covers.
    let data_dir = group.settings(3).data_dir;
    let disk = Disk::open(&data_dir, 3).unwrap();
    let mut log = LogStore::new(disk, tokio::sync::watch::channel(u64::MAX).1);
    let last = log.get_log_state().await.unwrap().last_log_id.unwrap();
    log.purge(LogId { index: 2000, ..last }).await.unwrap();
    drop(log);
    fs::remove_file(data_dir.join("meta/write-count")).unwrap();
    let refusal = Disk::open(&data_dir, 3).err().unwrap();
    assert!(refusal.message().contains("lacks the snapshot"), "{refusal}");

    group.start(&[3]).await;
    assert_ne!(group.members[&3].disk.node(), old_node);
    let has_record = || group.members[&3].node.replica.read().registry.contains_key("kept");
    eventually("it has caught up", async || has_record()).await;
}
