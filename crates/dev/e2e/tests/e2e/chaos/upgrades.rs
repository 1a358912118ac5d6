//! Upgrades of a cluster under the bank's load.

use std::{env, thread::sleep, time::Duration};

use libc::SIGTERM;
use noetl_testkit::{COMPACTOR, METAS, Network, Noetl, WORKERS, wait_until};

use super::{Campaign, Site, processes::Processes};

const LIMITED: &str = "parallelism: 1\nworkflow: [{step: t, kind: table, schema: [{id: int}]}]";

fn feature_level(noetl: &Noetl) -> Option<u64> {
    noetl.status("cluster").first()?["feature_level"].as_u64()
}

#[test]
fn a_feature_starts_only_once_every_process_has_been_replaced() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_FEATURE_LEVEL", 2).write("limited.yaml", LIMITED);
    let mut campaign = Campaign::open(Processes::start(noetl, Network::default()), 1);
    campaign.site.cluster.noetl.set("NOETL_FEATURE_LEVEL", 3);
    let last = METAS.start;
    for node in (0..=COMPACTOR).rev() {
        let cluster = &mut campaign.site.cluster;
        assert_eq!(feature_level(&cluster.noetl), Some(2));
        if node == last {
            // The old compactor counts too, until meta has not heard from it for a while.
            wait_until("a refusal that names only the last member", || {
                let refusal = cluster.noetl.fails(1, &["run", "limited.yaml"]);
                refusal.contains("needs feature level 3, which these do not offer yet: member 1")
            });
        }
        cluster.stop(node, SIGTERM);
        cluster.revive();
        campaign.bank.wait_until_served();
    }
    let noetl = campaign.site.noetl();
    wait_until("the level to rise", || feature_level(noetl) == Some(3));
    noetl.cli(&["run", "limited.yaml"]);
    campaign.audit();

    let cluster = &mut campaign.site.cluster;
    cluster.noetl.set("NOETL_FEATURE_LEVEL", 2);
    for node in [WORKERS.start, COMPACTOR, METAS.start] {
        cluster.stop(node, SIGTERM);
        cluster.launch(node);
        wait_until("a refusal", || cluster.log(node).contains("the cluster is at feature level 3"));
    }
    campaign.bank.wait_until_served();
    campaign.bank.close();
}

/// Each list is stopped together, and started again with this build.
fn upgrade_from_the_release(steps: &[&[usize]]) {
    let mut noetl = Noetl::new();
    noetl.release = Some(env::var_os("NOETL_RELEASED_BIN").expect("`just upgrade` sets it").into());
    let mut campaign = Campaign::open(Processes::start(noetl, Network::default()), 1);
    campaign.audit();
    let cluster = &mut campaign.site.cluster;
    let release = cluster.noetl.release.take();
    for nodes in steps {
        nodes.iter().for_each(|node| cluster.stop(*node, SIGTERM));
        nodes.iter().for_each(|node| cluster.launch(*node));
        // Long enough for the two releases to meet in each mixture.
        sleep(Duration::from_secs(6));
    }
    cluster.revive();
    wait_until("the level to rise", || feature_level(&cluster.noetl) == Some(3));
    // The release's command line must work with the new cluster too.
    cluster.noetl.release = release;
    campaign.audit();
    eprintln!("{}", campaign.bank.close());
}

#[test]
#[ignore = "it needs the last release's binaries: run `just upgrade`"]
fn the_release_is_upgraded_a_process_at_a_time_in_any_order() {
    for order in [[0, 1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1, 0], [3, 2, 1, 4, 6, 5, 0]] {
        upgrade_from_the_release(&order.iter().map(std::slice::from_ref).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "it needs the last release's binaries: run `just upgrade`"]
fn the_release_is_upgraded_with_a_full_stop() {
    upgrade_from_the_release(&[&[6, 5, 4, 3, 2, 1, 0]]);
}
